"""Matrix products that accumulate in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend


def matmul(
    x: Float[Array, "*stack rows inner"], y: Float[Array, "*stack inner columns"]
) -> Float[Array, "*stack rows columns"]:
    """Computes `x @ y` from operands of one type, and returns float32."""
    return (_matmul if backend.has_accelerator_target() else _matmul_on_cpu)(x, y)


def apply_linear(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "*batch outputs"]:
    """Computes `x @ kernel` with the operands and the result in the type of `x`."""
    kernel = kernel.astype(x.dtype)
    if backend.has_accelerator_target():  # Tensor cores accumulate in float32 for any result type.
        return x @ kernel
    return matmul(x.reshape(-1, x.shape[-1]), kernel).astype(x.dtype).reshape(*x.shape[:-1], -1)


def compute_column_means(x: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """Uses a product, because XLA's CPU kernel for a fused reduction over rows is slow."""
    return jnp.full(len(x), 1 / len(x), x.dtype) @ x


def _matmul(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, preferred_element_type=jnp.float32)


def _compute_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # JAX's own rule yields the gradient of `y` transposed. XLA fuses that transposition into
    # Adam's update, which then takes several times as long on a CPU.
    (x, y), cotangent = operands, cotangent.astype(operands[0].dtype)
    is_y_larger = y.size > x.size + cotangent.size  # A transposition is a copy.
    x_gradient = _matmul(y, cotangent.mT).mT if is_y_larger else _matmul(cotangent, y.mT)
    return x_gradient.astype(x.dtype), _matmul(x.mT, cotangent).astype(y.dtype)


_matmul_on_cpu = jax.custom_vjp(_matmul)
_matmul_on_cpu.defvjp(lambda x, y: (_matmul(x, y), (x, y)), _compute_gradients)
