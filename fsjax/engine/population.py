"""Stacks runs, spreads them over devices in chunks that fit, and drives their training."""

import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from fsjax import backend, threads
from fsjax.engine import loop, windows
from fsjax.engine.devices import AXIS, Devices, get_program, isolate, replicate, shard
from fsjax.engine.input_pipeline import StreamedExamples
from fsjax.engine.progress import Progress
from fsjax.kernels import sizing
from fsjax.methods.base import Method, Variables

# How long the compiled loop runs before the host may report progress or save.
SEGMENT_SECONDS = 1.0
FIRST_SEGMENT_STEPS = 32
# Of streamed examples in one upload, unless a single step needs more.
WINDOW_BYTES = 1 << 22
# Float32 rounding alone leaves about a tenth of this between equal embeddings.
COLLAPSED_SPREAD = 1e-6


@dataclasses.dataclass(frozen=True)
class MemberSpec:
    """One run as its author sees it. `rows` index the population's pool of examples."""

    method: Method
    schedule: loop.Schedule
    seed: int
    rows: Int[np.ndarray, " rows"]

    @property
    def batch_size(self) -> int:
        share = math.ceil(self.schedule.batch_fraction * len(self.rows))
        return min(share or self.schedule.batch_size, len(self.rows))


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A finished run, on the host, with a loss and a spread for each epoch that it took."""

    model: Variables
    losses: Float[np.ndarray, " epochs"]
    spreads: Float[np.ndarray, " epochs"]

    @property
    def status(self) -> str:
        if not np.isfinite(self.losses).all():
            return "diverged"
        return "collapsed" if (self.spreads[-1:] < COLLAPSED_SPREAD).any() else "ok"


def unstack(finished: dict[str, Any]) -> list[TrainedRun]:
    """Returns the runs in the result of `Chunk.fetch`."""
    runs = [jax.tree.map(lambda x, i=i: x[i], finished) for i in range(len(finished["epochs"]))]
    return [
        TrainedRun(r["model"], r["losses"][: r["epochs"]], r["spreads"][: r["epochs"]])
        for r in runs
    ]


class Checkpointer:
    """Hooks around the training of each chunk. This base class keeps nothing."""

    memory = 0  # Bytes for the runs on one device. With 0, the device decides.
    stream = "auto"  # Or "always", or "never".
    segment_epochs = 0  # Between calls of `save_progress`. With 0, about `SEGMENT_SECONDS`.

    def select_pending(self, run_count: int) -> Sequence[int]:
        return range(run_count)

    def restore(self, chunk: "Chunk") -> None:
        """Called before the chunk trains, while its programs compile."""

    def save_progress(self, chunk: "Chunk") -> None:
        """Called after each segment of epochs."""

    def save_result(self, chunk: "Chunk", finished: dict[str, Any]) -> None:
        """Called with the result of `Chunk.finish`, which is still on the devices."""


class Population:
    """Runs that share their static settings and draw their examples from one pool.

    A run's result depends on its `MemberSpec` alone, whatever is beside it and wherever it runs.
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
        """Rows are padded to `capacity`, so that a refit on fewer need not compile anew."""
        for member in members:
            member.method.validate()
            member.schedule.validate()
            member.method.check(pool.shape[1:], len(member.rows))
        devices = devices or backend.get_local_devices()
        self.shard_count = _count_shards(members, pool.shape[1:], len(devices))
        self.devices = devices[: len(members) * self.shard_count]
        self.memory = memory or sizing.get_training_budget()
        self.epochs = members[0].schedule.epochs
        self.size = len(members)
        self.runs = _stack_members(members, AXIS if self.shard_count > 1 else None, capacity)
        self.pool, self.pretrained = replicate((pool, pretrained or {}), self.devices)

    def iterate_chunks(self, pending: Sequence[int] | None = None) -> Iterator["Chunk"]:
        """Returns the runs at these indices, in chunks of one shape whichever are left to do."""
        pending = range(self.size) if pending is None else pending
        for first in range(0, len(pending), step := self.width * len(self.devices)):
            kind = StreamedChunk if isinstance(self.pool, StreamedExamples) else Chunk
            yield kind(self, list(pending[first : first + step]), self.width)

    @functools.cached_property
    def width(self) -> int:
        """The runs on a device at once: as many as fit, in rounds of equal size."""
        if (share := math.ceil(self.size / len(self.devices))) == 1:
            return 1
        return math.ceil(share / math.ceil(share / max(1, self.memory // self.bytes_per_run)))

    def train(self, checkpointer: Checkpointer | None = None) -> Iterator[TrainedRun]:
        """Yields the pending runs in order, holding only one chunk of them at a time."""
        checkpointer = checkpointer or Checkpointer()
        pending = checkpointer.select_pending(self.size)
        with Progress(self.size, self.size - len(pending)) as progress:
            for chunk in self.iterate_chunks(pending):
                checkpointer.restore(chunk)
                while not chunk.done:
                    chunk.advance(checkpointer.segment_epochs)
                    checkpointer.save_progress(chunk)
                    progress.show(chunk.completed_run_count)
                finished = chunk.finish()
                del chunk.state
                checkpointer.save_result(chunk, finished)
                progress.complete(len(chunk.indices))
                yield from unstack(chunk.fetch(finished))

    @property
    def bytes_per_run(self) -> int:
        """An estimate, from shapes alone."""
        first = jax.tree.map(lambda x: x[:1], self.runs)
        shapes = jax.tree.leaves(
            isolate(_trace_training_arrays.eval_shape)(first, self.pool, self.pretrained)
        )
        return sum(shape.size * shape.dtype.itemsize for shape in shapes)


class Chunk:
    """Runs that train together: `width` of them under `vmap` on each device."""

    FUNCTIONS: Any = loop

    def __init__(self, population: Population, indices: list[int], width: int) -> None:
        self.population, self.indices = population, indices
        # The last chunk is filled with repeats, whose results are dropped.
        slots = np.resize(indices, (len(population.devices), width))
        devices, pool = population.devices, population.pool
        self.runs = shard(jax.tree.map(lambda x: x[slots], population.runs), devices)
        self._start = get_program(self.FUNCTIONS.initialize, devices, 1)
        self._finish = get_program(self.FUNCTIONS.finish, devices, 2)
        state_shapes = self._start.precompile(self.runs, pool, population.pretrained)
        if population.epochs:
            self._compile_training(state_shapes)
        self.model_shapes = self._finish.precompile(state_shapes, self.runs, pool)["model"]
        self.epoch = self.step = 0  # The next to train.
        self.seconds = 0.0  # Of training, without compilation.
        self._segment = max(1, FIRST_SEGMENT_STEPS // population.runs.steps)

    @functools.cached_property
    def state(self) -> Any:
        """Created on first use, so that a caller can start more compilations before that."""
        return self._start(self.runs, self.population.pool, self.population.pretrained)

    @property
    def train_state(self) -> loop.TrainState:
        return self.state

    @property
    def done(self) -> bool:
        return (
            self.epoch >= self.population.epochs
            or not jax.device_get(self.train_state.running).any()
        )

    @property
    def completed_run_count(self) -> float:
        return len(self.indices) * self.epoch / self.population.epochs

    def advance(self, epochs: int = 0) -> None:
        """Trains for `epochs`, or by default for as many as take about `SEGMENT_SECONDS`."""
        stop = min(self.epoch + (epochs or self._segment), self.population.epochs)
        arguments = jax.block_until_ready(self.state), self.runs, self.population.pool
        self._advance.wait_until_compiled()
        began = time.perf_counter()
        state = self._advance(*arguments, np.int32(self.epoch), np.int32(stop))
        self.state = jax.block_until_ready(state)
        self.seconds += (taken := time.perf_counter() - began)
        fitting = SEGMENT_SECONDS * (stop - self.epoch) / taken
        self._segment = int(np.clip(fitting, 1, 16 * self._segment))
        self.epoch = stop

    def finish(self) -> dict[str, Any]:
        """Returns the models and their histories, on the devices, with axes `(devices, width)`."""
        return self._finish(self.state, self.runs, self.population.pool)

    def fetch(self, tree: Any) -> Any:
        """Copies part of `finish`'s result to the host, with one leading axis over `indices`."""
        count = len(self.indices)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], jax.device_get(tree))

    def _compile_training(self, state_shapes: Any) -> None:
        self._advance = get_program(loop.advance, self.population.devices, 2, (0,))
        self._advance.precompile(
            state_shapes, self.runs, self.population.pool, np.int32(0), np.int32(0)
        )


class StreamedChunk(Chunk):
    """Runs whose examples come a window at a time, so that they can stop within an epoch."""

    FUNCTIONS = windows
    _windows: Iterator[Any] | None
    _window_steps: int

    @property
    def train_state(self) -> loop.TrainState:
        return self.state[0]

    def advance(self, epochs: int = 0) -> None:
        """Trains to the end of the epoch, or without `epochs` for at most `SEGMENT_SECONDS`."""
        population, began = self.population, time.perf_counter()
        epoch, self._windows = np.int32(self.epoch), self._windows or self._iterate_windows()
        for window in self._windows:
            # Waiting bounds the windows on the devices.
            state = self._advance(
                jax.block_until_ready(self.state), self.runs, window, epoch, np.int32(self.step)
            )
            self.state, self.step = state, self.step + self._window_steps
            if not epochs and time.perf_counter() - began > SEGMENT_SECONDS:
                break
        if self.step >= population.runs.steps:
            program = get_program(windows.finish_epoch, population.devices, 2, (0,))
            self.state = program(self.state, self.runs, population.pool, epoch)
            self.epoch, self.step, self._windows = self.epoch + 1, 0, None
        jax.block_until_ready(self.state)
        self.seconds += time.perf_counter() - began

    def _compile_training(self, state_shapes: Any) -> None:
        population, self._windows = self.population, None
        runs, first = population.runs, jax.tree.map(lambda x: x[:1], population.runs)
        step_bytes = self.runs.seed.size * runs.batch_width * population.pool.example_bytes
        self._window_steps = int(np.clip(WINDOW_BYTES // step_bytes, 1, runs.steps))
        step_examples = isolate(windows.count_step_examples)(
            first, population.pool, population.pretrained
        )
        self._window_rows = (
            (self._window_steps - 1) * runs.batch_width + step_examples + population.shard_count - 1
        )
        self._advance = get_program(
            windows.TrainWindow(self._window_steps), population.devices, 3, (0,)
        )

    def _iterate_windows(self) -> Iterator[Any]:
        """Yields the rest of this epoch's windows, each uploaded while the one before trains."""
        devices = self.population.devices
        orders = get_program(windows.get_epoch_orders, devices, 1)(self.runs, np.int32(self.epoch))
        orders, sizes, counts = jax.device_get(
            (orders, self.runs.schedule.batch_size, self.runs.count)
        )
        offsets = np.arange(self._window_rows)
        rows = [
            np.take_along_axis(orders, (step * sizes[..., None] + offsets) % counts[..., None], 2)
            for step in range(self.step, self.population.runs.steps, self._window_steps)
        ]
        loaded = self.population.pool.iterate_windows(rows)
        return threads.prefetch(shard(window, devices) for window in loaded)


def _count_shards(
    members: Sequence[MemberSpec], example_shape: tuple[int, ...], devices: int
) -> int:
    """Returns the devices that split each batch of a lone run, as far as each has enough to do."""
    first = members[0]
    if len(members) > 1 or not (first.method.SHARES_BATCHES and first.schedule.epochs):
        return 1
    least = sizing.get_min_examples_per_device(first.method.count_positions(example_shape))
    return int(np.clip(first.batch_size // least, 1, devices))


def _stack_members(members: Sequence[MemberSpec], shared: str | None, capacity: int) -> loop.Run:
    capacity = max(capacity, *(len(member.rows) for member in members))
    width = max(member.batch_size for member in members)
    steps = max(math.ceil(len(member.rows) / member.batch_size) for member in members)
    if not members[0].schedule.epochs:
        width, steps = min(capacity, members[0].schedule.batch_size), 1

    def leaves(member: MemberSpec) -> tuple[Any, ...]:
        schedule = member.schedule.replace(batch_size=member.batch_size)
        rows, count = np.resize(member.rows, capacity).astype(np.int32), np.int32(len(member.rows))
        return member.method.to_arrays(), schedule.to_arrays(), np.uint32(member.seed), rows, count

    stacked = jax.tree.map(lambda *each: np.stack(each), *map(leaves, members))
    method, schedule, seed, rows, count = stacked
    return loop.Run(method, schedule, seed, rows, count, width, steps, shared)


@jax.jit  # Only so that the shapes are remembered.
def _trace_training_arrays(runs: loop.Run, pool: loop.Pool, pretrained: Variables) -> Any:
    """What a run holds in training: its state, the update, and what the gradient keeps."""
    state, run = jax.tree.map(lambda x: x[0], (loop.initialize(runs, pool, pretrained), runs))
    everything = loop.get_training_set(run, pool)
    batch, key = everything.replace(width=run.batch_width), jax.random.key(0)

    def loss(params: Any) -> Any:
        return run.method.loss(state.variables | {"params": params}, batch, key, state.epochs)[0]

    residuals = jax.vjp(loss, state.variables["params"])[1] if run.schedule.epochs else ()
    return state, state, jax.tree.leaves(residuals), run.method.finish(state.variables, everything)
