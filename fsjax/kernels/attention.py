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
# cuDNN needs a head size, and tensor cores need token counts, that are multiples of this.
ALIGNMENT = 8
MAX_CUDNN_HEAD_SIZE = 128


def compute_attention(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys heads dim"],
    value: Float[Array, "batch keys heads dim"],
) -> Float[Array, "batch queries heads dim"]:
    """Computes `softmax(q k^T / sqrt(dim)) v` for each head, with the softmax in float32."""
    target = backend.get_target()
    is_fused = target == "gpu" and backend.get_compute_capability() >= MIN_CUDNN_CAPABILITY
    is_supported = query.shape[3] % ALIGNMENT == 0 and query.shape[3] <= MAX_CUDNN_HEAD_SIZE
    if is_fused and is_supported and query.dtype != jnp.float32:
        return _compute_with_cudnn(query, key, value)
    # Not `jax.nn.dot_product_attention`, which requests a bfloat16 algorithm that a T4 lacks.
    heads = [x.transpose(2, 0, 1, 3) for x in (query, key, value)]
    if target == "cpu" and key.shape[1] >= MIN_TOKENS_FOR_HEAD_LOOP:
        attended = jax.lax.map(lambda head: _compute_with_products(*head), heads)
    elif target == "gpu":
        attended = _compute_with_aligned_products(*heads)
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


def _compute_with_aligned_products(query: Array, key: Array, value: Array) -> Array:
    """Pads the tokens. XLA would otherwise pad the much larger matrix of weights, in a copy."""
    query_count, key_count = query.shape[2], key.shape[2]
    query, key, value = (
        jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % ALIGNMENT), (0, 0)])
        for x in (query, key, value)
    )
    return _compute_with_products(query, key, value, key_count=key_count)[:, :, :query_count]


def _compute_with_products(
    query: Float[Array, "*stack queries dim"],
    key: Float[Array, "*stack keys dim"],
    value: Float[Array, "*stack keys dim"],
    *,
    key_count: int | None = None,
) -> Float[Array, "*stack queries dim"]:
    """Attends to the first `key_count` keys, or to all of them."""
    logits = matmul(query * query.shape[-1] ** -0.5, key.mT)
    if key_count:
        key_indices = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        logits = jnp.where(key_indices < key_count, logits, -jnp.inf)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    # Normalising after the product divides `dim` values per query instead of `keys` values.
    return matmul(weights.astype(value.dtype), value) / weights.sum(-1, keepdims=True)
