"""Brings columns of any offset, scale and tail to where their distances can be compared."""

from typing import Any, Final, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from msgspec import field

from fsjax.serialization.schema import Stored

# In a column that never varied, any change counts as at least this many standard deviations.
MIN_CONSTANT_CHANGE = 10.0
# A table's standardised numbers end here, so that empty and invalid cells can lie beyond them.
TABLE_LIMIT = 50.0
# Keeps squares of standardised values finite.
MAX_STANDARDIZED_VALUE: Final = 1e6
# A value is an outlier, and sets no scale, this many widths of the middle 90% outside it.
OUTLIER_FENCE = 3.0
# Beyond about this many standard deviations, a table's values grow as their logarithm.
COMPRESSION_SCALE = 3.0
# A column is put on a log scale if each of its values is then likelier by this many nats.
MIN_LOG_GAIN = 0.3
# From this many rows, it means something that a column has many values or no negative one.
MIN_EVIDENCE_ROWS = 100

Columns = Float[np.ndarray, " columns"]


class Standardizer(Stored):
    centre: Columns = field(name="centre")
    deviation: Columns = field(name="deviation")  # 0 in a constant column.
    change: float = field(name="change")  # Added to any change in a constant column.
    # For a long-tailed column, `s`, `c` and `d` in `(asinh(x / s) - c) / d`: a logarithm that keeps
    # signs, and shows values that are far too small. Zeros for any other column.
    logarithm: Float[np.ndarray, "3 columns"] = field(name="logarithm")
    unsigned: Bool[np.ndarray, " columns"] = field(name="unsigned")  # Negative values are changes.
    softness: float = field(name="softness")  # The scale of the compression, or 0 for none.
    limit: float = field(name="limit", default=0.0)  # The largest magnitude, or 0 for none.
    # The long-tailed columns that count linearly only past `amount_deviations` of their logarithm.
    amounts: list[int] = field(name="amounts", default_factory=list)
    amount_deviations: float = field(name="amount_deviations", default=3.0)
    # An unexpected empty cell lies this far beyond `limit`.
    missing_margin: float = field(name="missing_margin", default=10.0)
    # Without a `limit`, the value of a cell that is infinite or text.
    invalid_value: float = field(name="invalid_value", default=30.0)

    @property
    def missing_value(self) -> float:
        """The encoding of an empty cell in a column that had none."""
        return self.limit + self.missing_margin

    @classmethod
    def fit(
        cls,
        values: Float[np.ndarray, "rows columns"],
        examples: int,
        measured: Bool[np.ndarray, " columns"] | None = None,
        tails: bool = False,
    ) -> Self:
        """Measures each column, ignoring its empty cells and its outliers.

        Args:
            values: Normal data, with NaN for an empty cell.
            examples: The number of normal examples.
            measured: Columns where this is False are not shifted or scaled.
            tails: Whether long tails are compressed.
        """
        center, logarithm = np.zeros(values.shape[1]), np.zeros((3, values.shape[1]))
        deviation, unsigned = np.ones(len(center)), np.zeros(len(center), bool)
        selected = np.arange(len(center)) if measured is None else np.flatnonzero(measured)
        # A few at a time, so as not to copy a large table.
        for subset in np.array_split(selected, len(selected) * len(values) // 2**20 + 1):
            x = values.T[subset].astype(float, order="C")
            x[np.isinf(x)] = np.nan
            x.sort()
            inliers, inlier_mask = _mask_outliers(x)
            center[subset], deviation[subset] = _compute_moments(inliers, inlier_mask)
            if tails and (long := (scales := _select_log_scales(x)) > 0).any():
                logged = np.arcsinh(x[long] / scales[long, None])
                logarithm[:, subset[long]] = (
                    scales[long],
                    *_compute_moments(*_mask_outliers(logged)),
                )
            unsigned[subset] = (
                tails & (inlier_mask.sum(1) >= MIN_EVIDENCE_ROWS) & ~(inliers < 0).any(1)
            )
        # Had one example in n differed, it would stand sqrt(n) standard deviations out.
        change = max(examples**0.5, MIN_CONSTANT_CHANGE)
        softness, limit = (COMPRESSION_SCALE, TABLE_LIMIT) if tails else (0.0, 0.0)
        return cls(center, deviation, change, logarithm, unsigned, softness, limit)

    def __call__(self, values: Float[Any, "*rows columns"]) -> Float[Any, "*rows columns"]:
        """Standardises a NumPy array, or a JAX one as a model is exported."""
        xp, unit = values.__array_namespace__(), self.deviation
        if len(constant := np.flatnonzero(unit == 0)):
            unit = np.where(unit, unit, np.where(self.centre, abs(self.centre), 1))
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = ((values - self.centre) / unit).astype(np.float32)
            if len(constant):
                moved, given = scaled[..., constant], values[..., constant]
                # A fraction that has been through float32 has not changed. A whole number has.
                full = (xp.floor(given) == given) & (abs(given) < 2.0**53)
                exact = full & (self.centre[constant] % 1 == 0)
                same = (moved == 0) | (~exact & (abs(moved) < 1e-7))
                changed = xp.where(same, 0, moved + xp.sign(moved) * self.change)
                scaled = _set_columns(scaled, constant, changed)
        if self.unsigned.any():
            scaled = xp.where((values < 0) & self.unsigned, scaled - self.change, scaled)
        scaled = scaled.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
        if self.softness:
            scaled = self.softness * xp.asinh(scaled / self.softness)
        if len(long := np.flatnonzero(self.logarithm[2] > 0)):
            (scale, center, deviation), linear = self.logarithm[:, long], scaled[..., long]
            sizes = (values[..., long].clip(-1e30, 1e30) / scale).clip(-1e18, 1e18)
            logged = (xp.asinh(sizes.astype(np.float32)) - center) / deviation
            # A logarithm alone would hide the largest values, which are most often the anomalies.
            logged = logged + linear - linear.clip(-1, self._compute_linear_starts(long))
            # The compressed linear values of the other columns end at about 40.
            bounded = logged.clip(-self.limit, self.limit) if self.limit else logged
            scaled = _set_columns(scaled, long, bounded)
        invalid_value = -self.missing_value if self.limit else self.invalid_value
        return xp.where(xp.isinf(values), invalid_value, scaled)

    def _compute_linear_starts(self, columns: Int[np.ndarray, " long"]) -> Any:
        """Returns the compressed linear value from which each long-tailed column counts it."""
        if not self.amounts:
            return 1
        scale, center, deviation = self.logarithm[:, columns]
        with np.errstate(all="ignore"):
            values = scale * np.sinh(center + self.amount_deviations * deviation)
            starts = (values - self.centre[columns]) / self.deviation[columns] / self.softness
        starts = self.softness * np.arcsinh(starts) * np.isin(columns, self.amounts)
        return np.fmax(starts, 1).astype(np.float32)


def _set_columns(x: Any, columns: Int[np.ndarray, " changed"], values: Any) -> Any:
    if not isinstance(x, np.ndarray):
        return x.at[..., columns].set(values.astype(x.dtype))
    x[..., columns] = values
    return x


def _get_sorted_quantile(
    ordered: np.ndarray, share: float, outermost: int = 0
) -> Float[np.ndarray, "columns 1"]:
    """Returns a quantile of each sorted row, without NaN or the `outermost` at either end."""
    last = np.maximum((~np.isnan(ordered)).sum(1, keepdims=True) - 1, 0)
    excluded_count = outermost * (last >= 9)
    return np.take_along_axis(
        ordered, np.rint(share * last).astype(int).clip(excluded_count, last - excluded_count), 1
    )


def _mask_outliers(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values with 0 for the outliers and the gaps, and which are neither."""
    low, high = _get_sorted_quantile(ordered, 0.05, 1), _get_sorted_quantile(ordered, 0.95, 1)
    with np.errstate(over="ignore"):
        radius = np.where(high > low, OUTLIER_FENCE * (high - low), np.inf)
        inlier_mask = (ordered >= low - radius) & (ordered <= high + radius)
    return np.where(inlier_mask, ordered, 0), inlier_mask


def _compute_moments(x: np.ndarray, counted: np.ndarray) -> tuple[Columns, Columns]:
    size, count = np.abs(x).max(1, keepdims=True), np.maximum(counted.sum(1, keepdims=True), 1)
    first = np.take_along_axis(x, counted.argmax(1)[:, None], 1)
    scale = np.where(size, size, 1)  # Or squares might overflow.
    shifted = (x / scale - first / scale) * counted  # Exactly 0 in a constant column.
    mean = shifted.sum(1, keepdims=True) / count
    deviation = np.sqrt((((shifted - mean) * counted) ** 2).sum(1, keepdims=True) / count)
    return (first + mean * size)[:, 0], (deviation * size * (deviation > 1e-14))[:, 0]


def _select_log_scales(ordered: np.ndarray) -> Columns:
    """Returns a tenth of a column's small magnitudes if a logarithm normalises it, or else 0."""
    scales = np.zeros(len(ordered))
    low, middle, high = (_get_sorted_quantile(ordered, share, 1) for share in (0.01, 0.5, 0.99))
    inner = _get_sorted_quantile(ordered, 0.75) - _get_sorted_quantile(ordered, 0.25)
    # Only a long tail or a lopsided one can gain, and trying takes longer than all the rest.
    has_long_tail = (high - low > 6 * inner) | (abs(high + low - 2 * middle) > 0.4 * (high - low))
    for index in np.flatnonzero(has_long_tail & (high > low)):
        x = ordered[index, ~np.isnan(ordered[index])].clip(low[index], high[index])
        if np.count_nonzero(np.diff(x)) > MIN_EVIDENCE_ROWS // 5 and np.count_nonzero(
            x
        ) > 0.9 * len(x):
            size = np.abs(x).max()
            scale = np.quantile(np.abs(x[x != 0]), 0.02) / 10
            x, relative = x / size, max(scale / size, 1e-12)
            slopes = np.log(np.hypot(x, relative)).mean()
            gain = np.log(x.std() / np.arcsinh(x / relative).std()) - slopes
            scales[index] = relative * size if gain > MIN_LOG_GAIN else 0
    return scales
