"""Measures what 16-bit types do to NeuTraL AD's accuracy, by computing in them on a CPU.

A GPU's TF32 rounds the operands of products to float16's ten bits, and rounds nothing else, so
float16 bounds its effect too. The budgets are small enough for a CPU.
"""

import os

import numpy as np

from benchmarks import common
from fsjax.evaluation.tables import compute_seed_means

FEW_IMAGES = {"data.source": "sample", "data.normal_classes": (0,), "data.test_limit": 300}
# Each network's config and changes. The first two, whose inputs are bounded, also try bfloat16.
CASES = {
    "image": (
        "fashion_mnist",
        FEW_IMAGES | {"data.image_size": 12, "train.batch_size": 20, "train.epochs": 3},
    ),
    "features": (
        "cifar10_features",
        FEW_IMAGES | {"features.size": 64, "train.batch_size": 50, "train.epochs": 15},
    ),
    "series": ("racket_sports", {"data.source": "{}/uea/RacketSports", "train.epochs": 30}),
    "table": ("thyroid", {"data.source": "{}/odds/thyroid.mat", "train.epochs": 50}),
}
SEEDS = (0, 1, 2, 3)


def main() -> None:
    os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"  # Or XLA skips some rounding.
    options = common.build_parser(__doc__, list(CASES)).parse_args()
    changes_of_auc = "Change in float16", "Change in bfloat16"
    common.print_header("Network", "AUC in float32", "Standard error", *changes_of_auc)
    for network in options.only:
        name, changes = CASES[network]
        changes = changes | {"seeds": SEEDS, "engine.keep_models": False}
        changes["data.source"] = changes["data.source"].format(options.data)
        dtypes = ("float32", "float16", "bfloat16")[: 3 if network in ("image", "features") else 2]
        rows = [common.run(f"neutral_{name}", changes | {"model.dtype": x}) for x in dtypes]
        if failed := [row for each in rows for row in each if row["status"] != "ok"]:
            raise RuntimeError(f"a run has failed: {failed[0]}")
        exact, *rounded = (list(compute_seed_means(each, "auc").values()) for each in rows)
        error = np.std(exact, ddof=1) / len(SEEDS) ** 0.5
        differences = [f"{np.mean(x) - np.mean(exact):+.2f}" for x in rounded]
        common.show(network, f"{np.mean(exact):.2f}", f"{error:.2f}", *[*differences, ""][:2])


if __name__ == "__main__":
    main()
