"""A post-processor of any method's scores: it raises those of examples like known anomalies.

An additive logistic model of the features and the score tells those anomalies from the normal
examples. It never lowers a score, so other kinds of anomaly score as they did.
"""

from typing import Any, Final

import numpy as np
from jaxtyping import Float, Int, Shaped

from fsjax.calibration.groups import GroupAssignment
from fsjax.evaluation.metrics import compute_metrics

COLLECTION = "reranker"
FOLD_COUNT, MAX_NORMAL_COUNT = 4, 2000
# A larger example is pooled to the mean and deviation of each channel.
MAX_FLAT_VALUES: Final = 2048
# The inputs that differ most between the classes are kept. Each has a soft step at these quantiles.
MAX_INPUTS, KNOT_QUANTILES, KNOT_WIDTH = 64, (0.02, 0.1, 0.3, 0.7, 0.9, 0.98), 0.12
# A logit is 0 at the normal examples' median and 1 at this quantile, and so is a log score.
UNIT_QUANTILE = 0.97
# The log score rises by `GAIN` for each unit of the logit past `ONSET`, up to `MAX_RISE` units.
# These and the above were chosen on ADBench.
ONSET, GAIN, MAX_RISE = 0.7, 3.0, 4.0

Reranker = dict[str, Any]
Scores = Float[Any, " n"]
Inputs = Float[Any, "n inputs"]


def rerank_scores(
    variables: dict[str, Any], x: Shaped[Any, "n *example"], scores: Scores
) -> Scores:
    """Applies the reranker among `variables`, if there is one, to NumPy or JAX arrays."""
    if not (reranker := variables.get(COLLECTION)):
        return scores
    return _raise_scores(reranker, _build_inputs(x, scores), scores)


def fit_reranker(
    normal: tuple[Shaped[np.ndarray, "n *example"], Scores],
    anomalies: tuple[Shaped[np.ndarray, "k *example"], Scores],
    groups: GroupAssignment,
) -> tuple[Reranker | None, Scores]:
    """Fits a reranker, if cross-validation shows that it improves the average precision.

    Args:
        normal: Features, and held-out scores with NaN where there is none.
        anomalies: Features and scores.
        groups: Of the normal examples. A group stays in one fold.

    Returns:
        The reranker or None, and the normal scores as raised by rerankers that had not seen them.
    """
    rows = np.flatnonzero(np.isfinite(normal[1]))
    if min(len(rows) // 2, len(anomalies[1])) < 2:
        return None, normal[1]
    inputs = np.vstack([_build_inputs(*normal)[rows], _build_inputs(*anomalies)])
    scores, ids = np.r_[normal[1][rows], anomalies[1]], groups.group_ids[rows]
    is_anomaly = np.arange(len(scores)) >= len(rows)
    blocks = ids * FOLD_COUNT // (ids.max() + 1) if groups.margin else ids
    folds, raised = np.r_[blocks, np.arange(len(anomalies[1]))] % FOLD_COUNT, scores.copy()
    for held_out in folds == np.unique(folds)[:, None]:
        if is_anomaly[~held_out].all():
            return None, normal[1]
        reranker = _fit_logistic_model(inputs[~held_out], is_anomaly[~held_out])
        raised[held_out] = _raise_scores(reranker, inputs[held_out], scores[held_out])
    if compute_metrics(raised, is_anomaly)["ap"] <= compute_metrics(scores, is_anomaly)["ap"]:
        return None, normal[1]
    (held_out_scores := normal[1].copy())[rows] = raised[~is_anomaly]
    return _fit_logistic_model(inputs, is_anomaly), held_out_scores


def _build_inputs(x: Shaped[Any, "n *example"], scores: Scores) -> Inputs:
    """The logarithm of the score comes first."""
    xp, flat = scores.__array_namespace__(), x.reshape(len(x), -1)
    flat = xp.where(xp.isnan(flat), 0, flat).astype(np.float32)
    if x.ndim > 2 and flat.shape[1] > MAX_FLAT_VALUES:
        channels = flat.reshape(len(x), -1, x.shape[-1])
        flat = xp.hstack([channels.mean(1), channels.std(1)])
    return xp.hstack([xp.log(xp.maximum(scores, 1e-6))[:, None], flat])


def _expand_inputs(reranker: Reranker, inputs: Inputs) -> Float[Any, "n terms"]:
    xp = inputs.__array_namespace__()
    z = (inputs[:, reranker["inputs"]] - reranker["centers"][None]) / reranker["scales"][None]
    steps = xp.tanh((z[:, None] - reranker["knots"][None]) / reranker["widths"][None, None]) / 2
    return xp.hstack([xp.asinh(z), steps.reshape(len(z), -1)])


def _raise_scores(reranker: Reranker, inputs: Inputs, scores: Scores) -> Scores:
    xp = inputs.__array_namespace__()
    logits = _expand_inputs(reranker, inputs) @ reranker["weights"] - reranker["offset"]
    factors = xp.exp(
        reranker["gain"] * xp.clip(logits - reranker["onset"], 0, reranker["max_rise"])
    )
    return scores + abs(scores) * (factors - 1)


def _fit_logistic_model(inputs: Inputs, is_anomaly: np.ndarray) -> Reranker:
    """Fits with a unit ridge penalty, weighting the anomalies by the root of their rarity."""
    from sklearn.linear_model import LogisticRegression  # It is slow to import.

    normal = np.random.default_rng(0).permutation(inputs[~is_anomaly])[:MAX_NORMAL_COUNT]
    anomalies, center = inputs[is_anomaly], np.median(normal, 0)
    scales = normal.std(0) + 0.1 * np.median(normal.std(0)) + 1e-6
    selected = _select_inputs((anomalies - center) / scales)
    knots = np.quantile((normal - center)[:, selected] / scales[selected], KNOT_QUANTILES, axis=0)
    reranker = {
        "inputs": selected.astype(np.int32),
        "centers": center[selected],
        "scales": scales[selected],
        "knots": knots.astype(np.float32),
        "widths": (KNOT_WIDTH * (knots[-2] - knots[1]) + 0.02).astype(np.float32),
    }
    terms = _expand_inputs(reranker, np.vstack([normal, anomalies])).astype(float)
    labels = np.arange(len(terms)) >= len(normal)
    row_weights = np.where(labels, (len(normal) / len(anomalies)) ** 0.5, 1)
    classifier = LogisticRegression(solver="newton-cholesky").fit(terms, labels, row_weights)
    weights = classifier.coef_[0]
    median, high = np.quantile(terms[~labels] @ weights, [0.5, UNIT_QUANTILE])
    unit = max(high - median, 0.5)
    score_unit = np.clip(np.quantile(normal[:, 0], UNIT_QUANTILE) - center[0], 0.05, 2)
    fitted = {"weights": weights / unit, "offset": median / unit, "gain": GAIN * score_unit}
    fitted |= {"onset": ONSET, "max_rise": MAX_RISE}
    return reranker | {name: np.asarray(value, np.float32) for name, value in fitted.items()}


def _select_inputs(anomalies: Float[np.ndarray, "k inputs"]) -> Int[np.ndarray, " selected"]:
    """`anomalies` are standardised by the normal examples. The score is always selected."""
    separations = np.r_[np.inf, abs(np.arcsinh(anomalies[:, 1:]).mean(0))]
    return np.sort(np.argsort(-separations, kind="stable")[:MAX_INPUTS])
