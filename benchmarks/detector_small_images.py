"""`Detector` on the ten-class sets at 30 and 5 shots, and what each of its ingredients adds.

The features of each image are computed once for all runs, which a `Detector` a run would repeat.
"""

import functools
import itertools

import numpy as np

import fsjax
from benchmarks import common
from fsjax.datasets import sources, splits
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.evaluation.metrics import compute_auc
from fsjax.methods.fewsome_extensions import ExtendedFewSOME
from fsjax.methods.memory import Memory
from fsjax.networks.grids import WIDTH
from fsjax.pipeline.apply import Params
from fsjax.pipeline.model import build_scorer, extract_all_features

SEEDS = (0, 1, 2)
ABLATION_IMAGES = 2000


def compute_mean_auc(method, draws, pool, tests):
    members = [
        MemberSpec(method, Schedule(**method.SCHEDULE), seed, rows) for seed, rows, _ in draws
    ]
    aucs = [
        compute_auc(
            build_scorer(Params(method, trained.model))(tests).score, anomalous[: len(tests)]
        )
        for trained, (_, _, anomalous) in zip(Population(members, pool).train(), draws, strict=True)
    ]
    return f"{100 * np.mean(aucs):.2f}"


def measure(source):
    dataset = sources.load(source)
    selected = fsjax.Detector(folds=0).fit(dataset.x_train[:30]).model_
    extract = functools.partial(
        extract_all_features, selected.features.replace(patches=False), selected.backbones
    )
    ridge = Memory()
    runs = list(itertools.product(range(len(dataset.classes)), SEEDS))
    drawn = [splits.draw_split(dataset, *run, splits.Protocol(shots=30)) for run in runs]
    pool = extract([dataset.x_train[split.train] for split in drawn])
    tests = extract([dataset.x_test])

    def draws(shots):
        rows = np.arange(len(pool)).reshape(len(runs), -1)[:, :shots]
        return [
            (run[1], r, split.anomalous) for run, r, split in zip(runs, rows, drawn, strict=True)
        ]

    def ablated(method, columns=slice(None), scale=1.0):
        return compute_mean_auc(
            method, draws(30), scale * pool[:, columns], scale * tests[:ABLATION_IMAGES, columns]
        )

    # A head starts out suited to inputs of unit variance, and these have unit length.
    scale, joined = pool.shape[1] ** 0.5, pool.shape[1] > WIDTH
    head = ExtendedFewSOME(backbone="none", scorer="ridge", alpha=0.0)
    return (
        compute_mean_auc(ridge, draws(30), pool, tests),
        compute_mean_auc(ridge, draws(5), pool, tests),
        ablated(ridge),
        ablated(ridge.configure({"neighbours": 1})),
        ablated(ridge, slice(-WIDTH)) if joined else "-",
        ablated(ridge, slice(-WIDTH, None)),
        ablated(head, scale=scale),
    )


def main() -> None:
    options = common.build_parser(__doc__, ("mnist", "fashion_mnist", "cifar10")).parse_args()
    ablations = "As shipped", "Nearest reference", "VGG-3 alone", "DINOv2 alone", "FewSOME head"
    common.print_header("Data", "30 shots", "5 shots", *ablations)
    for name in options.only:
        common.show(name, *measure(common.list_small_image_sources(options.data)[name]))


if __name__ == "__main__":
    main()
