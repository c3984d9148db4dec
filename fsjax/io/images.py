"""Images from files and arrays, and the one rule for what their values mean."""

import contextlib
import dataclasses
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped
from PIL import Image

from fsjax.errors import InputError
from fsjax.io import decoding, directories, sentinels
from fsjax.io.decoding import ImageFile, Pixels
from fsjax.io.source import Indices, Source, compute_checksum, format_path

# Images that span less than this share of their type's range are stretched to fill it.
NARROW_RANGE_RATIO = 0.26
# A nodata pixel within this many pixels of a valid one takes its value.
MAX_FILL_DISTANCE = 3
RELEASE_PERIOD = 64  # Images.
# The names of a subdirectory of normal images, in any letter case.
NORMAL_DIRECTORIES = ("good", "ok", "normal")

Levels = tuple[float, float]  # Black and white.


def find(directory: Path) -> list[Path]:
    """The images at any depth of `directory`, sorted, without hidden files and directories."""
    return [
        path
        for path in directories.list_files(directory)
        if path.suffix.lower() in decoding.SUFFIXES
    ]


def decode(path: Path) -> Pixels:
    """Returns the upright image with one or three channels, from 0 to 255."""
    with decoding.open_image(ImageFile(path), path) as pixels:
        return scale_to_bytes(pixels, get_nominal_levels(pixels))


def get_nominal_levels(pixels: np.ndarray) -> Levels:
    """Returns the dtype's black and white. Floats get 0 to 1, 0 to 255, or their own range."""
    if pixels.dtype in (np.uint8, np.uint16):
        return 0.0, float(np.iinfo(pixels.dtype).max)
    low, high = float(pixels.min()), float(pixels.max())
    # Noise and interpolation take images a little outside their range.
    if low > -0.5 and high < 2:
        return 0.0, 1.0
    return (0.0, 255.0) if low > -high / 4 and 16 < high < 512 else (low, max(high, low + 1))


def estimate_levels(values: Shaped[np.ndarray, " sample"]) -> Levels:
    """Returns black and white for normal pixels of one dtype, ignoring a few hot or dead ones."""
    usual = np.quantile(values, [0.001, 0.999], method="nearest")
    black, white = get_nominal_levels(usual.astype(values.dtype))
    as_bytes = (values[:: len(values) // 1000 + 1] - black) * (255 / (white - black))
    low, high = usual.astype(float).tolist()
    # Bytes in another type keep their meaning, so that the same pictures as bytes score alike.
    if (
        low == high
        or high - low > NARROW_RANGE_RATIO * (white - black)
        or np.allclose(as_bytes, as_bytes.round(), 0, 1e-3)
    ):
        return black, white
    return low - (high - low) / 8, high + (high - low) / 8


def fill_nodata(pixels: Pixels) -> Pixels:
    """Replaces sentinels, such as -9999 in a height map, so that they set no scale.

    Small gaps take the nearest valid value. Larger ones take the lowest, and so stay visible.
    """
    if pixels.dtype.kind not in "fi" or -999 < pixels.min() <= pixels.max() < 999:
        return pixels
    if not (result := [one for one in sentinels.find_sentinels(pixels.ravel()) if abs(one) >= 999]):
        return pixels
    from scipy import ndimage  # Slow to import.

    if (nodata_mask := np.isin(pixels, result).any(-1)).all():
        return pixels
    distances, nearest = ndimage.distance_transform_edt(nodata_mask, return_indices=True)
    is_near = (distances <= MAX_FILL_DISTANCE)[..., None]
    return np.where(is_near, pixels[tuple(nearest)], pixels[~nodata_mask].min())


def scale_to_bytes(pixels: Pixels, levels: Levels) -> Pixels:
    black, white = levels
    return (
        pixels
        if levels == (0, 255)
        else (pixels.astype(np.float32) - black) * (255 / (white - black))
    )


def resize(pixels: Pixels, height: int, width: int) -> Pixels:
    """Bicubic and antialiased. The aspect ratio is not kept, so that nothing is cropped away.

    The result is in bytes where that is exact, and otherwise in float32.
    """
    if pixels.shape[:2] == (height, width):
        return pixels.astype(np.uint8 if pixels.dtype == np.uint8 else np.float32)
    # Bytes take Pillow's fast path when shrinking; enlarging is cheap, and exact in floats.
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3 and pixels.shape[0] > height:
        planes: Any = [pixels]
    else:
        planes = (plane.astype(np.float32) for plane in np.moveaxis(pixels, -1, 0))
    size, bicubic = (width, height), Image.Resampling.BICUBIC
    resized = [np.asarray(Image.fromarray(plane).resize(size, bicubic)) for plane in planes]
    return np.dstack(resized)


def make_thumbnail(pixels: Pixels, side: int) -> Pixels:
    """Bytes stay bytes, which is several times quicker."""
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        return resize(pixels, side, side)
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    return np.atleast_3d(np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)))


