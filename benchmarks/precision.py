"""Measures what an accelerator's 16-bit types do to accuracy, by computing in them on a CPU.

Weights are the real ones. An overflow would give a score that is not finite, which is an error.
"""

import os

import numpy as np

import fsjax
from benchmarks import common
from fsjax.datasets import sources
from fsjax.evaluation.metrics import compute_auc
from fsjax.io import images

DTYPES = ("float32", "float16", "bfloat16")
PHOTO_SETS = ("magnetic_tile", "solar_mono", "mvtec_capsule")


def load_classes(source, test_count):
    dataset = sources.load(source)
    x, y = dataset.x_test[:test_count], dataset.y_test[:test_count]
    return [(dataset.x_train[dataset.y_train == c][:20], x, y != c) for c in (0, 3, 6)]


def load_photos(data, test_count):
    problems = []
    for name in PHOTO_SETS:
        good, tests = (images.find(data / "industrial" / name / part) for part in ("train", "test"))
        tests = tests[:: max(1, len(tests) // test_count)]
        problems.append((good[:20], tests, np.array([p.parent.name != "good" for p in tests])))
    return problems


def main() -> None:
    os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"  # Or XLA skips some rounding.
    parts = ("fewsome", "fewsome_resnet18", "small_images", "photos")
    options = common.build_parser(__doc__, parts).parse_args()
    small = common.list_small_image_sources(options.data)
    cases = {
        "fewsome": (fsjax.FewSOME(frozen_layers=0, folds=0), load_classes(small["cifar10"], 1000)),
        "fewsome_resnet18": (fsjax.FewSOME(folds=0), load_photos(options.data, 1000)),
        "small_images": (fsjax.Detector(folds=0), load_classes(small["fashion_mnist"], 200)),
        "photos": (
            fsjax.Detector(task="defects", turns=False, folds=0),
            load_photos(options.data, 50),
        ),
    }
    common.print_header("Case", "Type", "AUC", "Largest change of AUC", "Of a score, %")
    for name in options.only:
        estimator, problems = cases[name]
        for dtype in DTYPES:
            estimator.set_params(dtype=dtype)
            scores = [estimator.fit(normal).decision_function(x) for normal, x, _ in problems]
            aucs = 100 * np.array(
                [compute_auc(s, p[2]) for s, p in zip(scores, problems, strict=True)]
            )
            if dtype == "float32":
                exact_aucs, exact_scores = aucs, np.concatenate(scores)
            score_change = np.abs(np.concatenate(scores) / exact_scores - 1).max()
            changes = np.abs(aucs - exact_aucs).max(), 100 * score_change
            common.show(name, dtype, *(f"{x:.2f}" for x in (aucs.mean(), *changes)))


if __name__ == "__main__":
    main()
