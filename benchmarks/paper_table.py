"""Times `train.py` on FewSOME's MNIST table: 100 models of 30 images, each tested on 10,000.

It times the whole process, with an empty compilation cache and then with that cache.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import common


def write_random_images(path: Path, test_count: int) -> None:
    random = np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", 6 * test_count + 300), ("test", test_count)):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, 28, 28, 1), np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 10
    np.savez(path, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", help="a data source; by default, random pixels and weights")
    parser.add_argument("--smoke", action="store_true", help="one tiny model, to rehearse")
    options = parser.parse_args()
    common.print_header("Compilation cache", "Models", "Process, s", "AUC")
    with tempfile.TemporaryDirectory() as directory:
        common.use_compilation_cache(Path(directory, "xla"))
        changes = {"data.source": options.mnist or Path(directory, "random.npz")}
        if not options.mnist:  # Early stopping would depend on the pixels.
            write_random_images(changes["data.source"], 10 if options.smoke else 10_000)
            changes |= {"model.weights": "kaiming", "train.patience": 0}
        if options.smoke:
            changes |= {"seeds": (0,), "data.normal_classes": (0,), "model.backbone": "none"}
        flags = [f"--config.{name}={value}" for name, value in changes.items()]
        for cache in ("empty", "warm"):
            workdir = Path(directory, cache)
            command = "train.py", "--config=configs/fewsome_mnist.py", f"--workdir={workdir}"
            seconds, _ = common.time_process(*command, *flags)
            aucs = pd.read_csv(workdir / "results.csv")["auc"]
            common.show(cache, len(aucs), seconds, 100 * aucs.mean())


if __name__ == "__main__":
    main()
