"""Examples that stay at their source, and the Grain pipeline that brings them to the devices."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, Shaped

from fsjax.threads import MAX_WORKERS, count_cores
from fsjax.trees import STATIC, Tree

# One task of Grain reads about this many bytes of examples.
TASK_BYTES = 1 << 22

Examples = Shaped[np.ndarray, "n *example"]


class StreamedExamples(Tree):
    """An array that is never materialised. A compiled program that indexes it calls the host."""

    read: Callable[[Int[np.ndarray, " n"]], Examples] = dataclasses.field(metadata=STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Int[Array, " *shape"]) -> Array:
        result = jax.ShapeDtypeStruct((*rows.shape, *self.shape[1:]), self.dtype)
        return jax.pure_callback(self._load, result, rows, vmap_method="expand_dims")

    @property
    def example_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def iterate_windows(self, windows: Sequence[Int[np.ndarray, " *shape"]]) -> Iterator[Examples]:
        """Yields the examples at each array of rows, while threads read the next."""
        import grain  # Slow to import.

        task_count = min(
            windows[0].size, math.ceil(windows[0].size * self.example_bytes / TASK_BYTES)
        )

        buffers: dict[int, Examples] = {}

        def read_task(index: int) -> int:
            """Reads its part of a window in place, so that the copies are parallel too."""
            window, part = divmod(index, task_count)
            rows = windows[window].ravel()
            buffer = buffers.setdefault(window, np.empty((len(rows), *self.shape[1:]), self.dtype))
            start, stop = (len(rows) * (part + i) // task_count for i in (0, 1))
            buffer[start:stop] = self.read(rows[start:stop])
            return index  # Grain drops an element that is None.

        thread_count = min(MAX_WORKERS, count_cores())
        options = grain.ReadOptions(
            thread_count, prefetch_buffer_size=max(task_count, 2 * thread_count)
        )
        tasks = grain.MapDataset.range(len(windows) * task_count).map(read_task)
        parts = iter(tasks.to_iter_dataset(options))
        for window, rows in enumerate(windows):
            for _ in range(task_count):
                next(parts)
            yield buffers.pop(window).reshape(*rows.shape, *self.shape[1:])

    def _load(self, rows: Any) -> Examples:
        return next(self.iterate_windows([np.asarray(rows)]))
