"""Overlaps work on threads, in order and with bounded memory. NumPy and Pillow release the GIL."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

MAX_WORKERS = 16


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(
    function: Callable[[T], U], items: Iterable[T], worker_count: int = 0
) -> Iterator[U]:
    """Like `map`, with at most one result per worker computed ahead of the consumer.

    Args:
        function: Called on a worker thread, unless there is only one item.
        items: Consumed on the calling thread.
        worker_count: With 0, one more than there are cores, up to `MAX_WORKERS`.
    """
    items = iter(items)
    if len(first_items := list(itertools.islice(items, 2))) < 2:
        yield from map(function, first_items)
        return
    worker_count = worker_count or min(MAX_WORKERS, 1 + count_cores())
    pending: collections.deque[Future[U]] = collections.deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for item in itertools.chain(first_items, items):
            pending.append(pool.submit(function, item))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Advances `items`, which must not yield None, on another thread, one ahead of the consumer."""
    fetched = map_in_threads(lambda _: next(items, None), itertools.count(), worker_count=1)
    return itertools.takewhile(lambda item: item is not None, fetched)  # type: ignore[arg-type]


class SerialExecutor:
    """Runs tasks in order on one thread. After a failure, it skips the remaining tasks."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._last: Future[Any] | None = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        def run_after(previous: Future[Any] | None) -> None:
            if previous:
                previous.result()
            function(*arguments)

        self._last = self._pool.submit(run_after, self._last)

    def wait(self) -> None:
        """Blocks until all tasks have run, and raises the first error."""
        if self._last:
            self._last.result()

    def close(self) -> None:
        self._pool.shutdown()
        self.wait()
