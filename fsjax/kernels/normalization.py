"""Normalisation of `(batch, *spatial, channels)`, computed in float32."""

from collections.abc import Callable
from typing import Final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend
from fsjax.kernels.bilinear import Bilinear
from fsjax.kernels.layout import FeatureMap, to_batch_first, to_spatial_first
from fsjax.kernels.products import compute_column_means

Channels = Float[Array, " channels"]
# Averages a value of each example over a training batch, without its padding.
BatchMean = Callable[[Float[Array, "batch channels"]], Channels]
EPSILON: Final = 1e-5


def standardize(x: FeatureMap, axis: int, epsilon: float) -> FeatureMap:
    """Returns float32 with zero mean and unit variance along `axis`."""
    centered = x.astype(jnp.float32) - x.mean(axis, jnp.float32, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(axis, keepdims=True) + epsilon)


def normalize_instances(x: Float[Array, "batch time channels"]) -> FeatureMap:
    """Standardises each channel of each series over time."""
    if backend.get_target() == "cpu":
        return to_batch_first(standardize(to_spatial_first(x), 0, EPSILON).astype(x.dtype))
    return standardize(x, 1, EPSILON).astype(x.dtype)


def normalize_batch(
    x: FeatureMap, statistics: tuple[Channels, Channels] | BatchMean
) -> tuple[FeatureMap, tuple[Channels, Channels]]:
    """Standardises each channel.

    Args:
        x: Shape `(batch, *spatial, channels)`.
        statistics: The mean and variance to use, or in training the function that averages them.

    Returns:
        The result in the type of `x`, and the mean and variance that were used.
    """
    batch_size, channels = len(x), x.shape[-1]
    if is_cpu := backend.get_target() == "cpu":
        # XLA vectorises along the last axis, and there may be few channels.
        values = to_spatial_first(x).reshape(-1, batch_size * channels).astype(jnp.float32)
    else:
        values = x.astype(jnp.float32)

    def broadcast(vector: Channels) -> Array:
        if not is_cpu:
            return jnp.expand_dims(vector, range(x.ndim - 1))
        row = jnp.tile(vector, batch_size)
        if not callable(statistics):
            return row[None]
        return _OUTER_PRODUCT(jnp.ones(len(values), row.dtype), row, values.shape)

    def average_positions(values: Array) -> Float[Array, "batch channels"]:
        if is_cpu:
            return compute_column_means(values).reshape(batch_size, channels)
        return values.mean(range(1, x.ndim - 1))

    if callable(statistics):
        mean = statistics(average_positions(values))
        if is_cpu:
            variance = statistics(average_positions((values - broadcast(mean)) ** 2))
        else:  # Both moments come from one pass over the activations.
            variance = jnp.maximum(statistics(average_positions(values**2)) - mean**2, 0)
    else:
        mean, variance = statistics
    y = (values - broadcast(mean)) * broadcast(jax.lax.rsqrt(variance + EPSILON))
    y = to_batch_first(y.reshape(*x.shape[1:-1], batch_size, channels)) if is_cpu else y
    return y.astype(x.dtype), (mean, variance)


def l2_normalize(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scales to unit length. Zero stays zero, with a finite gradient."""
    return (
        x * _compute_inverse_norm(x) if backend.has_accelerator_target() else _normalize_on_cpu(x)
    )


@jax.custom_jvp
def _normalize_on_cpu(x: Array) -> Array:
    return x * _compute_inverse_norm(x)


@_normalize_on_cpu.defjvp
def _differentiate_l2(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    direction = _normalize_on_cpu(x)
    # Summed by a product with ones, because XLA's CPU kernel for this reduction is slow.
    radial = (direction * dx) @ jnp.ones((x.shape[-1],) * 2, x.dtype)
    return direction, (dx - direction * radial) * _compute_inverse_norm(x)


def _compute_inverse_norm(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch 1"]:
    return jax.lax.rsqrt(jnp.maximum(jnp.sum(x**2, -1, keepdims=True), 1e-24))


# It broadcasts a row with a gradient that is a product, which a CPU computes faster than a sum.
_OUTER_PRODUCT = Bilinear(lambda x, y: x[:, None] * y[None], y_gradient=jnp.matmul)
