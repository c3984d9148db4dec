"""The highest values in the columns of a long matrix."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

GROUP_SIZE = 16
# Grouping pays off from this many rows for each candidate.
MIN_ROWS_PER_CANDIDATE = 4


def find_top_k_indices(values: Float[Array, "n batch"], k: int) -> Int[Array, "batch k"]:
    """Returns the indices that `top_k` gives for each column, several times faster on long ones."""
    if (candidates := propose_candidates(values, k)) is None:
        return jax.lax.top_k(values.T, k)[1]
    best = jax.lax.top_k(gather_columns(values, candidates), k)[1]
    return jnp.take_along_axis(candidates, best, 1)


def propose_candidates(values: Float[Array, "n batch"], k: int) -> Int[Array, "batch _"] | None:
    """Returns ascending row indices that include each column's top `k`, or None if `n` is small.

    The `k` highest values lie in the `k` groups of rows with the highest maxima.
    """
    if len(values) < MIN_ROWS_PER_CANDIDATE * k * GROUP_SIZE:
        return None
    grouped_count = len(values) // GROUP_SIZE * GROUP_SIZE
    maxima = values[:grouped_count].reshape(-1, GROUP_SIZE, values.shape[1]).max(1)
    groups = jnp.sort(find_top_k_indices(maxima, k), 1)  # So that ties break as in `top_k`.
    members = groups[..., None] * GROUP_SIZE + jnp.arange(GROUP_SIZE)[None, None]
    candidates = members.reshape(len(groups), -1)
    if grouped_count == len(values):  # ONNX cannot reshape an empty array.
        return candidates
    remainder = jnp.tile(jnp.arange(grouped_count, len(values)), (len(groups), 1))
    return jnp.concatenate([candidates, remainder], 1)


def gather_columns(
    values: Float[Array, "n batch"], indices: Int[Array, "batch k"]
) -> Float[Array, "batch k"]:
    return jnp.take_along_axis(values, indices.T, 0, mode="clip").T
