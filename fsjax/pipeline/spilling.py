"""Keeps features in memory while they are few, and otherwise in a temporary file."""

import itertools
import tempfile
import threading
from collections.abc import Iterable

import numpy as np

from fsjax.engine.input_pipeline import Examples, StreamedExamples


def collect_examples(parts: Iterable[Examples], budget: float) -> Examples | StreamedExamples:
    """Concatenates `parts`, unless they have more than `budget` bytes."""
    parts, held, size = iter(parts), [], 0
    for part in parts:
        held.append(part)
        if (size := size + part.nbytes) > budget:
            break
    else:
        return np.concatenate(held) if held[1:] else held[0]
    shape, dtype, count = held[0].shape[1:], held[0].dtype, 0
    file, lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 (`read` owns it.)
    for part in itertools.chain(held, parts):
        file.write(np.ascontiguousarray(part, dtype).data)
        count += len(part)

    def read(rows: np.ndarray) -> Examples:
        examples = np.empty((len(rows), *shape), dtype)
        with lock:
            for example, row in zip(examples, rows.tolist(), strict=True):
                file.seek(row * example.nbytes)
                file.readinto(example.data)
        return examples

    return StreamedExamples(read, (count, *shape), dtype)
