"""Runs jobs that have different programs at the same time, on disjoint devices."""

import collections
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from fsjax.engine.devices import Devices

_EXHAUSTED = object()


class Job(NamedTuple):
    """`start(devices)` returns an iterator that does some of the work for each item it yields."""

    start: Callable[[Devices], Iterator[Any]]
    device_count: int


def run_jobs(jobs: Sequence[Job], devices: Devices) -> Generator[Any, None, None]:
    """Yields the items of all jobs. Each job starts, in order, once enough devices are free.

    A job does not advance while the caller handles its last item. After an error, the other jobs
    stop at their next item.
    """
    if len(jobs) == 1 or all(job.device_count == len(devices) for job in jobs):
        for job in jobs:
            yield from job.start(devices[: job.device_count])
        return
    waiting, free = collections.deque(jobs), list(devices)
    running: dict[Future[Any], tuple[Iterator[Any], Devices]] = {}
    with ThreadPoolExecutor(len(devices), "fsjax-job") as executor:
        while waiting or running:
            while waiting and waiting[0].device_count <= len(free):
                job = waiting.popleft()
                assigned, free = tuple(free[: job.device_count]), free[job.device_count :]
                items = job.start(assigned)
                running[executor.submit(next, items, _EXHAUSTED)] = items, assigned
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                items, assigned = running.pop(future)
                if (item := future.result()) is _EXHAUSTED:
                    free = sorted([*free, *assigned], key=devices.index)
                    continue
                yield item
                running[executor.submit(next, items, _EXHAUSTED)] = items, assigned
