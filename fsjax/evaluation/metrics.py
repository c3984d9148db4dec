"""The papers' metrics. Anomalies are the positive class, and higher scores are more anomalous."""

import numpy as np
from jaxtyping import Bool, Float

NAMES = ("auc", "ap", "f1", "balanced_accuracy")

Scores = Float[np.ndarray, " n"]
Labels = Bool[np.ndarray, " n"]


def count_positives(scores: Scores, anomalous: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Returns the true and false positives as the threshold falls through each distinct score."""
    scores, anomalous = np.asarray(scores), np.asarray(anomalous)
    order = np.argsort(-scores)
    ranked = scores[order]
    flagged_counts = np.r_[0, np.flatnonzero(ranked[1:] != ranked[:-1]) + 1, len(ranked)]
    true = np.r_[0.0, anomalous[order].cumsum()][flagged_counts]
    return true, flagged_counts - true


def compute_auc(scores: Scores, anomalous: Labels) -> float:
    return compute_metrics(scores, anomalous)["auc"]


def compute_metrics(scores: Scores, anomalous: Labels) -> dict[str, float]:
    """Returns the values of `NAMES`. AUC and AP equal scikit-learn's, which is slow to import.

    F1 and balanced accuracy flag as many examples as are anomalous, as both papers do. Scores that
    tie at that threshold share the remaining flags evenly.
    """
    true, false = count_positives(scores, anomalous)
    anomaly_count, normal_count, flagged = true[-1], false[-1], true + false
    hit_count = np.interp(anomaly_count, flagged, true)
    recall = hit_count / anomaly_count  # Precision equals recall there, so this is F1 too.
    values = (
        np.trapezoid(true, false) / (anomaly_count * normal_count),
        np.sum(np.diff(true) * true[1:] / flagged[1:]) / anomaly_count,
        recall,
        (recall + 1 - (anomaly_count - hit_count) / normal_count) / 2,
    )
    return dict(zip(NAMES, map(float, values), strict=True))
