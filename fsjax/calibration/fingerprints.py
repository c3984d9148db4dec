"""Recognises the examples that a model was fitted on, so that none is compared with itself.

A key identifies equal examples exactly. A sketch is a few projections of an example, which survive
another file format, another device or an export, where the last bits do not.
"""

import math
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt64

from fsjax.kernels.searching import search_sorted
from fsjax.threads import map_in_threads

# The group of an example that was not fitted on. Negated, that of a reference never held out.
NO_GROUP_ID: Final = 1 << 29
# The error of float32 in a sketch, relative to one plus the example's root mean square.
TOLERANCE: Final = 2e-5
# For exact examples, and for those that resizing rounds: the projections in a sketch, and how many
# sketches on each side, in the order of the first projection, are candidates for a match.
PROJECTIONS, SEARCH_RADII = (4, 16), {4: 4, 16: 64}
PRIMES: Final = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
# One thread hashes about this many values at a time, which stay in its cache.
VALUES_PER_TASK = 1 << 18

Keys = UInt64[np.ndarray, " n"]
Sketches = Float[Any, "n projections"]


class FingerprintIndex(NamedTuple):
    """A model's examples, in the order of their sketches."""

    keys: Any  # Only on the host.
    sketches: Sketches
    group_ids: Int[Any, " n"]
    scores: Float[Any, " n"]  # Held out. Unless NaN, they replace the model's own.
    is_verified_normal: Bool[Any, " n"]
    reference_group_ids: Int[Any, " references"]
    margin: Int[Any, ""]  # Groups whose ids differ by at most this are held out together.
    rounding_error: Float[Any, ""]  # The modality's.


class Match(NamedTuple):
    group_ids: Int[Array, " batch"]
    held_out_scores: Float[Array, " batch"]
    is_verified_normal: Bool[Array, " batch"]


def compute_fingerprints(
    examples: Shaped[np.ndarray, "n *example"], projection_count: int
) -> Iterator[tuple[Keys, Sketches]]:
    """Yields the keys and sketches of consecutive slices of the examples."""
    size = max(1, VALUES_PER_TASK // examples[0].size)
    slices = (examples[start : start + size] for start in range(0, len(examples), size))
    return map_in_threads(
        lambda x: (compute_keys(x), compute_sketches(x, projection_count)), slices
    )


def compute_keys(examples: Shaped[np.ndarray, "n *example"]) -> Keys:
    """Hashes the float32 bits of each example, with MurmurHash3's finaliser."""
    bits = examples.astype(np.float32).reshape(len(examples), -1).view(np.uint32)
    bits ^= np.arange(1, bits.shape[1] + 1, dtype=np.uint32)[None] * np.uint32(0x9E3779B1)
    sums = []
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x85EBCA6B):
        bits ^= bits >> 15
        bits *= np.uint32(multiplier)
        sums.append(bits.sum(1, dtype=np.uint32))
    return sums[2].astype(np.uint64) << np.uint64(32) | sums[1]


def compute_sketches(examples: Shaped[Any, "n *example"], count: int) -> Sketches:
    """Projects a NumPy or JAX array. Each projection is an outer product, so it is small."""
    x = _to_matrices(examples)
    left, right = (_build_projections(length, count) for length in x.shape[1:])
    projected_rows = (x.reshape(-1, x.shape[2]) @ right).reshape(len(x), -1, count)
    return (projected_rows * left[None]).sum(1)


def sort_index(index: FingerprintIndex) -> FingerprintIndex:
    """Keeps the first of equal examples, and pads to the original shapes."""
    order = np.unique(index.keys, return_index=True)[1]
    order = order[np.argsort(index.sketches[order, 0])]
    order = np.pad(order, (0, len(index.group_ids) - len(order)), "edge")
    return FingerprintIndex._make([*(field[order] for field in index[:5]), *index[5:]])


def match_fingerprints(index: FingerprintIndex, batch: Shaped[Array, "batch *example"]) -> Match:
    """Looks each example up in the index.

    A match within the modality's rounding error only holds the example's group out, which cannot
    hide a defect. A stored score or a label as normal needs a match within float32's own error.
    """
    known, batch = jnp.asarray(index.sketches), jnp.asarray(batch)
    sketches, radius = compute_sketches(batch, known.shape[1]), SEARCH_RADII[known.shape[1]]
    first = search_sorted(known[:, 0], sketches[:, 0]) - radius
    offsets = jnp.arange(2 * radius, dtype=first.dtype)
    candidates = jnp.clip(first[:, None] + offsets[None], 0, len(known) - 1)
    distances = jnp.sqrt(jnp.square(known[candidates] - sketches[:, None]).mean(2))
    nearest = jnp.clip(first + distances.argmin(1).astype(first.dtype), 0, len(known) - 1)
    tolerance = TOLERANCE * (1 + jnp.sqrt(jnp.square(_to_matrices(batch)).mean((1, 2))))
    is_equal, is_close = (distances.min(1) <= tolerance + e for e in (0, index.rounding_error))
    return Match(
        jnp.where(is_close, jnp.asarray(index.group_ids)[nearest], NO_GROUP_ID),
        jnp.where(is_equal, jnp.asarray(index.scores)[nearest], jnp.nan),
        is_equal & jnp.asarray(index.is_verified_normal)[nearest],
    )


def _to_matrices(examples: Shaped[Any, "n *example"]) -> Float[Any, "n rows columns"]:
    """Reshapes to matrices, with zeros for the NaN of a window that a log lacks."""
    row_count = examples.shape[1] if examples.ndim > 2 else 1
    x, xp = examples.astype(np.float32), examples.__array_namespace__()
    return xp.where(xp.isnan(x), 0, x).reshape(len(x), row_count, -1)


def _build_projections(length: int, count: int) -> Float[np.ndarray, "length count"]:
    """Unit vectors from chirps, which unlike a random generator's stream can never change."""
    steps = np.arange(1, length + 1)[:, None]
    waves = np.sin(math.tau * (steps**2 * np.sqrt(PRIMES[:count]) % 1))
    return (waves / np.linalg.norm(waves, axis=0)).astype(np.float32)
