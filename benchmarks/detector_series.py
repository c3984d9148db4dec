"""The five UEA sets, each class against the rest, with the estimators' defaults."""

import numpy as np
from scipy.spatial.distance import cdist

import fsjax
from benchmarks import common
from fsjax.evaluation.metrics import compute_auc


def score_raw_nearest(normal, tests):
    return cdist(tests.reshape(len(tests), -1), normal.reshape(len(normal), -1)).min(1)


def build_score_function(estimator):
    return lambda normal, tests: estimator.fit(normal).decision_function(tests)


MODELS = {
    "Detector": build_score_function(fsjax.Detector(folds=0)),
    "NeuTraLAD": build_score_function(fsjax.NeuTraLAD(folds=0)),
    "NeuTraLAD, describe=False": build_score_function(fsjax.NeuTraLAD(folds=0, describe=False)),
    "Raw nearest neighbour": score_raw_nearest,
}


def main() -> None:
    options = common.build_parser(__doc__, list(MODELS)).parse_args()
    datasets = [common.load_arrays(path) for path in sorted((options.data / "uea").iterdir())]
    common.print_header("Model", *(dataset.name for dataset in datasets), "mean")
    for name in options.only:
        means = [
            np.mean(
                [
                    compute_auc(MODELS[name](d.x_train[d.y_train == c], d.x_test), d.y_test != c)
                    for c in range(len(d.classes))
                ]
            )
            for d in datasets
        ]
        common.show(name, *(f"{100 * value:.1f}" for value in (*means, np.mean(means))))


if __name__ == "__main__":
    main()
