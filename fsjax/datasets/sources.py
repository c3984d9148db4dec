"""Chooses the reader for a `data.source`."""

import dataclasses
from pathlib import Path

from fsjax.datasets import arrays, idx, kdd, labeled_files, mvtec, uea, visa
from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError
from fsjax.io.arrays import SUFFIXES
from fsjax.io.directories import find_mvtec_categories

SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"


def canonicalize_source(source: str) -> str:
    """Returns the source in a form that means the same from any working directory."""
    if not source:
        raise InputError("data.source is not set: pass --config.data.source=PATH")
    named = source == "sample" or source.startswith("tfds:")
    return source if named else str(Path(source).expanduser().resolve())


def load(source: str, *, label: str = "", reverse: bool = False) -> Dataset:
    """Reads `tfds:NAME`, `sample` or a path. The keywords are the config's `data` fields."""
    source = canonicalize_source(source)
    if source.startswith("tfds:"):
        from fsjax.datasets import tfds  # Slow to import.

        return tfds.read(source.removeprefix("tfds:"))
    if source == "sample":
        return dataclasses.replace(arrays.read(SAMPLE), name="sample")
    path = Path(source)
    if label or not path.exists():
        return labeled_files.read(path, label)
    if path.is_dir():
        if idx.has_idx_files(path):
            return idx.read(path)
        if categories := find_mvtec_categories(path):
            return mvtec.read(path, categories)
        if root := visa.find_root(path):
            return visa.read(path, root)
        if uea.find_files(path):
            return uea.read(path)
        if len(records := list(path.glob("kddcup.data*"))) == 1:
            return kdd.read(records[0], reverse)
    elif path.suffix.lower() in SUFFIXES:
        return arrays.read(path)
    elif "kdd" in path.name.lower():
        return kdd.read(path, reverse)
    return labeled_files.read(path, label)
