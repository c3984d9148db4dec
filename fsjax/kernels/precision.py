"""The floating-point type of each computation. Sums, norms and losses are always in float32."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fsjax import backend

# For a pretrained backbone and the patch search.
BACKBONE_DTYPES = ("auto", "float32", "float16", "bfloat16")
# The 16-bit type of each accelerator. "auto" selects it for a computation that tolerates it: one
# whose AUC moves by less than 0.1 in `benchmarks/precision.py`.
NATIVE_DTYPES = {"gpu": "float16", "tpu": "bfloat16"}
# The largest magnitude in the cotangent that enters a float16 network. The gradients of its layers
# then lie well inside float16's normal range, 6e-5 to 65504.
COTANGENT_PEAK = 2.0**-3


def resolve_dtype(dtype: str, tolerated: tuple[str, ...] = ("float16",)) -> str:
    """Returns the type of activations and operands.

    Args:
        dtype: One of `BACKBONE_DTYPES`.
        tolerated: The 16-bit types that "auto" may select. The default holds for frozen features
            and the patch search.
    """
    if dtype != "auto":
        return dtype
    native = NATIVE_DTYPES.get(backend.get_target())
    return native if native in tolerated else "float32"


def allow_tensor_cores(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Lets an accelerator round a backbone's float32 products, unless `dtype` is "float32"."""
    if dtype != "float32" and backend.has_accelerator_target():
        return jax.default_matmul_precision("tensorfloat32")
    return contextlib.nullcontext()


def apply_with_gradient_scaling(function: Callable[..., Any], dtype: str, *inputs: Any) -> Array:
    """Computes `function(*inputs)`, with a backward pass that does not underflow in float16.

    The cotangent is scaled to `COTANGENT_PEAK` and the gradients are scaled back in float32. This
    is loss scaling with a factor chosen at every step, so it has no state and skips no step.

    Args:
        function: A network from float32 (or integer) inputs to a float32 output.
        dtype: The resolved type of its activations.
        *inputs: Its arguments, as pytrees.
    """
    if dtype != "float16":
        return function(*inputs)

    def compute_gradients(pullback: Callable[..., Any], cotangent: Array) -> Any:
        scale = COTANGENT_PEAK / jnp.maximum(jnp.abs(cotangent).max(), 1e-30)
        gradients = pullback(cotangent * scale)
        return jax.tree.map(lambda g: g / scale if g.dtype == jnp.float32 else None, gradients)

    scaled = jax.custom_vjp(function)
    scaled.defvjp(lambda *inputs: jax.vjp(function, *inputs), compute_gradients)
    return scaled(*inputs)
