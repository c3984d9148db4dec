"""Writes the fixtures in this directory. Run it from a checkout of commit 941032b.

Image models are stored without their backbones, and trained networks are tiny and randomly
initialised, so no pretrained weight is in the repository.
"""

import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import fsjax
from fsjax import config, experiment
from fsjax.engine.population import Chunk

DIRECTORY = Path(__file__).parent
random = np.random.default_rng(0)


def make_table(row_count, start):
    return pd.DataFrame(
        {
            "id": np.arange(row_count) + 1000,
            "time": pd.date_range(start, periods=row_count, freq="3h"),
            "machine": np.resize(["a", "b"], row_count),
            "heat": random.normal(70, 2, row_count).round(2),
            "amount": [f"{x:.2f} kg" for x in random.lognormal(3, 1, row_count)],
            "flow": np.where(random.random(row_count) < 0.1, np.nan, random.normal(size=row_count)),
            "energy_total": random.uniform(5, 6, row_count).cumsum().round(2),
        }
    )


def make_images(count, side):
    return random.integers(100, 156, (count, side, side, 3), np.uint8)


def save_compressed(estimator, name):
    estimator.model_.settle_heat_scale()
    estimator.model_.backbones = {}
    estimator.save(path := DIRECTORY / f"{name}.zip")
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for entry, content in entries.items():
            archive.writestr(entry, content)


def write_models():
    table, new = make_table(200, "2024-01-01"), make_table(40, "2024-01-26")
    new.loc[5, "heat"], new.loc[9, "heat"], new.loc[12, "flow"] = 120, np.nan, -9999
    pd.concat([table[:4], new]).to_csv(DIRECTORY / "table.csv", index=False)
    new.to_csv(DIRECTORY / "log.csv", index=False)
    plain, series = table.drop(columns="energy_total"), random.normal(size=(34, 16, 2))
    small, photos = make_images(24, 8), make_images(4, 64)
    small_network = {"model.size": "small", "model.warm_up": 1, "train.epochs": 2}
    head = {"backbone": "none", "embedding_size": 8}
    models = {
        "table": (fsjax.Detector(), plain, "table.csv"),
        "table-added": (fsjax.Detector(), plain, "table.csv"),
        "table-totals": (fsjax.Detector(by="machine"), table, "table.csv"),
        "table-neutral": (
            fsjax.NeuTraLAD(epochs=2, folds=2, transformations=2),
            plain,
            "table.csv",
        ),
        "log": (fsjax.Detector(window=8), table, "log.csv"),
        "log-neutral": (fsjax.NeuTraLAD(window=8, epochs=1, folds=2), table, "log.csv"),
        "series": (fsjax.Detector(), series[:30], series[28:]),
        "images-objects": (fsjax.Detector(), small[:2], small[1:4]),
        "images-defects": (fsjax.Detector(task="defects", resolution=64), photos[:2], photos[1:]),
        "images-fewsome": (fsjax.FewSOME(folds=2, **head), small[:20], small[18:]),
        "images-svdd": (
            fsjax.Estimator(method="deep_svdd", config=small_network),
            small[:20],
            small[18:],
        ),
        "images-drocc": (
            fsjax.Estimator(method="drocc", config=small_network, folds=0),
            small[:20],
            small[18:],
        ),
    }
    models["images-defects"][0].set_params(effort="fast", turns=False)
    expected = {}
    for name, (estimator, normal, x) in models.items():
        estimator.fit(normal)
        if name == "table-added":
            estimator.partial_fit(new[5:6])
        if name == "log":
            (monitor := estimator.monitor()).update(new[:25])
            monitor.save(DIRECTORY / "monitor.zip")
            expected["monitor"] = monitor.update(new[25:])["score"].to_numpy()
        expected[f"{name}/x"] = x
        expected[f"{name}/scores"] = estimator.decision_function(
            DIRECTORY / x if isinstance(x, str) else x
        )
        save_compressed(estimator, name)
    return expected


def write_workdirs():
    settings = config.defaults("fewsome")
    settings.update(
        {"seeds": (0,), "data": {"source": "sample", "shots": 9, "normal_classes": (1,)}}
    )
    settings.model.update({"backbone": "none", "embedding_size": 2})
    settings.train.update({"patience": 0, "learning_rate": 1e-3})
    settings.engine.checkpoint_seconds = 0.0
    experiment.train(settings, DIRECTORY / "finished")

    def advance_or_interrupt(chunk, epochs, advance=Chunk.advance):
        if chunk.epoch:
            raise KeyboardInterrupt
        advance(chunk, 3)

    with mock.patch.object(Chunk, "advance", advance_or_interrupt):
        try:
            experiment.train(settings, DIRECTORY / "unfinished")
        except KeyboardInterrupt:
            for lock in DIRECTORY.glob("*/.lock-0"):
                lock.unlink()


if __name__ == "__main__":
    np.savez_compressed(DIRECTORY / "expected.npz", **write_models())
    write_workdirs()
