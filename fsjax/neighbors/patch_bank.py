"""Memory banks of normal patches, and the distances of an image's patches from them.

Patches have unit length. A product's operands are in the type of the query patches.
"""

import math
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fsjax.kernels.mapping import map_items
from fsjax.kernels.patch_search import find_min_weighted_gaps
from fsjax.kernels.products import matmul

# A bank is stored in blocks of this many patches.
BLOCK_SIZE: Final = 1024
# Greater than any squared distance between patches with their position encodings.
MASKED_DISTANCE: Final = 1e4
# A patch's chance of being kept grows as this power of its distance from a sample of the others.
RARITY_EXPONENT, RARITY_SAMPLE_BLOCKS = 4, 2
# A radius is at least this fraction of the mean over the blocks, which a duplicate cannot lower.
MIN_RADIUS_RATIO = 0.6
POSITION_FREQUENCY_COUNT: Final = 15

# "patches" is (blocks, dim, block). "owners" (images), "cells" and "radii" are (blocks, block).
Bank = dict[str, Any]


def sample_patch_bank(
    patches: Float[Array, "images cells dim"],
    image_count: Int[Array, ""],
    capacity: int,
    dtype: str,
) -> Bank:
    """Builds a bank in random order. If the patches exceed `capacity`, it prefers rare ones.

    Args:
        patches: Of the normal images, followed by padding.
        image_count: The images that are not padding.
        capacity: The most patches to keep, before rounding up to whole blocks.
        dtype: Of the operands in the search for rare patches.
    """
    padded_count, cell_count, _ = patches.shape
    flat = patches.reshape(padded_count * cell_count, -1)
    is_real = jnp.arange(len(flat)) < image_count * cell_count
    priorities = jnp.asarray(np.random.default_rng(0).gumbel(size=len(flat)), jnp.float32)
    size = BLOCK_SIZE * math.ceil(min(len(flat), capacity) / BLOCK_SIZE)

    def select_patches(priorities: Float[Array, " patches"], size: int) -> Bank:
        ranked = jax.lax.top_k(jnp.where(is_real, priorities, -jnp.inf), min(size, len(flat)))[1]
        order = jnp.asarray(np.random.default_rng(1).permutation(size))
        kept = ranked[order % (image_count * cell_count)]
        image_indices, cells = jnp.divmod(kept.reshape(-1, BLOCK_SIZE), cell_count)
        blocks = flat[kept].reshape(len(cells), BLOCK_SIZE, -1).swapaxes(1, 2)
        return {"patches": blocks, "owners": image_indices, "cells": cells}

    if len(flat) > size:
        sample = select_patches(priorities, RARITY_SAMPLE_BLOCKS * BLOCK_SIZE)
        image_indices = jnp.broadcast_to(jnp.arange(padded_count)[:, None], patches.shape[:2])
        distances = _compute_block_distances(patches.astype(dtype), image_indices, sample).min(1)
        priorities += RARITY_EXPONENT * jnp.log(distances.ravel() + distances.mean() / 2 + 1e-3)
        # Every part of the frame keeps some patches, however common they are.
        cells = np.linspace(0, cell_count - 1, min(cell_count, BLOCK_SIZE)).astype(np.int32)
        covering = jnp.arange(len(cells)) % image_count * cell_count + cells
        priorities = priorities.at[covering].set(MASKED_DISTANCE)
    return select_patches(priorities, size)


def compute_radii(bank: Bank, others: Bank, dtype: str) -> Float[Array, "blocks block"]:
    """Computes each patch's distance from the nearest of `others` that is from another image."""
    distances = _compute_block_distances(bank["patches"].mT.astype(dtype), bank["owners"], others)
    return jnp.maximum(distances.min(1), MIN_RADIUS_RATIO * distances.mean(1))


def compute_patch_distances(
    patches: Float[Array, "batch patches dim"],
    entries: Float[Array, "blocks dim block"],
    entry_mask: Bool[Array, "batch blocks block"],
) -> Float[Array, "batch patches"]:
    """Computes the distance to the nearest entry. A masked entry counts as orthogonal."""
    squared = find_min_weighted_gaps(patches, entries, jnp.where(entry_mask, 2.0, 0.0), 1.0, 2.0)
    return jnp.sqrt(jnp.maximum(squared, 0.0))


