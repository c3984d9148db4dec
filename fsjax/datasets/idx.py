"""Folders of IDX files, as MNIST and Fashion-MNIST are published."""

import gzip
import math
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError, report_read_errors


def has_idx_files(directory: Path) -> bool:
    return any(directory.glob("*idx?-ubyte*"))


def read(directory: Path) -> Dataset:
    arrays = []
    for split in ("train", "t10k"):
        arrays.append(_read_array(_locate_file(directory, f"{split}-images", 3), 3)[..., None])
        arrays.append(_read_array(_locate_file(directory, f"{split}-labels", 1), 1))
    with report_read_errors(directory):
        return Dataset.from_classes(directory.name, *arrays)


def _locate_file(directory: Path, stem: str, rank: int) -> Path:
    # Some unpackers write "images.idx3-ubyte" for "images-idx3-ubyte".
    names = [f"{stem}{joint}idx{rank}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise InputError(f"{directory / names[0]}: no such file, with or without .gz")


def _read_array(path: Path, rank: int) -> UInt8[np.ndarray, "..."]:
    with report_read_errors(path):
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if raw[:4] != bytes([0, 0, 8, rank]):
            raise InputError(f"{path}: is not an IDX file of {rank}-dimensional bytes")
        shape = np.frombuffer(raw, ">u4", rank, offset=4).tolist()
    values = np.frombuffer(raw, np.uint8, offset=4 + 4 * rank)
    if values.size != math.prod(shape):
        raise InputError(
            f"{path}: is truncated or damaged ({values.size:,} of {math.prod(shape):,} bytes)"
        )
    return values.reshape(shape)
