"""The nearest references of each query vector."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fsjax import backend
from fsjax.kernels.products import matmul
from fsjax.kernels.top_k import find_top_k_indices, gather_columns, propose_candidates

# GPUs have TF32 tensor cores from Ampere on.
MIN_TF32_CAPABILITY = 8.0
TF32_MANTISSA_BITS = 10


def compute_inner_products(
    references: Float[Array, "references dim"], queries: Float[Array, "batch dim"]
) -> Float[Array, "references batch"]:
    """Computes `r.q` to about 21 bits, on tensor cores if a GPU has them.

    A single TF32 pass has 11 bits, which cannot separate neighbours in a dense table with few
    columns. So each operand is split into a high and a low part, and one product sums three terms.
    """
    if backend.get_target() != "gpu" or backend.get_compute_capability() < MIN_TF32_CAPABILITY:
        return matmul(references, queries.T)
    (r_high, r_low), (q_high, q_low) = _split_mantissa(references), _split_mantissa(queries)
    left, right = jnp.hstack([r_high, r_high, r_low]), jnp.hstack([q_high, q_low, q_high])
    return jnp.matmul(left, right.T, precision="tensorfloat32")


def find_nearest_indices(
    queries: Float[Array, "batch dim"],
    references: Float[Array, "references dim"],
    similarities: Float[Array, "references batch"],
    k: int,
) -> Int[Array, "batch k"]:
    """Returns the `k` nearest references of each query, nearest first.

    On an accelerator, `similarities` propose candidates and exact float32 differences rank them.
    A reference with a similarity of `-inf` comes last.
    """
    if not backend.has_accelerator_target():
        return find_top_k_indices(similarities, k)
    if (candidates := propose_candidates(similarities, k)) is None:
        candidates = jnp.sort(find_top_k_indices(similarities, min(2 * k, len(references))), 1)
    squared = jnp.sum((references[candidates] - queries[:, None]) ** 2, 2)
    exact = jnp.where(gather_columns(similarities, candidates) > -jnp.inf, -squared, -jnp.inf)
    return jnp.take_along_axis(candidates, jax.lax.top_k(exact, k)[1], 1)


def _split_mantissa(x: Array) -> tuple[Array, Array]:
    """Returns two arrays that TF32 holds exactly, and whose sum is `x` to 22 bits."""
    high = jax.lax.reduce_precision(x, 8, TF32_MANTISSA_BITS)
    return high, jax.lax.reduce_precision(x - high, 8, TF32_MANTISSA_BITS)
