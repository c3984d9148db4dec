"""Recognises running totals and growing metrics, which a log judges by their increments."""

import numpy as np
from jaxtyping import Bool, Float

from fsjax.modalities.table import name_hints

MIN_STEP_COUNT = 20
# A total has at most this share of steps down that are not resets, and this many up for each reset.
MAX_DECREASE_SHARE, MIN_INCREASES_PER_RESET = 0.005, 10
# A metric grows steadily if each half of it follows a line this closely, at a like slope.
MIN_TREND_CORRELATION = 0.8

Column = Float[np.ndarray, " rows"]
Readings = Float[np.ndarray, "*shape"]


def detect_resets(before: Readings, after: Readings) -> Bool[np.ndarray, "*shape"]:
    return (after >= 0) & (after < before / 2)


def detect_signed_overflows(before: Readings, after: Readings) -> Bool[np.ndarray, "*shape"]:
    """Returns where a reading passed from near a power of two to near its negative."""
    limit = 2.0 ** np.ceil(np.log2(np.maximum(before, 64)))
    return (before > 0.9 * limit) & (after >= -limit) & (after < -0.9 * limit)


def compute_differences(before: Readings, after: Readings, modulus: Readings | float) -> Readings:
    """Returns `after - before`, continued through a wrap-around where `modulus` is not 0."""
    differences = after - before
    return differences + np.where(
        (differences < -modulus / 2) & (differences > -modulus), modulus, 0
    )


def infer_modulus(runs: list[Column]) -> float:
    """Returns the power of 2 or 10 that makes the large falls ordinary increments, or else 0."""
    before, after = _pair_readings(runs)
    steps = after - before
    if not len(rises := steps[steps > 0]) or (extent := np.ptp(np.r_[before, after])) < 2:
        return 0.0
    for base in (2.0, 10.0):
        modulus = base ** np.ceil(np.log(extent) / np.log(base) + 1e-12)
        wrapped = steps[steps < -modulus / 2] + modulus
        if len(wrapped) and np.median(wrapped) <= min(1.5 * np.quantile(rises, 0.99), modulus / 2):
            return float(modulus)
    return 0.0


def is_total(name: str, runs: list[Column], modulus: float) -> bool:
    """Returns whether readings in time order only rise, apart from resets and wrap-arounds."""
    before, after = _pair_readings(runs)
    steps = compute_differences(before, after, modulus)
    reset_mask = (steps < 0) & detect_resets(before, after)
    if len(steps := steps[~reset_mask]) < MIN_STEP_COUNT or (steps < 0).mean() > MAX_DECREASE_SHARE:
        return False
    rises = steps[steps > 0]
    if len(rises) < max(
        MIN_STEP_COUNT / 2, len(steps) / 20, MIN_INCREASES_PER_RESET * reset_mask.sum()
    ):
        return False
    # Equal steps without end are a row number or a clock, unless the name says otherwise.
    is_constant_rate = np.isclose(rises, np.median(rises)).mean() > 0.8 and (steps > 0).mean() > 0.8
    return not is_constant_rate or bool(
        reset_mask.any() or modulus or name_hints.TOTAL.search(name)
    )


def has_linear_trend(runs: list[Column]) -> bool:
    if not (runs := [run for run in runs if len(run) >= 5 * MIN_STEP_COUNT]):
        return False
    halves = [half / (np.abs(run).max() or 1) for run in runs for half in np.array_split(run, 2)]
    if any(np.ptp(half) == 0 for half in halves):
        return False
    fits = np.array([np.corrcoef(half, np.arange(len(half)))[0, 1] for half in halves])
    if not (np.abs(fits) > MIN_TREND_CORRELATION).all():
        return False
    slopes = (fits * [half.std() for half in halves]).reshape(-1, 2)
    is_similar = (slopes[:, 0] / slopes[:, 1] > 0.6) & (slopes[:, 1] / slopes[:, 0] > 0.6)
    is_noisy = (np.diff(runs[0]) * fits[0] < 0).any()  # What never falls is a total, or a clock.
    return bool(is_similar.all() and is_noisy)


def _pair_readings(runs: list[Column]) -> tuple[Column, Column]:
    return np.concatenate([run[:-1] for run in runs]), np.concatenate([run[1:] for run in runs])
