"""What is compiled: every bundled config and `Detector` recipe, on random data of a real size."""

import functools
import importlib
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fsjax
from benchmarks import common
from fsjax import config as configs
from fsjax import datasets

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


class DataShape(NamedTuple):
    example_shape: tuple[int, ...]
    examples_per_class: int
    class_count: int
    test_count: int


# A config has the first entry whose key is in its name. A table has one normal class.
DATA_SHAPES = {
    "mvtec": DataShape((64, 64, 3), 60, 15, 120),
    "cifar10": DataShape((32, 32, 3), 5000, 10, 10_000),
    "mnist": DataShape((28, 28, 1), 6000, 10, 10_000),
    "sample": DataShape((28, 28, 1), 100, 10, 1000),
    "frozen": DataShape((28, 28, 1), 6000, 10, 10_000),
    "kddrev": DataShape((118,), 48_639, 1, 72_958),
    "kdd": DataShape((118,), 198_371, 1, 295_650),
    "thyroid": DataShape((6,), 1839, 1, 1933),
    "arrhythmia": DataShape((274,), 193, 1, 259),
    "natops": DataShape((51, 24), 30, 6, 180),
    "racket": DataShape((30, 6), 38, 4, 152),
    "epilepsy": DataShape((206, 3), 34, 4, 138),
    "characters": DataShape((182, 3), 71, 20, 1436),
    "arabic": DataShape((50, 13), 660, 10, 2199),
}
# Each recipe's options, the shape of an example, and the examples to fit on and to score.
DETECTOR_RECIPES = {
    "detector_photos": ({"task": "defects", "turns": False}, (448, 448, 3), 4, 64),
    "detector_objects": ({"task": "objects"}, (224, 224, 3), 8, 128),
    "detector_small_images": ({}, (32, 32, 3), 30, 128),
    "detector_table": ({}, (30,), 15_360, 16_384),
    "detector_series": ({}, (64, 6), 256, 4096),
    "detector_log": ({"window": 128}, (8,), 8192, 16_384),
}


def list_workloads():
    """Returns a function for each name. It takes a directory of weights, and returns the work."""
    config_names = sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.py"))
    return {name: functools.partial(prepare_config, name) for name in config_names} | {
        name: functools.partial(prepare_detector, name) for name in DETECTOR_RECIPES
    }


def draw_examples(count, example_shape):
    random = np.random.default_rng(count)
    if len(example_shape) == 3:
        return random.integers(0, 256, (count, *example_shape), np.uint8)
    return random.standard_normal((count, *example_shape), np.float32)


def draw_labeled_arrays(shape):
    training_count = shape.examples_per_class * shape.class_count
    if shape.class_count == 1:  # A run trains on half of a table's normal rows.
        x = draw_examples(training_count + shape.test_count, shape.example_shape)
        return {"x": x, "y": np.arange(len(x)) >= 2 * training_count}
    return {
        "x_train": draw_examples(training_count, shape.example_shape),
        "y_train": np.arange(training_count) % shape.class_count,
        "x_test": draw_examples(shape.test_count, shape.example_shape),
        "y_test": np.arange(shape.test_count) % shape.class_count,
    }


def prepare_config(name, weights_directory):
    config = importlib.import_module(f"configs.{name}").get_config()
    if config.method == configs.DETECTOR:
        return prepare_detector("detector_photos", weights_directory)
    shape = next(shape for key, shape in DATA_SHAPES.items() if key in name)
    source = datasets.from_arrays(name, **draw_labeled_arrays(shape))
    changes = {
        "data.source": source,
        "features.weights": str(weights_directory),
        "engine.keep_models": False,
        "engine.tensorboard": False,
    }
    return lambda: common.train_config(config, changes)


def prepare_detector(name, weights_directory):
    """Fits on the CPU, since calibration needs real scores. The work is to score and to explain."""
    options, example_shape, fit_count, score_count = DETECTOR_RECIPES[name]
    detector = fsjax.Detector(weights=weights_directory, **options)
    with warnings.catch_warnings(action="ignore"):  # Few examples cannot calibrate the rate.
        detector.fit(draw_examples(fit_count, example_shape))
    detector.save(path := weights_directory / f"{name}.fsjax")
    x = draw_examples(score_count, example_shape)

    def score_and_explain():
        model = fsjax.load(path).model_
        model.apply(model.modality.open(x), explain=True)

    return score_and_explain
