"""The config's `train` section, and the optimiser that it describes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from fsjax.errors import InputError
from fsjax.hyperparameters import Hyperparameters, static, traced
from fsjax.kernels import optimizers
from fsjax.methods.base import Method

# The fields that only an optimiser reads.
OPTIMIZER_FIELDS = ("learning_rate", "weight_decay", "halve_every")

# Fields and their values, for an optimiser that cannot take them as traced arrays.
OptimizerConstants = tuple[tuple[str, float], ...]


class Schedule(Hyperparameters):
    """How a run is optimised.

    Attributes:
        learning_rate: Adam's step size.
        weight_decay: The factor on the weights that is added to the gradient before Adam (L2).
        batch_size: The examples in one step.
        batch_fraction: If not 0, the batch size is this fraction of the training set instead.
        epochs: The most passes over the training set. With 0, the run is the untrained control.
        halve_every: The epochs between halvings of the learning rate, or 0 for a constant rate.
        patience: Training stops after this many epochs in a row in which the loss has fallen by
            less than 0.5%. With 0, it never stops early.
        keep_best: If True, the model is that of the epoch with the lowest training loss.
        ensemble_size: The number of models, with different initial weights, whose scores are
            averaged.
    """

    learning_rate: float = traced(1e-3)
    weight_decay: float = traced(0.0)
    batch_size: int = traced(128, minimum=1)
    batch_fraction: float = static(0.0)
    epochs: int = static(100)
    halve_every: int = static(0)
    patience: int = static(0)
    keep_best: bool = static(False)
    ensemble_size: int = static(1, minimum=1)


@dataclasses.dataclass
class _ScheduleView:
    """The argument of `Method.build_optimizer`. It records which fields the method reads."""

    schedule: Schedule
    step_count: int
    read_fields: set[str] = dataclasses.field(default_factory=set)

    def __getattr__(self, name: str) -> Any:
        self.read_fields.add(name)
        return getattr(self.schedule, name)


def build_optimizer(
    method: Method,
    schedule: Schedule,
    steps_per_epoch: int,
    epoch: Int[Array, ""] | int = 0,
    is_active: Bool[Array, ""] | bool = True,
) -> Any:
    """Returns the method's own Optax transformation, or else Adam at this epoch's learning rate.

    Unless `is_active`, the transformation leaves its state unchanged.
    """
    import optax  # It is slow to import, and a method that trains nothing never needs it.

    if own := method.build_optimizer(_ScheduleView(schedule, schedule.epochs * steps_per_epoch)):
        return optimizers.freeze_state_unless(own, is_active)
    halvings = epoch // schedule.halve_every if schedule.halve_every else 0
    learning_rate = schedule.learning_rate * 0.5 ** jnp.asarray(halvings, jnp.float32)
    return optax.chain(
        optax.add_decayed_weights(schedule.weight_decay),
        optimizers.scale_by_adam(is_active),
        optax.scale_by_learning_rate(learning_rate),
    )


def has_own_optimizer(method: Method, schedule: Schedule, steps_per_epoch: int) -> bool:
    """Returns whether the method builds an optimiser.

    Raises:
        InputError: If that optimiser ignores a field that the user has changed.
    """
    view = _ScheduleView(schedule, schedule.epochs * steps_per_epoch)
    if not schedule.epochs or method.build_optimizer(view) is None:
        return False
    defaults = Schedule.from_mapping(method.SCHEDULE)
    for name in OPTIMIZER_FIELDS:
        value = getattr(schedule, name)
        if name not in view.read_fields and value not in (0, getattr(defaults, name)):
            raise InputError(
                f"train.{name} is {value}, but the method's build_optimizer does not use "
                f"schedule.{name}"
            )
    return True


def get_optimizer_constants(
    method: Method, schedule: Schedule, steps_per_epoch: int
) -> OptimizerConstants:
    """Returns the traced fields, if the method's optimiser needs them as Python numbers.

    Several of Optax's learning-rate schedules compare their arguments in Python.
    """
    if not has_own_optimizer(method, schedule, steps_per_epoch):
        return ()

    def trace(method: Method, schedule: Schedule) -> None:
        build_optimizer(method, schedule, steps_per_epoch)

    try:
        jax.eval_shape(trace, method, schedule)
    except jax.errors.ConcretizationTypeError:
        return ("learning_rate", schedule.learning_rate), ("weight_decay", schedule.weight_decay)
    return ()
