"""Scores images by the distance of their patches from the normal images' patches."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from fsjax.batches import Batch
from fsjax.hyperparameters import static
from fsjax.kernels import precision
from fsjax.neighbors import patch_bank
from fsjax.neighbors.patch_bank import BLOCK_SIZE, Bank
from fsjax.neighbors.references import ReferenceMask
from fsjax.scoring.base import Features, Neighbors, ScoreOutputs, Scorer, State
from fsjax.scoring.vectors import VectorScorer

# Position starts to count when it explains the first fraction of the patches' variance, and counts
# fully at the second.
ALIGNMENT_RANGE = (0.4, 0.7)


class PatchScorer(Scorer):
    """The distance of the whole image, plus that of its most distant patches.

    Attributes:
        whole: Scores the image's descriptor.
        dtype: The type of the operands in the patch search.
        patch_capacity: The most patches that are kept.
        patch_weight: The factor on the patches' distance. With 0, they only give the anomaly map.
        patch_fraction: The fraction of the patches, the most distant, whose mean distance is used.
    """

    whole: VectorScorer = VectorScorer()
    dtype: str = static("auto", choices=precision.DTYPES)
    patch_capacity: int = static(65536, minimum=1)
    patch_weight: float = static(1.0)
    patch_fraction: float = static(0.01, maximum=1)

    def build(self, features: Features, training_set: Batch) -> State:
        bank = self._build_bank(_flatten_grid(features.patches), training_set.count)
        return self.whole.build(features, training_set) | bank

    def add_references(self, state: State, features: Features) -> State:
        added = self._build_bank(_flatten_grid(features.patches), jnp.int32(len(features.patches)))
        return self.whole.add_references(state, features) | {
            "patches": jnp.concatenate([state["patches"], added["patches"]]),
            "owners": jnp.concatenate([state["owners"], added["owners"] + len(state["valid"])]),
        }

    def score(
        self, state: State, features: Features, reference_mask: ReferenceMask
    ) -> ScoreOutputs:
        scores = self.whole.score(state, features, reference_mask).scores
        distances = patch_bank.compute_patch_distances(
            _to_queries(features.patches, self.dtype),
            state["patches"],
            reference_mask.T[:, state["owners"]],
        )
        if self.patch_weight:
            top_count = max(1, round(self.patch_fraction * distances.shape[1]))
            scores += self.patch_weight * jax.lax.top_k(distances, top_count)[0].mean(1)
        return ScoreOutputs(scores, distances.reshape(features.patches.shape[:3]))

    def find_neighbors(
        self, state: State, features: Features, reference_mask: ReferenceMask
    ) -> Neighbors:
        by_descriptor = self.whole.find_neighbors(state, features, reference_mask)
        if not self.patch_weight:
            return by_descriptor
        queries = _to_queries(features.patches, self.dtype)
        return _find_nearest_images(queries, state, reference_mask, by_descriptor)

    def _build_bank(self, patches: Shaped[Array, "images cells dim"], image_count: Array) -> Bank:
        """Keeps every patch, or as many from each image as fit, with all cells equally covered."""
        padded_count, cell_count, _ = patches.shape
        block_count = math.ceil(min(padded_count * cell_count, self.patch_capacity) / BLOCK_SIZE)
        rounds, image_indices = jnp.divmod(jnp.arange(block_count * BLOCK_SIZE), image_count)
        shuffled_cells = jnp.asarray(np.random.default_rng(0).permutation(cell_count))
        offsets = image_indices * jnp.maximum(self.patch_capacity // image_count, 1)
        entries = patches[image_indices, shuffled_cells[(rounds + offsets) % cell_count]]
        return {
            "patches": entries.reshape(block_count, BLOCK_SIZE, -1).swapaxes(1, 2),
            "owners": image_indices.reshape(block_count, BLOCK_SIZE),
        }


class DefectScorer(Scorer):
    """An anomaly map from two grids of patches: how far each is from the normal ones, for its kind.

    The coarse grid knows parts and their positions, and the fine grid sees small flaws. The score
    is the map's maximum. The defaults were tuned on seven of the industrial sets.

    Attributes:
        whole: Compares the images' descriptors, which shows outlying photos among the normal ones.
        dtype: The type of the operands in the patch search.
        coarse_capacity: The most coarse patches that are kept.
        fine_capacity: The most fine patches that are kept.
        coarse_weight: The exponent of the coarse map in the geometric mean of the two maps.
        place_weight: The weight of a patch's position beside its appearance, if parts are aligned.
        position_cell_range: On the fine grid, position starts to count at the first number of
            cells, and counts fully at the second. In a large frame, a defect has more chances to
            resemble something normal elsewhere.
        position_bandwidth: Two positions are similar within about this fraction of the frame.
    """

    whole: VectorScorer = VectorScorer()
    dtype: str = static("auto", choices=precision.DTYPES)
    coarse_capacity: int = static(7168, minimum=1)
    fine_capacity: int = static(7168, minimum=1)
    coarse_weight: float = static(0.45)
    place_weight: float = static(0.3)
    position_cell_range: tuple[int, int] = static((800, 4000))
    position_bandwidth: float = static(0.08, minimum=1e-3)

    def build(self, features: Features, training_set: Batch) -> State:
        state = self.whole.build(features, training_set)
        for name, bank in self._sample_banks(features, training_set.count).items():
            radii = patch_bank.compute_radii(bank, bank, precision.resolve_dtype(self.dtype))
            state[name] = bank | {"radii": radii, "usual": jnp.maximum(jnp.median(radii), 0.05)}
        alignment = _estimate_alignment(_flatten_grid(features.patches), training_set)
        return state | {"alignment": alignment}

    def add_references(self, state: State, features: Features) -> State:
        extended = self.whole.add_references(state, features)
        for name, added in self._sample_banks(features, jnp.int32(len(features.patches))).items():
            bank = state[name]
            added["owners"] += len(state["valid"])
            radii = patch_bank.compute_radii(added, bank, precision.resolve_dtype(self.dtype))
            # Without this limit, whatever is new in these images would excuse defects near it.
            added["radii"] = jnp.minimum(radii, bank["usual"])
            extended[name] = bank | {key: jnp.concatenate([bank[key], added[key]]) for key in added}
        return extended

    def score(
        self, state: State, features: Features, reference_mask: ReferenceMask
    ) -> ScoreOutputs:
        def compute_map(bank: Bank, grid: Array, position_weight: float) -> Array:
            encodings: Any = None
            if position_weight:
                encodings = jnp.sqrt(position_weight * state["alignment"])
                encodings *= patch_bank.compute_position_encodings(
                    grid.shape[1], grid.shape[2], self.position_bandwidth
                )
            distances = patch_bank.compute_relative_distances(
                _to_queries(grid, self.dtype),
                bank,
                jnp.sqrt(bank["radii"] + bank["usual"]),
                reference_mask.T[:, bank["owners"]],
                encodings,
            )
            return distances.reshape(grid.shape[:3])

        cell_count = math.prod(features.fine_patches.shape[1:3])
        fine_weight = float(np.interp(cell_count, self.position_cell_range, (0, self.place_weight)))
        fine = compute_map(state["fine"], features.fine_patches, fine_weight)
        coarse = compute_map(state["coarse"], features.patches, self.place_weight)
        coarse = jax.image.resize(coarse, fine.shape, "linear")
        maps = coarse**self.coarse_weight * fine ** (1 - self.coarse_weight)
        return ScoreOutputs(maps.max((1, 2)), maps)

    def find_neighbors(
        self, state: State, features: Features, reference_mask: ReferenceMask
    ) -> Neighbors:
        by_descriptor = self.whole.find_neighbors(state, features, reference_mask)
        queries = _to_queries(features.patches, self.dtype)
        return _find_nearest_images(queries, state["coarse"], reference_mask, by_descriptor)

    def _sample_banks(self, features: Features, image_count: Array) -> dict[str, Bank]:
        grids = {
            "coarse": (features.patches, self.coarse_capacity),
            "fine": (features.fine_patches, self.fine_capacity),
        }
        dtype = precision.resolve_dtype(self.dtype)
        return {
            name: patch_bank.sample_patch_bank(_flatten_grid(grid), image_count, capacity, dtype)
            for name, (grid, capacity) in grids.items()
        }


def _flatten_grid(grid: Shaped[Array, "n rows columns dim"]) -> Shaped[Array, "n cells dim"]:
    return jax.lax.collapse(grid, 1, 3)


def _to_queries(
    grid: Shaped[Array, "n rows columns dim"], dtype: str
) -> Float[Array, "n cells dim"]:
    return _flatten_grid(grid).astype(precision.resolve_dtype(dtype))


def _find_nearest_images(
    patches: Float[Array, "batch patches dim"],
    bank: Bank,
    reference_mask: Bool[Array, "references batch"],
    by_descriptor: Neighbors,
) -> Neighbors:
    """Replaces the neighbours that whole-image descriptors give with those that patches give."""
    distances = patch_bank.compute_image_distances(patches, bank, reference_mask.T)
    negated, references = jax.lax.top_k(-distances, by_descriptor.references.shape[1])
    return Neighbors(references, -negated, by_descriptor.isolation)


def _estimate_alignment(
    patches: Shaped[Array, "width cells dim"], training_set: Batch
) -> Float[Array, ""]:
    """Returns 0 to 1, by the fraction of the patches' variance that their cell explains."""
    count = training_set.count.astype(jnp.float32)
    means = training_set.mean(patches.astype(jnp.float32))
    within = (1 - jnp.sum(means**2, 1).mean()) * count / jnp.maximum(count - 1, 1)
    explained = 1 - within / jnp.maximum(1 - jnp.sum(means.mean(0) ** 2), 1e-6)
    low, high = ALIGNMENT_RANGE
    return jnp.clip((explained - low) / (high - low), 0, 1) * jnp.minimum(count - 1, 1)
