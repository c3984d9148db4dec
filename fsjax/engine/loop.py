"""The training of one run, as pure functions, and their lifts to a stack of runs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fsjax.hyperparameters import Hyperparameters, static, traced
from fsjax.methods.base import Batch, Method, Variables
from fsjax.trees import STATIC, Tree

# The fall in training loss that early stopping counts as an improvement.
MIN_IMPROVEMENT = 0.005
ADAM_DECAYS = (0.9, 0.999)  # Of Adam's moments.

Pool = Any  # The examples, as `Batch.pool`.
Logs = tuple[Float[Array, " steps"], Float[Array, " steps"]]  # The loss and the spread.


class Schedule(Hyperparameters):
    """How a run is optimised. Fields are the config's `train` section."""

    learning_rate: float = traced(1e-3)
    weight_decay: float = traced(0.0)  # Added to the gradient before Adam: coupled L2.
    batch_size: int = traced(128, least=1)
    batch_fraction: float = static(0.0)  # If set, a batch is this share of the training set.
    epochs: int = static(100)  # At most. With 0, the run is the untrained control.
    halve_every: int = static(0)  # Epochs between halvings of the rate; 0 for never.
    patience: int = static(0)  # Stop after this many epochs without improvement; 0 for never.
    keep_best: bool = static(False)  # Keep the epoch with the lowest training loss, not the last.


class Run(Tree):
    """All that sets one run apart. In a population, every leaf has a leading axis."""

    method: Method
    schedule: Schedule
    seed: Int[Array, ""]
    rows: Int[Array, " capacity"]  # Of the pool, padded: the first `count` are real.
    count: Int[Array, ""]
    batch_width: int = dataclasses.field(metadata=STATIC)  # The population's largest batch.
    steps: int = dataclasses.field(metadata=STATIC)  # The population's longest epoch.
    # The devices' axis, if all train this run.
    shared: str | None = dataclasses.field(metadata=STATIC)


class TrainState(Tree):
    variables: Variables
    optimizer: Any  # Optax's state.
    best: Variables  # Empty unless the schedule keeps the best epoch.
    lowest_loss: Float[Array, ""]
    epochs_without_improvement: Int[Array, ""]  # Epochs in a row without improvement.
    running: Bool[Array, ""]
    epochs: Int[Array, ""]  # Finished so far.
    losses: Float[Array, " epochs"]
    spreads: Float[Array, " epochs"]


def select_tree(condition: Bool[Array, ""], selected: Any, otherwise: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), selected, otherwise)


def apply_adam(
    params: Any, moments: Any, gradient: Any, schedule: Schedule, epoch: Array, active: Array
) -> tuple[Any, Any]:
    """Adam with coupled weight decay. Unless it is `active`, nothing changes."""
    import optax

    with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power.
        stepped = _build_moment_transform(schedule).update(gradient, moments, params)[1]
        # Were Optax's update derived from the old moments, XLA would copy them and the weights.
        moments = jax.lax.optimization_barrier(select_tree(active, stepped, moments))
        count, *averages = (optax.tree.get(moments, name) for name in ("count", "mu", "nu"))
        mean, square = map(optax.tree.bias_correction, averages, ADAM_DECAYS, [count] * 2)
    halvings = epoch // schedule.halve_every if schedule.halve_every else 0
    rate = schedule.learning_rate * 0.5 ** jnp.asarray(halvings, jnp.float32)
    moved = jax.tree.map(
        lambda w, m, v: w - rate * (m / (jnp.sqrt(v) + 1e-8)), params, mean, square
    )
    return select_tree(active, moved, params), moments


def _build_moment_transform(schedule: Schedule) -> Any:
    import optax  # Slow to import, and a memory never trains.

    decay = optax.add_decayed_weights(schedule.weight_decay)
    return optax.chain(decay, optax.scale_by_adam(*ADAM_DECAYS))


def get_training_set(run: Run, pool: Pool) -> Batch:
    return Batch(pool, run.rows, run.count, jnp.int32(0), run.count, len(run.rows))


def shuffle_rows(run: Run, key: PRNGKeyArray) -> Int[Array, " capacity"]:
    """Returns the run's rows in random order, then the padding, whose amount does not change it."""
    with jax.threefry_partitionable(True):  # Makes a draw the prefix of any longer draw.
        ranks = jax.random.bits(key, run.rows.shape) >> 1
    ranks = jnp.where(jnp.arange(len(run.rows)) < run.count, ranks, jnp.uint32(1 << 31))
    return jax.lax.sort_key_val(ranks, run.rows)[1]


@functools.partial(jax.vmap, in_axes=(0, None, None))
def initialize(run: Run, pool: Pool, pretrained: Variables) -> TrainState:
    variables = run.method.init(jax.random.key(run.seed), get_training_set(run, pool), pretrained)
    return _create_train_state(variables, run)


def _split_epoch_key(run: Run, epoch: Int[Array, ""]) -> PRNGKeyArray:
    """Returns a key for the order, and one for the steps."""
    return jax.random.split(jax.random.fold_in(jax.random.key(run.seed), epoch))


def _create_train_state(variables: Variables, run: Run) -> TrainState:
    schedule, optimizer = run.schedule, ()
    if schedule.epochs:
        transformation = run.method.build_optimizer(schedule) or _build_moment_transform(schedule)
        optimizer = transformation.init(variables["params"])
    history = jnp.zeros(max(schedule.epochs, 1))  # Orbax cannot store an empty array.
    return TrainState(
        variables=variables,
        optimizer=optimizer,
        best=variables if schedule.keep_best else {},
        lowest_loss=jnp.float32(jnp.inf),
        epochs_without_improvement=jnp.int32(0),
        running=jnp.bool(True),
        epochs=jnp.int32(0),
        losses=history,
        spreads=history,
    )


