"""Pooling and upsampling of `(batch, height, width, channels)`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend
from fsjax.kernels.layout import FeatureMap, to_batch_first, to_spatial_first

ImageMap = Float[Array, "batch height width channels"]


def max_pool_2x2(x: ImageMap) -> FeatureMap:
    """Drops an odd last row or column. Unlike `reduce_window`, it has a gradient that fuses."""
    height, width = x.shape[1] // 2, x.shape[2] // 2
    x = x[:, : 2 * height, : 2 * width]
    for axis in (1, 2):
        x = jnp.maximum(*_split_even_odd(x, axis))
    return x


def max_pool_3x3(x: ImageMap) -> FeatureMap:
    """Pools at stride 2. `x` must have no negative values."""
    if backend.has_accelerator_target():
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    x = to_spatial_first(x)
    x = jnp.pad(x, [(0, x.shape[0] % 2), (0, x.shape[1] % 2), (0, 0), (0, 0)])
    for axis in (0, 1):
        even, odd = _split_even_odd(x, axis)
        shift = [(1, -1, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
        x = jnp.maximum(jnp.maximum(even, odd), jax.lax.pad(odd, jnp.zeros((), x.dtype), shift))
    return to_batch_first(x)


def upsample_2x(x: ImageMap) -> FeatureMap:
    """Repeats each pixel as a 2x2 block."""
    if backend.has_accelerator_target():
        return x.repeat(2, 1).repeat(2, 2)
    batch_size, height, width, channels = x.shape
    pixels = to_spatial_first(x).reshape(height * width, -1)
    rows = jnp.concatenate([pixels, pixels], 1).reshape(height, -1)
    upsampled = jnp.concatenate([rows, rows], 1)
    return to_batch_first(upsampled.reshape(2 * height, 2 * width, batch_size, channels))


def _split_even_odd(x: FeatureMap, axis: int) -> tuple[FeatureMap, ...]:
    """Splits `axis` by a reshape, because strided slices have slow gradients."""
    pairs = x.reshape(*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
    return jnp.unstack(pairs, axis=axis + 1)
