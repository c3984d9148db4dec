"""Regresses every column on all the others at once, to find those that are nearly determined.

With `P` the inverse covariance matrix, the residuals of column `j` are `z P[:, j] / P[j, j]`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fsjax import backend
from fsjax.engine.devices import get_program
from fsjax.kernels.linear_solve import solve_positive_definite

# Rows and columns are padded to these, or to a power of two, so that tables share their program.
SAMPLE_ROW_COUNT, MIN_PADDED_COLUMNS = 2048, 16
REWEIGHTING_STEPS = 6
# Keeps an exact relation invertible in float32.
RIDGE = 1e-4
# Only columns with at most this residual variance decide which rows are faulty.
MAX_CANDIDATE_VARIANCE = 0.25
# In residual deviations, where a row's weight has fallen to a quarter.
OUTLIER_SCALE = 6.0
MAX_PREDICTORS = 16
# A predictor is dropped if the residual variance then stays within this factor of the least.
MAX_VARIANCE_GROWTH = 1.5


def estimate_covariance(
    z: Float[np.ndarray, "rows columns"], levels: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "columns columns"]:
    """Estimates the covariance within levels, without the rows that break a relation.

    Args:
        z: At most `SAMPLE_ROW_COUNT` rows, in units of each column's robust deviation.
        levels: From 0 to the number of rows, or -1 for a row to leave out.
    """
    row_count, width = z.shape
    padded_width = max(MIN_PADDED_COLUMNS, 1 << (width - 1).bit_length())
    padding = (0, SAMPLE_ROW_COUNT - row_count)
    program = get_program(_estimate_covariance, backend.get_local_devices()[:1], 0)
    covariance = program(
        np.pad(z.astype(np.float32), [padding, (0, padded_width - width)]),
        np.pad(levels.astype(np.int32), padding, constant_values=-1),
    )
    return np.asarray(covariance, float)[0, :width, :width]


def compute_residual_variances(covariance: Float[np.ndarray, "m m"]) -> Float[np.ndarray, " m"]:
    return 1 / np.diag(_invert(covariance))


def select_predictors(covariance: Float[np.ndarray, "m m"], target: int) -> list[int]:
    """Selects a few columns that predict `target` about as well as all, by backward elimination."""
    precision = _invert(covariance)
    strengths = abs(precision[target]) / np.sqrt(np.diag(precision))
    ranked = [int(index) for index in np.argsort(-strengths) if index != target]
    kept = [target, *ranked[:MAX_PREDICTORS]]
    precision = _invert(covariance[np.ix_(kept, kept)])
    limit = MAX_VARIANCE_GROWTH / precision[0, 0] + 4 * RIDGE
    while len(kept) > 1:
        remaining = precision[0, 0] - precision[0, 1:] ** 2 / np.diag(precision)[1:]
        if remaining.max() * limit < 1:
            break
        del kept[int(remaining.argmax()) + 1]
        precision = _invert(covariance[np.ix_(kept, kept)])
    return sorted(kept[1:])


def _invert(covariance: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "m m"]:
    return np.linalg.inv(covariance + RIDGE * np.eye(len(covariance)))


def _estimate_covariance(
    z: Float[Array, "rows columns"], levels: Int[Array, " rows"]
) -> Float[Array, "columns columns"]:
    # Scaling a row down keeps any exact relation, and bounds the influence of a huge value.
    prior = jnp.where(levels >= 0, 1 / jnp.maximum(abs(z).max(1) / 3, 1) ** 2, 0)
    identity, levels = jnp.eye(z.shape[1]), jnp.maximum(levels, 0)

    def reweight(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights = state[0][:, None]
        sums = jax.ops.segment_sum(jnp.hstack([weights, weights * z]), levels, len(z))[levels]
        centered = z - sums[:, 1:] / jnp.maximum(sums[:, :1], 1e-20)
        covariance = (weights * centered).T @ centered / weights.sum()
        precision = solve_positive_definite(covariance + RIDGE * identity, identity)
        diagonal = jnp.diag(precision)
        squares = (centered @ precision) ** 2 / diagonal[None] * prior[:, None]
        largest = jnp.where(diagonal[None] * MAX_CANDIDATE_VARIANCE > 1, squares, 0).max(1)
        return prior / (1 + largest / OUTLIER_SCALE**2) ** 2, covariance

    return jax.lax.fori_loop(0, REWEIGHTING_STEPS, reweight, (prior, identity))[1]
