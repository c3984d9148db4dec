"""The report's pictures of an image and its defects, as data URIs."""

import math

import matplotlib
import numpy as np
from jaxtyping import Bool, Float
from PIL import Image
from scipy import ndimage

from fsjax.io import images
from fsjax.io.images import Pixels
from fsjax.modalities.image.segmentation import Defect
from fsjax.modalities.plots import encode_data_uri

SIDE, PAGE_WIDTH = 256, 960
# A picture is at least this thick. A longer strip is cut into pieces, which lie side by side.
MIN_THICKNESS, MAX_STRIP_PIECES, GAP = 96, 8, 4
# Heat at which the overlay is brightest. It is the same for every image.
MAX_DISPLAYED_HEAT = 6.0
MAX_ZOOM_COUNT, ZOOM_SIDE = 3, 192
OUTLINE = (0, 229, 255)


def get_display_size(height: int, width: int) -> list[int]:
    scale = max(SIDE / max(height, width), MIN_THICKNESS / min(height, width))
    scale = min(scale, MAX_STRIP_PIECES * PAGE_WIDTH / max(height, width))
    return [max(1, round(side * scale)) for side in (height, width)]


def render_comparison(
    displayed: Pixels, heat: Float[np.ndarray, "height width"], nearest: Pixels
) -> dict[str, str]:
    """Returns the image, its heat map and the nearest normal image, by their captions."""
    (height, width), displayed = displayed.shape[:2], images.convert_channels(displayed, 3)
    colors = _apply_colormap(images.resize(heat[..., None], height, width)[..., 0])
    pictures = {
        "Image": displayed,
        "Heat map": 0.3 * displayed.mean(2, keepdims=True) + 0.8 * colors,
        "Nearest normal": images.resize(nearest, height, width),
    }
    return {caption: _to_data_uri(_wrap_strip(picture)) for caption, picture in pictures.items()}


def get_crop_slices(defect: Defect, height: int, width: int) -> tuple[slice, slice]:
    """Returns a square around the defect with a margin, clipped to the image."""
    side = int(1.6 * max(defect.right - defect.left, defect.bottom - defect.top, 32))

    def span(low: int, high: int, length: int) -> slice:
        start = max(0, min((low + high - side) // 2, length - side))
        return slice(start, min(start + side, length))

    return span(defect.top, defect.bottom, height), span(defect.left, defect.right, width)


def get_zoom_size(height: int, width: int) -> list[int]:
    return [max(1, side * ZOOM_SIDE // max(height, width)) for side in (height, width)]


def render_zoom(crop: Pixels, mask: Bool[np.ndarray, "rows columns"]) -> str:
    inside = images.resize(mask[..., None].astype(np.float32), *crop.shape[:2])[..., 0] > 0.5
    edge = ndimage.binary_dilation(inside, iterations=2) & ~inside
    return _to_data_uri(np.where(edge[..., None], OUTLINE, images.convert_channels(crop, 3)))


def render_color_scale() -> dict[str, object]:
    return {
        "uri": _to_data_uri(
            _apply_colormap(np.tile(np.linspace(0, MAX_DISPLAYED_HEAT, 360), (12, 1)))
        ),
        "top": MAX_DISPLAYED_HEAT,
    }


def _apply_colormap(heat: Float[np.ndarray, "height width"]) -> Pixels:
    return (
        255
        * matplotlib.colormaps["inferno"](heat.clip(0, MAX_DISPLAYED_HEAT) / MAX_DISPLAYED_HEAT)[
            ..., :3
        ]
    )


def _wrap_strip(picture: Pixels) -> Pixels:
    along = int(picture.shape[1] > picture.shape[0])
    if (count := math.ceil(picture.shape[along] / (PAGE_WIDTH if along else 2 * SIDE))) == 1:
        return picture
    margins = [(0, 0)] * 3
    margins[along], margins[1 - along] = (0, -picture.shape[along] % count), (0, GAP)
    pieces = np.split(np.pad(picture, margins, constant_values=255), count, along)
    return np.concatenate(pieces, 1 - along)


def _to_data_uri(picture: Pixels) -> str:
    return encode_data_uri(Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save, "jpeg")
