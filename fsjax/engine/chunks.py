"""Trains the runs that are on the devices at one time, in segments that the host can interrupt."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from fsjax import threads
from fsjax.engine import loop, windows
from fsjax.engine.devices import Devices, get_program, isolate, shard
from fsjax.methods.base import Variables

# The compiled loop runs for about this long before the host may report progress or save.
SEGMENT_SECONDS = 1.0
FIRST_SEGMENT_STEPS = 32
# The size of one upload of streamed examples, unless a single step needs more.
WINDOW_BYTES = 1 << 22
# Float32 rounding alone leaves about a tenth of this between equal embeddings.
COLLAPSED_SPREAD = 1e-6


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A finished run, on the host. `history` has a value of each metric for each epoch it took."""

    model: Variables
    history: dict[str, Float[np.ndarray, " epochs"]]

    @property
    def losses(self) -> Float[np.ndarray, " epochs"]:
        return self.history["loss"]

    @property
    def status(self) -> str:
        if not np.isfinite(self.losses).all():
            return "diverged"
        return "collapsed" if (self.history["spread"][-1:] < COLLAPSED_SPREAD).any() else "ok"


@dataclasses.dataclass(frozen=True)
class StackedRuns:
    """The result of `loop.finish` on the devices, with the leading axes `(devices, width)`."""

    arrays: dict[str, Any]
    count: int  # Any further slots are repeats.

    def fetch(self) -> dict[str, Any]:
        """Copies the arrays to the host, with one leading axis over the runs."""

        def merge_axes(x: np.ndarray) -> np.ndarray:
            return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[: self.count]

        return jax.tree.map(merge_axes, jax.device_get(self.arrays))

    def unstack(self) -> list[TrainedRun]:
        return unstack_runs(self.fetch())

    def without_models(self) -> "StackedRuns":
        return StackedRuns(self.arrays | {"model": {}}, self.count)


def unstack_runs(arrays: dict[str, Any]) -> list[TrainedRun]:
    """Returns the runs in the result of `StackedRuns.fetch`."""
    return [
        TrainedRun(
            jax.tree.map(lambda x, index=index: x[index], arrays["model"]),
            {name: values[index, :epoch_count] for name, values in arrays["history"].items()},
        )
        for index, epoch_count in enumerate(arrays["epochs"])
    ]


