"""The layout inside a CPU's kernels, `(*spatial, batch, channels)`.

With the spatial axes first, shifting a feature map or mixing its rows moves large contiguous
blocks. Kernels take and return `(batch, *spatial, channels)`, and XLA cancels the transpositions
between consecutive ones.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

FeatureMap = Float[Array, "..."]


def to_spatial_first(x: FeatureMap) -> FeatureMap:
    return jnp.moveaxis(x, 0, -2)


def to_batch_first(x: FeatureMap) -> FeatureMap:
    return jnp.moveaxis(x, -2, 0)
