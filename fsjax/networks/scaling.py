"""Standardisation by the statistics of a run's own training set."""

from typing import Final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Scaling = dict[str, Float[Array, " columns"]]

# In a column that never varied, any change counts as at least this many standard deviations.
MIN_CONSTANT_CHANGE = 10.0
# Keeps squares of standardised values finite.
MAX_STANDARDIZED_VALUE: Final = 1e6


def fit_scaling(x: Float[Array, "n *positions columns"], valid: Bool[Array, " n"]) -> Scaling:
    """Per column of a table, or per channel of a series."""
    axes = tuple(range(x.ndim - 1))
    where = jnp.broadcast_to(valid.reshape(-1, *[1] * len(axes)), x.shape)
    lowest = x.min(axes, where=where, initial=jnp.inf)
    constant = lowest == x.max(axes, where=where, initial=-jnp.inf)
    # Had one row in n differed, it would stand sqrt(n) standard deviations out.
    change = jnp.maximum(jnp.sqrt(valid.sum().astype(jnp.float32)), MIN_CONSTANT_CHANGE)
    return {
        "centre": jnp.where(constant, lowest, x.mean(axes, where=where)),
        "deviation": jnp.where(constant, 0.0, x.std(axes, where=where)),
        "change": jnp.full(x.shape[-1], change),
    }


def skip_indicator_columns(scaling: Scaling, x: Float[Array, "n *positions columns"]) -> Scaling:
    """Leaves columns of 0 and 1 as they are, and only shifts other constant ones."""
    indicator = ((x == 0) | (x == 1)).reshape(-1, x.shape[-1]).all(0)
    return scaling | {
        "centre": jnp.where(indicator, 0.0, scaling["centre"]),
        "deviation": jnp.where(indicator | (scaling["deviation"] == 0), 1.0, scaling["deviation"]),
    }


def standardize(
    x: Float[Array, "*batch columns"], scaling: Scaling
) -> Float[Array, "*batch columns"]:
    center, deviation, change = (
        jnp.broadcast_to(scaling[name], x.shape) for name in ("centre", "deviation", "change")
    )
    scaled = (x - center) / jnp.where(deviation > 0, deviation, 1.0)
    # The second term gives an explanation a slope to follow.
    changed = jnp.sign(x - center) * change + jax.nn.soft_sign(x - center)
    return jnp.clip(
        jnp.where(deviation > 0, scaled, changed), -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE
    )
