"""Runs a convolutional network on overlapping tiles, so that its memory does not grow."""

import math
from collections.abc import Callable
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from fsjax.networks.layers import Images

# In cells of the network's grid: the longest side of a tile, and what is dropped at an inner edge.
TILE: Final = 56
MARGIN: Final = 3


def apply_tiled(
    module: nn.Module, network: Callable[[Any, Images], Array], images: Images, stride: int
) -> Float[Array, "batch rows columns dim"]:
    """`network(module, tile)` gives a cell for each `stride` pixels."""
    (height, tops, down), (width, lefts, along) = (
        _plan_tiles(n // stride) for n in images.shape[1:3]
    )
    size = (len(images), height * stride, width * stride, images.shape[3])
    if len(tops) * len(lefts) == 1:
        return network(module, images[:, : size[1], : size[2]])

    def tile(module: nn.Module, _: None, corner: Int[Array, " 2"]) -> tuple[None, Array]:
        return None, network(module, jax.lax.dynamic_slice(images, (0, *corner, 0), size))

    corners = stride * jnp.array([(top, left) for top in tops for left in lefts])
    preparing = module.is_mutable_collection("prepared")
    each = nn.scan(tile, variable_broadcast=True, check_constancy_invariants=preparing)
    maps = each(module, None, corners)[1].reshape(
        len(tops), len(lefts), len(images), height, width, -1
    )
    maps = maps.transpose(2, 0, 3, 1, 4, 5).reshape(
        len(images), len(tops) * height, len(lefts) * width, -1
    )
    return maps[:, down][:, :, along]


def _plan_tiles(cells: int) -> tuple[int, list[int], Int[np.ndarray, " cells"]]:
    """Returns the tiles' length and starts, and each cell's index where it is most central."""
    count = max(1, math.ceil((cells - 2 * MARGIN) / (TILE - 2 * MARGIN)))
    length = math.ceil((cells + 2 * MARGIN * (count - 1)) / count)
    starts = np.linspace(0, cells - length, count).round().astype(int)
    inverse_indices = np.abs(np.arange(cells)[:, None] - starts - (length - 1) / 2).argmin(1)
    return (
        length,
        starts.tolist(),
        inverse_indices * length + np.arange(cells) - starts[inverse_indices],
    )
