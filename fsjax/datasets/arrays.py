"""`.npz` and `.mat` files: a split set (`x_train`, ...) or a labelled table (`X`, `y`)."""

from pathlib import Path

import numpy as np

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError, report_read_errors
from fsjax.io.arrays import read_arrays as read_arrays


def read(path: Path) -> Dataset:
    with report_read_errors(path):
        return build_dataset(path.stem, read_arrays(path), path)


def build_dataset(name: str, arrays: dict[str, np.ndarray], path: object) -> Dataset:
    """Builds a set from arrays with lower-case names. `path` names them in errors."""
    with report_read_errors(path):
        if {"x_train", "y_train", "x_test", "y_test"} <= arrays.keys():
            x_train, x_test = (_to_examples(arrays, key, path) for key in ("x_train", "x_test"))
            if x_train.shape[1:] != x_test.shape[1:]:
                raise InputError(f"{path}: x_train and x_test hold examples of different shapes")
            y_train, y_test = arrays["y_train"].ravel(), arrays["y_test"].ravel()
            return Dataset.from_classes(name, x_train, y_train, x_test, y_test)
        if {"x", "y"} <= arrays.keys():
            if not np.isin(arrays["y"], (0, 1)).all():
                raise InputError(f"{path}: y must hold 0 for normal and 1 for anomalous rows")
            anomalous = arrays["y"].ravel() == 1
            return Dataset.from_anomaly_labels(name, _to_examples(arrays, "x", path), anomalous)
    raise InputError(
        f"{path}: needs the arrays x_train, y_train, x_test and y_test, or X and y; "
        f"it has {', '.join(arrays) or 'none'}"
    )


def _to_examples(arrays: dict[str, np.ndarray], name: str, path: object) -> np.ndarray:
    array = arrays[name]
    if not 2 <= array.ndim <= 4:
        raise InputError(f"{path}: {name} has shape {array.shape}; expected 2 to 4 dimensions")
    if (array.dtype, array.ndim) in ((np.uint8, 3), (np.uint8, 4), (np.uint16, 4)):
        return array if array.ndim == 4 else array[..., None]
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise InputError(f"{path}: row {row} of {name} holds a value that is not finite")
    return array
