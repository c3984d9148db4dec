"""Attributes any differentiable score to the input, by integrated gradients.

Sundararajan, Taly and Yan, "Axiomatic Attribution for Deep Networks", ICML 2017.
"""

from collections.abc import Callable
from typing import Any, Final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from fsjax.neighbors import references

# The points on the path from the baseline at which the gradient is taken.
PATH_STEPS: Final = 8
HEAT_MAP_SIDE: Final = 14
# An exemplar is the example itself below this fraction of the squared distance to the next one.
SELF_MATCH_RATIO: Final = 1e-4


def compute_integrated_gradients(
    score: Callable[[dict[str, Any], Array], Array],
    model: dict[str, Any],
    x: Shaped[Array, "batch *example"],
    step_count: int = PATH_STEPS,
) -> Float[Array, "batch ..."]:
    """Computes the magnitudes of the integrated gradients of `score(model, x)`.

    Args:
        score: A method's `score`.
        model: Its "exemplars" collection holds normal examples. The nearest one is the baseline.
        x: The examples to explain.
        step_count: The points on the path at which the gradient is taken.

    Returns:
        A value for each column or channel, or a grid over each image.
    """
    x = x.astype(jnp.float32)
    displacement = _subtract_nearest(x, model["exemplars"]["examples"].astype(jnp.float32))
    model = references.tile_reference_mask(model, step_count)
    compute_gradient = jax.grad(lambda x: score(model, x).sum())
    fractions = (jnp.arange(step_count, dtype=jnp.float32) + 0.5) / step_count
    path = jax.vmap(lambda fraction: x - fraction * displacement)(fractions)
    gradients = compute_gradient(path.reshape(-1, *x.shape[1:])).reshape(path.shape)
    attributions = jnp.abs(displacement * gradients.mean(0))
    if x.ndim == 4:  # Pixel gradients are noisy, so they are averaged locally.
        grid = (len(x), *(min(side, HEAT_MAP_SIDE) for side in x.shape[1:3]))
        return jax.image.resize(attributions.sum(3), grid, "linear")
    return attributions.sum(1) if x.ndim == 3 else attributions


def _subtract_nearest(
    x: Float[Array, "batch *example"], exemplars: Float[Array, "exemplars *example"]
) -> Float[Array, "batch *example"]:
    """Subtracts the nearest exemplar, or the second nearest if `x` is an exemplar itself."""
    flat = exemplars.reshape(len(exemplars), -1)
    similarities = 2 * x.reshape(len(x), -1) @ flat.T - jnp.sum(flat**2, 1)[None]
    others = jnp.where(similarities < similarities.max(1)[:, None], similarities, -jnp.inf)
    nearest, second = (x - exemplars[jnp.argmax(s, 1)] for s in (similarities, others))
    near, far = (jnp.sum(d**2, range(1, x.ndim), keepdims=True) for d in (nearest, second))
    return jnp.where(near <= SELF_MATCH_RATIO * far, second, nearest)
