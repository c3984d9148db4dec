"""Which part of an image is looked at, and which way up. Maps go back by the same way."""

import os
from pathlib import Path
from typing import Any, Final, Self

import numpy as np
from jaxtyping import Bool, Float
from msgspec import field
from PIL import Image

from fsjax.errors import InputError
from fsjax.io import images
from fsjax.io.images import Pixels
from fsjax.serialization.schema import Stored

# What stands in for all that is outside the region.
MASKED_PIXEL_VALUE: Final = 127
# Sides that differ by less than this factor do not show which way up an image is.
MIN_ORIENTED_ASPECT: Final = 1.1
ASPECT_TOLERANCE = 0.02

Mask = Bool[np.ndarray, "rows columns"]


class Framing(Stored):
    # The region's box as shares of the image: top, bottom, left and right. Then its shape there.
    box: tuple[float, float, float, float] = field(name="box", default=(0.0, 1.0, 0.0, 1.0))
    region: Any = field(name="region", default=None)
    # Height over width of the normal images, if one that lies the other way is to be rotated.
    aspect: float = field(name="aspect", default=1.0)

    @classmethod
    def fit(cls, size: tuple[int, int], region: Any, rotates: bool) -> Self:
        """`region` is an image or its path, in which all that is not dark is to be inspected."""
        aspect = size[0] / size[1] if rotates else 1.0
        if region is None:
            return cls(aspect=aspect)
        mask = _load_region_mask(region)
        if abs(np.log(mask.shape[0] * size[1] / (mask.shape[1] * size[0]))) > ASPECT_TOLERANCE:
            raise InputError(
                f"region is {mask.shape[1]}x{mask.shape[0]} pixels, which is not the shape of the "
                f"images, {size[1]}x{size[0]}"
            )
        (top, bottom), (left, right) = (
            np.flatnonzero(mask.any(a))[[0, -1]] + [0, 1] for a in (1, 0)
        )
        box = np.array([top, bottom, left, right]) / np.repeat(mask.shape, 2)
        inside = mask[top:bottom, left:right]
        return cls(tuple(box.tolist()), None if inside.all() else inside, aspect)

    def get_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the size of the box, in an upright image of this size."""
        rows, columns = self._get_slices(height, width)
        return int(rows.stop - rows.start), int(columns.stop - columns.start)

    def get_frame_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the size of an image whose box has this one."""
        top, bottom, left, right = self.box
        return round(height / (bottom - top)), round(width / (right - left))

    def crop(self, pixels: Pixels) -> Pixels:
        pixels = np.rot90(pixels) if self._is_rotated(*pixels.shape[:2]) else pixels
        return pixels[self._get_slices(*pixels.shape[:2])]

    def mask_outside(self, cropped: Any) -> Any:
        """Fills what is outside the region with grey, as a network sees far around a patch."""
        if self.region is None:
            return cropped
        inside = self._resize_mask(*cropped.shape[-3:-1])[..., None].astype(cropped.dtype)
        # Not `where`, which OpenVINO folds wrongly if its condition is constant.
        return cropped * inside + MASKED_PIXEL_VALUE * (1 - inside)

    def place_heatmap(
        self, grid: Float[np.ndarray, "rows columns"], height: int, width: int
    ) -> Float[np.ndarray, "height width"]:
        """Resizes a map of the box into an image of this size, with 0 outside the region."""
        across = self._is_rotated(height, width)
        full = np.zeros((width, height) if across else (height, width), np.float32)
        box = full[self._get_slices(*full.shape)]
        box[:] = np.asarray(
            Image.fromarray(grid).resize(box.shape[::-1], Image.Resampling.BILINEAR)
        )
        if self.region is not None:
            box *= self._resize_mask(*box.shape)
        return np.rot90(full, -1) if across else full

    def locate_pixel(self, down: float, along: float, height: int, width: int) -> tuple[int, int]:
        """Returns the pixel, as x and y, at these shares of the box."""
        top, bottom, left, right = self.box
        down, along = top + down * (bottom - top), left + along * (right - left)
        down, along = (along, 1 - down) if self._is_rotated(height, width) else (down, along)
        return int(along * width), int(down * height)

    def _is_rotated(self, height: int, width: int) -> bool:
        return np.log(self.aspect) * np.log(height / width) < -(np.log(MIN_ORIENTED_ASPECT) ** 2)

    def _get_slices(self, height: int, width: int) -> tuple[slice, slice]:
        top, bottom, left, right = np.rint(np.repeat([height, width], 2) * self.box).astype(int)
        top, left = min(top, height - 1), min(left, width - 1)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

    def _resize_mask(self, height: int, width: int) -> Mask:
        mask = Image.fromarray(self.region).resize((width, height), Image.Resampling.NEAREST)
        return np.asarray(mask)


def _load_region_mask(region: Any) -> Mask:
    of_file = isinstance(region, str | os.PathLike)
    pixels = images.decode(Path(region).expanduser()) if of_file else np.asarray(region)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        raise InputError("region must be an image, or the path of one")
    brightness = np.atleast_3d(pixels)[..., :3].max(2)
    if not brightness.max(initial=0) > 0:
        raise InputError(
            f"region {region if of_file else 'array'}: is all black, so selects nothing"
        )
    return brightness > brightness.max() / 2
