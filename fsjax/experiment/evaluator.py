"""Scores the test sets of trained runs."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fsjax.datasets import industrial
from fsjax.engine.devices import Devices, replicate, shard
from fsjax.engine.streaming import Examples, concatenate_results
from fsjax.engine.testing import PopulationTester
from fsjax.experiment.plan import Plan
from fsjax.experiment.trial import TestOutputs, Trial
from fsjax.io.source import Source
from fsjax.kernels import sizing
from fsjax.methods.base import Variables
from fsjax.pipeline.apply import Params
from fsjax.pipeline.model import build_explainer, build_scorer, iterate_features
from fsjax.pipeline.spilling import collect_examples

# The normal images that gradients are followed from, and the test images that are copied at once.
EXEMPLAR_COUNT, TAKEN_ROW_COUNT = 8, 64

# From the variables of some runs, stacked as `(devices, width)`, to each run's outputs.
TestFunction = Callable[[Variables], list[TestOutputs]]


class Evaluator:
    """Keeps the last test set on the devices, since consecutive chunks mostly share it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._cache_key: Any = None
        self._examples: Any = None

    def prepare(
        self, trials: Sequence[Trial], shapes: Variables, devices: Devices, part_count: int = 1
    ) -> TestFunction:
        """Reads the test set and starts compiling, which can precede the training.

        Args:
            trials: The runs.
            shapes: The shapes of their stacked variables.
            devices: As for `PopulationTester`.
            part_count: As for `PopulationTester`.
        """
        run_indices: dict[int, np.ndarray] = {}
        test_sets, count = [], 0
        for group in self.plan.encodings.group_by_name(trials):
            is_used = np.bincount(np.concatenate([trial.split.test for trial in group])) > 0
            pool_indices = count + np.cumsum(is_used) - 1
            run_indices |= {trial.number: pool_indices[trial.split.test] for trial in group}
            test_sets.append((group[0], np.flatnonzero(is_used)))
            count += is_used.sum()
        has_features = trials[0].recipe.features.name != "none"
        budget = sizing.get_resident_budget(has_features, self.plan.config["engine"]["stream"])
        value_bytes = 1 if self.plan.encodings.has_images and not has_features else 4
        size = count * self.plan.get_feature_shape(trials[0]).size * value_bytes
        if size > budget or self.plan.dataset.masks:
            return lambda models: self._test_by_streaming(trials, models, budget)
        tester = PopulationTester(
            [trial.recipe.method for trial in trials],
            shapes,
            self._load_test_sets(test_sets, devices),
            [run_indices[trial.number] for trial in trials],
            devices,
            part_count,
        )
        return lambda models: [TestOutputs(scores, {}) for scores in tester.score(models)]

    def test_stored(
        self, trials: Sequence[Trial], models: Variables, devices: Devices
    ) -> list[TestOutputs]:
        """Tests models with one leading axis, in as many rounds as the devices need."""
        devices = devices[: len(trials)]
        model_bytes = sum(x.nbytes for x in jax.tree.leaves(models)) / len(trials)
        max_width = max(1, int(sizing.get_training_budget() / model_bytes))
        shape = len(devices), min(max_width, math.ceil(len(trials) / len(devices)))
        outputs = []
        for start in range(0, len(trials), math.prod(shape)):
            indices = np.arange(len(trials))[start:][: math.prod(shape)]
            slots = np.resize(indices, shape)
            stacked = shard(jax.tree.map(lambda x, slots=slots: x[slots], models), devices)
            outputs += self.prepare([trials[i] for i in indices], stacked, devices)(stacked)
        return outputs

    def _test_by_streaming(
        self, trials: Sequence[Trial], models: Variables, budget: float
    ) -> list[TestOutputs]:
        """Tests a run at a time, on a set that may not fit on the devices, or that has masks."""
        outputs, models = [], jax.device_get(models)
        for index, trial in enumerate(trials):
            model = jax.tree.map(lambda x, i=index: x[divmod(i, x.shape[1])], models)
            method, parts = trial.recipe.method, self._iterate_test_features(trial, budget)
            # A gradient with respect to pooled features would have no position.
            is_pooled = method.EXPLAINS_BY_GRADIENT and self.plan.get_feature_shape(trial).ndim != 4
            if self.plan.dataset.masks and not is_pooled:
                outputs.append(self._test_pixels(trial, model, parts))
            else:
                scorer = build_scorer(Params(method.to_arrays(), model))
                outputs.append(TestOutputs(concatenate_results(scorer.map(parts)).score, {}))
        return outputs

    def _test_pixels(
        self, trial: Trial, model: Variables, parts: Iterable[Examples]
    ) -> TestOutputs:
        method = trial.recipe.method
        if method.EXPLAINS_BY_GRADIENT:
            normal = self.plan.encodings.source.take(trial.split.train[:EXEMPLAR_COUNT])
            exemplars = concatenate_results(self._extract(trial, normal))
            model = model | {"exemplars": {"examples": exemplars}}
        explainer = build_explainer(Params(method.to_arrays(), model))
        scores, _, maps, _ = concatenate_results(explainer.map(parts))
        return TestOutputs(scores, industrial.measure_maps(self.plan.dataset, trial.split, maps))

    def _iterate_test_features(self, trial: Trial, budget: float) -> Iterable[Examples]:
        """Images are read again for each run. Frozen features are kept, on disk if need be."""
        source, rows = self._open_test_source(trial), trial.split.test
        slices = np.array_split(np.arange(len(rows)), len(rows) // TAKEN_ROW_COUNT + 1)
        if (features := trial.recipe.features).name == "none":
            return (x for part in slices for x in self._extract(trial, source.take(rows[part])))
        examples = self._get_cached(
            (features, self.plan.encodings.get_name(trial), rows.tobytes()),
            lambda: collect_examples(self._extract(trial, source.take(rows)), budget),
        )
        return [examples] if isinstance(examples, np.ndarray) else map(examples.read, slices)

    def _load_test_sets(
        self, test_sets: Sequence[tuple[Trial, np.ndarray]], devices: Devices
    ) -> Any:
        """Returns the features of these rows as each trial encodes them, on the `devices`."""
        encodings, features = self.plan.encodings, test_sets[0][0].recipe.features
        parts = itertools.starmap(self._extract_test_rows, test_sets)
        return self._get_cached(
            (devices, features, [(encodings.get_name(t), rows.tobytes()) for t, rows in test_sets]),
            lambda: replicate(concatenate_results(parts), devices),
        )

    def _get_cached(self, key: Any, load_examples: Callable[[], Any]) -> Any:
        if key != self._cache_key:
            self._cache_key = self._examples = None  # This frees the previous test set first.
            self._examples, self._cache_key = load_examples(), key
        return self._examples

    def _extract_test_rows(self, trial: Trial, rows: np.ndarray) -> Examples:
        return concatenate_results(self._extract(trial, self._open_test_source(trial).take(rows)))

    def _open_test_source(self, trial: Trial) -> Source:
        return self.plan.encodings[trial].open(self.plan.encodings.open_test_source(trial))

    def _extract(self, trial: Trial, source: Source) -> Iterable[Examples]:
        features, examples = trial.recipe.features, self.plan.encodings[trial].examples(source)
        return iterate_features(features, features.load(), examples)