class Chunk:
    """Runs that train together: `vmap` within each device, and `pmap` across the devices.

    Its programs start to compile as it is constructed.

    Args:
        indices: The position of each run in its population.
        runs: Stacked with the leading axes `(devices, width)`.
        pool: The examples, on the devices.
        pretrained: The pretrained weights, on the devices.
        devices: Where the runs train.
    """

    FUNCTIONS: Any = loop

    def __init__(
        self, indices: list[int], runs: loop.Run, pool: Any, pretrained: Variables, devices: Devices
    ) -> None:
        self.indices = indices
        self.runs = shard(runs, devices)
        self.pool = pool
        self.pretrained = pretrained
        self.devices = devices
        self.epoch = self.step = 0  # The next ones to train.
        self.seconds = 0.0  # The time spent in training, without compilation.
        self._segment_epochs = max(1, FIRST_SEGMENT_STEPS // runs.step_count)
        self._initialize = get_program(self.FUNCTIONS.initialize, devices, 1)
        self._finish = get_program(self.FUNCTIONS.finish, devices, 2)
        state_shapes = self._initialize.precompile(self.runs, pool, pretrained)
        if runs.schedule.epochs:
            self._compile_training(state_shapes)
        self.model_shapes = self._finish.precompile(state_shapes, self.runs, pool)["model"]

    @functools.cached_property
    def state(self) -> Any:
        """It is created on first use, so that a caller can start more compilations before that."""
        return self._initialize(self.runs, self.pool, self.pretrained)

    @property
    def run_state(self) -> loop.RunState:
        return self.state

    @property
    def is_done(self) -> bool:
        if self.epoch >= self.runs.schedule.epochs:
            return True
        return not jax.device_get(self.run_state.is_running).any()

    @property
    def completed_run_count(self) -> float:
        return len(self.indices) * self.epoch / self.runs.schedule.epochs

    @property
    def seconds_per_run(self) -> float:
        """The device time of one run. Devices that share a run's batch each count."""
        slot_count = self.runs.seed.size
        return self.seconds * slot_count if self.runs.device_axis else self.seconds / slot_count

    def train(self, segment_epochs: int = 0) -> Iterator[None]:
        """Trains to the end, and yields after each call of `advance(segment_epochs)`."""
        while not self.is_done:
            self.advance(segment_epochs)
            yield

    def advance(self, epochs: int = 0) -> None:
        """Trains for `epochs`, or by default for as many as take about `SEGMENT_SECONDS`."""
        stop = min(self.epoch + (epochs or self._segment_epochs), self.runs.schedule.epochs)
        state = jax.block_until_ready(self.state)
        self._advance.wait_until_compiled()
        start_time = time.perf_counter()
        state = self._advance(state, self.runs, self.pool, np.int32(self.epoch), np.int32(stop))
        self.state = jax.block_until_ready(state)
        elapsed = time.perf_counter() - start_time
        self.seconds += elapsed
        epochs_per_segment = SEGMENT_SECONDS * (stop - self.epoch) / elapsed
        self._segment_epochs = int(np.clip(epochs_per_segment, 1, 16 * self._segment_epochs))
        self.epoch = stop

    def get_histories(self) -> list[TrainedRun]:
        """Returns the runs so far, without their models."""
        arrays = {
            "model": {},
            "epochs": self.run_state.epoch_count,
            "history": self.run_state.history,
        }
        return StackedRuns(arrays, len(self.indices)).unstack()

    def finish(self) -> StackedRuns:
        """Returns the models as they are now."""
        return StackedRuns(self._finish(self.state, self.runs, self.pool), len(self.indices))

    def release_state(self) -> None:
        """Frees the devices' memory for the next chunk."""
        self.state = None

    def _compile_training(self, state_shapes: Any) -> None:
        self._advance = get_program(loop.advance, self.devices, 2, (0,))
        self._advance.precompile(state_shapes, self.runs, self.pool, np.int32(0), np.int32(0))


class StreamedChunk(Chunk):
    """Runs whose examples come a window at a time, so that they can stop within an epoch."""

    FUNCTIONS = windows
    _windows: Iterator[Any] | None = None

    @property
    def run_state(self) -> loop.RunState:
        return self.state[0]

    def advance(self, epochs: int = 0) -> None:
        """Trains to the end of the epoch, or without `epochs` for at most `SEGMENT_SECONDS`."""
        start_time, epoch = time.perf_counter(), np.int32(self.epoch)
        self._windows = self._windows or self._iterate_windows()
        for window in self._windows:
            state = jax.block_until_ready(self.state)  # This bounds the windows on the devices.
            self.state = self._advance(state, self.runs, window, epoch, np.int32(self.step))
            self.step += self._window_steps
            if not epochs and time.perf_counter() - start_time > SEGMENT_SECONDS:
                break
        if self.step >= self.runs.step_count:
            finish_epoch = get_program(windows.finish_epoch, self.devices, 2, (0,))
            self.state = finish_epoch(self.state, self.runs, self.pool, epoch)
            self.epoch += 1
            self.step, self._windows = 0, None
        jax.block_until_ready(self.state)
        self.seconds += time.perf_counter() - start_time

    def _compile_training(self, state_shapes: Any) -> None:
        runs = self.runs
        step_bytes = runs.seed.size * runs.batch_width * self.pool.example_bytes
        self._window_steps = int(np.clip(WINDOW_BYTES // step_bytes, 1, runs.step_count))
        first = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[2:]), x.dtype), runs)
        step_examples = isolate(windows.count_step_examples)(first, self.pool, self.pretrained)
        shard_padding = len(self.devices) - 1 if runs.device_axis else 0
        self._window_rows = (
            (self._window_steps - 1) * runs.batch_width + step_examples + shard_padding
        )
        self._advance = get_program(windows.TrainWindow(self._window_steps), self.devices, 3, (0,))

    def _iterate_windows(self) -> Iterator[Any]:
        """Yields the rest of this epoch's windows, each uploaded while the one before trains."""
        get_orders = get_program(windows.get_epoch_orders, self.devices, 1)
        orders = jax.device_get(get_orders(self.runs, np.int32(self.epoch)))
        sizes, counts = jax.device_get((self.runs.schedule.batch_size, self.runs.count))
        offsets = np.arange(self._window_rows)
        rows = [
            np.take_along_axis(orders, (step * sizes[..., None] + offsets) % counts[..., None], 2)
            for step in range(self.step, self.runs.step_count, self._window_steps)
        ]
        loaded = self.pool.iterate_windows(rows)
        return threads.prefetch(shard(window, self.devices) for window in loaded)
