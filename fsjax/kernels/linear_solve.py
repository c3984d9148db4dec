"""Small positive definite systems, which callers batch with `vmap`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend


def solve_positive_definite(
    matrix: Float[Array, "k k"], right_sides: Float[Array, "k *n"]
) -> Float[Array, "k *n"]:
    """Computes `matrix^-1 right_sides`."""
    if backend.has_accelerator_target():
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), right_sides)
    return _solve_by_elimination(matrix, right_sides)


def _solve_by_elimination(matrix: Array, right_sides: Array) -> Array:
    """Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix.

    ONNX has no factorisation. A batched LAPACK call waits on XLA's thread pool, and deadlocks when
    every CPU device makes it at once.
    """

    def eliminate(row: Array | int, system: Array) -> Array:
        pivot = system[row][None] / system[row, row]
        others = system - system[:, row][:, None] * pivot
        return jnp.where(jnp.arange(len(system))[:, None] == row, pivot, others)

    solved = jax.lax.fori_loop(0, len(matrix), eliminate, jnp.column_stack([matrix, right_sides]))
    return solved[:, len(matrix) :].reshape(right_sides.shape)
