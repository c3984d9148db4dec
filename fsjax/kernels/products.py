"""Matrix products that accumulate in float32."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend
from fsjax.kernels.bilinear import Bilinear

# A product with at most this many rows and a kernel of at least this size is bound by memory.
MAX_THIN_ROWS, MIN_THIN_KERNEL_SIZE = 16, 1 << 20


def matmul(
    x: Float[Array, "*stack rows inner"], y: Float[Array, "*stack inner columns"]
) -> Float[Array, "*stack rows columns"]:
    """Computes `x @ y` from operands of one type, and returns float32."""
    if backend.get_target() == "cpu":
        return _CPU_PRODUCT(x, y, (*x.shape[:-1], y.shape[-1]), jnp.float32)
    return _multiply(x, y)


def apply_linear(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "*batch outputs"]:
    """Computes `x @ kernel`, with the result in the type of `x`."""
    rows, shape = x.reshape(-1, x.shape[-1]), (*x.shape[:-1], kernel.shape[1])
    if is_thin_product(x, kernel):
        y = _THIN_PRODUCT(rows.astype(jnp.float32), kernel, (len(rows), kernel.shape[1]))
    elif backend.has_accelerator_target():  # Tensor cores accumulate in float32 for any result.
        return x @ kernel.astype(x.dtype)
    else:
        y = matmul(rows, kernel.astype(x.dtype))
    return y.astype(x.dtype).reshape(shape)


def is_thin_product(x: Float[Array, "*batch inputs"], kernel: Array) -> bool:
    """Returns whether a 16-bit copy of `kernel` would cost an accelerator more than it saves."""
    return (
        backend.has_accelerator_target()
        and kernel.dtype == jnp.float32
        and kernel.size >= MIN_THIN_KERNEL_SIZE
        and x.size <= MAX_THIN_ROWS * x.shape[-1]
    )


def compute_column_means(x: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """Uses a product, because XLA's CPU kernel for a fused reduction over rows is slow."""
    return jnp.full(len(x), 1 / len(x), x.dtype) @ x


def _multiply(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, preferred_element_type=jnp.float32)


def _sum_outer_products(x: Array, cotangent: Array) -> Array:
    """Computes `x.T @ cotangent` elementwise.

    XLA fuses this sum into the optimiser's update, so the kernel's gradient is never stored.
    """
    first, *others = (a[:, None] * b[None] for a, b in zip(x, cotangent, strict=True))
    return sum(others, first)


def _compute_input_gradient(kernel: Array, cotangent: Array) -> Array:
    """Transposes the smaller operands, because a transposition is a copy on a CPU."""
    cotangent = cotangent.astype(kernel.dtype)
    input_count, output_count = kernel.shape[-2:]
    if input_count * output_count > cotangent.shape[-2] * (input_count + output_count):
        return _multiply(kernel, cotangent.mT).mT.astype(kernel.dtype)
    return _multiply(cotangent, kernel.mT).astype(kernel.dtype)


def _compute_kernel_gradient(x: Array, cotangent: Array) -> Array:
    """JAX's own rule yields this gradient transposed, which slows Adam's fused update on a CPU."""
    return _multiply(x.mT, cotangent.astype(x.dtype)).astype(x.dtype)


_THIN_PRODUCT = Bilinear(_multiply, y_gradient=_sum_outer_products)
_CPU_PRODUCT = Bilinear(_multiply, _compute_input_gradient, _compute_kernel_gradient)
