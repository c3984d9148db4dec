"""Chooses the reader for a `data.source`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fsjax.datasets import arrays, idx, industrial, kdd, labeled_files, uea
from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError
from fsjax.io.arrays import SUFFIXES
from fsjax.io.categories import find_categories
from fsjax.io.dispatch import open_source

SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"

_IN_MEMORY: dict[str, Dataset] = {}


def from_arrays(name: str, **named_arrays: Any) -> str:
    """Makes arrays in memory available to the experiments of this process.

    >>> from_arrays("toy", x=[[0.0], [0.1], [0.2], [9.0]], y=[0, 0, 0, 1])
    'arrays:toy'

    Args:
        name: The data set's name in the results.
        **named_arrays: Either `x` and `y`, where 1 marks an anomaly, or `x_train`, `y_train`,
            `x_test` and `y_test` with the labels of classes.

    Returns:
        The value for `config.data.source`.
    """
    values = {key.lower(): np.asarray(array) for key, array in named_arrays.items()}
    source = f"arrays:{name}"
    _IN_MEMORY[source] = arrays.build_dataset(name, values, source)
    return source


def canonicalize_source(source: str) -> str:
    """Returns the source in a form that means the same from any working directory."""
    if not source:
        raise InputError("data.source is not set: pass --config.data.source=PATH")
    is_named = source == "sample" or source.startswith(("tfds:", "arrays:"))
    return source if is_named else str(Path(source).expanduser().resolve())


def list_collection(source: str) -> dict[str, str]:
    """Returns the sets in a directory of `.npz` or `.mat` files or of UEA sets, by name."""
    path = Path(source)
    entries = sorted(path.glob("[!.]*")) if path.is_absolute() and path.is_dir() else []
    sets = {}
    for entry in entries:
        if uea.is_archive_set(entry) if entry.is_dir() else entry.suffix.lower() in SUFFIXES:
            name = entry.name if entry.is_dir() or entry.stem in sets else entry.stem
            sets[name] = str(entry)
    return {} if sets and (uea.find_files(path) or idx.has_idx_files(path)) else sets


def load(source: str, *, label: str = "", reverse: bool = False) -> Dataset:
    """Reads any `data.source` that is a single set. The keywords are the config's `data` fields."""
    source = canonicalize_source(source)
    if source.startswith("tfds:"):
        from fsjax.datasets import tfds  # It is slow to import.

        return tfds.read(source.removeprefix("tfds:"))
    if source.startswith("arrays:"):
        if source not in _IN_MEMORY:
            raise InputError(f"{source}: is not in this process; call fsjax.datasets.from_arrays")
        return _IN_MEMORY[source]
    if source == "sample":
        return dataclasses.replace(arrays.read(SAMPLE), name="sample")
    path = Path(source)
    if label or not path.exists():
        return labeled_files.read(path, label)
    if path.is_dir():
        if idx.has_idx_files(path):
            return idx.read(path)
        if categories := find_categories(path):
            return industrial.read(path, categories)
        if uea.find_files(path):
            return uea.read(path)
        if len(records := list(path.glob("kddcup.data*"))) == 1:
            return kdd.read(records[0], reverse)
    elif path.suffix.lower() in SUFFIXES:
        return arrays.read(path)
    elif "kdd" in path.name.lower():
        return kdd.read(path, reverse)
    return labeled_files.read(path, label)


def reject_unused_fields(dataset: Dataset, data: Mapping[str, Any]) -> None:
    """Raises an `InputError` if a field of the config's `data` section would have no effect."""
    kind = open_source(dataset.x_train).kind
    is_unused = {
        "image_size": data["image_size"] and kind != "images",
        "length": data["length"] and kind != "series",
        "normal_count": data["normal_count"] > 1 and dataset.anomalous is not None,
    }
    for name in filter(is_unused.get, is_unused):
        raise InputError(f"data.{name} is {data[name]}, which does not apply to {dataset.name}")
