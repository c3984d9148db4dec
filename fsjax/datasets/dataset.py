"""What every labelled source is read into."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int

from fsjax.io.source import Source, compute_checksum


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled examples, as an array or a `Source`. Labels index `classes`.

    Without `anomalous`, a test example is an anomaly if it is of another class. With it, each
    class is a problem of its own, as MVTec's categories are. Data that comes with no split has the
    same examples on both sides, and `unsplit` set.
    """

    name: str
    classes: tuple[str, ...]
    x_train: Any
    y_train: Int[np.ndarray, " train"]
    x_test: Any
    y_test: Int[np.ndarray, " test"]
    anomalous: Bool[np.ndarray, " test"] | None = None
    unsplit: bool = False
    # A user's own file, which each run reads as an estimator fitted on its examples would. The
    # papers' sets reach the method as they are.
    is_user_file: bool = False
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # Other names for classes.
    masks: Sequence[tuple[Path, ...]] = ()  # The files that mark each test image's defects.

    @functools.cached_property
    def checksums(self) -> dict[str, int]:
        """The checksums of all that a result depends on."""

        def compute(x: Any) -> int:
            return x.compute_checksum() if isinstance(x, Source) else compute_checksum([x])

        labels = [self.y_train, self.y_test, *([] if self.anomalous is None else [self.anomalous])]
        x_train = compute(self.x_train)
        x_test = x_train if self.unsplit else compute(self.x_test)
        return {"x_train": x_train, "x_test": x_test, "labels": compute_checksum(labels)}

    @classmethod
    def from_classes(cls, name: str, x_train: Any, y_train: Any, x_test: Any, y_test: Any) -> Self:
        """Builds a dataset whose classes are the sorted distinct labels, of any type."""
        if len(x_train) != len(y_train) or len(x_test) != len(y_test):
            raise ValueError("the numbers of examples and labels differ")
        given = np.concatenate([y_train, y_test])
        if given.dtype.kind == "U" and np.char.isdigit(np.char.replace(given, ".", "", 1)).all():
            given = given.astype(float)  # So that class 10 sorts after class 9.
        values, labels = np.unique(given, return_inverse=True)
        classes = tuple(f"{v:.15g}" if isinstance(v, float) else str(v) for v in values.tolist())
        return cls(name, classes, x_train, labels[: len(y_train)], x_test, labels[len(y_train) :])

    @classmethod
    def from_anomaly_labels(cls, name: str, x: Any, anomalous: Bool[np.ndarray, " n"]) -> Self:
        if len(x) != len(anomalous):
            raise ValueError("the numbers of examples and labels differ")
        labels = np.zeros(len(x), int)
        return cls(name, ("0",), x, labels, x, labels, anomalous, unsplit=True)
