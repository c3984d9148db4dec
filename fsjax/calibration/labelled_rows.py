"""A post-processor of any method's scores: it bounds those of rows near one labelled as normal."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from fsjax.calibration.conformal import Curve
from fsjax.neighbors import search

COLLECTION = "vouched"
# The usual distance to a nearest neighbour is measured among this many rows, and among a few.
LARGE_SAMPLE_SIZE, SMALL_SAMPLE_SIZE = 1000, 16

Variables = dict[str, Any]


def add_rows(model: Variables, rows: Shaped[np.ndarray, "n dim"]) -> Variables:
    """Returns the model's collection of balls, with one added around each of these rows."""
    if not len(rows):
        return {}
    exemplars = model.get("exemplars", {}).get("examples")
    normal = model["memory"]["references"] if exemplars is None else exemplars
    # Rows of a new kind may be sparser than the normal ones, up to their spacing in a small sample.
    min_radius = max(_measure_spacing(normal, LARGE_SAMPLE_SIZE), 1e-3)
    max_radius = max(_measure_spacing(normal, SMALL_SAMPLE_SIZE), min_radius)
    radius = np.clip(_measure_spacing(rows, LARGE_SAMPLE_SIZE), min_radius, max_radius)
    added = {"rows": rows, "radii": np.full(len(rows), radius, np.float32)}
    earlier = model.get(COLLECTION, jax.tree.map(lambda x: x[:0], added))
    return {COLLECTION: jax.tree.map(lambda *x: np.concatenate(x), earlier, added)}


def bound_scores(
    model: Variables,
    x: Shaped[Array, "batch *example"],
    scores: Float[Array, " batch"],
    curve: Curve,
    is_verified_normal: Bool[Array, " batch"],
) -> Float[Array, " batch"]:
    """Lowers the scores that contradict the examples labelled as normal.

    The bound is the median calibration score at such an example, and rises to the 90th percentile
    at the edge of the ball around a labelled row.
    """
    median, high = (curve.scores[int(x * (len(curve.scores) - 1))] for x in (0.5, 0.9))
    scores = jnp.minimum(scores, jnp.where(is_verified_normal, median, jnp.inf))
    if not (balls := model.get(COLLECTION)):
        return scores
    similarities = search.compute_similarities(x, jnp.asarray(balls["rows"]), jnp.bool(True))
    distances = jnp.sqrt(jnp.maximum(jnp.sum(x**2, 1)[None] - similarities, 0))
    relative = (distances / balls["radii"][:, None]).min(0)
    return jnp.minimum(
        scores, jnp.where(relative < 1, median + (high - median) * relative, jnp.inf)
    )


def _measure_spacing(rows: Float[np.ndarray, "n dim"], reference_count: int) -> float:
    """Returns the 95th percentile of the distance to the nearest of the first `reference_count`."""
    rows = rows[:LARGE_SAMPLE_SIZE].astype(float)
    norms, references = np.square(rows).sum(1), rows[:reference_count]
    squared = norms[:, None] + norms[: len(references)] - 2 * rows @ references.T
    np.fill_diagonal(squared, np.inf)
    return np.quantile(squared.min(1).clip(0), 0.95) ** 0.5 if len(rows) > 1 else 0.0
