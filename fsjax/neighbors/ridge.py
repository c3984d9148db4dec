"""The ridge distance: a Mahalanobis distance under the shrunk covariance of the neighbours."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fsjax.kernels.linear_solve import solve_positive_definite


def compute_ridge_attributions(
    queries: Float[Array, "*batch dim"],
    neighbors: Float[Array, "k dim"],
    neighbor_mask: Bool[Array, " k"],
    shrinkage: Float[Array, ""] | float,
) -> Float[Array, "*batch dim"]:
    """Splits `min_a |z - N^T a|^2 + lambda |a|^2` among the dimensions.

    The rows of `N` are the centred neighbours, and `z` is the query with the same centre. The
    distance is small along the directions in which the neighbours vary. With one neighbour it is
    the Euclidean distance.

    Args:
        queries: One query, or a batch that shares the neighbours.
        neighbors: The nearest references.
        neighbor_mask: Which of them to use.
        shrinkage: `lambda`, in units of the mean of `|N_i|^2`.

    Returns:
        Each dimension's part of the squared distance.
    """
    center = jnp.mean(neighbors, 0, where=neighbor_mask[:, None])
    centered = jnp.where(neighbor_mask[:, None], neighbors - center[None], 0.0)
    z, gram = queries - jnp.broadcast_to(center, queries.shape), centered @ centered.T
    penalty = shrinkage * jnp.trace(gram) / neighbor_mask.sum(dtype=gram.dtype) + 1e-12
    weights = solve_positive_definite(gram + penalty * jnp.eye(len(gram)), centered @ z.T).T
    squared_residuals = (z - weights @ centered) ** 2
    weight_norm, total = (x.sum(-1, keepdims=True) for x in (weights**2, squared_residuals))
    return squared_residuals * (1 + penalty * weight_norm / jnp.maximum(total, 1e-30))


# For queries that each have their own neighbours.
compute_local_ridge_attributions = jax.vmap(compute_ridge_attributions, (0, 0, 0, None))
