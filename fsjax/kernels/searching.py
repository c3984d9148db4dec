"""`searchsorted` in the form that suits the sizes."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from fsjax import backend

# Up to this many pairs, one pass over all of them beats a kernel for each step of a bisection.
MAX_DIRECT_COMPARISONS = 1 << 16


def search_sorted(
    ordered: Shaped[Any, " m"], values: Shaped[Any, " n"], side: str = "left"
) -> Int[Array, " n"]:
    if len(ordered) * len(values) > MAX_DIRECT_COMPARISONS and backend.get_target() != "onnx":
        return jnp.searchsorted(ordered, values, side, method="scan_unrolled")
    before = jnp.less if side == "left" else jnp.less_equal
    return before(ordered[None], values[:, None]).sum(1, dtype=jnp.int32)
