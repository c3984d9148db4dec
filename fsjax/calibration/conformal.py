"""Conformal calibration: compares a score with those of normal examples the model has not seen."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsjax.calibration.constants import MAX_SELECTED_FALSE_ALARM_RATE
from fsjax.errors import InputError
from fsjax.evaluation import metrics
from fsjax.kernels.searching import search_sorted

Scores = Float[np.ndarray, " _"]


class TooFewExamples(InputError):
    """A model can score, but has too few held-out scores for the requested false-alarm rate."""


class Curve(NamedTuple):
    scores: Float[Any, " m"]  # Held out, in ascending order.
    p_values: Float[Any, " m+1"]  # Of each, and then of any higher score.


def build_curve(held_out: Scores) -> Curve:
    """Gives the k-th highest of `m` scores the p-value `k / (m + 1)`."""
    scores = np.sort(held_out).astype(np.float32)
    exact = np.r_[len(scores) - np.searchsorted(scores, scores), 1] / (len(scores) + 1)
    rounded = exact.astype(np.float32)
    # Rounded down, so that a p-value of 1 in 20 is at most 0.05.
    return Curve(scores, np.where(rounded > exact, np.nextafter(rounded, np.float32(0)), rounded))


def compute_p_values(scores: Float[Array, " n"], curve: Curve) -> Float[Array, " n"]:
    """Interpolates `1 / p` between the held-out scores.

    The usual conformal p-value is the step function just above this curve. With 30 examples, its
    steps turn a requested 5% of false alarms into 3%. The interpolation gives exactly the requested
    rate, on average, if the scores have an exponential tail.
    """
    knots, p = jnp.asarray(curve.scores), jnp.asarray(curve.p_values)
    rank = search_sorted(knots, scores, "right")
    below, above = jnp.maximum(rank - 1, 0), jnp.minimum(rank, len(knots) - 1)
    fraction = (scores - knots[below]) / jnp.where(above > below, knots[above] - knots[below], 1)
    interpolated = p[below] / (1 + fraction * (p[below] / p[above] - 1))
    return jnp.where(scores > knots[-1], p[-1], jnp.where(rank > 0, interpolated, 1))


def count_required_examples(rate: float) -> int:
    """Returns the fewest held-out scores that allow a p-value as low as `rate`."""
    return math.ceil(round(1 / rate, 9)) - 1


def compute_threshold(held_out: Scores, rate: float) -> float:
    """Returns the score above which the p-value is at most `rate`."""
    values, counts = np.unique(held_out.astype(float), return_counts=True)
    inverse_p = (1 + len(held_out)) / counts[::-1].cumsum()[::-1]
    if 1 / rate > inverse_p[-1]:  # The highest scores tie, and too many examples reach them.
        return float(values[-1])
    return math.nextafter(np.interp(1 / rate, inverse_p, values), -math.inf)


def compute_recall_threshold(good: Scores, bad: Scores, recall: float) -> float:
    """Returns a threshold that catches this share of `bad`, and of new anomalies on average.

    With too few anomalies for the second guarantee, it catches all of them.
    """
    if not 0 < recall <= 1:
        raise InputError(f"recall is {recall}; it must be above 0 and at most 1")
    rank = max(1, math.floor(round((1 - recall) * (len(bad) + 1), 9)))
    lowest_caught = float(np.sort(bad)[rank - 1])
    lower = (scores := np.r_[good, bad].astype(float))[scores < lowest_caught]
    return (
        (lowest_caught + lower.max()) / 2
        if len(lower)
        else math.nextafter(lowest_caught, -math.inf)
    )


def compute_youden_threshold(good: Scores, bad: Scores, rate: float) -> float:
    """Returns the threshold at which recall most exceeds the false-alarm rate.

    Args:
        good: Scores of normal examples.
        bad: Scores of anomalies.
        rate: The model's false-alarm rate. The threshold flags at most this share of `good`, or
            `MAX_SELECTED_FALSE_ALARM_RATE` if that is higher.
    """
    if not len(good):
        raise InputError("cannot select a threshold: the model has no held-out scores; give `good`")
    scores, anomalous = np.r_[good, bad].astype(float), np.arange(len(good) + len(bad)) >= len(good)
    true, false = metrics.count_positives(scores, anomalous)
    max_rate = max(rate, MAX_SELECTED_FALSE_ALARM_RATE)
    gains = np.where(false / len(good) <= max_rate, true / len(bad) - false / len(good), 0)
    if (auc := metrics.compute_auc(scores, anomalous)) <= 0.5 or gains.max() <= 0:
        raise InputError(
            f"cannot select a threshold: expected `bad` to score above `good`, got AUC {auc:.3f} "
            f"and no threshold with at most {max_rate:.0%} of false alarms and a higher recall. "
            "Check that the arguments are not swapped."
        )
    best = int(gains.argmax())
    return float(np.unique(scores)[::-1][best - 1 : best + 1].mean())
