"""The sizes of the backbones' grids, which a recipe needs before any network does."""

import math
from typing import Final

# The patch size and the width of DINOv2-S.
PATCH: Final = 14
WIDTH: Final = 384
STRIDE: Final = 16  # The stride of the third stage of ResNet-18.
# The statistics of a cell: the mean red, green and blue, and the root-mean-square Laplacian.
STATISTIC_COUNT: Final = 4


def compute_grid_shape(height: int, width: int, side: int, cell: int) -> tuple[int, int]:
    """The rows and columns of cells that cover about `side` squared pixels in this shape."""
    cells = side**2 / cell**2
    short = max(round(math.sqrt(cells * min(height, width) / max(height, width))), 2)
    long = max(round(min(short * max(height, width) / min(height, width), 1.2 * cells / short)), 2)
    return (short, long) if height < width else (long, short)
