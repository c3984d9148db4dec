"""The nearest entry of a memory bank for every patch in a batch of images."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend
from fsjax.kernels.mapping import map_items
from fsjax.kernels.products import matmul
from fsjax.kernels.sizing import MAX_INTERMEDIATE_BYTES

# Tensor cores need the contracted dimension to be a multiple of this.
DIM_ALIGNMENT = 8
# Up to this dimension, the products are fused into the minimum and no matrix of them is stored.
MAX_FUSED_DIM = 4


def find_min_weighted_gaps(
    patches: Float[Array, "batch patches dim"],
    bank: Float[Array, "blocks dim block"],
    weights: Float[Array, "batch blocks block"],
    squared_norm: Float[Array, ""] | float,
    masked_value: float,
) -> Float[Array, "batch patches"]:
    """Computes `min_j weights[b, j] * (squared_norm - patches[b, p] . bank[j])`.

    For vectors that all have this squared norm, the gap is half of their squared distance.

    Args:
        patches: The queries. The product's operands have their type, and its sums are float32.
        bank: The entries, in blocks that fit in a CPU's cache.
        weights: For each image and entry. Zero masks the entry.
        squared_norm: Of every patch and entry.
        masked_value: What a masked entry contributes to the minimum.
    """
    if not backend.has_accelerator_target():
        return jax.lax.map(
            lambda image: _search_by_block(image[0], image[1], bank, squared_norm, masked_value),
            (patches, weights),
        )
    if patches.shape[2] <= MAX_FUSED_DIM:
        return _search_elementwise(patches, bank, weights, squared_norm, masked_value)
    padding = -patches.shape[2] % DIM_ALIGNMENT
    queries = jnp.pad(patches, [(0, 0), (0, 0), (0, padding)]).reshape(-1, bank.shape[1] + padding)
    entries = jnp.pad(bank.astype(patches.dtype), [(0, 0), (0, padding), (0, 0)]).mT

    def search(entries: Array, weights: Array) -> Float[Array, "batch patches"]:
        products = matmul(queries, jax.lax.collapse(entries, 0, -1).T)
        weights = weights.reshape(len(patches), 1, -1)
        gaps = weights * (squared_norm - products.reshape(*patches.shape[:2], -1))
        return jnp.where(weights > 0, gaps, masked_value).min(2)

    block_bytes = 4 * len(queries) * bank.shape[2]
    if len(patches) > 1 or len(bank) * block_bytes <= MAX_INTERMEDIATE_BYTES:
        return search(entries, weights)
    # The caller cannot split a single large frame into smaller batches.
    return map_items(lambda block: search(*block), (entries, weights[0]), block_bytes).min(0)


def _search_elementwise(
    patches: Float[Array, "batch patches dim"],
    bank: Float[Array, "blocks dim block"],
    weights: Float[Array, "batch blocks block"],
    squared_norm: Float[Array, ""] | float,
    masked_value: float,
) -> Float[Array, "batch patches"]:
    queries, entries = patches.astype(jnp.float32), bank.astype(jnp.float32)
    products = sum(
        queries[..., index, None] * entries[:, index].reshape(1, 1, -1)
        for index in range(patches.shape[2])
    )
    weights = weights.reshape(len(patches), 1, -1)
    return jnp.where(weights > 0, weights * (squared_norm - products), masked_value).min(2)


def _search_by_block(
    patches: Float[Array, "patches dim"],
    weights: Float[Array, "blocks block"],
    bank: Float[Array, "blocks dim block"],
    squared_norm: Float[Array, ""] | float,
    masked_value: float,
) -> Float[Array, " patches"]:
    """Folds the weights and the mask into the product, so that XLA fuses it with the maximum."""
    queries = jnp.pad(patches.astype(jnp.float32), [(0, 0), (0, 1)], constant_values=1)

    def update_best(best: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        entries, weight = block[0].astype(patches.dtype).astype(jnp.float32), block[1][None]
        offset = jnp.where(weight > 0, -squared_norm * weight, -masked_value)
        terms = jnp.concatenate([entries * weight, offset])
        return jnp.maximum(best, matmul(queries, terms).max(1)), None

    return -jax.lax.scan(update_best, jnp.full(len(patches), -1e30), (bank, weights))[0]
