"""The sizes of the backbones' grids, which a recipe needs before any network does."""

import math

PATCH, WIDTH = 14, 384  # Of DINOv2-S.
STRIDE = 16  # Of ResNet-18's third stage.
# Of the pixels in a cell: the mean red, green and blue, and the root-mean-square Laplacian.
STATISTIC_COUNT = 4


def compute_grid_shape(height: int, width: int, side: int, cell: int) -> tuple[int, int]:
    """The rows and columns of cells that cover about `side` squared pixels in this shape."""
    cells = side**2 / cell**2
    short = max(round(math.sqrt(cells * min(height, width) / max(height, width))), 2)
    long = max(round(min(short * max(height, width) / min(height, width), 1.2 * cells / short)), 2)
    return (short, long) if height < width else (long, short)
