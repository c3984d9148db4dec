"""A user's own labelled data: whatever the estimators read."""

import dataclasses
from pathlib import Path

import numpy as np

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError, report_read_errors
from fsjax.io.dispatch import open_source
from fsjax.io.tables import ANOMALOUS_LABELS, NORMAL_LABELS


def read(path: Path, label: str) -> Dataset:
    """`label` is a column or a `.npy` file. Subfolders and `.ts` files need none."""
    source = open_source(path)
    len(source)  # Reads a table once for all runs.
    if is_file(label):
        with report_read_errors(label):
            labels = np.load(label, allow_pickle=False).ravel().astype(str)
    elif (result := source.get_classes(label)) is not None:
        labels = result
    else:
        raise InputError(
            f"{path}: has no labels; set data.label to a column or to a .npy file, or put images "
            "in a subfolder for each class"
        )
    words = np.char.replace(np.char.lower(labels), ".0", "")
    with report_read_errors(path):
        if "good" in words and not label:
            dataset = Dataset.from_anomaly_labels(path.stem, source, words != "good")
        elif label and np.isin(words, NORMAL_LABELS + ANOMALOUS_LABELS).all():
            dataset = Dataset.from_anomaly_labels(
                path.stem, source, np.isin(words, ANOMALOUS_LABELS)
            )
        else:
            dataset = Dataset.from_classes(path.stem, source, labels, source, labels)
    return dataclasses.replace(dataset, unsplit=True, is_user_file=True)


def is_file(label: str) -> bool:
    return label.lower().endswith(".npy")
