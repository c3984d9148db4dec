"""Optax transformations that a run can skip, in the forms that update their state in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from fsjax import backend

ADAM_DECAYS, ADAM_EPSILON = (0.9, 0.999), 1e-8


def select_tree(condition: Bool[Array, ""] | bool, selected: Any, otherwise: Any) -> Any:
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(condition, new, old), selected, otherwise
    )


def freeze_state_unless(optimizer: Any, is_active: Bool[Array, ""] | bool) -> Any:
    """Returns `optimizer`, except that its state stays as it is unless `is_active`."""
    import optax  # It is slow to import, and a method that trains nothing never needs it.

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, stepped = optimizer.update(gradients, state, params)
        return updates, select_tree(is_active, stepped, state)

    return optax.GradientTransformation(optimizer.init, update)


def scale_by_adam(is_active: Bool[Array, ""] | bool) -> Any:
    """Returns `optax.scale_by_adam`, with moments that change only if `is_active`.

    On a CPU, XLA would fuse Optax's update with the computation of the new moments from the old
    ones, and would copy the old ones for that. A FewSOME fit then takes 40% longer. There, the
    update is derived from the stored new moments instead.
    """
    import optax

    adam = freeze_state_unless(optax.scale_by_adam(*ADAM_DECAYS, ADAM_EPSILON), is_active)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        state = jax.lax.optimization_barrier(adam.update(gradients, state, params)[1])
        moments, counts = (state.mu, state.nu), [state.count] * 2
        means, squares = map(optax.tree.bias_correction, moments, ADAM_DECAYS, counts)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + ADAM_EPSILON), means, squares), state

    return adam._replace(update=update) if backend.get_target() == "cpu" else adam
