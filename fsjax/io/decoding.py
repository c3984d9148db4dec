"""Image files to upright arrays of one or three channels, at the depth that they were saved with.

Pillow decodes samples of 8 bits. Deeper colour needs tifffile, or the `codecs` extra.
"""

import contextlib
import io
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import Shaped
from PIL import Image, ImageOps

from fsjax.errors import InputError, import_extra, report_read_errors

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "HEIF")
# Those that may hold several pages or frames.
MULTI_PAGE_SUFFIXES = (".tif", ".tiff", ".gif", ".webp", ".apng")
SUFFIXES = (
    *MULTI_PAGE_SUFFIXES,
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".pgm",
    ".ppm",
    ".pnm",
    ".avif",
    ".heic",
    ".heif",
)
# What tifffile decodes without imagecodecs: none, Deflate (twice), PackBits and LZMA.
PLAIN_TIFF_COMPRESSIONS = (1, 8, 32946, 32773, 34925)
MAX_PIXELS = 100_000_000
# Only one image larger than this is in memory at a time.
LARGE_IMAGE_PIXELS = 25_000_000
# For each EXIF orientation but the first: whether to transpose, and the axes to flip after that.
ORIENTATIONS = {2: (0, 1), 3: (0, 0, 1), 4: (0, 0), 5: (1,), 6: (1, 1), 7: (1, 0, 1), 8: (1, 0)}

Pixels = Shaped[np.ndarray, "height width channels"]
_large_image_lock = threading.RLock()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS covers it.


class ImageFile(NamedTuple):
    path: Path
    page: int | None = None  # From 0, if it has several.

    def __str__(self) -> str:
        return str(self.path) if self.page is None else f"{self.path}#{self.page + 1}"


def list_pages(paths: list[Path]) -> list[ImageFile]:
    return [ImageFile(path, page) for path in paths for page in _list_page_indices(path)]


@contextlib.contextmanager
def open_image(item: ImageFile | bytes | Image.Image, name: object) -> Iterator[Pixels]:
    with contextlib.ExitStack() as held:

        def check_size(height: int, width: int) -> None:
            if height * width > MAX_PIXELS:
                raise InputError(f"{name}: has more than the limit of {MAX_PIXELS:,} pixels")
            if height * width > LARGE_IMAGE_PIXELS:
                held.enter_context(_large_image_lock)

        with report_read_errors(name):
            if isinstance(item, Image.Image):
                pixels = _convert_pillow_image(ImageOps.exif_transpose(item))
            elif isinstance(item, ImageFile):
                with item.path.open("rb") as file:
                    pixels = _decode_file(file, item.page, check_size)
            else:
                pixels = _decode_file(io.BytesIO(item), None, check_size)
        yield pixels


def _decode_file(file: IO[bytes], page: int | None, check_size: Any) -> Pixels:
    start = file.read(32)
    file.seek(0)
    if start[:2] in (b"II", b"MM"):
        import tifffile

        with tifffile.TiffFile(file) as tiff:
            _require_page_index(page, len(_list_full_size_pages(tiff)))
            sheet = tiff.pages[page := _list_full_size_pages(tiff)[page or 0]].aspage()
            check_size(sheet.imagelength, sheet.imagewidth)
            if sheet.dtype not in (np.uint8, bool):
                if sheet.compression not in PLAIN_TIFF_COMPRESSIONS or sheet.predictor == 3:
                    import_extra("imagecodecs", "codecs")
                pixels = sheet.asarray()
                pixels = np.moveaxis(pixels, 0, -1) if sheet.axes == "SYX" else pixels
                pixels = ~pixels if sheet.photometric == 0 and pixels.dtype.kind == "u" else pixels
                return _apply_orientation(pixels, sheet.tags.valueof("Orientation", 1))
    if start[4:8] == b"ftyp" and not start[8:].startswith(b"avi"):
        import_extra("pillow_heif", "heif").register_heif_opener()
    with _open_with_pillow(file) as image:
        check_size(image.height, image.width)
        if image.format in ("PNG", "GIF", "WEBP"):
            _require_page_index(page, getattr(image, "n_frames", 1))
        image.seek(page or image.tell())
        if image.format == "PNG" and start[24] == 16 and start[25] != 0:  # Pillow reads grey.
            imagecodecs = import_extra("imagecodecs", "codecs")
            orientation = image.getexif().get(0x0112, 1) if "exif" in image.info else 1
            file.seek(0)
            return _apply_orientation(imagecodecs.png_decode(file.read()), orientation)
        ImageOps.exif_transpose(image, in_place=True)
        return _convert_pillow_image(image)


def _open_with_pillow(file: Any) -> Image.Image:
    Image.preinit()
    known = [name for name in FORMATS if name != "HEIF" or name in Image.OPEN]
    try:
        return Image.open(file, formats=known)
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image in any of {', '.join(FORMATS)}") from None


def _convert_pillow_image(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):  # Pillow's conversions would clip 16 bits to white.
        pixels = np.atleast_3d(np.asarray(image))
        return pixels.astype(np.uint16) if 0 <= pixels.min() <= pixels.max() < 65536 else pixels
    if image.has_transparency_data:  # As a viewer shows it: hidden pixels can hold anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB", "F"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return np.atleast_3d(np.asarray(image))


def _apply_orientation(pixels: np.ndarray, orientation: int) -> Pixels:
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] in (2, 4):  # What is transparent takes the brightest value.
        color, hidden = pixels[..., :-1], pixels[..., -1:] == 0
        pixels = np.where(hidden, color.max(), color) if not hidden.all() else color
    transposed, *flipped = ORIENTATIONS.get(int(orientation), (0,))
    return np.flip(pixels.swapaxes(0, 1) if transposed else pixels, tuple(flipped))


def _list_full_size_pages(tiff: Any) -> list[int]:
    """Returns the indices of the pages that are not thumbnails."""
    return [index for index, page in enumerate(tiff.pages) if not page.is_reduced] or [0]


def _require_page_index(page: int | None, count: int) -> None:
    if page is None and count > 1:
        raise ValueError(
            f"it has {count} pages or frames, so must be a file ending in "
            + ", ".join(MULTI_PAGE_SUFFIXES)
        )


def _list_page_indices(path: Path) -> list[int | None]:
    count = 1
    with contextlib.suppress(Exception):  # A damaged file is reported when it is decoded.
        if path.suffix.lower() in MULTI_PAGE_SUFFIXES[:2]:
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                count = len(_list_full_size_pages(tiff))
        elif path.suffix.lower() in MULTI_PAGE_SUFFIXES:
            with _open_with_pillow(path) as image:
                count = getattr(image, "n_frames", 1)
    return list(range(count)) if count > 1 else [None]
