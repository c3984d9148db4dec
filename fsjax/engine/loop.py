"""Repeats `training.train_step` for the epochs of a run, and maps that over a stack of runs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fsjax.batches import Batch
from fsjax.engine.schedule import OptimizerConstants, Schedule, build_optimizer
from fsjax.kernels.optimizers import select_tree
from fsjax.methods import is_built_in
from fsjax.methods.base import Method, Variables
from fsjax.training import TrainState, train_step
from fsjax.trees import STATIC, Tree

# The relative fall in training loss that early stopping counts as an improvement.
MIN_IMPROVEMENT = 0.005

Pool = Any  # The examples, as `Batch.pool`.
# The metrics of `train_step` by name, with one value for each step or for each epoch.
History = dict[str, Float[Array, " length"]]


class Run(Tree):
    """All that sets one run apart. In a population, every leaf has a leading axis.

    Attributes:
        rows: The training set, as indices into the pool. The first `count` are not padding.
        batch_width: The population's largest batch size.
        step_count: The steps of the population's longest epoch.
        device_axis: The name of the axis of devices, if they all train this one run.
        optimizer_constants: Replace traced fields of `schedule` in the optimiser.
    """

    method: Method
    schedule: Schedule
    seed: Int[Array, ""]
    rows: Int[Array, " capacity"]
    count: Int[Array, ""]
    batch_width: int = dataclasses.field(metadata=STATIC)
    step_count: int = dataclasses.field(metadata=STATIC)
    device_axis: str | None = dataclasses.field(metadata=STATIC)
    optimizer_constants: OptimizerConstants = dataclasses.field(metadata=STATIC)

    def get_training_set(self, pool: Pool) -> Batch:
        return Batch(pool, self.rows, self.count, jnp.int32(0), self.count, len(self.rows))

    def build_optimizer(
        self, epoch: Int[Array, ""] | int = 0, is_active: Bool[Array, ""] | bool = True
    ) -> Any:
        schedule = self.schedule.replace(**dict(self.optimizer_constants))
        return build_optimizer(self.method, schedule, self.step_count, epoch, is_active)


class RunState(Tree):
    """What a run carries from epoch to epoch. A checkpoint stores its leaves in this order."""

    variables: Variables
    optimizer_state: Any
    best_variables: Variables  # Empty unless the schedule keeps the best epoch.
    lowest_loss: Float[Array, ""]
    epochs_without_improvement: Int[Array, ""]
    is_running: Bool[Array, ""]
    epoch_count: Int[Array, ""]
    history: History


@functools.partial(jax.vmap, in_axes=(0, None, None))
def initialize(run: Run, pool: Pool, pretrained: Variables) -> RunState:
    training_set = run.get_training_set(pool)
    variables = run.method.init(jax.random.key(run.seed), training_set, pretrained)
    names = _list_metric_names(run, variables, training_set)
    length = max(run.schedule.epochs, 1)  # An untrained run's history has one unused entry.
    return _create_run_state(run, variables, {name: jnp.zeros(length) for name in names})


def advance(states: RunState, runs: Run, pool: Pool, first: Array, stop: Array) -> RunState:
    """Trains a stack of runs from epoch `first` up to `stop`, or until all have stopped."""

    def should_continue(carry: tuple[Array, RunState]) -> Array:
        epoch, states = carry
        return (epoch < stop) & states.is_running.any()

    def train_next_epoch(carry: tuple[Array, RunState]) -> tuple[Array, RunState]:
        epoch, states = carry
        return epoch + 1, train_epoch(states, runs, pool, epoch)

    return jax.lax.while_loop(should_continue, train_next_epoch, (first, states))[1]


@functools.partial(jax.vmap, in_axes=(0, 0, None))
def finish(state: RunState, run: Run, pool: Pool) -> dict[str, Any]:
    """Returns each run's model and history, under the keys that a checkpoint stores."""
    variables = state.best_variables if run.schedule.keep_best else state.variables
    model = run.method.finish(variables, run.get_training_set(pool))
    return {"model": model, "epochs": state.epoch_count, "history": state.history}


@functools.partial(jax.vmap, in_axes=(0, 0, None, None))
def train_epoch(state: RunState, run: Run, pool: Pool, epoch: Int[Array, ""]) -> RunState:
    order = get_epoch_order(run, epoch)
    state, step_metrics = train_steps(state, run, pool, order, epoch, jnp.arange(run.step_count))
    return finish_epoch(state, step_metrics, run, pool, epoch)


