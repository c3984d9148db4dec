"""`train.py`'s peak memory as a set of images grows, and its input pipeline beside a DataLoader."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import common
from benchmarks.throughput.__main__ import run_in_subprocess
from fsjax import modalities
from fsjax.io import images
from fsjax.io.dispatch import open_source
from fsjax.modalities.base import Options
from fsjax.threads import count_cores

SIDE, COUNTS, BATCH_SIZE = 448, (120, 1200), 16
METHOD = """
import jax.numpy as jnp
from fsjax.config import defaults
from fsjax.methods.base import Method, Report

class MeanImage(Method):
    def init(self, key, training_set, pretrained):
        return {"params": {"mean": jnp.zeros(training_set.take(1).shape[1:])}}
    def score(self, model, x):
        return ((x / 255 - model["params"]["mean"]) ** 2).mean((1, 2, 3))
    def loss(self, variables, batch, key, epoch):
        return batch.mean(self.score(variables, batch.examples)), Report(1.0, {})

def get_config():
    config = defaults(MeanImage)
    config.update({"seeds": (0,), "train": {"epochs": 2, "batch_size": 16}})
    return config
"""


def write_category(directory, count):
    random = np.random.default_rng(0)
    for part, size in (("train/good", count), ("test/good", count // 2), ("test/bad", count // 2)):
        (directory / part).mkdir(parents=True)
        for index in range(size):
            coarse = Image.fromarray(random.integers(0, 256, (56, 56, 3), np.uint8))
            coarse.resize((SIDE, SIDE)).save(directory / part / f"{index}.jpg", quality=90)


def time_fsjax(data):
    from fsjax.pipeline.extractor import Extractor
    from fsjax.pipeline.pool import Pool

    modality = modalities.fit_modality(source := open_source(data), Options())
    pool = Pool(modality.select_training_set(source, np.arange(len(source))), Extractor(), budget=0)
    batches = np.random.default_rng(0).permutation(len(source)).reshape(-1, BATCH_SIZE)
    return len(source) / min(
        common.time_call(lambda: sum(map(len, pool.examples.iterate_windows(batches))))[0]
        for _ in range(2)
    )


def time_data_loader(data):
    """At the better of no workers and one for each core, which persist."""
    import torch

    items = np.load(data, mmap_mode="r") if data.is_file() else images.find(data)

    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return len(items)

        def __getitem__(self, index):
            return torch.from_numpy(
                np.array(items[index] if data.is_file() else Image.open(items[index]))
            )

    workers = {
        "num_workers": count_cores(),
        "persistent_workers": True,
        "multiprocessing_context": "fork",
    }
    loaders = [
        torch.utils.data.DataLoader(Photos(), BATCH_SIZE, shuffle=True, **options)
        for options in ({}, workers)
    ]
    return len(items) / min(
        common.time_call(lambda one=one: sum(map(len, one)))[0] for one in loaders * 2
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (config := Path(temporary, "config.py")).write_text(METHOD)
        common.print_header(
            "Training images of 448 px, and as many to test", "Seconds", "Peak memory, GB"
        )
        for count in COUNTS:
            write_category(data := Path(temporary, str(count)), count)
            flags = f"--config={config}", f"--workdir={data}-run", f"--config.data.source={data}"
            common.show(f"{count:,}", *common.time_process("train.py", *flags))
        np.save(
            decoded := Path(temporary, "decoded.npy"),
            np.stack(list(map(images.decode, images.find(data / "train")))),
        )
        common.print_header("Images a second", "fsjax", "PyTorch's `DataLoader`")
        for title, source in (
            ("From JPEG files", data / "train/good"),
            ("From decoded records", decoded),
        ):
            rates = (
                run_in_subprocess(function, source) for function in (time_fsjax, time_data_loader)
            )
            common.show(title, *(f"{rate:,.0f}" for rate in rates))


if __name__ == "__main__":
    main()
