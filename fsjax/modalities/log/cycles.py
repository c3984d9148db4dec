"""What a log's channels usually are at each time of the day and of the week."""

from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from msgspec import field

from fsjax.io.dates import DAY
from fsjax.serialization.schema import Stored

WEEK, MONDAY = 7 * DAY, 4 * DAY  # 1970 began on a Thursday.
MAX_BINS_PER_DAY, FOLDS, MAX_SAMPLE_ROWS = 96, 4, 100_000
# For each day from Monday, those that it is like. Then the days of data that this takes.
WEEKDAY_GROUPINGS = (((0,) * 7, 4), ((0,) * 5 + (1,) * 2, 13), (tuple(range(7)), 21))
# On days that it has not seen, a cycle must leave at most this share of the error without one, and
# a richer cycle this share of a simpler one's.
MAX_ERROR_RATIO, MAX_REFINEMENT_ERROR_RATIO = 0.7, 0.97

Values = Float[np.ndarray, "rows channels"]
Seconds = Float[np.ndarray, " rows"]


class Cycles(Stored):
    channels: Int[np.ndarray, " cyclic"] = field(name="channels")
    # Over a week. The first is from all the normal data, and each other leaves out one fold of it.
    profiles: Float[np.ndarray, "profiles bins cyclic"] = field(name="profiles")
    centre: float = field(name="centre")  # Where in a bin its rows lie, as a share of it.
    span: tuple[float, float] = field(name="span")  # Of the normal data.
    weekly: bool = field(name="weekly")

    @classmethod
    def fit(
        cls, values: Values, wall: Seconds, step: float, candidates: Int[np.ndarray, " c"]
    ) -> Self | None:
        if len(rows := np.flatnonzero(np.isfinite(wall))) < 2 or step > DAY or not len(candidates):
            return None
        span, bins = (
            (wall[rows].min(), wall[rows].max()),
            int(min(round(DAY / step), MAX_BINS_PER_DAY)),
        )
        rows = np.random.default_rng(0).permutation(rows)[:MAX_SAMPLE_ROWS]
        x = pd.DataFrame(values[rows][:, candidates]).where(np.isfinite)
        position, days = (wall[rows] - MONDAY) % WEEK * bins / DAY, (span[1] - span[0] + step) / DAY
        slots, folds = (
            (position + 1e-6).astype(int) % (7 * bins),
            _assign_day_folds(wall[rows], span),
        )
        profiles = np.zeros((FOLDS + 1, 7 * bins, len(candidates)))
        limit, kinds = (
            MAX_ERROR_RATIO * (x - x.median()).abs().mean().to_numpy(),
            np.zeros(len(candidates), int),
        )
        for number, (kind, _) in enumerate((one for one in WEEKDAY_GROUPINGS if one[1] <= days), 1):
            groups = np.add.outer(np.multiply(kind, bins), np.arange(bins)).ravel()
            tried = np.stack(
                [
                    _compute_profile(x[folds != fold], groups, slots[folds != fold])
                    for fold in range(FOLDS + 1)
                ]
            )
            error = (x - tried[folds, slots]).abs().mean().to_numpy()
            better = error < limit
            profiles[..., better], limit, kinds[better] = (
                tried[..., better],
                np.where(better, MAX_REFINEMENT_ERROR_RATIO * error, limit),
                number,
            )
        if not (cyclic := kinds > 0).any():
            return None
        center = float(np.median(position - slots))
        return cls(
            candidates[cyclic],
            profiles[..., cyclic],
            center,
            (float(span[0]), float(span[1])),
            bool(kinds.max() > 1),
        )

    def predict(self, wall: Seconds) -> Float[np.ndarray, "rows cyclic"]:
        """Returns the usual values. A time in the normal data gets a profile that excludes it."""
        bins, known = self.profiles.shape[1], np.where(np.isfinite(wall), wall, 0)
        before, way = np.divmod((known - MONDAY) % WEEK * bins / WEEK - self.centre, 1)
        folds = np.where(
            (known >= self.span[0]) & (known <= self.span[1]),
            _assign_day_folds(known, self.span),
            0,
        )
        low, high = (self.profiles[folds, (before.astype(int) + ahead) % bins] for ahead in (0, 1))
        return np.where(np.isfinite(wall)[:, None], low + way[:, None] * (high - low), np.nan)


def _assign_day_folds(wall: Seconds, span: tuple[float, float]) -> Int[np.ndarray, " rows"]:
    """Assigns days to folds from 1 in rotation, so that each weekday visits every fold."""
    return ((wall - span[0]) // DAY).astype(int) % FOLDS + 1


def _compute_profile(
    x: pd.DataFrame, groups: Int[np.ndarray, " bins"], slots: Int[np.ndarray, " rows"]
) -> Values:
    """Returns the median of each bin's group. One with no rows lies between its neighbours."""
    medians = x.groupby(groups[slots]).median().reindex(groups).reset_index(drop=True)
    return medians.interpolate(limit_direction="both").fillna(0).to_numpy()
