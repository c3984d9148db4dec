"""The papers' metrics. Anomalies are the positive class, and higher scores are more anomalous."""

import numpy as np
from jaxtyping import Bool, Float

NAMES = ("auc", "ap", "f1", "balanced_accuracy")

Scores = Float[np.ndarray, " n"]
Labels = Bool[np.ndarray, " n"]


def count_positives(scores: Scores, anomalous: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Returns the true and false positives as the threshold falls through each distinct score."""
    scores, anomalous = np.asarray(scores), np.asarray(anomalous)
    order = np.argsort(-scores, kind="stable")  # In linear time, if they are ranked already.
    ranked = scores[order]
    flagged_counts = np.r_[0, np.flatnonzero(ranked[1:] != ranked[:-1]) + 1, len(ranked)]
    true = np.r_[0.0, anomalous[order].cumsum()][flagged_counts]
    return true, flagged_counts - true


def compute_auc(scores: Scores, anomalous: Labels) -> float:
    from sklearn.metrics import roc_auc_score  # Slow to import.

    return float(roc_auc_score(anomalous, scores))


def compute_metrics(scores: Scores, anomalous: Labels) -> dict[str, float]:
    """F1 and balanced accuracy flag as many examples as are anomalous, as both papers do.

    Scores that tie at that threshold share the remaining flags evenly.
    """
    from sklearn.metrics import average_precision_score

    true, false = count_positives(scores, anomalous)
    anomalies, normals, flagged = true[-1], false[-1], true + false
    hits = np.interp(anomalies, flagged, true)
    values = (
        compute_auc(scores, anomalous),
        average_precision_score(anomalous, scores),
        hits / anomalies,  # Precision and recall are equal there, so this is F1.
        (hits / anomalies + 1 - (anomalies - hits) / normals) / 2,
    )
    return dict(zip(NAMES, map(float, values), strict=True))
