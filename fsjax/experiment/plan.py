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
from fsjax.engine.population import Population, group_members
from fsjax.errors import InputError
from fsjax.experiment.encodings import Encodings
from fsjax.experiment.trial import Trial
from fsjax.kernels import sizing
from fsjax.methods.memory import is_memory
from fsjax.pipeline.extractor import Extractor
from fsjax.pipeline.pool import Pool, build_population
from fsjax.pipeline.recipe import Recipe
from fsjax.serialization import migration


class Plan:
    """Every trial of a resolved config, by point of the sweep, then class, then seed.

    Args:
        config: The result of `resolve_config`.
        manifest: That of a workdir with earlier runs, which keep their numbers.
        is_training: If False, the data need not have enough examples for the training sets.
        pinned_backbones: For each hub name, the "NAME@COMMIT" that replaces it.
    """

    def __init__(
        self,
        config: configs.PlainConfig,
        manifest: dict[str, Any] | None = None,
        is_training: bool = True,
        pinned_backbones: dict[str, str] | None = None,
    ) -> None:
        self.config, self._is_training = config, is_training
        self._pinned_backbones = pinned_backbones or {}
        self.runs_detector = config["method"] == configs.DETECTOR
        if self.runs_detector and config["oracle"]:
            raise InputError("oracle chooses an epoch, and the method detector trains for none")
        data = config["data"]
        self.dataset = sources.load(data["source"], label=data["label"], reverse=data["reverse"])
        if not manifest:
            sources.reject_unused_fields(self.dataset, data)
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
        pixel_range = migration.get_fixed_pixel_range(manifest, self.dataset.x_train)
        self.encodings = Encodings(self.dataset, pixel_range)
        if self.encodings.has_images and not self.runs_detector:
            self.trials = list(map(self._adapt_method, self.trials))

    def group_trials(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """Groups the trials that can share one program without paying for each other's padding."""
        by_program: dict[Any, list[Trial]] = {}
        for trial in sorted(trials, key=lambda trial: trial.number):
            recipe, shape = trial.recipe, self.encodings[trial].example_shape
            static = jax.tree.structure((recipe.method, recipe.schedule, recipe.features))
            by_program.setdefault((static, shape), []).append(trial)
        return [
            [group[index] for index in indices]
            for group in by_program.values()
            for indices in group_members([trial.describe_member() for trial in group])
        ]

    def check(self, group: Sequence[Trial]) -> None:
        """Raises an `InputError` if the method cannot train on these runs' examples."""
        shape = self.get_feature_shape(group[0]).shape[1:]
        for trial in group:
            trial.recipe.method.check(shape, len(trial.describe_member().rows))

    def get_feature_shape(self, trial: Trial) -> jax.ShapeDtypeStruct:
        """Returns that of a batch of one example, as the method receives it."""
        return _trace_features(trial.recipe.features, self.encodings[trial].example_shape)

    def build_population(self, trials: Sequence[Trial], **options: Any) -> Population:
        """Runs with the same encoding share a pool, so that each example is encoded once."""
        recipe, groups = trials[0].recipe, self.encodings.group_by_name(trials)
        may_stream = len(groups) == 1 and not is_memory(recipe.method)
        stream = self.config["engine"]["stream"] if may_stream else "never"
        budget = sizing.get_resident_budget(recipe.features.name != "none", stream)
        runs = {}
        for group in groups:
            drawn = np.unique(np.concatenate([trial.split.train for trial in group]))
            examples = self.encodings[group[0]].select_training_set(self.encodings.source, drawn)
            pool = Pool(examples, recipe.features, budget=budget)
            for trial in group:
                rows = np.searchsorted(drawn, trial.split.train)
                if self.dataset.is_user_file:  # An estimator with this seed would use this order.
                    rows = np.sort(rows)[np.random.default_rng(trial.seed).permutation(len(rows))]
                runs[trial.number] = trial.recipe, pool, rows
        return build_population([runs[trial.number] for trial in trials], **options)

    def _adapt_method(self, trial: Trial) -> Trial:
        recipe = trial.recipe.adapt(self.encodings[trial].example_shape)
        return dataclasses.replace(trial, recipe=recipe)

    def _expand_trials(self, swept: dict[str, Any], classes: list[int]) -> Iterator[Trial]:
        point = configs.apply_sweep_point(self.config, swept, self._pinned_backbones)
        recipe: Any = None if self.runs_detector else Recipe.from_sections(point["method"], point)
        protocol = splits.Protocol(*(point["data"][name] for name in splits.Protocol._fields))
        if not self._is_training:
            protocol = protocol._replace(shots=0, contamination=0.0)
        for index, seed in itertools.product(classes, self.config["seeds"]):
            name = self.dataset.classes[index]
            run = {"normal_class": name, "seed": seed, "swept": swept}
            earlier = self._unclaimed.get(_get_run_key(run))
            number = earlier.pop(0) if earlier else len(self.runs)
            if number == len(self.runs):
                self.runs.append(run)
            split = splits.draw_split(self.dataset, index, seed, protocol)
            seeded = recipe and dataclasses.replace(recipe, seed=seed)
            yield Trial(number, name, seed, swept, point, seeded, split)


@functools.cache
def _trace_features(features: Extractor, example_shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    example = jax.ShapeDtypeStruct((1, *example_shape), np.float32)
    return jax.eval_shape(features.extract, features.load(), example)


def _get_run_key(run: dict[str, Any]) -> Any:
    swept = ((name, tuple(x) if isinstance(x, list) else x) for name, x in run["swept"].items())
    return run["normal_class"], run["seed"], frozenset(swept)
