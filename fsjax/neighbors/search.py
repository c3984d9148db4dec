"""Euclidean nearest-neighbour search."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fsjax.kernels.top_k import gather_columns
from fsjax.kernels.vector_search import compute_inner_products, find_nearest_indices

ReferenceMask = Bool[Array, "references batch"]


def build_holdout_mask(
    reference_group_ids: Int[Any, " references"], group_ids: Int[Array, " batch"], margin: Any
) -> ReferenceMask:
    """Returns which references are in a group more than `margin` from each query's."""
    return jnp.abs(reference_group_ids[:, None] - group_ids[None]) > margin


def mask_invalid_references(
    memory: dict[str, Any], reference_mask: ReferenceMask | None, batch_size: int
) -> ReferenceMask:
    """Also excludes the memory's padding. With None, a query may use any other reference."""
    valid = jnp.broadcast_to(memory["valid"][:, None], (len(memory["valid"]), batch_size))
    return valid if reference_mask is None else valid & reference_mask


def compute_similarities(
    queries: Float[Array, "batch dim"],
    references: Float[Array, "references dim"],
    reference_mask: ReferenceMask | Bool[Array, ""],
) -> Float[Array, "references batch"]:
    """Computes `|q|^2 - |q - r|^2`, which is higher for a nearer reference.

    Args:
        queries: The vectors `q`.
        references: The vectors `r`.
        reference_mask: Which references each query may use. The others get `-inf`.
    """
    products = compute_inner_products(references, queries)
    return jnp.where(reference_mask, 2 * products - jnp.sum(references**2, 1)[:, None], -jnp.inf)


def find_neighbors(
    queries: Float[Array, "batch dim"],
    references: Float[Array, "references dim"],
    similarities: Float[Array, "references batch"],
    k: int,
) -> tuple[Int[Array, "batch k"], Bool[Array, "batch k"]]:
    """Finds at most `k` nearest references, given the result of `compute_similarities`.

    Returns:
        Their indices, nearest first, and whether the query may use each.
    """
    indices = find_nearest_indices(queries, references, similarities, min(k, len(references)))
    return indices, -jnp.inf < gather_columns(similarities, indices)
