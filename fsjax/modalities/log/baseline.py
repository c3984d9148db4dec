"""What is usual on one machine: each channel's level, scale, cycle and drift."""

from typing import Any, Final, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from msgspec import field, structs

from fsjax.modalities.log.coupling import Coupling, Dependencies
from fsjax.modalities.log.cycles import Cycles, Seconds, Values
from fsjax.modalities.standardizer import Standardizer
from fsjax.serialization.schema import Stored

# Drift is measured by the median of each block of this many rows.
DRIFT_BLOCK_ROWS: Final = 64
# A median has jumped if it is off by this many deviations, or this much more than any normal one.
JUMP_DEVIATIONS, JUMP_MARGIN = 4.0, 0.5
# In a log, a change in a constant channel counts as this many standard deviations.
CONSTANT_CHANGE_DEVIATIONS = 3.0
# But a measurement that never varied is taken to be steady to this fraction of its value.
CONSTANT_RELATIVE_TOLERANCE = 0.02
# A channel has dropped out after more empty rows than this, and this multiple of any normal run.
MAX_MISSING_ROWS: Final = 5
MISSING_MARGIN = 3


class Baseline(Stored):
    standardizer: Standardizer = field(name="standardiser")
    cycles: Cycles | None = field(name="cycles", default=None)
    # The median and the deviation of the blocks' standardised medians, and the size of a jump.
    drift_statistics: Any = field(name="wander", default=None)
    band: Any = field(name="band", default=None)  # The 1st and 99th percentiles, less any cycle.
    coupling: Coupling | None = field(name="coupling", default=None)
    # For each channel, the most consecutive empty cells that are not a dropout.
    missing_limits: Any = field(name="missing_limits", default=None)
    interval: float = field(name="interval", default=0.0)  # Between rows in seconds, if it is even.

    @classmethod
    def fit_rows(cls, values: Values, measured: Bool[np.ndarray, " channels"]) -> Self:
        return cls(Standardizer.fit(values, len(values), measured, tails=True))

    @classmethod
    def fit_signals(
        cls,
        values: Values,
        measured: Bool[np.ndarray, " channels"],
        wall: Seconds,
        step: float,
        dependencies: Dependencies,
    ) -> Self:
        switches = (np.isin(values, (0, 1)) | np.isnan(values)).all(0)
        cycles = Cycles.fit(values, wall, step, np.flatnonzero(measured))
        values = _subtract_cycles(cycles, values, wall)
        standardizer = Standardizer.fit(values, len(values), measured)
        deviation = _compute_deviations(standardizer, values, switches)
        standardizer = structs.replace(
            standardizer, deviation=deviation, change=CONSTANT_CHANGE_DEVIATIONS
        )
        known = np.where(np.isfinite(values), values, standardizer.centre)
        missing_counts = count_missing_rows(values)
        full, coupling = standardizer(known), None
        if dependencies:
            coupling = Coupling.fit(standardizer(values), dependencies)
            residuals = coupling(standardizer(values))
            full, missing_counts = np.nan_to_num(residuals), count_missing_rows(residuals)
        full = full[: len(values) // DRIFT_BLOCK_ROWS * DRIFT_BLOCK_ROWS]
        drift_statistics = np.zeros((3, len(measured)))
        if len(medians := np.median(full.reshape(-1, DRIFT_BLOCK_ROWS, len(measured)), 1)) >= 3:
            level, deviation = np.median(medians, 0), medians.std(0)
            gate = np.minimum(
                JUMP_DEVIATIONS * deviation, JUMP_MARGIN + abs(medians - level).max(0)
            )
            drift_statistics = np.stack([level, deviation, gate * (measured & ~switches)])
        return cls(
            standardizer,
            cycles,
            drift_statistics,
            np.quantile(known[:: len(known) // 10000 + 1], [0.01, 0.99], axis=0),
            coupling,
            np.maximum(MISSING_MARGIN * missing_counts.max(0), MAX_MISSING_ROWS),
        )

    def standardize(self, values: Values, wall: Seconds) -> Values:
        z = self.standardizer(_subtract_cycles(self.cycles, values, wall))
        return self.coupling(z) if self.coupling else z

    def get_missing_limits(
        self, gapped: Int[np.ndarray, " gapped"]
    ) -> Float[np.ndarray, " channels"]:
        """Where none were measured, a channel that had empty cells has no limit."""
        if self.missing_limits is not None:
            return self.missing_limits
        is_gapped = np.isin(np.arange(len(self.standardizer.centre)), gapped)
        return np.where(is_gapped, np.inf, MAX_MISSING_ROWS)

    def get_normal_band(self, wall: Seconds) -> Float[np.ndarray, "2 rows channels"]:
        expected = -_subtract_cycles(self.cycles, np.zeros((len(wall), self.band.shape[1])), wall)
        return expected + self.band[:, None]


def count_missing_rows(values: Values, earlier: Any = None) -> Int[np.ndarray, "rows channels"]:
    """Counts for how many rows each channel has been empty, continuing from `earlier` counts."""
    rows = np.arange(1, len(values) + 1, dtype=np.int32)[:, None]
    before = 0 if earlier is None else -earlier
    return rows - np.maximum.accumulate(np.where(np.isnan(values), before, rows))


def _compute_deviations(
    fitted: Standardizer, values: Values, switches: Bool[np.ndarray, " channels"]
) -> Float[np.ndarray, " channels"]:
    """Returns each channel's scale. A rarely active switch's own would dominate the score."""
    constant, flips = fitted.deviation == 0, (abs(np.diff(values[:, switches], axis=0)) > 0).sum(0)
    # Where some switches flipped just once, others that never did may well (Good, 1953).
    expected = ((flips > 0) & (flips <= 2)).sum() >= 2
    deviation = np.where(switches & (~constant | expected), 1.0, fitted.deviation)
    return np.where(
        constant & (fitted.centre % 1 != 0),
        CONSTANT_RELATIVE_TOLERANCE * abs(fitted.centre),
        deviation,
    )


def _subtract_cycles(cycles: Cycles | None, values: Values, wall: Seconds) -> Values:
    if cycles:
        values = values.copy()
        values[:, cycles.channels] -= cycles.predict(wall)
    return values
