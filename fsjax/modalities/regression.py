"""Linear regression that a few faulty rows do not move."""

import numpy as np
from jaxtyping import Float, Int

REWEIGHTING_STEPS = 12
# A row's weight has fallen to a quarter at this multiple of the median squared residual.
OUTLIER_RATIO = 40


def regress_robustly(
    terms: Float[np.ndarray, "rows terms"], levels: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, " predictors"]:
    """Regresses the first of some centred terms on the others, with an intercept for each level."""
    if terms.shape[1] == 1:
        return np.zeros(0)
    spreads = np.array([measure_spread(term) or 1 for term in terms.T])
    z = terms / spreads
    weights = prior = 1 / np.maximum(abs(z).max(1) / 2, 1) ** 2
    for _ in range(REWEIGHTING_STEPS):
        totals = np.maximum(np.bincount(levels, weights), 1e-300)
        centered = (
            z - np.transpose([np.bincount(levels, weights * x) / totals for x in z.T])[levels]
        )
        gram = (weights[:, None] * centered).T @ centered
        coefficients = np.linalg.lstsq(gram[1:, 1:], gram[1:, 0], rcond=1e-9)[0]
        squares = prior * (centered[:, 0] - centered[:, 1:] @ coefficients) ** 2
        weights = prior / (1 + squares / (OUTLIER_RATIO * np.median(squares) + 1e-12)) ** 2
    return coefficients * spreads[0] / spreads[1:]


def measure_spread(values: Float[np.ndarray, " rows"]) -> float:
    """Returns a deviation that ignores outliers, unless most values are equal."""
    if not len(values := values[np.isfinite(values)]):
        return 0.0
    low, high = np.quantile(values, [0.16, 0.84])
    return float((high - low) / 2 or np.abs(values - low).mean())
