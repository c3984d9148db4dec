"""What every source of examples offers."""

import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Int, Shaped

from fsjax.errors import InputError

Indices = Sequence[int] | Int[np.ndarray, " taken"]


class Source:
    """A user's inputs, in order."""

    kind: ClassVar[str]  # As the estimators' `kind` spells it.
    noun: ClassVar[str]  # In a sentence.
    unit: ClassVar[str] = "Number"  # Ahead of an input's number.

    has_columns: ClassVar[bool] = False

    name: str
    # By index, the inputs that could not be read. While it is None, they raise instead.
    failures: dict[int, str] | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def get_known_length(self) -> int | None:
        """Returns the length, or None if that would take reading the whole source."""
        return len(self)

    def take(self, indices: Indices) -> "Source":
        raise NotImplementedError

    def compute_checksum(self) -> int:
        """Returns a checksum of all the inputs."""
        raise NotImplementedError

    def tolerate_failures(self) -> None:
        """Makes an unreadable file among many an entry in `failures`, and not an error."""

    def get_ids(self, indices: Int[np.ndarray, " n"]) -> Any:
        """Returns the inputs' names, or else their numbers from 1."""
        return indices + 1

    def format_title(self, index: int) -> str:
        (known_as,) = self.get_ids(np.array([index]))
        return known_as if isinstance(known_as, str) else f"{self.unit} {known_as:,}"

    def get_cells(self, columns: Sequence[str]) -> list[dict[str, str]]:
        """Returns these columns of each input, as text."""
        raise InputError(f"{self.name}: is not a table, so it has no columns")

    def get_groups(self, name: str) -> Any:
        """Returns the group of each input, from the part of the data that has this name."""
        raise InputError(f"{self.name}: has no columns or subfolders; give groups as a list")

    def get_classes(self, column: str = "") -> Shaped[np.ndarray, " n"] | None:
        """Returns the label of each input, if they come with any."""
        self._reject_column(column)
        return None

    def get_anomaly_labels(self, column: str = "") -> Bool[np.ndarray, " n"] | None:
        """Returns the true answers, if the labels say which inputs are anomalies."""
        self._reject_column(column)
        return None

    def _reject_column(self, column: str) -> None:
        if column:
            raise InputError(f"{self.name}: is not a table, so it has no column {column!r}")


def compute_checksum(pieces: Iterable[Any]) -> int:
    total = 0
    for piece in pieces:
        buffer: Any = piece if isinstance(piece, bytes) else np.ascontiguousarray(piece)
        total = zlib.crc32(buffer, total)
    return total


def format_path(path: PurePath) -> str:
    """Returns the path as text, even if its bytes are not UTF-8."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")
