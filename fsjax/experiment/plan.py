"""Expands a config into its trials, and groups them into populations."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fsjax import config as configs
from fsjax.datasets import sources, splits
from fsjax.experiment.encodings import Encodings
from fsjax.experiment.trial import Trial
from fsjax.pipeline.features import Features
from fsjax.pipeline.planning import RunSpec
from fsjax.pipeline.recipe import Recipe
from fsjax.serialization import migration


class Plan:
    """Every trial of a resolved config, by point of the sweep, then class, then seed.

    `manifest` is that of a workdir with earlier runs, which keep their numbers. A plan that is not
    for `training` need not be able to draw the training sets.
    """

    def __init__(
        self,
        config: configs.PlainConfig,
        manifest: dict[str, Any] | None = None,
        training: bool = True,
    ) -> None:
        self.config, self.training, data = config, training, config["data"]
        self.dataset = sources.load(data["source"], label=data["label"], reverse=data["reverse"])
        self.runs: list[dict[str, Any]] = list(manifest["runs"]) if manifest else []
        self._unclaimed: dict[Any, list[int]] = {}  # A config may name a seed or a value twice.
        for number, run in enumerate(self.runs):
            self._unclaimed.setdefault(_get_run_key(run), []).append(number)
        classes = splits.find_class_indices(self.dataset, data["normal_classes"])
        sweep = {name: values for name, values in config["sweep"].items() if values}
        self.trials = [
            trial
            for values in itertools.product(*sweep.values())
            for trial in self._expand_trials(dict(zip(sweep, values, strict=True)), classes)
        ]
        self.encodings = Encodings(
            self.dataset, migration.get_fixed_pixel_range(manifest, self.dataset.x_train)
        )
        if self.encodings.has_images:
            self.trials = list(map(self._adapt_method, self.trials))

    def group_trials(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """Groups the trials that differ only in traced fields, and so share one program."""
        result: dict[Any, list[Trial]] = {}
        for trial in sorted(trials, key=lambda trial: trial.number):
            recipe, shape = trial.recipe, self.encodings[trial].example_shape
            static = jax.tree.structure((recipe.method, recipe.schedule, recipe.features))
            result.setdefault((static, shape), []).append(trial)
        return list(result.values())

    def check(self, group: Sequence[Trial]) -> None:
        """Raises an `InputError` if the method cannot train on these runs' examples."""
        shape = self.get_feature_shape(group[0]).shape[1:]
        for trial in group:
            trial.recipe.method.check(
                shape, trial.recipe.features.get_view_indices(trial.split.train).size
            )

    def get_feature_shape(self, trial: Trial) -> jax.ShapeDtypeStruct:
        """Returns that of a batch of one example, as the method receives it."""
        return _trace_features(trial.recipe.features, self.encodings[trial].example_shape)

    def build_runs(self, trials: Sequence[Trial]) -> list[RunSpec]:
        """Runs with the same encoding share a training set, so each example is encoded once."""
        runs = {}
        for group in self.encodings.group_by_name(trials):
            drawn = np.unique(np.concatenate([trial.split.train for trial in group]))
            training_set = self.encodings[group[0]].select_training_set(
                self.encodings.source, drawn
            )
            for trial in group:
                rows = np.searchsorted(drawn, trial.split.train)
                # In the order that an estimator with this seed would use.
                if self.dataset.is_user_file:
                    rows = np.sort(rows)[
                        np.random.default_rng(trial.recipe.seed).permutation(len(rows))
                    ]
                runs[trial.number] = RunSpec(trial.recipe, training_set, rows)
        return [runs[trial.number] for trial in trials]

    def _adapt_method(self, trial: Trial) -> Trial:
        recipe = trial.recipe
        method = recipe.method.adapt(self.encodings[trial].example_shape, recipe.features.size)
        return dataclasses.replace(trial, recipe=dataclasses.replace(recipe, method=method))

    def _expand_trials(self, swept: dict[str, Any], classes: list[int]) -> Iterator[Trial]:
        point = configs.apply_sweep_point(self.config, swept)
        recipe, data = Recipe.from_sections(point["method"], point), point["data"]
        protocol = splits.Protocol(*(data[name] for name in splits.Protocol._fields))
        if not self.training:
            protocol = protocol._replace(shots=0, contamination=0.0)
        for index, seed in itertools.product(classes, self.config["seeds"]):
            name = self.dataset.classes[index]
            run = {"normal_class": name, "seed": seed, "swept": swept}
            earlier = self._unclaimed.get(_get_run_key(run))
            if (number := earlier.pop(0) if earlier else len(self.runs)) == len(self.runs):
                self.runs.append(run)
            split = splits.draw_split(self.dataset, index, seed, protocol)
            yield Trial(number, name, swept, data, dataclasses.replace(recipe, seed=seed), split)


@functools.cache
def _trace_features(features: Features, example_shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    example = jax.ShapeDtypeStruct((1, *example_shape), np.float32)
    return jax.eval_shape(features.extract, features.load(), example)


def _get_run_key(run: dict[str, Any]) -> Any:
    return run["normal_class"], run["seed"], frozenset(run["swept"].items())
