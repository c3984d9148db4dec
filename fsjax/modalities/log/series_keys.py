"""Finds the columns that tell a log's series apart: its machines, or its tags in long format."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from fsjax.io import cells
from fsjax.modalities.log.time_axis import MIN_REGULAR_STEP_SHARE, Seconds

# Nearly all rows must be in series of at least so many. The others are status messages or the like.
MIN_SERIES_ROWS, MIN_SERIES_SHARE = 50, 0.9
# Of consecutive rows, the share that are of different series if those are interleaved, and if they
# come in rotation.
MIN_INTERLEAVED_SHARE, MIN_ROTATION_SHARE = 0.3, 0.9

Codes = Int[np.ndarray, " rows"]


def has_long_series(codes: Codes) -> bool:
    is_long = (counts := np.bincount(codes)) >= MIN_SERIES_ROWS
    return is_long.sum() > 1 and counts[is_long].sum() >= MIN_SERIES_SHARE * len(codes)


def splits_series(
    codes: Codes, groups: Codes, elapsed: Seconds, values: cells.Values | None
) -> bool:
    """Returns whether `codes` divide groups of rows into series that run at the same time.

    Args:
        codes: Of a column's labels.
        groups: The series that other columns have told apart already.
        elapsed: The times.
        values: Any measurement. Where times are uneven, series show by their levels.
    """
    series = pd.factorize(groups.astype(np.int64) * (codes.max() + 1) + codes)[0]
    spans = pd.Series(elapsed).groupby(series).agg(["min", "max"])
    if not has_long_series(series) or not spans["min"].median() < spans["max"].median():
        return False
    order = np.lexsort((elapsed, groups))
    is_pair = np.diff(groups[order]) == 0
    steps, changes = np.diff(elapsed[order])[is_pair], np.diff(codes[order])[is_pair] != 0
    if changes.mean() < MIN_INTERLEAVED_SHARE:
        return False
    if changes.mean() > MIN_ROTATION_SHARE or (changes & (steps == 0)).mean() > 0.25:
        return True
    if (
        values is None
        or np.isclose(steps, np.nanmedian(steps), 0.25).mean() > MIN_REGULAR_STEP_SHARE
    ):
        return False
    series_order = np.lexsort((elapsed, series))
    with np.errstate(invalid="ignore"):
        jumps = abs(np.diff(values[order])[is_pair][changes]), abs(np.diff(values[series_order]))
    between, within = (pd.Series(each).median() for each in jumps)
    return bool(between > 2 * within)
