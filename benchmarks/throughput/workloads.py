"""What is timed."""

import dataclasses
from typing import Any

import numpy as np

POPULATION = 4


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    estimator: str
    options: dict[str, Any]
    shape: tuple[int, ...]  # Of an example.
    fitted: tuple[int, int]  # The small and the large training set.
    scored: tuple[int, int, int]  # A short input, and a long one for a CPU and for an accelerator.
    tuned: str  # The class in benchmarks.peers that does the same in PyTorch.
    libraries: tuple[str, ...] = ()
    processes: bool = False  # Also time it through train.py, or the command line.
    rival: str = ""  # A class in benchmarks.peers for another method, tuned in the same ways.

    def get_scored_counts(self, sizes):
        """Returns the sizes of the inputs to score, for "smoke", "cpu" or "accelerator"."""
        short, *long = self.scored
        return {"smoke": (1,), "cpu": (1, short, long[0]), "accelerator": (1, short, long[1])}[
            sizes
        ]

    @property
    def trains(self):
        return self.estimator != "Detector"

    def examples(self, count, seed=0):
        random = np.random.default_rng(seed)
        if len(self.shape) == 3:
            return random.integers(0, 256, (count, *self.shape), np.uint8)
        return random.standard_normal((count, *self.shape), np.float32)


def build_training_options(**options):
    """One model with no calibration folds. Two epochs leave no room for early stopping."""
    return {"folds": 0, "epochs": 2} | options


WORKLOADS = {
    "vgg3": Workload(
        "FewSOME, VGG-3, 28 px",
        "FewSOME",
        build_training_options(frozen_layers=0),
        (28, 28, 1),
        (32, 96),
        (64, 2048, 10_000),
        "fewsome.FewSOME",
        processes=True,
    ),
    "resnet18": Workload(
        "FewSOME, ResNet-18, 128 px",
        "FewSOME",
        build_training_options(),
        (128, 128, 3),
        (8, 32),
        (16, 256, 2048),
        "fewsome.FewSOME",
    ),
    "table": Workload(
        "NeuTraL AD, 30 columns",
        "NeuTraLAD",
        build_training_options(epochs=8, batch_size=128),
        (30,),
        (1024, 8192),
        (1024, 131_072, 1_000_000),
        "neutral.NeuTraLAD",
        ("DeepOD",),
        processes=True,
    ),
    "series": Workload(
        "NeuTraL AD, 64 steps of 6 channels",
        "NeuTraLAD",
        build_training_options(epochs=4, batch_size=16, describe=False),
        (64, 6),
        (64, 256),
        (64, 4096, 32_768),
        "neutral.NeuTraLAD",
    ),
    "image": Workload(
        "NeuTraL AD, 28 px",
        "NeuTraLAD",
        build_training_options(batch_size=16),
        (28, 28, 3),
        (16, 64),
        (16, 512, 4096),
        "neutral.NeuTraLAD",
    ),
    "small_images": Workload(
        "Detector, 32 px", "Detector", {}, (32, 32, 3), (8, 30), (8, 32, 1024), "detector.Images"
    ),
    "photos": Workload(
        "Detector, 448 px",
        "Detector",
        {"task": "defects", "turns": False},
        (448, 448, 3),
        (4, 8),
        (2, 16, 512),
        "defects.Defects",
        rival="defects.AnomalyDINO",
        processes=True,
    ),
    "rows": Workload(
        "Detector, 30 columns",
        "Detector",
        {},
        (30,),
        (960, 15_360),
        (1024, 16_384, 1_000_000),
        "detector.Tables",
        ("PyOD",),
        processes=True,
    ),
}
