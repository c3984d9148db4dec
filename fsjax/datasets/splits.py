"""One-class splits: which rows a run trains on, which it is tested on, and the right answers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError

VALIDATION_FRACTION = 0.2

Rows = Int[np.ndarray, " rows"]


class Protocol(NamedTuple):
    """The config's `data` fields that decide a split. `fsjax.config` describes each."""

    shots: int = 0
    contamination: float = 0.0
    normal_count: int = 1
    test_limit: int = 0
    shuffle: bool = True
    validation: bool = False


@dataclasses.dataclass(frozen=True)
class Split:
    """`test` indexes the test examples, or the training examples under validation."""

    train: Rows
    test: Int[np.ndarray, " test"]
    anomalous: Bool[np.ndarray, " test"]
    spare: Int[np.ndarray, " spare"]  # Normal training examples that the run did not draw.


def find_class_indices(dataset: Dataset, expected: Sequence[int | str]) -> list[int]:
    """Finds each class by its name or, where names are not numbers, by its position."""
    numbered = all(name.isdigit() for name in dataset.classes)
    index = {} if numbered else {str(i): i for i in range(len(dataset.classes))}
    index |= {name.casefold(): i for i, name in enumerate(dataset.classes)}
    aliases = {alias: name for alias, name in dataset.aliases.items() if name in index}
    index = {alias.casefold(): index[name] for alias, name in aliases.items()} | index
    for name in expected:
        if str(name).casefold() not in index:
            raise InputError(
                f"data.normal_classes: {dataset.name} has no class {name!r}; "
                f"its classes are {', '.join(aliases or dataset.classes)}"
            )
    indices = [index[str(name).casefold()] for name in expected]
    if len(set(indices)) < len(indices):
        raise InputError("data.normal_classes names a class twice")
    return indices or list(range(len(dataset.classes)))


def draw_split(dataset: Dataset, normal_class: int, seed: int, protocol: Protocol) -> Split:
    """Returns the split of one run. It depends on nothing but these arguments."""
    random = np.random.default_rng([seed, normal_class])
    if dataset.unsplit:
        normal, others, test, anomalous = _split_half_of_normals(
            dataset, normal_class, random, protocol
        )
    else:
        normal, others, test, anomalous = _split_one_vs_rest(dataset, normal_class, protocol)
    if protocol.validation and (dataset.anomalous is not None or dataset.unsplit):
        kept = _select_validation_examples(anomalous)
        test, anomalous = test[kept], anomalous[kept]
    name = f"class {dataset.classes[normal_class]} of {dataset.name}"

    shots = protocol.shots or len(normal)
    if not 0 < shots <= len(normal):
        raise InputError(f"data.shots is {shots}, but {name} has {len(normal)} training examples")
    train, spare = np.split(random.permutation(normal), [shots])
    # Rounded first, or 30 * 0.1 would count as more than 3.
    intruders = math.ceil(round(shots * protocol.contamination, 9))
    # Where there is no split, they are taken from the test set, which must keep one.
    if intruders > (available := max(len(others) - dataset.unsplit, 0)):
        raise InputError(
            f"data.contamination needs {intruders} anomalies to train on; {name} can spare "
            f"{available}: lower it, or data.shots"
        )
    if intruders:
        train[shots - intruders :] = random.choice(others, intruders, replace=False)
        train = random.permutation(train)
        if dataset.unsplit:
            unseen = ~np.isin(test, train)
            test, anomalous = test[unseen], anomalous[unseen]

    if 0 < protocol.test_limit < len(test):  # Not the run's seed: all runs share one subsample.
        kept = np.sort(np.random.default_rng(0).permutation(len(test))[: protocol.test_limit])
        test, anomalous = test[kept], anomalous[kept]
    if anomalous.all() or not anomalous.any():
        hint = "; raise data.test_limit" if protocol.test_limit else ""
        raise InputError(f"the test set for {name} needs both normal and anomalous examples{hint}")
    return Split(train, test, anomalous, spare)


def _select_validation_examples(anomalous: Bool[np.ndarray, " test"]) -> Rows:
    """Returns a fixed fifth of the normal and of the anomalous test examples.

    It serves the sets whose only labelled anomalies are those of the test set.
    """
    order = np.random.default_rng(0).permutation(len(anomalous))
    by_label = (order[anomalous[order] == label] for label in (False, True))
    parts = [rows[: math.ceil(VALIDATION_FRACTION * len(rows))] for rows in by_label]
    return np.sort(np.concatenate(parts))


def _split_one_vs_rest(
    dataset: Dataset, normal_class: int, protocol: Protocol
) -> tuple[Rows, Rows, Rows, np.ndarray]:
    if dataset.anomalous is not None:
        test = np.flatnonzero(dataset.y_test == normal_class)
        normal = np.flatnonzero(dataset.y_train == normal_class)
        return normal, normal[:0], test, dataset.anomalous[test]
    normal_classes = _list_normal_classes(dataset, normal_class, protocol)
    train, test = np.arange(len(dataset.y_train)), np.arange(len(dataset.y_test))
    labels = dataset.y_test
    if protocol.validation:
        shuffled = np.random.default_rng(0).permutation(train)
        test, train = map(np.sort, np.split(shuffled, [int(len(train) * VALIDATION_FRACTION)]))
        labels = dataset.y_train[test]
    is_normal = np.isin(dataset.y_train[train], normal_classes)
    return train[is_normal], train[~is_normal], test, ~np.isin(labels, normal_classes)


def _split_half_of_normals(
    dataset: Dataset, normal_class: int, random: np.random.Generator, protocol: Protocol
) -> tuple[Rows, Rows, Rows, np.ndarray]:
    anomalous = dataset.anomalous
    if anomalous is None:
        anomalous = ~np.isin(dataset.y_train, _list_normal_classes(dataset, normal_class, protocol))
    normal = np.flatnonzero(~anomalous)
    train = (random.permutation(normal) if protocol.shuffle else normal)[: len(normal) // 2]
    test = np.setdiff1d(np.arange(len(anomalous)), train)
    return train, np.flatnonzero(anomalous), test, anomalous[test]


def _list_normal_classes(
    dataset: Dataset, first: int, protocol: Protocol
) -> Int[np.ndarray, " normal"]:
    return (first + np.arange(protocol.normal_count)) % len(dataset.classes)
