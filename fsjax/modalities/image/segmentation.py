"""From the heat map of a flagged image to its defects."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# Heat is 1 at the hottest spot of a held-out normal image. A defect has a peak above that.
MIN_PEAK_VALUE = 1.0
# Its outline follows this share of its peak, and never a heat below the least.
CONTOUR_PEAK_RATIO, MIN_CONTOUR_VALUE = 0.4, 0.4


class Defect(NamedTuple):
    """In the image's own pixels. Right and bottom are just outside it, as in a slice."""

    left: int
    top: int
    right: int
    bottom: int
    area: int
    peak: float  # Its greatest heat.


def segment_defects(
    heat: Float[np.ndarray, "height width"],
) -> tuple[list[Defect], Bool[np.ndarray, "height width"]]:
    """Returns at least one defect, the highest peak first, and the mask of all."""
    from scipy import ndimage  # Slow to import.

    highest, connectivity = heat.max(), np.ones((3, 3))
    result, mask = [], np.zeros(heat.shape, bool)
    warm = ndimage.label(
        heat >= min(MIN_CONTOUR_VALUE, CONTOUR_PEAK_RATIO * highest), connectivity
    )[0]
    for number, around in enumerate(ndimage.find_objects(warm), 1):
        local = np.where(warm[around] == number, heat[around], -1)
        pieces = ndimage.label(local >= CONTOUR_PEAK_RATIO * max(local.max(), 0), connectivity)[0]
        for piece, box in enumerate(ndimage.find_objects(pieces), 1):
            inside = pieces[box] == piece
            if (peak := local[box][inside].max()) >= min(MIN_PEAK_VALUE, highest):
                mask[around][box] |= inside
                top, left = (
                    outer.start + inner.start for outer, inner in zip(around, box, strict=True)
                )
                bottom, right = top + inside.shape[0], left + inside.shape[1]
                result.append(Defect(left, top, right, bottom, int(inside.sum()), float(peak)))
    return sorted(result, key=lambda defect: -defect.peak), mask
