"""Trains and scores one model, as pure functions of plain arrays.

The functions work under `jax.jit`, `jax.vmap`, `jax.pmap`, `jax.grad` and `jax.jvp`. `train.py` and
the estimators map this same `train_step` over runs and devices.

>>> import jax, optax
>>> from fsjax.methods.neutral import NeuTraLADMethod
>>> key = jax.random.key(0)
>>> x_train = jax.random.normal(key, (64, 6))
>>> state = create_train_state(NeuTraLADMethod(), key, x_train, optimizer=optax.adam(1e-3))
>>> for x_batch in x_train.reshape(4, 16, 6):
...     state, metrics = jax.jit(train_step)(state, x_batch, key)
>>> score_examples(state, x_train, x_train[:5]).shape
(5,)
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Shaped

from fsjax.batches import Batch
from fsjax.kernels import sizing
from fsjax.methods.base import Method, Variables
from fsjax.trees import STATIC, Tree

if TYPE_CHECKING:
    import optax

Metrics = dict[str, Float[Array, ""]]


class TrainState(Tree):
    """One model in training. It is a pytree.

    Attributes:
        method: The loss, the network and their hyper-parameters.
        variables: Flax collections by name. Only "params" is trained.
        optimizer: Any Optax transformation.
        optimizer_state: The state of `optimizer`.
        epoch: The epoch that the method's loss is given. `train_step` does not advance it.
    """

    method: Method
    variables: Variables
    optimizer: optax.GradientTransformation = dataclasses.field(metadata=STATIC)
    optimizer_state: Any
    epoch: Int[Array, ""]


def create_train_state(
    method: Method,
    key: PRNGKeyArray,
    x_train: Shaped[ArrayLike, "n *example"],
    optimizer: optax.GradientTransformation,
) -> TrainState:
    """Initialises a model, with any pretrained weights that `method` names.

    Args:
        method: For example, `FewSOMEMethod()` or `NeuTraLADMethod()`.
        key: Draws the initial weights. `train.py` uses `jax.random.key(seed)`.
        x_train: The normal examples. Images are `(n, height, width, channels)` from 0 to 255,
            series are `(n, time, channels)`, and tables are `(n, columns)`.
        optimizer: Any Optax transformation.

    Returns:
        The state before the first step.
    """
    training_set = Batch.from_examples(x_train)
    method.check(training_set.pool.shape[1:], training_set.width)
    variables = method.init(key, training_set, method.load_pretrained())
    optimizer_state = optimizer.init(variables["params"])
    return TrainState(method, variables, optimizer, optimizer_state, jnp.int32(0))


def train_step(
    state: TrainState, x_batch: Shaped[ArrayLike, "batch *example"] | Batch, key: PRNGKeyArray
) -> tuple[TrainState, Metrics]:
    """Takes one step of the optimiser on one batch.

    Args:
        state: The model before the step.
        x_batch: Normal examples. The engine passes a `Batch`, which may be padded, or be one
            device's shard of a larger batch.
        key: For any randomness in the loss.

    Returns:
        The new state, and the metrics before the update: "loss", "spread" (which is near zero if
        the embeddings have collapsed), and any that the method reports.
    """
    import optax  # It is slow to import, and a method that trains nothing never needs it.

    batch = x_batch if isinstance(x_batch, Batch) else Batch.from_examples(x_batch)
    params = state.variables["params"]

    def compute_loss(params: Any) -> Any:
        return state.method.loss(state.variables | {"params": params}, batch, key, state.epoch)

    (loss, report), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
    if batch.device_axis:
        gradients = jax.lax.pmean(gradients, batch.device_axis)
    with jax.numpy_dtype_promotion("standard"):  # Optax mixes integer and float arrays.
        updates, optimizer_state = state.optimizer.update(gradients, state.optimizer_state, params)
        params = optax.apply_updates(params, updates)
    variables = state.variables | report.updates | {"params": params}
    metrics = {"loss": loss, "spread": report.spread, **report.metrics}
    return state.replace(variables=variables, optimizer_state=optimizer_state), metrics


@jax.jit
def score_examples(
    state: TrainState,
    x_train: Shaped[ArrayLike, "n *example"],
    x_test: Shaped[ArrayLike, "tests *example"],
) -> Float[Array, " tests"]:
    """Scores examples with the model as it is in `state`.

    Args:
        state: The model.
        x_train: The normal examples. FewSOME measures the distance to the nearest of them.
        x_test: The examples to score. They pass through the network in batches.

    Returns:
        The scores, with shape `(len(x_test),)`. Higher is more anomalous.
    """
    method, test_set = state.method, Batch.from_examples(x_test)
    model = method.finish(state.variables, Batch.from_examples(x_train))
    _, batch_size = sizing.get_batch_sizes(method.count_positions(test_set.pool.shape[1:]))
    return test_set.map(lambda x: method.score(model, x), batch_size)