def convert_channels(
    pixels: Shaped[np.ndarray, "*size given"], channels: int
) -> Shaped[np.ndarray, "*size channels"]:
    """Repeats grey to colour, or averages colour to grey."""
    if pixels.shape[-1] == channels:
        return pixels
    grey = pixels if pixels.shape[-1] == 1 else pixels.mean(-1, keepdims=True, dtype=np.float32)
    return np.repeat(grey, channels, -1)


class ImageSource(Source):
    """Files, arrays, encoded bytes or Pillow's images. Files are known relative to any `root`."""

    kind = noun = "images"

    def __init__(self, items: Any, name: str = "the images", root: Path | None = None) -> None:
        self.items, self.name, self.root = items, name, root
        self.of_files = isinstance(items[0], ImageFile)
        self._sizes: dict[int, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Pixels:
        with self.open_image(index) as pixels:
            return pixels

    @contextlib.contextmanager
    def open_image(self, index: int) -> Iterator[Pixels]:
        """Yields the unscaled pixels, or a black pixel for a tolerated failure."""
        item = self.items[index]
        name = item if self.of_files else f"{self.name}, number {index + 1}"
        with contextlib.ExitStack() as held:
            try:
                encoded = isinstance(item, ImageFile | bytes | bytearray | Image.Image)
                pixels = (
                    held.enter_context(decoding.open_image(item, name))
                    if encoded
                    else np.asarray(item)
                )
                if pixels.ndim not in (2, 3) or not pixels.size:
                    raise self.build_shape_error(index, pixels)
                if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
                    raise InputError(f"{name}: has pixels that are not finite")
            except InputError as error:
                if self.failures is None:
                    raise
                self.failures[index] = str(error).removeprefix(f"{name}: ")
                pixels = np.zeros((1, 1, 1), np.uint8)
            if encoded:
                self._sizes[index] = pixels.shape[:2]
            yield np.atleast_3d(pixels)

    def build_shape_error(self, index: int, pixels: np.ndarray) -> InputError:
        return InputError(
            f"{self.name}, number {index + 1}: has shape {pixels.shape}, where an image is "
            "(height, width) or (height, width, 1 or 3 channels)"
        )

    def get_size(self, index: int) -> tuple[int, int]:
        return self._sizes.get(index) or self[index].shape[:2]

    def take(self, indices: Indices) -> "ImageSource":
        if isinstance(self.items, np.ndarray):
            taken = ImageSource(self.items[indices], self.name)
            _release_pages(self.items)
            return taken
        return ImageSource(
            LazySequence(len(indices), lambda i: self.items[indices[i]]), self.name, self.root
        )

    def compute_checksum(self) -> int:
        def read_item(index: int) -> Any:
            if index % RELEASE_PERIOD == 0:
                _release_pages(self.items)
            return self.items[index].path.read_bytes() if self.of_files else self.items[index]

        return compute_checksum(map(read_item, range(len(self))))

    def tolerate_failures(self) -> None:
        self.failures = {} if self.of_files else None

    def get_ids(self, indices: Int[np.ndarray, " n"]) -> Any:
        if not self.of_files:
            return super().get_ids(indices)
        files = (self.items[index] for index in indices)
        return [
            format_path(Path(str(file)).relative_to(self.root))
            if self.root
            else format_path(Path(str(file)))
            for file in files
        ]

    def get_groups(self, name: str) -> Any:
        if not self.of_files or name.lower() not in ("subfolder", "folder"):
            raise InputError(f'{self.name}: groups must be a list, or "subfolder" for image files')
        directories = [self.items[index].path.parent for index in range(len(self))]
        return [
            None if directory == Path(self.name) else str(directory) for directory in directories
        ]

    def get_classes(self, column: str = "") -> Shaped[np.ndarray, " n"] | None:
        """Returns the subfolders, if every image is in one."""
        self._reject_column(column)
        if not self.root or not Path(self.name).is_dir():
            return None
        directories = [
            self.items[i].path.relative_to(self.name).parts[:-1] for i in range(len(self))
        ]
        return np.array([parts[0] for parts in directories]) if all(directories) else None

    def get_anomaly_labels(self, column: str = "") -> Bool[np.ndarray, " n"] | None:
        """Labels every subdirectory but `NORMAL_DIRECTORIES` as anomalous."""
        if (directories := self.get_classes(column)) is None:
            return None
        good = np.isin(np.char.lower(directories), NORMAL_DIRECTORIES)
        return ~good if good.any() and not good.all() else None


def _release_pages(items: Any) -> None:
    """Lets the system drop what has been read of a read-only `.npy` file that is mapped."""
    while isinstance(items, np.ndarray) and not items.flags.writeable:
        items = items.base
    if isinstance(items, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        items.madvise(mmap.MADV_DONTNEED)


@dataclasses.dataclass(frozen=True)
class LazySequence:
    """Items that are loaded when indexed, so that a few shots of a large set cost a few reads."""

    count: int
    load: Callable[[int], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.load(index)
