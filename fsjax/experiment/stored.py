"""Tests the stored runs of an experiment again, or makes a model file of one."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from fsjax import backend
from fsjax.datasets import sources
from fsjax.engine.population import unstack
from fsjax.engine.progress import Progress
from fsjax.errors import InputError
from fsjax.evaluation.tables import Row
from fsjax.experiment.evaluator import Evaluator
from fsjax.experiment.lease import require_same_data
from fsjax.experiment.plan import Plan
from fsjax.experiment.workdir import Workdir
from fsjax.hyperparameters import validate_field
from fsjax.pipeline import fitting, storage, updating
from fsjax.pipeline.model import Model
from fsjax.pipeline.planning import RunSpec
from fsjax.recipes import base
from fsjax.recipes.method import MethodPreset

# Normal examples that a run did not draw: so many calibrate it well, and more would only cost time.
MIN_SPARE_COUNT, MAX_SPARE_COUNT = 50, 1000


def evaluate(workdir: str | Path, source: str = "", test_limit: int | None = None) -> list[Row]:
    """Tests the stored runs, on their own data or on another source with the same classes."""
    store = Workdir(workdir)
    plan = _load_plan(store, source, test_limit)
    results: dict[int, Row] = {}
    evaluator, is_same_test = Evaluator(plan), not source and test_limit is None
    with Progress(len(plan.trials)) as progress:
        for first in store.list_stored_chunks():
            results |= evaluator.evaluate_stored(store.load_models(first), is_same_test)
            progress.show(len(results))
    if len(results) < len(plan.trials):
        raise _build_missing_runs_error(
            store, f"has {len(results)} of its {len(plan.trials)} runs", len(results)
        )
    rows = [results[trial.number] for trial in plan.trials]
    store.write_table(rows)
    return rows


def save(workdir: str | Path, run: int, path: str | Path) -> Model:
    """Writes the model of this row of `results.csv`, from 0, calibrated on no test example."""
    storage.require_replaceable(Path(path).expanduser())  # Before the work, not after it.
    plan = _load_plan(store := Workdir(workdir))
    validate_field("run", run, int, most=len(plan.trials) - 1)
    trial = plan.trials[run]
    chunks = (store.load_models(n) for n in store.list_stored_chunks()[::-1] if n <= trial.number)
    if not (finished := next((one for one in chunks if trial.number in one["indices"]), None)):
        raise _build_missing_runs_error(store, f"has no model of run {run}", 0)
    trained = unstack(finished)[finished["indices"].tolist().index(trial.number)]

    rows, source = np.sort(trial.split.train), plan.encodings.source
    modality = plan.encodings[trial].set_report_examples(source.take(rows))
    preset = MethodPreset(
        method=plan.config["method"],
        config=traverse_util.flatten_dict(trial.recipe.to_sections(), sep="."),
        seed=trial.recipe.seed,
    )
    description = f"{preset.method} on {len(rows):,} examples of {plan.dataset.name}"
    recipe = dataclasses.replace(trial.recipe, description=description, folds=preset.folds)
    model = fitting.calibrate_model(
        RunSpec(recipe, modality.select_training_set(source, rows)), trained
    )
    if len(spare := np.sort(trial.split.spare[:MAX_SPARE_COUNT])) >= max(
        MIN_SPARE_COUNT, len(rows)
    ):
        scores = model.score_held_out(source.take(spare))
        model = updating.recalibrate(model, preset.false_alarm_rate, scores, None, None)
    base.save_preset_model(preset, model, path)
    return model


def _load_plan(store: Workdir, source: str = "", test_limit: int | None = None) -> Plan:
    backend.configure()
    manifest = store.read_manifest()
    config: dict[str, Any] = manifest["config"]
    data = config["data"]
    elsewhere = bool(source) and sources.canonicalize_source(source) != data["source"]
    data["source"] = source or data["source"]
    if test_limit is not None:
        data["test_limit"] = test_limit
    named = dict.fromkeys(run["normal_class"] for run in manifest["runs"])
    data["normal_classes"] = data["normal_classes"] or (list(named) if source else [])
    plan = Plan(config, manifest, training=not elsewhere)
    if not source:
        require_same_data(store, manifest, plan)
    elif not plan.dataset.is_user_file:
        first = min(plan.trials, key=lambda trial: trial.number)
        if (shape := list(plan.encodings.fit(first).example_shape)) != manifest["example_shape"]:
            raise InputError(
                f"{source}: has examples of shape {shape}, not {manifest['example_shape']}"
            )
    plan.encodings.fitted |= store.load_encodings()
    return plan


def _build_missing_runs_error(store: Workdir, what: str, kept: int) -> InputError:
    unstored = (
        len(store.read_results()) > kept
        and not store.read_manifest()["config"]["engine"]["keep_models"]
    )
    why = "it ran without engine.keep_models" if unstored else "run train.py to finish"
    return InputError(f"{store.path}: {what}; {why}")