def train_steps(
    state: RunState, run: Run, pool: Pool, order: Array, epoch: Array, steps: Int[Array, " steps"]
) -> tuple[RunState, History]:
    """Takes these steps of an epoch whose examples are `pool[order]`."""
    _, step_key = _split_epoch_key(run, epoch)
    batch_size = jnp.asarray(run.schedule.batch_size)

    def take_step(carry: tuple[Variables, Any], step: Int[Array, ""]) -> tuple[Any, Any]:
        variables, optimizer_state = carry
        start = step * batch_size
        batch = Batch(pool, order, run.count, start % run.count, batch_size, run.batch_width)
        # A run that has stopped, or whose epoch is shorter than the others', drops the result.
        is_active = state.is_running & (start < run.count)
        optimizer = run.build_optimizer(epoch, is_active)
        stepped, metrics = train_step(
            TrainState(run.method, variables, optimizer, optimizer_state, epoch),
            batch.shard(run.device_axis) if run.device_axis else batch,
            jax.random.fold_in(step_key, step),
        )
        variables = select_tree(is_active, stepped.variables, variables)
        return (variables, stepped.optimizer_state), metrics

    carry, step_metrics = jax.lax.scan(take_step, (state.variables, state.optimizer_state), steps)
    return state.replace(variables=carry[0], optimizer_state=carry[1]), step_metrics


def finish_epoch(
    state: RunState, step_metrics: History, run: Run, pool: Pool, epoch: Int[Array, ""]
) -> RunState:
    """Records an epoch's mean metrics, and decides whether the run goes on."""
    schedule = run.schedule
    is_taken = jnp.arange(run.step_count) * schedule.batch_size < run.count
    means = {
        name: jnp.mean(x.astype(jnp.float32), where=is_taken) for name, x in step_metrics.items()
    }
    history = {
        name: values.at[epoch].set(jnp.where(state.is_running, means[name], 0.0))
        for name, values in state.history.items()
    }
    loss = means["loss"]
    has_improved = loss < state.lowest_loss * (1 - MIN_IMPROVEMENT)
    stalled_count = jnp.where(has_improved, 0, state.epochs_without_improvement + 1)
    warm_up = min(run.method.warm_up_epochs(), schedule.epochs)
    may_continue = (stalled_count < (schedule.patience or schedule.epochs + 1)) | (epoch < warm_up)
    is_best = state.is_running & (loss < state.lowest_loss)
    if schedule.keep_best:
        best_variables = select_tree(is_best, state.variables, state.best_variables)
        state = state.replace(best_variables=best_variables)
    state = state.replace(
        lowest_loss=jnp.where(is_best, loss, state.lowest_loss),
        epochs_without_improvement=stalled_count,
        is_running=state.is_running & may_continue & jnp.isfinite(loss),
        epoch_count=state.epoch_count + state.is_running.astype(jnp.int32),
        history=history,
    )
    if not warm_up:
        return state
    return jax.lax.cond(
        epoch + 1 == warm_up, lambda: _restart_after_warm_up(state, run, pool), lambda: state
    )


def get_epoch_order(run: Run, epoch: Int[Array, ""]) -> Int[Array, " capacity"]:
    """Returns the run's rows in random order, then the padding, whose amount does not change it."""
    order_key, _ = _split_epoch_key(run, epoch)
    with jax.threefry_partitionable(True):  # This makes a draw the prefix of any longer draw.
        ranks = jax.random.bits(order_key, run.rows.shape) >> 1
    ranks = jnp.where(jnp.arange(len(run.rows)) < run.count, ranks, jnp.uint32(1 << 31))
    return jax.lax.sort_key_val(ranks, run.rows)[1]


def _split_epoch_key(run: Run, epoch: Int[Array, ""]) -> PRNGKeyArray:
    """Returns a key for the order, and one for the steps."""
    return jax.random.split(jax.random.fold_in(jax.random.key(run.seed), epoch))


def _create_run_state(run: Run, variables: Variables, history: History) -> RunState:
    return RunState(
        variables=variables,
        optimizer_state=run.build_optimizer().init(variables["params"])
        if run.schedule.epochs
        else (),
        best_variables=variables if run.schedule.keep_best else {},
        lowest_loss=jnp.float32(jnp.inf),
        epochs_without_improvement=jnp.int32(0),
        is_running=jnp.bool(True),
        epoch_count=jnp.int32(0),
        history=history,
    )


def _restart_after_warm_up(state: RunState, run: Run, pool: Pool) -> RunState:
    variables = run.method.after_warm_up(state.variables, run.get_training_set(pool))
    restarted = _create_run_state(run, variables, state.history)
    return restarted.replace(is_running=state.is_running, epoch_count=state.epoch_count)


def _list_metric_names(run: Run, variables: Variables, training_set: Batch) -> list[str]:
    """Traces the loss of a user's method. The built-in losses report no metrics of their own."""
    if not run.schedule.epochs or is_built_in(run.method):
        return ["loss", "spread"]
    batch = training_set.replace(width=run.batch_width)
    _, report = jax.eval_shape(run.method.loss, variables, batch, jax.random.key(0), jnp.int32(0))
    return ["loss", "spread", *report.metrics]
