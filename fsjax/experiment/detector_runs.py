"""Runs `Detector`'s own recipe as an experiment's method, one model at a time."""

import numpy as np

from fsjax.datasets import industrial
from fsjax.errors import InputError
from fsjax.experiment.encodings import list_ignored_columns
from fsjax.experiment.plan import Plan
from fsjax.experiment.trial import TestOutputs, Trial
from fsjax.pipeline.model import Model
from fsjax.pipeline.storage import SavedModel
from fsjax.recipes import base
from fsjax.recipes.detector import DetectorPreset


def fit_detector(plan: Plan, trial: Trial) -> SavedModel:
    """Fits as `Detector(seed=seed, **config.model).fit` does on the run's training examples."""
    if trial.data["length"]:
        raise InputError("data.length does not apply to the method detector, which chooses its own")
    fields = dict(trial.config["model"])
    fields["resolution"] = fields["resolution"] or trial.data["image_size"] or None
    preset = DetectorPreset(seed=trial.seed, ignore=list_ignored_columns(trial.data), **fields)
    model, _ = base.fit_preset(preset, plan.encodings.source.take(np.sort(trial.split.train)))
    return base.describe_saved_model(preset, model)


def score_test_set(plan: Plan, trial: Trial, model: Model) -> TestOutputs:
    source = model.modality.open(plan.encodings.open_test_source(trial)).take(trial.split.test)
    scores, _, maps, *_ = model.apply(source, explain=bool(plan.dataset.masks))
    pixel_metrics = (
        {} if maps is None else industrial.measure_maps(plan.dataset, trial.split, np.asarray(maps))
    )
    return TestOutputs(np.asarray(scores), pixel_metrics)
