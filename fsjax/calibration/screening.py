"""Finds outliers among supposedly normal examples, without biasing the threshold on clean data.

An outlier is not used as a reference, but still counts in calibration, with its score lowered to
the highest other score. So no threshold lies among the outliers' own scores, and every false-alarm
rate above the outliers' share holds whether or not they are really anomalies.
"""

import numpy as np
from jaxtyping import Bool, Float

from fsjax.calibration.constants import MAX_OUTLIER_RATE_RATIO, MIN_OUTLIER_RATIO, MIN_SCORE_COUNT

Scores = Float[np.ndarray, " n"]
Mask = Bool[np.ndarray, " n"]


def compute_outlier_ratios(scores: Scores, exponent: float) -> Scores:
    """Divides each score by the fence beyond which it is an outlier.

    The fence extrapolates the step from the median to the 80th percentile on a log scale, since
    scores may have a long tail.

    Args:
        scores: Held-out scores. NaN gives 0.
        exponent: How many such steps above the 80th percentile the fence lies.

    Returns:
        Ratios that exceed 1 for the outliers.
    """
    if len(finite := scores[np.isfinite(scores)]) < MIN_SCORE_COUNT:
        return np.zeros(len(scores))
    floor = min(0, finite.min())
    median, q80, q97 = np.quantile(finite - floor, [0.5, 0.8, 0.97])
    if q80 <= 0.01 * q97:  # Most scores are equal, which gives the others no scale.
        return np.zeros(len(scores))
    step = (1.1 * q80) / (median + 0.1 * q80)
    fence = 1.1 * q80 * max(step**exponent, MIN_OUTLIER_RATIO)
    return np.nan_to_num((scores - floor + 0.1 * q80) / fence)


def select_outliers(ratios: Scores, false_alarm_rate: float, min_share: float = 0.0) -> Mask:
    """Selects the highest ratios above 1, as many as the rate has room for.

    Args:
        ratios: From `compute_outlier_ratios`.
        false_alarm_rate: The rate that must still hold if the outliers are in fact normal.
        min_share: Of the examples, that may be selected at any rate.
    """
    share = max(MAX_OUTLIER_RATE_RATIO * false_alarm_rate, min_share)
    outlier_mask = ratios > 1
    outlier_mask[np.argsort(-ratios, kind="stable")[max(1, int(share * len(ratios) + 1e-6)) :]] = (
        False
    )
    return outlier_mask


def winsorize_scores(scores: Scores, outlier_mask: Mask) -> Float[np.ndarray, " m"]:
    """Returns the finite scores, with the outliers' at most the highest of the others."""
    is_finite = np.isfinite(scores)
    if not (is_inlier := is_finite & ~outlier_mask).any():
        return np.zeros(0, np.float32)
    return np.minimum(scores[is_finite], scores[is_inlier].max()).astype(np.float32)
