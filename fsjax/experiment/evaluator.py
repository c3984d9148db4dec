"""Tests trained runs, and turns their scores into rows of results."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fsjax import backend
from fsjax.datasets import mvtec
from fsjax.engine.devices import Devices, replicate, shard
from fsjax.engine.population import Chunk, TrainedRun, unstack
from fsjax.engine.streaming import Examples, concatenate_results
from fsjax.engine.testing import PopulationTester, Ranking
from fsjax.evaluation import metrics, pixels
from fsjax.evaluation.tables import Row
from fsjax.experiment.plan import Plan
from fsjax.experiment.trial import Trial
from fsjax.io.dispatch import open_source
from fsjax.io.source import Source
from fsjax.kernels import sizing
from fsjax.methods.base import Variables
from fsjax.pipeline.apply import Params
from fsjax.pipeline.model import build_explainer, build_scorer, iterate_features
from fsjax.pipeline.spilling import collect_examples

# Normal images that gradients are followed from, and the test images that are copied at once.
EXEMPLAR_COUNT, TAKEN_ROW_COUNT = 8, 64

Tested = tuple[Ranking, Row]  # With any metrics of the pixels.
# From the stacked variables of some runs, on the devices, to each run's ranking of its test set.
Ranker = Callable[[Variables], list[Tested]]


class Evaluator:
    """Keeps the last test set on the devices, since consecutive chunks mostly share it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._trials = plan, {trial.number: trial for trial in plan.trials}
        self._cache_key: Any = None
        self._examples: Any = None

    def prepare(self, chunk: Chunk) -> Callable[[dict[str, Any]], dict[int, Row]]:
        """Reads the test set and starts compiling, before the chunk trains.

        Returns:
            A function from the result of `Chunk.finish` to the rows, by run number.
        """
        trials = [self._trials[number] for number in chunk.indices]
        rank = self._build_ranker(trials, chunk.model_shapes, chunk.population.devices)

        def evaluate(finished: dict[str, Any]) -> dict[int, Row]:
            histories = unstack(chunk.fetch(finished | {"model": {}}))
            return self._build_rows(trials, histories, rank(finished["model"]))

        return evaluate

    def evaluate_stored(self, stored: dict[str, Any], use_oracle: bool = True) -> dict[int, Row]:
        """Tests a chunk from a checkpoint, in as many rounds as these devices need."""
        trials = [self._trials[number] for number in stored["indices"].tolist()]
        devices = backend.get_local_devices()[: len(trials)]
        model_bytes = sum(x.nbytes for x in jax.tree.leaves(stored["model"])) / len(trials)
        max_width = max(1, int(sizing.get_training_budget() / model_bytes))
        shape = len(devices), min(max_width, math.ceil(len(trials) / len(devices)))
        rankings = []
        for start in range(0, len(trials), math.prod(shape)):
            indices = np.arange(len(trials))[start:][: math.prod(shape)]
            slots = np.resize(indices, shape)
            models = shard(jax.tree.map(lambda x, slots=slots: x[slots], stored["model"]), devices)
            rankings += self._build_ranker([trials[i] for i in indices], models, devices)(models)
        rows = self._build_rows(trials, unstack(stored), rankings)
        return add_oracle_aucs(rows, stored) if use_oracle else rows

    def _build_ranker(self, trials: Sequence[Trial], shapes: Variables, devices: Devices) -> Ranker:
        run_indices: dict[int, np.ndarray] = {}
        test_sets, count = [], 0
        for group in self.plan.encodings.group_by_name(trials):
            counts = np.bincount(np.concatenate([trial.split.test for trial in group]))
            pool_indices = count + np.cumsum(counts > 0) - 1
            run_indices |= {trial.number: pool_indices[trial.split.test] for trial in group}
            test_sets.append((group[0], np.flatnonzero(counts)))
            count += len(test_sets[-1][1])
        has_features = trials[0].recipe.features.name != "none"
        budget = sizing.get_resident_budget(has_features, self.plan.config["engine"]["stream"])
        value_bytes = 1 if self.plan.encodings.has_images and not has_features else 4
        size = count * self.plan.get_feature_shape(trials[0]).size * value_bytes
        if size > budget or self.plan.dataset.masks:
            return lambda models: self._rank_by_streaming(trials, models, budget)
        slots = np.resize(np.arange(len(trials)), jax.tree.leaves(shapes)[0].shape[:2])
        methods = jax.tree.map(
            lambda *values: np.stack(values)[slots], *(t.recipe.method.to_arrays() for t in trials)
        )
        examples, indices = self._load(test_sets, devices), [run_indices[t.number] for t in trials]
        tester = PopulationTester(methods, shapes, examples, indices, devices)
        return lambda models: [(ranking, {}) for ranking in tester.rank(models)]

    def _rank_by_streaming(
        self, trials: Sequence[Trial], models: Variables, budget: float
    ) -> list[Tested]:
        """Tests a run at a time, on a set that may not fit on the devices, or that has masks."""
        tested, models, masks = [], jax.device_get(models), self.plan.dataset.masks
        for index, trial in enumerate(trials):
            model = jax.tree.map(lambda x, i=index: x[divmod(i, x.shape[1])], models)
            method = trial.recipe.method
            parts = self._iterate_test_features(trial, budget)
            measured: dict[str, float] = {}
            # A gradient with respect to pooled features would have no position.
            if masks and (
                not method.EXPLAINS_BY_GRADIENT or self.plan.get_feature_shape(trial).ndim == 4
            ):
                scores, measured = self._test_pixels(trial, model, parts)
            else:
                scores = concatenate_results(
                    build_scorer(Params(method.to_arrays(), model)).map(parts)
                ).score
            tested.append((Ranking(scores[order := np.argsort(-scores)], order), measured))
        return tested

    def _test_pixels(
        self, trial: Trial, model: Variables, parts: Iterable[Examples]
    ) -> tuple[np.ndarray, Row]:
        """Returns the scores, and the metrics of the explanations if those are maps."""
        method, masks = trial.recipe.method, self.plan.dataset.masks
        if method.EXPLAINS_BY_GRADIENT:
            normal = self.plan.encodings.source.take(trial.split.train[:EXEMPLAR_COUNT])
            model = model | {
                "exemplars": {"examples": concatenate_results(self._extract(trial, normal))}
            }
        scores, _, maps, _ = concatenate_results(
            build_explainer(Params(method.to_arrays(), model)).map(parts)
        )
        if maps.ndim != 3 or not np.isfinite(maps).all():
            return scores, {}
        # An anomaly without a mask says nothing of its pixels.
        rows = [
            i
            for i, row in enumerate(trial.split.test)
            if masks[row] or not trial.split.anomalous[i]
        ]
        loaded = (mvtec.load_mask(masks[row]) for row in trial.split.test[rows])
        return scores, pixels.compute_pixel_metrics(list(maps[rows]), loaded)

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

    def _load(self, test_sets: Sequence[tuple[Trial, np.ndarray]], devices: Devices) -> Any:
        """Returns the features of these rows as each trial encodes them, on the `devices`."""
        encodings, features = self.plan.encodings, test_sets[0][0].recipe.features
        parts = itertools.starmap(self.extract_features, test_sets)
        return self._get_cached(
            (devices, features, [(encodings.get_name(t), rows.tobytes()) for t, rows in test_sets]),
            lambda: replicate(concatenate_results(parts), devices),
        )

    def _get_cached(self, key: Any, load_examples: Callable[[], Any]) -> Any:
        if key != self._cache_key:
            self._cache_key = self._examples = None  # Frees the previous test set first.
            self._examples, self._cache_key = load_examples(), key
        return self._examples

    def extract_features(self, trial: Trial, rows: np.ndarray) -> Examples:
        return concatenate_results(self._extract(trial, self._open_test_source(trial).take(rows)))

    def _open_test_source(self, trial: Trial) -> Source:
        dataset = self.plan.dataset
        source = open_source(dataset.x_train if trial.data["validation"] else dataset.x_test)
        return self.plan.encodings[trial].open(source)

    def _extract(self, trial: Trial, source: Source) -> Iterable[Examples]:
        features = trial.recipe.features
        return iterate_features(
            features, features.load(), self.plan.encodings[trial].examples(source)
        )

    def _build_rows(
        self, trials: Sequence[Trial], runs: Sequence[TrainedRun], rankings: Sequence[Tested]
    ) -> dict[int, Row]:
        rows = {}
        for trial, run, ((scores, indices), of_pixels) in zip(trials, runs, rankings, strict=True):
            status = run.status if np.isfinite(scores).all() else "diverged"
            measured: dict[str, Any] = dict.fromkeys(metrics.NAMES)
            if status != "diverged":
                measured = metrics.compute_metrics(scores, trial.split.anomalous[indices])
                status = status if np.ptp(scores) else "collapsed"
            rows[trial.number] = {
                "method": self.plan.config["method"],
                "dataset": self.plan.dataset.name,
                "normal_class": trial.normal_class,
                "seed": trial.recipe.seed,
                **measured,
                **of_pixels,
                **trial.swept,
                "status": status,
            }
        return rows


def add_oracle_aucs(rows: dict[int, Row], chunk_metadata: dict[str, Any]) -> dict[int, Row]:
    """Adds the best AUC of any epoch, if the chunk recorded it."""
    for row, best in zip(rows.values(), chunk_metadata.get("oracle_auc", ()), strict=False):
        row["oracle_auc"] = row["auc"] and max(float(best), row["auc"])
    return rows
