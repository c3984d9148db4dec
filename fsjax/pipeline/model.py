"""A fitted model: everything between a user's data and a calibrated, explained score."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from fsjax import backend
from fsjax.calibration import conformal, heatmaps
from fsjax.calibration.fingerprints import FingerprintIndex
from fsjax.engine.devices import get_program
from fsjax.engine.streaming import Examples, Stream, StreamStage, concatenate_results
from fsjax.errors import RowError
from fsjax.io.source import Source
from fsjax.methods.attribution import PATH_STEPS
from fsjax.methods.base import Method, Variables
from fsjax.modalities.base import EncodedBatch, Modality
from fsjax.pipeline import apply as stages
from fsjax.pipeline.apply import Outputs, Params
from fsjax.pipeline.extractor import Extractor


def build_stream(function: Callable[..., Any], params: Params, pass_count: int = 1) -> Stream:
    """Gives the frozen features a stage of their own, which fitting has already compiled."""
    method_stage = StreamStage(function, params.replace(features=Extractor(), backbones={}))
    if params.features.name == "none":
        return Stream(method_stage, pass_count=pass_count)
    feature_stage = _build_feature_stage(params.features, params.backbones)
    return Stream(feature_stage, method_stage, pass_count=pass_count)


def build_scorer(params: Params) -> Stream:
    return build_stream(stages.apply_unexplained, params)


def build_explainer(params: Params) -> Stream:
    by_gradient = params.method and params.method.EXPLAINS_BY_GRADIENT
    return build_stream(stages.apply_with_diagnostics, params, PATH_STEPS if by_gradient else 1)


def extract_all_features(
    features: Extractor, backbones: Variables, parts: Iterable[Examples]
) -> Examples:
    """Passes examples through the frozen network once, for all the runs that share them."""
    return concatenate_results(iterate_features(features, backbones, parts))


def iterate_features(
    features: Extractor, backbones: Variables, parts: Iterable[Examples]
) -> Iterable[Examples]:
    if features.name == "none":
        return parts
    return Stream(_build_feature_stage(features, backbones)).map(parts)


def extend_references(method: Method, variables: Variables, x: Examples) -> Variables:
    """Returns the variables with these features as further references, if the method keeps any."""
    program = get_program(_extend_memory, backend.get_local_devices()[:1], 0)
    memory = jax.tree.map(lambda x: x[0], jax.device_get(program(method.to_arrays(), variables, x)))
    return variables | ({"memory": memory} if memory else {})


def _extend_memory(method: Method, variables: Variables, x: Any) -> Variables:
    return method.add_references(variables, x)


def _build_feature_stage(features: Extractor, backbones: Variables) -> StreamStage:
    features = features.without_augmentation()  # That does not affect the program.
    return StreamStage(stages.extract_features, Params(None, {}, features, backbones))


@dataclasses.dataclass
class Model:
    """An origin is the index of an input, among the `inputs` that were given to `fit`."""

    description: str
    modality: Modality
    features: Extractor
    backbones: Variables
    method: Method
    variables: Variables
    losses: Float[np.ndarray, " epochs"]
    inputs: int
    reference_origins: Int[np.ndarray, " references"]  # In the order of those that are valid.
    held_out: Float[np.ndarray, " m"]  # Scores of normal examples by runs that had not seen them.
    held_out_origins: Int[np.ndarray, " m"]
    # What p-values are measured against.
    calibration_scores: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, "f4"))
    outlier_indices: np.ndarray = dataclasses.field(
        default_factory=lambda: np.arange(0)
    )  # Origins.
    fingerprint_index: FingerprintIndex | None = None
    # A chosen threshold, and the false-alarm rate that it replaces.
    fixed_threshold: tuple[float, float] | None = None
    heatmap_scale: tuple[float, float] | None = None
    # With no image held out, these set the heatmap scale when it is first needed.
    shifted_images: Examples | None = None

    @property
    def params(self) -> Params:
        """The first argument of `apply`.

        An image model that was fitted with `folds=0` gives raw anomaly maps, until
        `ensure_heatmap_scale` has been called.
        """
        scale = np.array(self.heatmap_scale, np.float32) if self.heatmap_scale else None
        return self._scoring_params.replace(heatmap_scale=scale)

    def iterate_outputs(
        self, source: Source, explain: bool = False, parts: Iterable[EncodedBatch] | None = None
    ) -> Iterator[tuple[EncodedBatch, Outputs | stages.Inspection]]:
        """Scores a part at a time, so that memory does not grow.

        Args:
            source: The inputs.
            explain: Whether the outputs include explanations.
            parts: The source's parts, if the caller has encoded them.
        """
        in_flight: collections.deque[EncodedBatch] = collections.deque()

        def iterate_examples() -> Iterator[Examples]:
            for part in self.modality.encode(source) if parts is None else parts:
                in_flight.append(part)
                yield part.examples

        for outputs in self.get_stream(explain).map(iterate_examples()):
            if not np.isfinite(outputs.score).all():
                raise RowError(f"{source.name}: has values too large to score")
            part = in_flight.popleft()
            yield part, jax.tree.map(part.expand, outputs)

    def get_stream(self, explain: bool) -> Stream:
        return self._explainer if explain else self.scorer

    def apply(self, source: Source, explain: bool = False) -> Outputs:
        return concatenate_results(outputs for _, outputs in self.iterate_outputs(source, explain))

    def score_held_out(self, source: Source) -> Float[np.ndarray, " n"]:
        """Scores normal examples for calibration.

        An example that was labelled as normal passes by decree, so it gets the score that it had
        when held out instead, or NaN if it never was.
        """
        if not (index := self.fingerprint_index) or not index.is_verified_normal.any():
            return np.asarray(self.apply(source).score)
        is_unknown = index.is_verified_normal & np.isnan(index.scores)
        index = index._replace(keys=None, scores=np.where(is_unknown, np.inf, index.scores))
        scorer = build_scorer(self._scoring_params.replace(curve=None, fingerprint_index=index))
        scores = concatenate_results(scorer.map(self.modality.examples(source))).score
        return np.where(np.isinf(scores), np.nan, scores)

    def explain(self, source: Source) -> Any:
        """Returns the explanations in terms of the source's columns, channels or pixels."""
        explained: Any = self.apply(source, explain=True).explanation
        return self.modality.map_explanations(explained, source)

    def explain_indices(self, source: Source, indices: Sequence[int]) -> Any:
        """Returns the method's own explanations of the inputs at these ascending indices."""
        parts = self.modality.select_training_set(source, np.asarray(indices)).parts()
        return concatenate_results(self._explainer.map(parts)).explanation

    def get_threshold(self, rate: float) -> float:
        """Returns the score above which an example is flagged, at this false-alarm rate."""
        if self.fixed_threshold and self.fixed_threshold[1] == rate:
            return self.fixed_threshold[0]
        self.require_calibration(conformal.count_required_examples(rate), rate)
        return conformal.compute_threshold(self.calibration_scores, rate)

    def find_threshold(self, rate: float) -> float | None:
        try:
            return self.get_threshold(rate)
        except conformal.TooFewExamples:
            return None

    def require_calibration(self, required_count: int, rate: float) -> None:
        if (count := len(self.calibration_scores)) >= required_count:
            return
        advice = "fit on more"
        if not count:
            advice += " that are not all copies or one group, and not with folds=0"
        elif self.inputs >= required_count and len(self.held_out) < self.inputs:
            advice = "fit again with this false_alarm_rate, or calibrate on more"
        if count:
            advice += f", or accept a false_alarm_rate of {np.ceil(1e4 / (1 + count)) / 1e4:g}"
        raise conformal.TooFewExamples(
            f"a false_alarm_rate of {rate:g} needs at least "
            f"{conformal.count_required_examples(rate)} normal examples to calibrate on, and this "
            f"model had {count}: {advice}"
        )

    def ensure_heatmap_scale(self) -> None:
        """Fits the scale on `shifted_images` if no image was held out, which compiles a program."""
        if self.shifted_images is not None:
            maps = build_explainer(self._scoring_params)(self.shifted_images).explanation
            self.heatmap_scale, self.shifted_images = heatmaps.fit_heatmap_scale(maps), None

    def __getstate__(self) -> dict[str, Any]:
        """Lets scikit-learn copy a fitted estimator, without what is compiled or on a device."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def scorer(self) -> Stream:
        return build_scorer(self._scoring_params)

    @functools.cached_property
    def one_gradient_explainer(self) -> Stream:
        return build_stream(stages.explain_with_one_gradient, self._scoring_params, pass_count=2)

    @functools.cached_property
    def _explainer(self) -> Stream:
        self.ensure_heatmap_scale()
        return build_explainer(self.params)

    @property
    def _scoring_params(self) -> Params:
        scores, method = self.calibration_scores, self.method.to_arrays()
        curve = conformal.build_curve(scores) if len(scores) else None
        index = self.fingerprint_index and self.fingerprint_index._replace(keys=None)
        return Params(method, self.variables, self.features, self.backbones, curve, None, index)
