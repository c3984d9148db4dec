"""Reads the stored runs of an experiment, tests them again, or makes a model file of one."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import Bool, Float

from fsjax import backend
from fsjax import config as configs
from fsjax.datasets import sources
from fsjax.engine.chunks import TrainedRun, unstack_runs
from fsjax.engine.progress import Progress
from fsjax.errors import InputError
from fsjax.evaluation.tables import Row
from fsjax.experiment import encodings
from fsjax.experiment.evaluator import Evaluator
from fsjax.experiment.lease import require_same_data
from fsjax.experiment.plan import Plan
from fsjax.experiment.trial import TestOutputs, Trial
from fsjax.experiment.workdir import Workdir
from fsjax.hyperparameters import validate_field
from fsjax.methods.base import Method, Variables
from fsjax.pipeline import storage
from fsjax.pipeline.model import Model
from fsjax.pipeline.recipe import Recipe

# Normal examples that a run did not draw calibrate it if there are enough. More only cost time.
MIN_SPARE_COUNT, MAX_SPARE_COUNT = 50, 1000


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """One finished run of an experiment.

    Attributes:
        method: The method, with this run's hyper-parameters.
        variables: The trained model, as `method.score(variables, x)` takes it, where `x` has passed
            any frozen network. It is None if the experiment ran without `engine.keep_models`.
        scores: The score of each test example. Higher is more anomalous.
        labels: True for the test examples that are anomalies.
        history: For each epoch, the mean "loss" and "spread", and any metrics that the method
            reports. With `config.oracle` it also has "oracle_auc", which uses the test labels.
    """

    method: Method
    variables: Variables | None
    scores: Float[np.ndarray, " n"]
    labels: Bool[np.ndarray, " n"]
    history: dict[str, Float[np.ndarray, " epochs"]]


def read_run(store: Workdir, index: int) -> StoredRun:
    """Reads the run in this row of `results.csv`. It needs the data only for an old format."""
    manifest = store.read_complete_manifest()
    numbers = manifest.get("order") or [trial.number for trial in _load_plan(store).trials]
    validate_field("index", index, int, maximum=len(numbers) - 1)
    if (number := numbers[index]) not in store.read_results():
        raise InputError(f"{store.path}: run {index} is not finished; run train.py to finish")
    scores, labels = store.read_scores().get(number) or _compute_scores(store, number)
    stored_history = store.read_histories().get(number, {})
    history = {name: np.array(x) for name, x in stored_history.items() if name != "seconds"}
    if manifest["config"]["method"] == configs.DETECTOR:
        model = _load_detector(store, number, index).model
        return StoredRun(model.method, model.variables, scores, labels, history)
    swept, pinned = manifest["runs"][number]["swept"], manifest.get("pinned_backbones", {})
    point = configs.apply_sweep_point(manifest["config"], swept, pinned)
    recipe = Recipe.from_sections(point["method"], point)
    modality = store.load_encodings().get(encodings.get_shared_name(point["data"]))
    if modality and modality.has_heatmaps:
        recipe = recipe.adapt(modality.example_shape)
    trained = _load_trained_run(store, number)
    history = history or (trained.history if trained else {})
    return StoredRun(recipe.method, trained.model if trained else None, scores, labels, history)


def evaluate_runs(store: Workdir, source: str, test_limit: int | None) -> list[Row]:
    """Does the work of `fsjax.experiment.evaluate` for one data set."""
    plan = _load_plan(store, source, test_limit)
    evaluator, is_same_test = Evaluator(plan), not source and test_limit is None
    results: dict[int, Row] = {}
    with Progress(len(plan.trials)) as progress:
        for index, trial in enumerate(plan.trials if plan.runs_detector else ()):
            from fsjax.experiment import detector_runs

            model = _load_detector(store, trial.number, index).model
            outputs = detector_runs.score_test_set(plan, trial, model)
            results[trial.number] = trial.build_row(plan.dataset.name, outputs)
            progress.show(len(results))
        for first in store.list_stored_chunks():
            trials, _, rows = test_chunk(store, evaluator, first, is_same_test)
            results |= {trial.number: row for trial, row in zip(trials, rows, strict=True)}
            progress.show(len(results))
    if len(results) < len(plan.trials):
        problem = f"has {len(results)} of its {len(plan.trials)} runs"
        raise _build_missing_runs_error(store, problem, len(results))
    rows = [results[trial.number] for trial in plan.trials]
    store.write_table(rows)
    return rows


def save_run(store: Workdir, run: int, path: Path) -> Model:
    """Writes the run in this row of `results.csv` as a calibrated model file."""
    storage.require_replaceable(path)  # This fails before the work, and not after it.
    plan = _load_plan(store)
    validate_field("run", run, int, maximum=len(plan.trials) - 1)
    trial = plan.trials[run]
    if plan.runs_detector:
        saved = _load_detector(store, trial.number, run)
    elif trained := _load_trained_run(store, trial.number):
        saved = _calibrate_run(plan, trial, trained)
    else:
        raise _build_missing_runs_error(store, f"has no model of run {run}", 0)
    storage.save_model(path, saved)
    return saved.model


def test_chunk(
    store: Workdir, evaluator: Evaluator, first: int, with_oracle: bool = True
) -> tuple[list[Trial], list[TestOutputs], list[Row]]:
    """Tests the stored chunk that begins with the run number `first`."""
    arrays, plan = store.load_models(first), evaluator.plan
    by_number = {trial.number: trial for trial in plan.trials}
    trials = [by_number[number] for number in arrays["indices"].tolist()]
    outputs = evaluator.test_stored(trials, arrays["model"], backend.get_local_devices())
    rows = build_rows(plan, trials, outputs, unstack_runs(arrays))
    if with_oracle:
        add_oracle_aucs(rows, arrays.get("oracle_auc", ()))
    return trials, outputs, rows


def build_rows(
    plan: Plan, trials: Sequence[Trial], outputs: Sequence[TestOutputs], runs: Sequence[TrainedRun]
) -> list[Row]:
    return [
        trial.build_row(plan.dataset.name, output, run.status)
        for trial, output, run in zip(trials, outputs, runs, strict=True)
    ]


def add_oracle_aucs(rows: Sequence[Row], best_aucs: Sequence[float]) -> None:
    """Adds each run's best AUC of any epoch, if those were recorded."""
    for row, best in zip(rows, best_aucs, strict=False):
        row["oracle_auc"] = row["auc"] and max(float(best), row["auc"])


