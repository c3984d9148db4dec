"""Compares several methods' runs on the same splits: a table of means, and paired differences."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fsjax.evaluation.intervals import CONFIDENCE
from fsjax.evaluation.tables import Row, compute_seed_means, group_rows

MEAN_COLUMN = "Mean"


class Cell(NamedTuple):
    """One method on one data set, in percent. A figure that cannot be computed is NaN.

    Attributes:
        mean: The mean over the classes and then over the seeds.
        deviation: The standard deviation from seed to seed.
        seed_count: The seeds that have a result for every class.
        difference: The mean of this method minus that of the baseline, seed by seed.
        low: The lower end of the 95% interval of `difference`, by Student's t over the seeds.
        high: Its upper end.
    """

    method: str
    dataset: str
    mean: float
    deviation: float
    seed_count: int
    difference: float
    low: float
    high: float


def compare_methods(runs: Mapping[str, Sequence[Row]], metric: str, baseline: str) -> list[Cell]:
    """Returns a cell for each method and data set, and for each method's mean over all of them.

    A seed in which a run failed is left out whole, or its mean would be over other classes.

    Args:
        runs: Each method's rows of results.
        metric: The column of the rows that is compared.
        baseline: The method from which the differences are taken.
    """
    splits = {(row["dataset"], row["normal_class"]) for rows in runs.values() for row in rows}
    datasets = list(dict.fromkeys(row["dataset"] for rows in runs.values() for row in rows))
    columns = [(name, {split for split in splits if split[0] == name}) for name in datasets]
    columns += [(MEAN_COLUMN, splits)] if len(datasets) > 1 else []
    cells = []
    for method, rows in runs.items():
        for name, expected_splits in columns:
            own, base = (
                _compute_complete_means(x, metric, expected_splits) for x in (rows, runs[baseline])
            )
            paired = [own[seed] - base[seed] for seed in own if seed in base and method != baseline]
            difference, spread = _summarize(paired)
            margin = _get_t_quantile(len(paired)) * spread / math.sqrt(len(paired) or 1)
            interval = difference - margin, difference + margin
            summary = _summarize(list(own.values()))
            cells.append(Cell(method, name, *summary, len(own), difference, *interval))
    return cells


def _compute_complete_means(
    rows: Sequence[Row], metric: str, expected_splits: set[tuple[str, str]]
) -> dict[int, float]:
    """Returns the mean of each seed that has a result on all the expected data sets and classes."""
    measured = [
        row
        for row in rows
        if row.get(metric) is not None and (row["dataset"], row["normal_class"]) in expected_splits
    ]
    complete = [
        row
        for seed_rows in group_rows(measured, ["seed"]).values()
        if group_rows(seed_rows, ["dataset", "normal_class"]).keys() == expected_splits
        for row in seed_rows
    ]
    return compute_seed_means(complete, metric)


def _summarize(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean and the sample standard deviation."""
    mean = float(np.mean(values)) if values else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def _get_t_quantile(count: int) -> float:
    from scipy import stats  # Slow to import.

    return float(stats.t.isf((1 - CONFIDENCE) / 2, count - 1))
