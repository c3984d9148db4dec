"""Recall, false alarms and AUC on labelled examples, with their confidence intervals."""

from typing import TypedDict

import numpy as np
from jaxtyping import Bool

from fsjax.evaluation import metrics

CONFIDENCE = 0.95

Interval = tuple[float, float]


class Evaluation(TypedDict):
    """Shares are from 0 to 1. The intervals assume independent examples."""

    auc: float
    auc_interval: Interval
    recall: float
    recall_interval: Interval
    false_alarm_rate: float
    false_alarm_rate_interval: Interval
    threshold: float
    good_count: int
    bad_count: int


def evaluate_scores(good: metrics.Scores, bad: metrics.Scores, threshold: float) -> Evaluation:
    """Measures a threshold on the scores of normal and of anomalous examples."""
    anomalous = np.arange(len(good) + len(bad)) >= len(good)
    auc = metrics.compute_auc(np.r_[good, bad], anomalous)
    false_alarms, hits = (scores.astype(float) > threshold for scores in (good, bad))
    return Evaluation(
        auc=auc,
        auc_interval=compute_auc_interval(auc, len(good), len(bad)),
        recall=float(hits.mean()),
        recall_interval=compute_share_interval(hits),
        false_alarm_rate=float(false_alarms.mean()),
        false_alarm_rate_interval=compute_share_interval(false_alarms),
        threshold=threshold,
        good_count=len(good),
        bad_count=len(bad),
    )


def compute_share_interval(flags: Bool[np.ndarray, " n"]) -> Interval:
    """Returns the exact (Clopper-Pearson) interval of the share that is True."""
    from scipy import stats  # Slow to import.

    low, high = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci(CONFIDENCE)
    return float(low), float(high)


def compute_auc_interval(auc: float, good_count: int, bad_count: int) -> Interval:
    """Returns the true AUCs from which `auc` is a plausible result.

    It inverts Hanley and McNeil's variance in its symmetric form (Newcombe, 2006), so that an AUC
    of 1 on a few examples still gets a wide interval.
    """
    from scipy import stats

    true = np.linspace(0, 1, 10_001)
    pair_terms = (1 - true) / (2 - true) + true / (1 + true)
    spread = 1 + ((good_count + bad_count) / 2 - 1) * pair_terms
    deviations = np.sqrt(true * (1 - true) * spread / (good_count * bad_count))
    plausible = true[abs(true - auc) <= stats.norm.isf((1 - CONFIDENCE) / 2) * deviations]
    return float(plausible.min(initial=auc)), float(plausible.max(initial=auc))


def format_evaluation(result: Evaluation) -> list[str]:
    """Returns a line for each figure."""

    def format_share(share: float, interval: Interval) -> str:
        return f"{share:.1%} ({CONFIDENCE:.0%} interval {interval[0]:.1%} to {interval[1]:.1%})"

    recall = format_share(result["recall"], result["recall_interval"])
    false_alarms = format_share(result["false_alarm_rate"], result["false_alarm_rate_interval"])
    return [
        f"Recall on {result['bad_count']:,} bad examples: {recall}",
        f"False alarms on {result['good_count']:,} good examples: {false_alarms}",
        f"AUC: {format_share(result['auc'], result['auc_interval'])}",
    ]
