"""Scores a log's rows at several window lengths at once."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from fsjax.batches import Batch
from fsjax.kernels.products import compute_column_means
from fsjax.neighbors import search
from fsjax.neighbors.references import ReferenceMask, append_references
from fsjax.scoring.base import Features, Neighbors, ScoreOutputs, Scorer, State

# The quantile of held-out normal distances that is one unit, and the smallest unit.
UNIT_QUANTILE, MIN_UNIT = 0.95, 0.3
# A statistic is divided by the root of its variance plus this multiple of the mean variance.
SHRINKAGE = 3.0

# For each window length, the descriptors, and whether the log had enough rows for each.
Descriptors = tuple[Float[Array, "... values"], Bool[Array, "..."]]


class ScaleScorer(Scorer):
    """The mean over the window lengths of the distance to the nearest normal window.

    Each distance is in units of what normal rows reach, so that no length outweighs the others.
    """

    NEEDS_SCALE: ClassVar = True

    def build(self, features: Features, training_set: Batch) -> State:
        x = features.vectors
        is_known = training_set.mask[:, None, None, None] & ~jnp.isnan(x)
        terms = jnp.stack([jnp.where(is_known, term, 0) for term in (1.0, x, x**2)], 1)
        fraction, mean, square = compute_column_means(terms.reshape(len(x), -1)).reshape(
            terms.shape[1:]
        )
        fraction = jnp.maximum(fraction, 1e-9)
        variances = jnp.maximum(square / fraction - (mean / fraction) ** 2, 0)
        varying_count = (variances > 1e-6).sum((1, 2), jnp.float32, keepdims=True)
        mean_variance = variances.sum((1, 2), keepdims=True) / jnp.maximum(varying_count, 1) + 1e-4
        shrunk = (variances + SHRINKAGE * mean_variance) / (1 + SHRINKAGE)
        state = {"weights": jnp.sqrt(mean_variance / shrunk), "valid": training_set.mask}
        state |= dict.fromkeys(("units", "typical"), jnp.ones(x.shape[1]))
        return state | {"references": _apply_weights(state, x)}

    def add_references(self, state: State, features: Features) -> State:
        return append_references(state, _apply_weights(state, features.vectors))

    def fit_scale(self, state: State, distances: Float[np.ndarray, "n k"]) -> State:
        finite = (column[np.isfinite(column)] for column in distances.T)
        quantiles = [np.quantile(x if len(x) else 1, [0.5, UNIT_QUANTILE]) for x in finite]
        median, high = np.transpose(quantiles).astype(np.float32)
        units = np.maximum(high, MIN_UNIT)
        return state | {"units": units, "typical": median / units}

    def prepare(self, state: State) -> State:
        return {"split_references": _split_by_length(state["references"], state)}

    def score(
        self, state: State, features: Features, reference_mask: ReferenceMask
    ) -> ScoreOutputs:
        """A window that the log is too short for counts as a typical one."""
        squares, has_neighbor = _compute_squared_residuals(state, features, reference_mask)
        totals = squares.sum(2)
        distances = jnp.sqrt(totals) / state["units"][:, None]
        scores = jnp.where(has_neighbor, distances, state["typical"][:, None]).mean(0)
        # Squared distances keep the many lengths that detect nothing from diluting the attribution.
        attributions = (squares * (distances**2 / jnp.maximum(totals, 1e-12))[..., None]).sum(0)
        attributions *= (scores**2 / jnp.maximum(attributions.sum(1), 1e-30))[:, None]
        distances = jnp.where(has_neighbor, jnp.sqrt(totals), jnp.inf).T
        neighbors = Neighbors(jnp.zeros(distances.shape, jnp.int32), distances, jnp.nan * scores)
        return ScoreOutputs(scores, attributions, neighbors=neighbors)


def _apply_weights(state: State, x: Float[Array, "n *example"]) -> Float[Array, "n dim"]:
    return (x * state["weights"][None]).reshape(len(x), -1)


def _compute_squared_residuals(
    state: State, features: Features, reference_mask: ReferenceMask
) -> tuple[Float[Array, "lengths batch channels"], Bool[Array, "lengths batch"]]:
    """Returns each channel's squared difference from the nearest reference, and a found mask."""
    channel_count = state["weights"].shape[1]

    def search_length(pair: tuple[Descriptors, Descriptors]) -> tuple[Array, Array]:
        (queries, has_query), (references, has_reference) = pair
        mask = reference_mask & has_reference[:, None]
        similarities = search.compute_similarities(queries, references, mask)
        nearest, is_found = search.find_neighbors(queries, references, similarities, 1)
        has_neighbor = is_found[:, 0] & has_query
        squares = jnp.where(has_neighbor[:, None], (queries - references[nearest[:, 0]]) ** 2, 0)
        return squares.reshape(len(queries), channel_count, -1).sum(2), has_neighbor

    queries = _split_by_length(_apply_weights(state, features.vectors), state)
    references = state.get("split_references") or _split_by_length(state["references"], state)
    return jax.lax.map(search_length, (queries, references))


def _split_by_length(x: Float[Array, "n dim"], state: State) -> Descriptors:
    x = x.reshape(len(x), len(state["weights"]), -1).swapaxes(0, 1)
    return jnp.where(jnp.isnan(x), 0, x), ~jnp.isnan(x[..., 0])