def apply_optimizer(
    run: Run, params: Any, optimizer: Any, gradient: Any, epoch: Array, active: Array
) -> tuple[Any, Any]:
    """Returns the parameters and the optimiser's state after a step, if it is `active`."""
    if (transformation := run.method.build_optimizer(run.schedule)) is None:
        return apply_adam(params, optimizer, gradient, run.schedule, epoch, active)
    import optax

    with jax.numpy_dtype_promotion("standard"):
        updates, stepped = transformation.update(gradient, optimizer, params)
        return select_tree(
            active, (optax.apply_updates(params, updates), stepped), (params, optimizer)
        )


def get_epoch_order(run: Run, epoch: Int[Array, ""]) -> Int[Array, " capacity"]:
    return shuffle_rows(run, _split_epoch_key(run, epoch)[0])


def train_steps(
    state: TrainState, run: Run, pool: Pool, order: Array, epoch: Array, steps: Int[Array, " steps"]
) -> tuple[TrainState, Logs]:
    """Takes these steps of an epoch whose examples are `pool[order]`."""
    step_key, size = _split_epoch_key(run, epoch)[1], jnp.asarray(run.schedule.batch_size)

    def step(carry: tuple[Variables, Any], index: Int[Array, ""]) -> tuple[Any, Any]:
        (variables, optimizer), first = carry, index * size
        # A run with a shorter epoch than its neighbours' repeats a batch, and drops the result.
        batch = Batch(pool, order, run.count, first % run.count, size, run.batch_width)
        batch = batch.shard(run.shared) if run.shared else batch
        key = jax.random.fold_in(step_key, index)
        (loss, report), gradient = jax.value_and_grad(
            lambda params: run.method.loss(variables | {"params": params}, batch, key, epoch),
            has_aux=True,
        )(variables["params"])
        if run.shared:
            gradient = jax.lax.pmean(gradient, run.shared)
        active = state.running & (first < run.count)
        params, optimizer = apply_optimizer(
            run, variables["params"], optimizer, gradient, epoch, active
        )
        updated = select_tree(
            active, report.updates, {name: variables[name] for name in report.updates}
        )
        return (variables | updated | {"params": params}, optimizer), (loss, report.spread)

    (variables, optimizer), logs = jax.lax.scan(step, (state.variables, state.optimizer), steps)
    return state.replace(variables=variables, optimizer=optimizer), logs


@functools.partial(jax.vmap, in_axes=(0, 0, None, None))
def train_epoch(state: TrainState, run: Run, pool: Pool, epoch: Int[Array, ""]) -> TrainState:
    order = get_epoch_order(run, epoch)
    state, logs = train_steps(state, run, pool, order, epoch, jnp.arange(run.steps))
    return finish_epoch(state, logs, run, pool, epoch)


def finish_epoch(
    state: TrainState, logs: Logs, run: Run, pool: Pool, epoch: Int[Array, ""]
) -> TrainState:
    """Records an epoch's losses, and decides whether the run goes on."""
    schedule, variables = run.schedule, state.variables
    is_taken = jnp.arange(run.steps) * schedule.batch_size < run.count
    loss, spread = (jnp.mean(log, where=is_taken) for log in logs)
    stalled_epochs = jnp.where(
        loss < state.lowest_loss * (1 - MIN_IMPROVEMENT), 0, state.epochs_without_improvement + 1
    )
    may_continue = stalled_epochs < (schedule.patience or schedule.epochs + 1)
    is_best = state.running & (loss < state.lowest_loss)
    may_continue |= epoch < (warm_up := min(run.method.warm_up_epochs(), schedule.epochs))
    state = TrainState(
        variables=variables,
        optimizer=state.optimizer,
        best=select_tree(is_best, variables, state.best) if schedule.keep_best else {},
        lowest_loss=jnp.where(is_best, loss, state.lowest_loss),
        epochs_without_improvement=stalled_epochs,
        running=state.running & may_continue & jnp.isfinite(loss),
        epochs=state.epochs + state.running.astype(jnp.int32),
        losses=state.losses.at[epoch].set(jnp.where(state.running, loss, 0.0)),
        spreads=state.spreads.at[epoch].set(jnp.where(state.running, spread, 0.0)),
    )
    if not warm_up:
        return state
    return jax.lax.cond(
        epoch + 1 == warm_up, lambda: _restart_after_warm_up(state, run, pool), lambda: state
    )


def _restart_after_warm_up(state: TrainState, run: Run, pool: Pool) -> TrainState:
    restarted = _create_train_state(
        run.method.after_warm_up(state.variables, get_training_set(run, pool)), run
    )
    return restarted.replace(
        running=state.running, epochs=state.epochs, losses=state.losses, spreads=state.spreads
    )


def advance(states: TrainState, runs: Run, pool: Pool, first: Array, stop: Array) -> TrainState:
    """Trains a stack of runs from epoch `first` up to `stop`, or until all have stopped."""
    return jax.lax.while_loop(
        lambda carry: (carry[0] < stop) & carry[1].running.any(),
        lambda carry: (carry[0] + 1, train_epoch(carry[1], runs, pool, carry[0])),
        (first, states),
    )[1]


@functools.partial(jax.vmap, in_axes=(0, 0, None))
def finish(state: TrainState, run: Run, pool: Pool) -> dict[str, Any]:
    variables = state.best if run.schedule.keep_best else state.variables
    model = run.method.finish(variables, get_training_set(run, pool))
    return {
        "model": model,
        "epochs": state.epochs,
        "losses": state.losses,
        "spreads": state.spreads,
    }
