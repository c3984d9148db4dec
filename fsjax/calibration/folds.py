"""Cross-validation folds that keep dependent examples together."""

import math

import numpy as np
from jaxtyping import Float, Int

from fsjax.calibration.constants import MAX_HELD_OUT
from fsjax.calibration.groups import GroupAssignment

Rows = Int[np.ndarray, " rows"]


def split_folds(groups: GroupAssignment, fold_count: int, seed: int) -> list[tuple[Rows, Rows]]:
    """Splits examples into at most `fold_count` folds, and stops at `MAX_HELD_OUT` held out.

    Args:
        groups: A group is held out whole. With a margin, a fold is one interval of groups, and the
            groups within the margin of it are not trained on.
        fold_count: The parts that the groups are divided into.
        seed: For the assignment of groups, and the order of the training examples.

    Returns:
        For each fold, the indices to train on and the indices to score.
    """
    (group_ids, margin), random = groups, np.random.default_rng(seed)
    if fold_count < 2 or len(distinct := np.unique(group_ids)) < 2:
        return []
    # Subsampled evenly, so that a log is not calibrated on one part of it alone.
    stride = math.ceil(len(group_ids) / MAX_HELD_OUT) if margin else 1
    folds: list[tuple[Rows, Rows]] = []
    order = distinct if margin else random.permutation(distinct)
    for ids in np.array_split(order, min(fold_count, len(distinct))):
        if not margin:
            ids = ids[: math.ceil(MAX_HELD_OUT * len(distinct) / len(group_ids))]
        is_held_out = is_related = np.isin(group_ids, ids)
        if margin:
            is_related = (group_ids >= ids[0] - margin) & (group_ids <= ids[-1] + margin)
        if not is_related.all():
            training_rows = random.permutation(np.flatnonzero(~is_related))
            folds.append((training_rows, np.flatnonzero(is_held_out)[::stride]))
        if not margin and sum(len(held_out) for _, held_out in folds) >= MAX_HELD_OUT:
            break
    return folds


def rescale_scores(
    scores: Float[np.ndarray, " n"], own: Float[np.ndarray, " m"], target: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " n"]:
    """Maps one model's scores to another's scale, by matching their quantiles.

    Args:
        scores: The first model's scores to convert.
        own: Its scores of some examples.
        target: The second model's scores of the same examples.
    """
    own, target = np.sort(own), np.sort(target)
    slope = np.ptp(target) / np.ptp(own) if np.ptp(own) else 1.0
    excess = scores - scores.clip(own[0], own[-1])
    return np.interp(scores, own, target) + slope * excess