def _calibrate_run(plan: Plan, trial: Trial, trained: TrainedRun) -> storage.SavedModel:
    """Calibrates on normal training examples that the run did not draw, or else on folds."""
    from fsjax.pipeline import fitting, planning, updating  # Training need not wait for these.
    from fsjax.recipes import base
    from fsjax.recipes.method import MethodPreset

    rows, source = np.sort(trial.split.train), plan.encodings.source
    modality = plan.encodings[trial].set_report_examples(source.take(rows))
    changes = traverse_util.flatten_dict(trial.recipe.to_sections(), sep=".")
    preset = MethodPreset(method=plan.config["method"], config=changes, seed=trial.seed)
    description = f"{preset.method} on {len(rows):,} examples of {plan.dataset.name}"
    recipe = dataclasses.replace(trial.recipe, description=description, folds=preset.folds)
    run = planning.RunSpec(recipe, modality.select_training_set(source, rows))
    model = fitting.calibrate_model(run, trained)
    spare = np.sort(trial.split.spare[:MAX_SPARE_COUNT])
    if len(spare) >= max(MIN_SPARE_COUNT, len(rows)):
        scores = model.score_held_out(source.take(spare))
        model = updating.recalibrate(model, preset.false_alarm_rate, scores, None, None)
    return base.describe_saved_model(preset, model)


def _find_chunk(store: Workdir, number: int) -> dict[str, Any] | None:
    chunks = (store.load_models(x) for x in reversed(store.list_stored_chunks()) if x <= number)
    return next((arrays for arrays in chunks if number in arrays["indices"]), None)


def _load_trained_run(store: Workdir, number: int) -> TrainedRun | None:
    arrays = _find_chunk(store, number)
    return unstack_runs(arrays)[arrays["indices"].tolist().index(number)] if arrays else None


def _load_detector(store: Workdir, number: int, index: int) -> storage.SavedModel:
    if not (saved := store.load_detector(number)):
        raise _build_missing_runs_error(store, f"has no model of run {index}", 0)
    return saved


def _compute_scores(store: Workdir, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Tests a run of a workdir that kept no scores."""
    if not (arrays := _find_chunk(store, number)):
        raise _build_missing_runs_error(store, "has neither scores nor a model of that run", 0)
    trials, outputs, _ = test_chunk(store, Evaluator(_load_plan(store)), arrays["indices"][0])
    index = arrays["indices"].tolist().index(number)
    return outputs[index].scores, trials[index].split.anomalous


def _load_plan(store: Workdir, source: str = "", test_limit: int | None = None) -> Plan:
    backend.configure()
    manifest = store.read_complete_manifest()
    config: dict[str, Any] = manifest["config"]
    data = config["data"]
    is_other_source = bool(source) and sources.canonicalize_source(source) != data["source"]
    data["source"] = source or data["source"]
    if test_limit is not None:
        data["test_limit"] = test_limit
    class_names = dict.fromkeys(run["normal_class"] for run in manifest["runs"])
    data["normal_classes"] = data["normal_classes"] or (list(class_names) if source else [])
    pinned = manifest.get("pinned_backbones")
    plan = Plan(config, manifest, is_training=not is_other_source, pinned_backbones=pinned)
    if not source:
        require_same_data(store, manifest, plan)
    elif not (plan.dataset.is_user_file or plan.runs_detector):
        first = min(plan.trials, key=lambda trial: trial.number)
        if (shape := list(plan.encodings.fit(first).example_shape)) != manifest["example_shape"]:
            raise InputError(
                f"{source}: has examples of shape {shape}, not {manifest['example_shape']}"
            )
    plan.encodings.fitted |= store.load_encodings()
    return plan


def _build_missing_runs_error(store: Workdir, problem: str, model_count: int) -> InputError:
    keeps_models = store.read_manifest()["config"]["engine"].get("keep_models", True)
    is_finished = len(store.read_results()) > model_count and not keeps_models
    reason = "it ran without engine.keep_models" if is_finished else "run train.py to finish"
    return InputError(f"{store.path}: {problem}; {reason}")
