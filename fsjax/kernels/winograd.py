"""Winograd's F(4, 3): four outputs of a 3-tap filter from six products (Lavin and Gray, 2016)."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsjax.kernels.products import matmul

_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def transform_kernel(
    kernel: Float[Array, "3 3 inputs outputs"],
) -> Float[Array, "36 inputs outputs"]:
    return _transform_leading_axes(np.kron(_KERNEL, _KERNEL), kernel).reshape(36, *kernel.shape[2:])


def convolve(
    x: Float[Array, "height width batch inputs"], kernel: Float[Array, "36 inputs outputs"]
) -> Float[Array, "height width batch outputs"]:
    """A 3x3 convolution in 4x4 tiles, with a quarter of the multiplications."""
    height, width, batch, channels = x.shape
    (rows_in, rows_out), (columns_in, columns_out) = (
        _build_axis_transforms(height),
        _build_axis_transforms(width),
    )
    if height * width <= 64:  # Small enough to transform both axes in one product.
        both_in = np.einsum("ath,bsw->abtshw", rows_in, columns_in).reshape(-1, height * width)
        both_out = np.einsum("hat,wbs->hwabts", rows_out, columns_out).reshape(height * width, -1)
        tiles = matmul(_transform_leading_axes(both_in, x).reshape(36, -1, channels), kernel)
        return _transform_leading_axes(both_out, tiles).reshape(height, width, batch, -1)
    row_tiles, column_tiles = rows_in.shape[1], columns_in.shape[1]
    x = _transform_leading_axes(rows_in.reshape(-1, height), x).reshape(6 * row_tiles, width, -1)
    x = _transform_second_axis(columns_in.reshape(-1, width), x).reshape(6, row_tiles, 6, -1)
    x = matmul(x.swapaxes(1, 2).reshape(36, -1, channels), kernel)
    x = x.reshape(6, 6, row_tiles, -1).swapaxes(1, 2).reshape(6 * row_tiles, 6 * column_tiles, -1)
    x = _transform_second_axis(columns_out.reshape(width, -1), x)
    return _transform_leading_axes(rows_out.reshape(height, -1), x).reshape(
        height, width, batch, -1
    )


@functools.cache
def _build_axis_transforms(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input and output transforms of a whole axis, with tiling and padding built in."""
    tiles = -(-length // 4)
    inputs, outputs = np.zeros((6, tiles, 4 * tiles + 2)), np.zeros((4 * tiles, 6, tiles))
    for tile in range(tiles):
        inputs[:, tile, 4 * tile : 4 * tile + 6] = _INPUT
        outputs[4 * tile : 4 * tile + 4, :, tile] = _OUTPUT
    return inputs[..., 1 : length + 1], outputs[:length]


def _transform_leading_axes(matrix: np.ndarray, x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Applies `matrix` to the leading axes of `x`."""
    return matmul(jnp.asarray(matrix, x.dtype), x.reshape(matrix.shape[1], -1))


def _transform_second_axis(matrix: np.ndarray, x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Applies `matrix` to the second axis. Broadcasting it spares XLA a transposition."""
    return matmul(jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (len(x), *matrix.shape)), x)
