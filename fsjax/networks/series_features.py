"""A fixed description of each channel of a standardised series."""

from collections.abc import Callable
from typing import Final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

SEGMENTS: Final = 8
QUANTILES: Final = 9
ROUGHNESS_LAGS: Final = (1, 2, 4, 8, 16)
CORRELATION_LAGS: Final = (0, 1, 2, 4)
# Correlations between channels grow as their square, so past this each has only its own.
MAX_CROSSED_CHANNELS: Final = 32


def describe_series(
    x: Float[Array, "batch time channels"],
) -> list[Float[Array, "batch channels _"]]:
    """Outline, distribution, roughness and correlations.

    Only the outline depends on when things happen, and only coarsely, so a repeating signal is
    described alike in any phase.
    """
    x = x.swapaxes(1, 2)
    length = x.shape[-1]
    times, centers = (np.arange(length) + 0.5) / length, (np.arange(SEGMENTS) + 0.5) / SEGMENTS
    bells = np.exp(-2 * ((times[:, None] - centers) * SEGMENTS) ** 2)
    outline = x @ np.float32(bells / bells.sum(0))
    distribution = jnp.moveaxis(jnp.quantile(x, jnp.linspace(0, 1, QUANTILES), axis=-1), 0, -1)
    steps = [jnp.abs(x[..., lag:] - x[..., :-lag]) for lag in ROUGHNESS_LAGS if lag < length]
    roughness = jnp.log(jnp.stack([step.mean(-1) for step in steps], -1) + 0.01)

    # The constants keep the noise of a flat channel from being blown up, and its gradient finite.
    z = (x - x.mean(-1, keepdims=True)) / (jnp.sqrt(x.var(-1, keepdims=True) + 1e-16) + 0.05)
    pairs = "bct,bdt->bcd" if x.shape[1] <= MAX_CROSSED_CHANNELS else "bct,bct->bc"
    correlations = [
        jnp.atleast_3d(jnp.einsum(pairs, z[..., lag:], z[..., : length - lag])) / length
        for lag in CORRELATION_LAGS
        if lag < length
    ]
    return [outline, distribution, roughness, jnp.concatenate(correlations, -1)]


def compute_block_weights(
    x: Float[Array, "batch time channels"], mean: Callable[[Array], Array]
) -> Float[Array, " kinds"]:
    """Weights that give each kind of description a total variance of one, under this `mean`."""
    variances = [mean((block - mean(block)[None]) ** 2).sum() for block in describe_series(x)]
    return jax.lax.rsqrt(jnp.stack(variances) + 1e-4)


def compute_descriptor(
    x: Float[Array, "batch time channels"], weights: Float[Array, " kinds"]
) -> Float[Array, "batch dim"]:
    """Channel after channel."""
    blocks = zip(describe_series(x), weights, strict=True)
    return jnp.concatenate([block * weight for block, weight in blocks], -1).reshape(len(x), -1)
