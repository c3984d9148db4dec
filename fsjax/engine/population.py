"""Stacks runs, and spreads them over devices in chunks that fit."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, Shaped

from fsjax import backend
from fsjax.engine import devices as device_utils
from fsjax.engine import loop
from fsjax.engine.chunks import Chunk, StreamedChunk, TrainedRun
from fsjax.engine.devices import AXIS, Devices, isolate
from fsjax.engine.input_pipeline import StreamedExamples
from fsjax.engine.progress import Progress
from fsjax.engine.schedule import Schedule, get_optimizer_constants, has_own_optimizer
from fsjax.kernels import sizing
from fsjax.methods import shares_batches
from fsjax.methods.base import Method, Variables

# A run may share a program with others if padding raises its cost by at most this factor.
MAX_PADDING_RATIO = 1.25


@dataclasses.dataclass(frozen=True)
class MemberSpec:
    """One run of a population. `rows` index the population's pool of examples."""

    method: Method
    schedule: Schedule
    seed: int
    rows: Int[np.ndarray, " rows"]

    @property
    def batch_size(self) -> int:
        from_fraction = math.ceil(self.schedule.batch_fraction * len(self.rows))
        return min(from_fraction or self.schedule.batch_size, len(self.rows))

    @property
    def step_count(self) -> int:
        """The steps in one epoch."""
        return math.ceil(len(self.rows) / self.batch_size)

    def count_shards(self, example_shape: tuple[int, ...], device_count: int) -> int:
        """Returns how many of these devices can share a batch, with enough for each to do."""
        if not (shares_batches(self.method) and self.schedule.epochs):
            return 1
        minimum = sizing.get_min_examples_per_device(self.method.count_positions(example_shape))
        return int(
            np.clip(self.batch_size // max(minimum, self.method.MIN_SHARD_SIZE), 1, device_count)
        )


class Footprint(NamedTuple):
    """The bytes that one run needs in training, estimated from shapes."""

    state_bytes: int
    activation_bytes: int


class Population:
    """Runs that share their static settings and draw their examples from one pool.

    Args:
        members: The runs. `group_members` tells which may be together.
        pool: The examples of all runs.
        pretrained: The result of the method's `load_pretrained`.
        devices: By default, all local ones.
        memory: The bytes for the runs on one device. With 0, the device decides.
        capacity: Rows are padded to this length, so that a refit on fewer need not compile again.
    """

    def __init__(
        self,
        members: Sequence[MemberSpec],
        pool: Shaped[np.ndarray, "pool *example"] | StreamedExamples,
        pretrained: Variables | None = None,
        *,
        devices: Devices | None = None,
        memory: int = 0,
        capacity: int = 0,
    ) -> None:
        for member in members:
            member.method.validate()
            member.schedule.validate()
            member.method.check(pool.shape[1:], len(member.rows))
        device_utils.release_programs_near_limit()
        devices = devices or backend.get_local_devices()
        self.size = len(members)
        self.shard_count = (
            1 if self.size > 1 else members[0].count_shards(pool.shape[1:], len(devices))
        )
        self.devices = devices[: self.size * self.shard_count]
        self.memory = memory or sizing.get_training_budget()
        self.runs = _stack_members(members, AXIS if self.shard_count > 1 else None, capacity)
        self.pool = device_utils.replicate(pool, self.devices)
        self.pretrained = device_utils.replicate(pretrained or {}, self.devices)

    def train(self) -> Iterator[TrainedRun]:
        """Yields the finished runs in order, holding only one chunk of them at a time."""
        with Progress(self.size) as progress:
            for chunk in self.iterate_chunks():
                for _ in chunk.train():
                    progress.show(chunk.indices[0] + chunk.completed_run_count)
                finished = chunk.finish()
                chunk.release_state()
                yield from finished.unstack()

    def iterate_chunks(self, indices: Sequence[int] | None = None) -> Iterator[Chunk]:
        """Yields the runs at these indices, or all, in chunks that have the same shape."""
        indices = range(self.size) if indices is None else indices
        chunk_class = StreamedChunk if isinstance(self.pool, StreamedExamples) else Chunk
        chunk_size = self.width * len(self.devices)
        for start in range(0, len(indices), chunk_size):
            selected = list(indices[start : start + chunk_size])
            # The last chunk is filled with repeats, whose results are dropped.
            slots = np.resize(selected, (len(self.devices), self.width))
            runs = jax.tree.map(lambda x, slots=slots: x[slots], self.runs)
            yield chunk_class(selected, runs, self.pool, self.pretrained, self.devices)

    @functools.cached_property
    def width(self) -> int:
        """The runs under `vmap` on one device: as many as fit, in chunks of equal size.

        A run that fills an accelerator alone trains alone, because `vmap` would only make its
        convolutions grouped, which is slower.
        """
        runs_per_device = math.ceil(self.size / len(self.devices))
        if runs_per_device == 1:
            return 1
        footprint = self.estimate_footprint()
        if sizing.fills_device(footprint.activation_bytes):
            return 1
        chunk_count = math.ceil(runs_per_device / max(1, self.memory // sum(footprint)))
        return math.ceil(runs_per_device / chunk_count)

    def estimate_footprint(self) -> Footprint:
        first = jax.tree.map(lambda x: x[:1], self.runs)
        trace = _get_footprint_tracer(backend.get_target())
        shapes = isolate(trace.eval_shape)(first, self.pool, self.pretrained)
        return Footprint(
            *(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(part)) for part in shapes)
        )


def group_members(members: Sequence[MemberSpec]) -> list[list[int]]:
    """Splits runs with equal static settings into populations, as lists of their indices.

    A population pads every batch to the largest and every epoch to the longest, so only runs of
    about one size are together. Padding could change the result of a method that does not declare
    `SHARES_BATCHES`, so the runs of such a method must have exactly the same batch size.
    """
    groups: list[list[int]] = []
    keys = list(map(_get_exact_settings, members))
    for index in sorted(range(len(members)), key=lambda i: (keys[i], _get_cost(members[i]))):
        last = groups[-1] if groups else []
        together = [members[i] for i in (*last, index)]
        padded_cost = max(x.batch_size for x in together) * max(x.step_count for x in together)
        is_cheap = padded_cost <= MAX_PADDING_RATIO * _get_cost(together[0])
        if last and keys[last[0]] == keys[index] and is_cheap:
            last.append(index)
        else:
            groups.append([index])
    return sorted(map(sorted, groups))


def _get_cost(member: MemberSpec) -> int:
    return member.batch_size * member.step_count


def _get_exact_settings(member: MemberSpec) -> tuple[Any, ...]:
    """Returns what must be equal in a population, beside the static fields."""
    method, schedule, step_count = member.method, member.schedule, member.step_count
    is_exact = schedule.epochs and not (shares_batches(method) and schedule.batch_fraction)
    return (
        member.batch_size if is_exact else 0,
        step_count if has_own_optimizer(method, schedule, step_count) else 0,
        get_optimizer_constants(method, schedule, step_count),
    )


def _stack_members(
    members: Sequence[MemberSpec], device_axis: str | None, capacity: int
) -> loop.Run:
    first = members[0]
    capacity = max(capacity, *(len(member.rows) for member in members))
    batch_width = max(member.batch_size for member in members)
    step_count = max(member.step_count for member in members)
    if not first.schedule.epochs:
        batch_width, step_count = min(capacity, first.schedule.batch_size), 1
    constants = get_optimizer_constants(first.method, first.schedule, step_count)
    runs = [
        loop.Run(
            member.method.to_arrays(),
            member.schedule.replace(batch_size=member.batch_size).to_arrays(),
            np.asarray(member.seed, np.uint32),  # type: ignore[arg-type]
            np.resize(member.rows, capacity).astype(np.int32),  # type: ignore[arg-type]
            np.asarray(len(member.rows), np.int32),  # type: ignore[arg-type]
            batch_width,
            step_count,
            device_axis,
            constants,
        )
        for member in members
    ]
    return jax.tree.map(lambda *values: np.stack(values), *runs)


@functools.cache
def _get_footprint_tracer(target: str) -> Any:
    """Returns a jitted function for each target, only so that JAX remembers the shapes."""

    def list_arrays(runs: loop.Run, pool: loop.Pool, pretrained: Variables) -> tuple[Any, Any]:
        state, run = jax.tree.map(lambda x: x[0], (loop.initialize(runs, pool, pretrained), runs))
        training_set = run.get_training_set(pool)
        if not run.schedule.epochs:
            return (state, run.method.finish(state.variables, training_set)), ()
        batch = training_set.replace(width=run.batch_width)

        def compute_loss(params: Any) -> Any:
            variables = state.variables | {"params": params}
            return run.method.loss(variables, batch, jax.random.key(0), state.epoch_count)[0]

        _, pullback = jax.vjp(compute_loss, state.variables["params"])
        # A step holds the state before and after it, and at the end there is the model too.
        return (state, state, state.variables), jax.tree.leaves(pullback)

    return jax.jit(list_arrays)
