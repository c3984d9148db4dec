"""Channels that follow a set-point, a mode or other channels, and are judged by their residuals."""

from typing import Self

import numpy as np
from jaxtyping import Float
from msgspec import field

from fsjax.modalities.log.cycles import Values
from fsjax.modalities.regression import regress_robustly
from fsjax.serialization.schema import Stored

SAMPLE_ROW_COUNT = 4096
# A residual's scale is at least this share of its channel's.
MIN_RESIDUAL_SCALE = 0.01
# A channel that changes in at most this share of rows is a setting, which an operator may choose.
MAX_SETTING_CHANGE_SHARE = 0.1
# So a setting that others follow counts with this weight, unless it is a switch.
SETTING_WEIGHT = 0.25
# Measurements may also fail together, so one that follows others keeps its own value beside its
# residual, which has this weight in a sum of unit variance.
RESIDUAL_WEIGHT = 0.5

# For each channel that follows others, its index and then theirs.
Dependencies = list[list[int]]


class Coupling(Stored):
    """The affine map from standardised channels to standardised residuals."""

    matrix: Float[np.ndarray, "channels channels"] = field(name="matrix")
    offsets: Float[np.ndarray, " channels"] = field(name="offsets")

    @classmethod
    def fit(cls, z: Values, dependencies: Dependencies) -> Self:
        """`z` is standardised normal data in time order."""
        matrix, offsets = np.eye(z.shape[1], dtype=np.float32), np.zeros(z.shape[1], np.float32)
        sample, settings = z[:: len(z) // SAMPLE_ROW_COUNT + 1], detect_settings(z)
        for target, *drivers in dependencies:
            terms = sample[:, [target, *drivers]].astype(float)
            if len(terms := terms[np.isfinite(terms).all(1)]) <= 10 * len(drivers):
                continue
            weights = np.r_[1, -regress_robustly(terms, np.zeros(len(terms), int))]
            residuals = terms @ weights
            scale = max(
                residuals.clip(*np.quantile(residuals, [0.005, 0.995])).std(), MIN_RESIDUAL_SCALE
            )
            matrix[[target, *drivers], target] = weights / scale
            offsets[target] = np.median(residuals) / scale
            if not settings[drivers].all():
                matrix[:, target] *= RESIDUAL_WEIGHT
                offsets[target] *= RESIDUAL_WEIGHT
                matrix[target, target] += (1 - RESIDUAL_WEIGHT**2) ** 0.5
            for driver in (one for one in drivers if settings[one]):
                matrix[driver, driver] = SETTING_WEIGHT if len(np.unique(z[:, driver])) > 2 else 1
        return cls(matrix, offsets)

    def __call__(self, z: Values) -> Values:
        """A residual is missing where any of its channels is."""
        is_missing = np.isnan(z)
        residuals = np.where(is_missing, 0, z) @ self.matrix - self.offsets
        if is_missing.any():
            residuals[is_missing @ (self.matrix != 0)] = np.nan
        return residuals


def detect_settings(z: Values) -> np.ndarray:
    return (abs(np.diff(z, axis=0)) > 0).sum(0) <= MAX_SETTING_CHANGE_SHARE * len(z)
