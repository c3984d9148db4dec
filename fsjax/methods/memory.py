"""No objective at all: remember the normal examples, and score by the distance from them.

On frozen features this is the strongest simple baseline, and it is what `Detector` uses.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from fsjax.hyperparameters import static, traced
from fsjax.methods.base import (
    Batch,
    Explained,
    LeaveOutScorer,
    Neighbors,
    OptionalMask,
    Variables,
    append_references,
)
from fsjax.neighbors import ridge, search
from fsjax.neighbors.isolation import compute_isolation
from fsjax.networks import scaling

MAX_REFERENCES = 16384
# References in a sample, for the isolation in a score and for the one that finds outlying clusters.
ISOLATION_SAMPLE_SIZE, CLUSTER_SAMPLE_SIZE = 16, 4
# So that isolation still counts for an example that has an equal among the references.
MIN_SQUARED_DISTANCE = 1e-4


class Memory(LeaveOutScorer):
    standardise: bool = static(False)  # Each column, or each channel of a series.
    neighbours: int = static(ridge.NEIGHBOR_COUNT, least=1)  # With 1, the plain nearest distance.
    isolation: float = static(0.0)  # The score is multiplied by this power of the isolation.
    whole_weight: float = traced(1.0)  # Of the whole example's ridge distance.
    shrinkage: float = traced(ridge.SHRINKAGE, least=1e-3)

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        """Stores the references, in the order of the training set."""
        kept = training_set.replace(width=min(training_set.width, MAX_REFERENCES))
        memory: Variables = {"valid": kept.mask}
        if self.standardise:
            memory["scaling"] = scaling.fit_scaling(kept.examples.astype(jnp.float32), kept.mask)
        x = self._standardize(memory, kept.examples)
        memory |= self.fit_descriptor(x, kept)
        return {"memory": memory | {"references": self.compute_descriptor(memory, x)}}

    def fit_descriptor(self, x: Float[Array, "width *example"], training_set: Batch) -> Variables:
        """Returns what `compute_descriptor` needs to know of the training set."""
        return {}

    def compute_descriptor(
        self, memory: Variables, x: Float[Array, "n *example"]
    ) -> Float[Array, "n dim"]:
        return x.reshape(len(x), -1)

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        # An example has a distance to every reference, however small it is.
        return max(super().count_positions(example_shape), 16)

    def explain_with_mask(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Explained:
        """Returns the scores, and each column's, channel's or pixel's share of their square."""
        queries, similarities = self._compute_similarities(model, x, reference_mask)
        references = model["memory"]["references"]
        indices, valid = search.find_neighbors(queries, references, similarities, self.neighbours)
        neighbors = references[indices]
        shares = ridge.compute_local_ridge_attributions(queries, neighbors, valid, self.shrinkage)
        squared = shares.sum(1)
        if self.isolation:
            isolation = compute_isolation(queries, similarities, ISOLATION_SAMPLE_SIZE)
            weighted = (squared + MIN_SQUARED_DISTANCE) * isolation ** (2 * self.isolation)
            shares, squared = shares * (weighted / jnp.maximum(squared, 1e-30))[:, None], weighted
        return self.whole_weight * jnp.sqrt(squared), self.reduce_attributions(shares, x.shape)

    def reduce_attributions(
        self, shares: Float[Array, "batch dim"], shape: tuple[int, ...]
    ) -> Float[Array, "batch ..."]:
        """Sums the descriptor's dimensions into the pixels, channels or columns of `shape`."""
        return shares.reshape(shape).sum({4: 3, 3: 1}.get(len(shape), ()))

    def explain_with_neighbors(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> tuple[Explained, Neighbors]:
        explained = self.explain_with_mask(model, x, reference_mask)
        return explained, self.find_neighbors(model, x, reference_mask)

    def find_neighbors(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Neighbors:
        queries, similarities = self._compute_similarities(model, x, reference_mask)
        references, k = model["memory"]["references"], max(self.neighbours, ISOLATION_SAMPLE_SIZE)
        indices, valid = search.find_neighbors(queries, references, similarities, k)
        distances = jnp.linalg.norm(references[indices] - queries[:, None], axis=2)
        isolation = compute_isolation(queries, similarities, CLUSTER_SAMPLE_SIZE)
        return Neighbors(indices, jnp.where(valid, distances, jnp.inf), isolation)

    def extended(self, model: Variables, x: Shaped[Array, "n *example"]) -> Variables:
        memory = model["memory"]
        return append_references(
            memory, self.compute_descriptor(memory, self._standardize(memory, x))
        )

    def _compute_similarities(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> tuple[Float[Array, "batch dim"], Float[Array, "references batch"]]:
        memory = model["memory"]
        queries = self.compute_descriptor(memory, self._standardize(memory, x))
        mask = search.mask_invalid_references(memory, reference_mask, len(x))
        return queries, search.compute_similarities(queries, memory["references"], mask)

    def _standardize(
        self, memory: Variables, x: Shaped[Array, "n *example"]
    ) -> Float[Array, "n *example"]:
        x = x.astype(jnp.float32)
        return scaling.standardize(x, memory["scaling"]) if self.standardise else x


METHOD = Memory
