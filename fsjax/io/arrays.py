"""Files of named arrays: `.npz` and `.mat`. Nothing is unpickled."""

from pathlib import Path

import numpy as np

from fsjax.errors import report_read_errors

SUFFIXES = (".npz", ".mat")


def read_arrays(path: Path, *expected: str) -> dict[str, np.ndarray]:
    """Returns the first of `expected` that the file has, or else all, by lower-case name."""
    with report_read_errors(path):
        if path.suffix.lower() == ".mat":
            from scipy.io import loadmat

            return _select_arrays(
                {n: x for n, x in loadmat(path).items() if n[:2] != "__"}, expected
            )
        with np.load(path, allow_pickle=False) as file:
            return _select_arrays(file, expected)


def _select_arrays(
    arrays: dict[str, np.ndarray], expected: tuple[str, ...]
) -> dict[str, np.ndarray]:
    names = {name.lower(): name for name in arrays}
    return {name: arrays[names[name]] for name in [n for n in expected if n in names][:1] or names}
