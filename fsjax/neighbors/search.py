"""Euclidean nearest-neighbour search."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fsjax.kernels.top_k import gather_columns
from fsjax.kernels.vector_search import compute_inner_products, find_nearest_indices
from fsjax.neighbors.references import ReferenceMask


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


def compute_isolation(
    queries: Float[Array, "batch dim"],
    similarities: Float[Array, "references batch"],
    sample_size: int,
    max_sample_count: int,
) -> Float[Array, " batch"]:
    """Computes the mean over the samples of the distance to the nearest reference in each.

    A cluster of anomalies among the references seldom has a member in a small sample. The
    references are in random order, so consecutive slices of them are random samples.

    Args:
        queries: The vectors to score.
        similarities: The result of `compute_similarities`.
        sample_size: The references in one sample.
        max_sample_count: The most samples.
    """
    sample_count = min(max(len(similarities) // sample_size, 1), max_sample_count)
    sampled = similarities[: sample_count * sample_size]
    best = sampled.reshape(sample_count, -1, len(queries)).max(1)
    is_found = best > -jnp.inf
    distances = jnp.sqrt(jnp.maximum(jnp.sum(queries**2, 1)[None] - best, 0))
    found_count = is_found.sum(0, dtype=distances.dtype)
    return jnp.sum(distances, 0, where=is_found) / jnp.maximum(found_count, 1)
