"""The floating-point type of each computation. Sums, norms and losses are always in float32."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fsjax import backend

DTYPES = ("auto", "float32", "float16", "bfloat16")
# The 16-bit type of each accelerator. "auto" selects it for a computation that tolerates it, as
# `benchmarks/precision.py` measures.
NATIVE_DTYPES = {"gpu": "float16", "tpu": "bfloat16"}
# The largest magnitude in the cotangent that enters a float16 network. The gradients of its layers
# then lie well inside float16's normal range, 6e-5 to 65504.
COTANGENT_PEAK = 2.0**-3


def resolve_dtype(dtype: str, tolerated: tuple[str, ...] = ("float16",)) -> str:
    """Returns the type of activations and operands.

    Args:
        dtype: One of `DTYPES`.
        tolerated: The 16-bit types that "auto" may select. The default holds for frozen features
            and the patch search.
    """
    if dtype != "auto":
        return dtype
    native = NATIVE_DTYPES.get(backend.get_target())
    return native if native in tolerated else "float32"


def allow_tensor_cores(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Lets an accelerator round the operands of float32 products, unless `dtype` is "float32"."""
    is_rounded = dtype != "float32" and backend.has_accelerator_target()
    return jax.default_matmul_precision("tensorfloat32" if is_rounded else "highest")


def apply_network(
    function: Callable[..., Any], dtype: str, resolved_dtype: str, *inputs: Any
) -> Any:
    """Computes `function(*inputs)` at the precision that a `dtype` field asks for.

    Args:
        function: A network from float32 (or integer) inputs to float32 outputs.
        dtype: One of `DTYPES`.
        resolved_dtype: The type of the network's activations.
        *inputs: Its arguments, as pytrees.
    """
    with allow_tensor_cores(dtype):
        if resolved_dtype == "float16":
            return _apply_with_gradient_scaling(function, *inputs)
        return function(*inputs)


def _apply_with_gradient_scaling(function: Callable[..., Any], *inputs: Any) -> Any:
    """Computes `function(*inputs)`, with a backward pass that does not underflow in float16.

    The cotangent is scaled to `COTANGENT_PEAK` and the gradients are scaled back in float32. This
    is loss scaling with a factor chosen at every step, so it has no state and skips no step.
    """

    def compute_gradients(pullback: Callable[..., Any], cotangents: Any) -> Any:
        peak = jnp.stack([jnp.abs(x).max() for x in jax.tree.leaves(cotangents)]).max()
        scale = COTANGENT_PEAK / jnp.maximum(peak, 1e-30)
        gradients = pullback(jax.tree.map(lambda x: x * scale, cotangents))
        return jax.tree.map(lambda g: g / scale if g.dtype == jnp.float32 else None, gradients)

    scaled = jax.custom_vjp(function)
    scaled.defvjp(lambda *inputs: jax.vjp(function, *inputs), compute_gradients)
    return scaled(*inputs)
