"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend
from fsjax.kernels.products import matmul

# From this many tokens, a CPU computes one head at a time, which keeps the logits in its cache.
MIN_TOKENS_FOR_HEAD_LOOP = 401
# cuDNN's fused attention needs Ampere or later.
MIN_CUDNN_CAPABILITY = 8.0


def compute_attention(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys heads dim"],
    value: Float[Array, "batch keys heads dim"],
) -> Float[Array, "batch queries heads dim"]:
    """Computes `softmax(q k^T / sqrt(dim)) v` for each head, with the softmax in float32."""
    target = backend.get_target()
    is_fused = target == "gpu" and backend.get_compute_capability() >= MIN_CUDNN_CAPABILITY
    if is_fused and query.dtype != jnp.float32:
        return _compute_with_cudnn(query, key, value)
    # Not `jax.nn.dot_product_attention`, which requests a bfloat16 algorithm that a T4 lacks.
    heads = [x.transpose(2, 0, 1, 3) for x in (query, key, value)]
    if target == "cpu" and key.shape[1] >= MIN_TOKENS_FOR_HEAD_LOOP:
        attended = jax.lax.map(lambda head: _compute_with_products(*head), heads)
    else:
        attended = _compute_with_products(*heads)
    return attended.transpose(1, 2, 0, 3).astype(query.dtype)


@jax.custom_jvp
def _compute_with_cudnn(query: Array, key: Array, value: Array) -> Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


@_compute_with_cudnn.defjvp
def _differentiate_with_products(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """cuDNN's backward pass needs even sequence lengths, and a class token makes them odd."""

    def attend(*operands: Array) -> Array:
        attended = _compute_with_products(*(x.swapaxes(1, 2) for x in operands))
        return attended.swapaxes(1, 2).astype(operands[0].dtype)

    return jax.jvp(attend, primals, tangents)


def _compute_with_products(
    query: Float[Array, "*stack queries dim"],
    key: Float[Array, "*stack keys dim"],
    value: Float[Array, "*stack keys dim"],
) -> Float[Array, "*stack queries dim"]:
    logits = matmul(query * query.shape[-1] ** -0.5, key.mT)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    # Normalising after the product divides `dim` values per query instead of `keys` values.
    return matmul(weights.astype(value.dtype), value) / weights.sum(-1, keepdims=True)
