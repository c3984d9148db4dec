"""From a batch of examples to scores, p-values and explanations, as one pure function."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from fsjax.calibration import conformal, fingerprints, heatmaps, reranking
from fsjax.methods.base import Method, Variables
from fsjax.neighbors import search
from fsjax.pipeline.features import Features
from fsjax.trees import Tree

Examples = Shaped[Array, "batch *example"]


class Params(Tree):
    """All of a model that runs on a device."""

    method: Method | None  # None to compute the features alone.
    variables: Variables = dataclasses.field(default_factory=dict)
    features: Features = dataclasses.field(default_factory=Features)
    backbones: Variables = dataclasses.field(default_factory=dict)
    curve: conformal.Curve | None = None
    heatmap_scale: Float[Array, " 2"] | None = None
    fingerprint_index: fingerprints.FingerprintIndex | None = None
    # The result of `prepare` for this batch shape. Without it, each call derives the same.
    prepared: Variables = dataclasses.field(default_factory=dict)

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        if self.method and self.features.name == "none":
            return self.method.count_positions(example_shape)
        return self.features.size**2 or math.prod(example_shape[:-1])

    def prepare(self, batch: Examples, features: Examples | None = None) -> Variables:
        if not self.method:
            return self.features.prepare(self.backbones, batch)
        return self.method.prepare(self.variables, batch if features is None else features)


class Outputs(NamedTuple):
    score: Float[Array, " batch"]  # Higher is more anomalous.
    p_value: Float[Array, " batch"] | None  # None if the model is not calibrated.
    explanation: Float[Array, "batch ..."] | None


class Inspection(NamedTuple):
    """`Outputs`, and the result of `Method.diagnose`."""

    score: Float[Array, " batch"]
    p_value: Float[Array, " batch"] | None
    explanation: Float[Array, "batch ..."] | None
    diagnostics: dict[str, Array]


def apply(params: Params, batch: Examples, explain: bool = True) -> Outputs:
    """Applies the features, the method and the calibration.

        model = fsjax.Detector().fit(normal).model_
        batch = next(model.modality.examples(model.modality.open(x)))
        score, p_value, explanation = jax.jit(apply)(model.params, batch)

    Args:
        params: `Model.params`.
        batch: As the model's modality encodes it: for images, pixels from 0 to 255.
        explain: Whether to compute the explanation.

    Returns:
        One result per example, which depends on that example alone.
    """
    return apply_method(params, batch, extract_features(params, batch), explain)


def extract_features(params: Params, batch: Examples) -> Shaped[Array, "batch ..."]:
    return params.features.extract(params.backbones | params.prepared, batch)


def apply_method(
    params: Params, batch: Examples, features: Examples | None = None, explain: bool = True
) -> Outputs:
    """The part of `apply` after the frozen features, which default to the examples themselves."""
    assert params.method is not None
    x, variables = batch if features is None else features, params.variables | params.prepared
    match, reference_mask = _match_training_examples(params, batch)
    if explain:
        scores, explanation = params.method.explain_with_mask(variables, x, reference_mask)
        if params.heatmap_scale is not None:
            explanation = heatmaps.normalize_heatmaps(explanation, params.heatmap_scale)
    else:
        scores, explanation = params.method.score_with_mask(variables, x, reference_mask), None
    scores = reranking.rerank_scores(variables, x, scores)
    if match:
        scores = jnp.where(jnp.isnan(match.held_out_scores), scores, match.held_out_scores)
    if not (curve := params.curve):
        return Outputs(scores, None, explanation)
    if match:
        scores = jnp.minimum(scores, _bound_scores(curve, match.is_verified_normal, variables, x))
    return Outputs(scores, conformal.compute_p_values(scores, curve), explanation)


def apply_with_diagnostics(
    params: Params, batch: Examples, features: Examples | None = None
) -> Inspection:
    assert params.method is not None
    diagnostics = params.method.diagnose(params.variables, batch if features is None else features)
    return Inspection(*apply_method(params, batch, features), diagnostics)


def apply_unexplained(params: Params, batch: Examples, features: Examples | None = None) -> Outputs:
    return apply_method(params, batch, features, explain=False)


def explain_with_one_gradient(
    params: Params, batch: Examples, features: Examples | None = None
) -> Float[Array, "batch ..."]:
    """One gradient instead of a path of them, which is enough to name the top columns."""
    assert params.method is not None
    return params.method.compute_integrated_gradients(
        params.variables | params.prepared,
        batch if features is None else features,
        1,
        _match_training_examples(params, batch)[1],
    )


def _match_training_examples(
    params: Params, batch: Examples
) -> tuple[fingerprints.Match | None, Any]:
    """Also returns the mask of the references that are independent of each example."""
    if not (index := params.fingerprint_index):
        return None, None
    match = fingerprints.match_fingerprints(index, batch)
    return match, search.build_holdout_mask(
        index.reference_group_ids, match.group_ids, index.margin
    )


def _bound_scores(
    curve: conformal.Curve, is_verified: Bool[Array, " batch"], variables: Variables, x: Examples
) -> Float[Array, " batch"]:
    """Returns the upper bound on each score that follows from the examples labelled as normal.

    It is the median calibration score at such an example, and rises to the 90th percentile at the
    edge of a ball around a labelled row. Everywhere else it is infinite.
    """
    median, q90 = (curve.scores[int(share * (len(curve.scores) - 1))] for share in (0.5, 0.9))
    bounds = jnp.where(is_verified, median, jnp.inf)
    if not (balls := variables.get("vouched")):
        return bounds
    similarities = search.compute_similarities(x, jnp.asarray(balls["rows"]), jnp.bool(True))
    distances = jnp.sqrt(jnp.maximum(jnp.sum(x**2, 1)[None] - similarities, 0))
    relative = (distances / balls["radii"][:, None]).min(0)
    return jnp.minimum(bounds, jnp.where(relative < 1, median + (q90 - median) * relative, jnp.inf))
