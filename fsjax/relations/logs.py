"""Decides which channels of a log follow which others."""

import numpy as np

from fsjax.io.tables import TableSource
from fsjax.modalities.log.coupling import detect_settings
from fsjax.modalities.log.modality import LogModality
from fsjax.relations import numeric
from fsjax.relations.tables import MAX_ROWS, MIN_ROWS

# A channel with more empty cells than this explains no other.
MAX_MISSING_SHARE = 0.05
# With more, a relation is a property of the normal period and not of the plant.
MAX_DRIVERS = 3
# Among measurements, the residuals must be small, in standard deviations, and like noise, whose
# 99.5th percentile is 4.2 medians. Servers' metrics only move together, and part when load changes.
MAX_MEDIAN_RESIDUAL, MAX_TAIL_RATIO = 0.15, 5.0


def add_dependencies(modality: LogModality, source: TableSource, seed: int) -> LogModality:
    """Returns a modality that judges each channel with a tight relation by its residual.

    The relations are those of the machine with the most rows. Each machine has its own weights.
    """
    runs = modality.split_by_machine(source)
    run = max(runs, key=lambda run: len(run.rows))
    if len(run.rows) < MIN_ROWS or run.values.shape[1] < 2:
        return modality
    z = modality.baselines[run.machine].standardize(run.values, run.wall)
    columns = np.flatnonzero(np.isnan(z).mean(0) <= MAX_MISSING_SHARE).tolist()
    sample = np.random.default_rng(seed).permutation(z)[:MAX_ROWS].astype(float)
    is_setting, roughness = detect_settings(z), np.nan_to_num(abs(np.diff(z, axis=0))).mean(0)
    dependencies, followers, drivers = [], set[int](), set[int]()
    for relation in numeric.find_number_relations(sample, columns, [], allows_products=False):
        # The noisiest channel follows the others, which stay as they are.
        target, *others = sorted(
            [relation.target, *relation.predictors], key=lambda i: -roughness[i]
        )
        is_free = target not in followers | drivers and followers.isdisjoint(others)
        residuals = abs(sample[:, relation.target] - relation.predict(sample)[0])
        median, high = np.nanquantile(residuals, [0.5, 0.995])
        is_trusted = is_setting[others].all() or (
            high < MAX_TAIL_RATIO * median and median < MAX_MEDIAN_RESIDUAL
        )
        if is_free and is_trusted and not is_setting[target] and len(others) <= MAX_DRIVERS:
            dependencies.append([target, *others])
            followers.add(target)
            drivers.update(others)
    return modality.set_dependencies(dependencies, runs) if dependencies else modality
