"""The KDD Cup 1999 connection records, as the two tasks KDD and KDDRev."""

from pathlib import Path

import numpy as np
import pandas as pd

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError, report_read_errors

COLUMNS = 41
# Protocol, service and flag. The other symbolic columns hold 0 or 1 already.
CATEGORICAL = [1, 2, 3]
# KDDRev keeps one attack to four ordinary connections.
ATTACK_RATIO = 0.25


def read(path: Path, reverse: bool) -> Dataset:
    """The attacks, which are the majority, are normal. If `reverse` is True, other traffic is."""
    with report_read_errors(path):
        frame = pd.read_csv(path, header=None)
        if frame.shape[1] != COLUMNS + 1:
            raise InputError(f"{path}: has {frame.shape[1]} columns; KDD has {COLUMNS + 1}")
        if (incomplete := frame.isna().any(axis=1)).any():
            raise InputError(f"{path}: record {incomplete.argmax() + 1} is incomplete")
        attack = (frame.pop(COLUMNS).str.rstrip(".").str.lower() != "normal").to_numpy()
        rows = pd.get_dummies(frame, columns=CATEGORICAL).to_numpy(np.float32)
    if not reverse:
        return Dataset.from_anomaly_labels("kdd", rows, ~attack)
    attacks = np.random.default_rng(0).permutation(np.flatnonzero(attack))
    kept = ~attack
    kept[attacks[: int(kept.sum() * ATTACK_RATIO)]] = True
    return Dataset.from_anomaly_labels("kddrev", rows[kept], attack[kept])
