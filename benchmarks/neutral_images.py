"""NeuTraL AD on frozen features of CIFAR-10, beside the nearest neighbour on the same features.

Each row is the mean of ten classes, with one seed and 1,000 test images.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import common
from fsjax.config import defaults
from fsjax.evaluation.tables import format_mean_and_deviation
from fsjax.pipeline.extractor import Extractor
from fsjax.pipeline.model import extract_all_features

FEATURES = {"resnet18": Extractor("resnet18", 128), "dinov2": Extractor("dinov2", 224)}
TESTED = 1000
# For 300 training images a class. The config's schedule is for 5,000.
SCHEDULES = {
    "30 steps": {"train.epochs": 10, "train.batch_size": 100},
    "300 steps": {"train.epochs": 30, "train.batch_size": 30, "train.learning_rate": 1e-3},
}


def compare(name, images, file):
    features = FEATURES[name]
    both = [
        extract_all_features(features, features.load(), [x])
        for x in (images.x_train, images.x_test[:TESTED])
    ]
    labels = {"y_train": images.y_train, "y_test": images.y_test[:TESTED]}
    given = {"data.source": str(file), "seeds": (0,), "engine.keep_models": False}
    for length in ("as it is", "one") if name == "resnet18" else ("one",):
        if length == "one":
            both = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in both]
        np.savez(file, x_train=both[0], x_test=both[1], **labels)
        results = [common.train_config(defaults("memory"), given | {"model.neighbours": 1})]
        stored = {"features.name": "none", "model.scaling": "none", "train.halve_every": 0}
        for schedule in SCHEDULES.values():
            results.append(common.run("neutral_cifar10_features", given | stored | schedule))
        common.show(name, length, *(format_mean_and_deviation(rows, "auc") for rows in results))


def main() -> None:
    options = common.build_parser(__doc__, list(FEATURES)).parse_args()
    images = common.load_arrays(common.list_small_image_sources(options.data)["cifar10"])
    common.print_header("Extractor", "Their length", "Nearest neighbour", *SCHEDULES)
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.only:
            compare(name, images, Path(temporary, "features.npz"))


if __name__ == "__main__":
    main()