def compute_relative_distances(
    patches: Float[Array, "batch cells dim"],
    bank: Bank,
    scales: Float[Array, "blocks block"],
    entry_mask: Bool[Array, "batch blocks block"],
    encodings: Float[Array, "cells features"] | None,
) -> Float[Array, "batch cells"]:
    """Computes `min_j |[patch, its encoding] - [entry_j, its encoding]| / scales_j`.

    Args:
        patches: Of each image, in the order of its cells.
        bank: The entries.
        scales: The unit of distance for each entry.
        entry_mask: Which entries each image may use.
        encodings: Position encodings of equal length, or None to ignore position.
    """
    entries, squared_norm = bank["patches"].astype(patches.dtype), jnp.float32(1)
    if encodings is not None:
        squared_norm += jnp.sum(encodings[0] ** 2)
        encodings = encodings.astype(patches.dtype)
        patches = jnp.concatenate([patches, jnp.tile(encodings[None], (len(patches), 1, 1))], 2)
        entries = jnp.concatenate([entries, encodings[bank["cells"]].mT], 1)
    weights = jnp.where(entry_mask, 2 / scales[None] ** 2, 0)
    squared = find_min_weighted_gaps(patches, entries, weights, squared_norm, MASKED_DISTANCE)
    return jnp.sqrt(jnp.clip(squared, 1e-4, MASKED_DISTANCE))


def compute_image_distances(
    patches: Float[Array, "batch patches dim"],
    bank: Bank,
    image_mask: Bool[Array, "batch images"],
) -> Float[Array, "batch images"]:
    """Computes the mean distance of an image's rarest patches from each reference image's.

    Two photos of the same object share those patches, wherever they lie. A masked image gets `inf`.
    """
    entries, image_indices = bank["patches"], bank["owners"]
    sample = slice(RARITY_SAMPLE_BLOCKS)
    rarity = compute_patch_distances(patches, entries[sample], image_mask[:, image_indices[sample]])
    rarest = jax.lax.top_k(rarity, max(1, patches.shape[1] // 32))[1]
    queries = jax.lax.collapse(jnp.take_along_axis(patches, rarest[..., None], 1), 0, 2)
    cosines = map_items(
        lambda block: matmul(queries, block.astype(queries.dtype)).T,
        entries,
        4 * len(queries) * BLOCK_SIZE,
    )
    best = jax.ops.segment_max(
        jax.lax.collapse(cosines, 0, 2), image_indices.ravel(), image_mask.shape[1]
    )
    distances = jnp.sqrt(jnp.clip(2 - 2 * best, 0, 4)).reshape(len(best), len(patches), -1)
    return jnp.where(image_mask, distances.mean(2).T, jnp.inf)


def compute_position_encodings(
    rows: int, columns: int, bandwidth: float
) -> Float[np.ndarray, "cells features"]:
    """Returns unit vectors that are similar only for cells within `bandwidth` of the frame."""
    count = POSITION_FREQUENCY_COUNT
    steps = np.arange(count) + 0.5
    # A Fermat spiral with Gaussian radii covers the frequencies evenly.
    radius, angle = np.sqrt(-2 * np.log(1 - steps / count)), steps * np.pi * (3 - 5**0.5) / 2
    cells = np.indices((rows, columns)).reshape(2, -1).T / math.sqrt(rows * columns)
    phases = cells @ (radius * np.stack([np.cos(angle), np.sin(angle)])) / bandwidth
    return (np.hstack([np.cos(phases), np.sin(phases)]) / count**0.5).astype(np.float32)


def _compute_block_distances(
    patches: Float[Array, "groups patches dim"],
    image_indices: Int[Array, "groups patches"],
    bank: Bank,
) -> Float[Array, "groups blocks patches"]:
    """Returns the distance to each block's nearest patch of another image, or else sqrt(2)."""
    block_bytes = 4 * patches.shape[1] * BLOCK_SIZE

    def search_group(group: tuple[Array, Array]) -> Array:
        def search_block(block: tuple[Array, Array]) -> Array:
            cosines = matmul(group[0], block[0].astype(patches.dtype))
            return jnp.where(group[1][:, None] == block[1][None], 0, cosines).max(1)

        return map_items(search_block, (bank["patches"], bank["owners"]), block_bytes)

    best = map_items(search_group, (patches, image_indices), block_bytes * len(bank["patches"]))
    return jnp.sqrt(jnp.maximum(2 - 2 * best, 0))
