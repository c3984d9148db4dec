"""The methods in the study. Each maps a data set's name to its config."""

import importlib
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from fsjax.config import defaults
from fsjax.datasets import sources
from fsjax.pipeline.extractor import Extractor
from fsjax.recipes import image

MNIST, CIFAR, FASHION, INDUSTRIAL = "MNIST", "CIFAR-10", "Fashion-MNIST", "Industrial"
CONFIG_NAMES = {MNIST: "mnist", CIFAR: "cifar10", FASHION: "fashion_mnist", INDUSTRIAL: "mvtec"}
SVDD, DROCC = BASELINES = "Deep SVDD", "DROCC"

Contender = Callable[[str], ConfigDict]


def shots(dataset: str) -> int:
    return 60 if dataset == INDUSTRIAL else 30


def select_affordable(source: str, shots: int) -> list[dict[str, object]]:
    """Changes to a config that between them cover all classes, some of which have fewer shots."""
    dataset = sources.load(source)
    counts, names = np.minimum(np.bincount(dataset.y_train), shots), np.array(dataset.classes)
    return [
        {"data.shots": count, "data.normal_classes": tuple(names[counts == count].tolist())}
        for count in np.unique(counts).tolist()
    ]


def from_file(name: str, changes: dict[str, object]) -> ConfigDict:
    config = importlib.import_module(f"configs.{name}").get_config()
    config.update_from_flattened_dict(changes)
    return config


def build_fewsome(changes: dict[str, object]) -> Contender:
    return lambda dataset: from_file(
        f"fewsome_{CONFIG_NAMES[dataset]}", {"oracle": False} | changes
    )


def build_baseline(name: str, patience: int, shortened: dict[str, object]) -> Contender:
    """With the paper's rule for stopping, and its image size on the industrial sets."""

    def config(dataset: str) -> ConfigDict:
        changes = {
            "model.size": "small" if dataset in (MNIST, FASHION) else "large",
            "data.image_size": 64 if dataset == INDUSTRIAL else 0,
            "train.patience": patience,
        }
        return from_file(f"{name}_mnist", changes | shortened)

    return config


def build_detector(dataset: str) -> ConfigDict:
    if dataset == INDUSTRIAL:
        return from_file("defects_mvtec", {"data.shots": shots(dataset)})
    recipe = image.build_object_recipe(32, dataset in (MNIST, FASHION), shots(dataset), Extractor())
    config = defaults("patch_memory")
    config.update(recipe.to_sections())
    return config


def list_standard_contenders(whole_baselines: bool) -> dict[str, Contender]:
    short_svdd: dict[str, object] = {"model.warm_up": 30, "train.epochs": 60}
    short_drocc: dict[str, object] = {"model.ascent_steps": 5, "train.epochs": 20}
    return {
        SVDD: build_baseline("deep_svdd", 2, {} if whole_baselines else short_svdd),
        DROCC: build_baseline("drocc", 10, {} if whole_baselines else short_drocc),
        "FewSOME": build_fewsome({}),
        "S-FewSOME": build_fewsome({"model.smart": True}),
        "Untrained": build_fewsome({"train.epochs": 0}),
        "Detector": build_detector,
    }
