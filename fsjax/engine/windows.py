"""Training from streamed examples: the resident loop's steps, on one window of an epoch at a time.

A window holds each run's next examples in that epoch's order, so the result is the resident one.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from fsjax.batches import Batch
from fsjax.engine import loop
from fsjax.engine.loop import History, Run, RunState

# What a stack of runs carries from window to window: their states, and this epoch's logs so far.
WindowState = tuple[RunState, History]


@dataclasses.dataclass(frozen=True)
class TrainWindow:
    step_count: int
    __name__ = "train_window"

    def __call__(
        self,
        states: WindowState,
        runs: Run,
        windows: Shaped[Array, "runs rows *example"],
        epoch: Array,
        first_step: Array,
    ) -> WindowState:
        def train_run(state: RunState, logs: History, run: Run, window: Array) -> WindowState:
            steps = first_step + jnp.arange(self.step_count)
            order = (jnp.arange(len(run.rows)) - first_step * run.schedule.batch_size) % run.count
            state, new = loop.train_steps(state, run, window, order, epoch, steps)
            return state, jax.tree.map(lambda old, x: old.at[steps].set(x, mode="drop"), logs, new)

        return jax.vmap(train_run)(*states, runs, windows)


def initialize(runs: Run, pool: loop.Pool, pretrained: Any) -> WindowState:
    states = loop.initialize(runs, pool, pretrained)
    return states, {name: jnp.zeros((len(runs.seed), runs.step_count)) for name in states.history}


def finish_epoch(states: WindowState, runs: Run, pool: loop.Pool, epoch: Array) -> WindowState:
    finish = jax.vmap(loop.finish_epoch, (0, 0, 0, None, None))
    return finish(*states, runs, pool, epoch), states[1]


def finish(states: WindowState, runs: Run, pool: loop.Pool) -> dict[str, Any]:
    return loop.finish(states[0], runs, pool)


@functools.partial(jax.vmap, in_axes=(0, None))
def get_epoch_orders(run: Run, epoch: Array) -> Int[Array, " capacity"]:
    return loop.get_epoch_order(run, epoch)


def count_step_examples(runs: Run, pool: loop.Pool, pretrained: Any) -> int:
    """Returns how many examples from the start of its batch a step reads, by tracing its loss."""
    counts = [runs.batch_width]

    class RecordingPool:
        shape, dtype = pool.shape, pool.dtype

        def __getitem__(self, rows: Array) -> Array:
            counts.append(rows.size)
            return jnp.zeros((*rows.shape, *self.shape[1:]), self.dtype)

    def trace_loss(runs: Run, pretrained: Any) -> Any:
        state, run = jax.tree.map(lambda x: x[0], (loop.initialize(runs, pool, pretrained), runs))
        batch = Batch(
            RecordingPool(), run.rows, run.count, jnp.int32(0), run.count, run.batch_width
        )
        return run.method.loss(state.variables, batch, jax.random.key(0), state.epoch_count)[0]

    jax.eval_shape(trace_loss, runs, pretrained)
    return max(counts)
