"""Writes the fixtures in this directory. Run it with commit 72318f9 on `PYTHONPATH`.

Image models are stored without their backbones, and trained networks are tiny and randomly
initialised, so no pretrained weight is in the repository.
"""

import io
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from format_3_backbone import BACKBONE
from PIL import Image

import fsjax
from fsjax import config, experiment
from fsjax.engine.population import Chunk
from fsjax.recipes import image

DIRECTORY = Path(__file__).parent
random = np.random.default_rng(0)


def make_orders(row_count):
    """`total` is a product of two columns, and `city` determines `region`."""
    cities = random.integers(0, 6, row_count)
    table = pd.DataFrame(
        {
            "city": np.array(["Leeds", "York", "Bath", "Wells", "Perth", "Oban"])[cities],
            "region": np.array(["north", "south", "west"])[cities // 2],
            "quantity": random.integers(1, 9, row_count),
            "price": random.lognormal(2, 0.4, row_count).round(2),
            "weight": random.normal(30, 3, row_count).round(1),
            "depth": random.normal(12, 1, row_count).round(1),
        }
    )
    return table.assign(total=(table["quantity"] * table["price"]).round(2))


def make_log(row_count, start):
    flow = 50 + 3 * np.sin(np.arange(row_count) / 9) + random.normal(0, 0.3, row_count)
    return pd.DataFrame(
        {
            "time": pd.date_range(start, periods=row_count, freq="min").astype(str),
            "flow": flow.round(2),
            "level": random.normal(300, 2, row_count).round(2),
            "energy_total": (1000 + random.normal(5, 0.2, row_count).cumsum()).round(2),
        }
    )


def to_long_format(log):
    long = log.drop(columns="energy_total").melt("time", var_name="tag")
    return long.sort_values("time", kind="stable", ignore_index=True)


def make_photos(count, color, has_defect=False):
    photos = random.integers(100, 124, (count, 64, 64, 3), np.uint8)
    photos[:, 12:44, 16:52] += np.array(color, np.uint8)
    if has_defect:
        photos[:, 22:32, 28:36] = 10
    return photos


def transpose_storage(content):
    """Stores an array in Fortran order, in which the repeated patches of a bank compress."""
    if not content.startswith(np.lib.format.MAGIC_PREFIX):
        return content
    np.save(buffer := io.BytesIO(), np.array(np.load(io.BytesIO(content)), order="F"))
    return buffer.getvalue()


def save_compressed(estimator, name):
    estimator.model_.ensure_heatmap_scale()
    if name != "custom-backbone":
        estimator.model_.backbones = {}
    estimator.save(path := DIRECTORY / f"{name}.zip")
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for entry, content in entries.items():
            archive.writestr(entry, transpose_storage(content) if name == "defects" else content)


def fit_tables():
    normal, new = make_orders(400), make_orders(30)
    new.loc[3, "total"] += 20
    new.loc[[5, 6], "weight"] = 60.0, 60.5
    new.loc[8, "region"], new.loc[9, "city"] = "east", "Ely"
    new.loc[11, ["weight", "depth"]] = 35.0, 10.3
    pd.concat([normal[:4], new]).to_csv(DIRECTORY / "table.csv", index=False)
    known = make_orders(20)
    known["weight"], known["depth"] = random.normal([35, 10.3], [0.5, 0.2], (20, 2)).round(1).T
    reranked = fsjax.Detector().fit(normal, anomalies=known)
    assert "relations" in reranked.recipe_ and "raise the scores" in reranked.recipe_
    yield "table", reranked, "table.csv"
    yield "table-labelled", fsjax.Detector().fit(normal).partial_fit(new[5:6]), "table.csv"
    neutral = fsjax.NeuTraLAD(epochs=2, folds=2, transformations=2)
    yield "table-neutral", neutral.fit(normal).partial_fit(new[5:6]), "table.csv"


def fit_logs(expected):
    normal, new = make_log(300, "2025-01-01"), make_log(60, "2025-01-02")
    new.loc[38:43, "flow"] += 25
    for name, convert in (("log-wide", pd.DataFrame), ("log-long", to_long_format)):
        (rows := convert(new)).to_csv(DIRECTORY / f"{name}.csv", index=False)
        detector, split = fsjax.Detector(window=8).fit(convert(normal)), 2 * len(rows) // 3
        (monitor := detector.monitor()).update(rows[:split])
        monitor.save(DIRECTORY / f"{name}-monitor.zip")
        expected[f"{name}/monitor"] = monitor.update(rows[split:])["score"].to_numpy()
        yield name, detector, f"{name}.csv"


def fit_series():
    series = random.normal(size=(34, 16, 2))
    yield "series", fsjax.Detector().fit(series[:30]), series[28:]
    neutral = fsjax.NeuTraLAD(epochs=2, folds=2, transformations=2)
    yield "series-neutral", neutral.fit(series[:30]), series[28:]


def fit_images():
    colors = {"red": (110, 10, 0), "blue": (0, 30, 110)}
    normal = {name: make_photos(5, color) for name, color in colors.items()}
    good, bad = make_photos(1, colors["blue"]), make_photos(1, colors["red"], has_defect=True)
    new = np.concatenate([normal["red"][:1], good, bad, good // 4, np.roll(good, 16, 1)])
    # A bank of one block keeps the file small. Its capacity is a stored field.
    small_bank = {"default": image.EFFORTS["default"]._replace(capacity=1024)}
    image.EFFORTS.update(small_bank)
    with tempfile.TemporaryDirectory() as root:
        for name, photos in normal.items():
            Path(root, name).mkdir()
            for index, photo in enumerate(photos):
                Image.fromarray(photo).save(Path(root, name, f"{index}.png"))
        detector = fsjax.Detector(task="defects", resolution=64).fit(root)
        assert "each of" in detector.recipe_
        yield "defects", detector, new
    detector = fsjax.Detector(task="defects", resolution=64, backbone=BACKBONE, turns=False)
    detector.fit(make_photos(20, colors["red"]), anomalies=make_photos(8, (110, 10, 1)))
    assert "raise the scores" in detector.recipe_
    yield "custom-backbone", detector, np.concatenate([new, make_photos(2, (110, 10, 1))])
    small = random.integers(100, 156, (24, 8, 8, 3), np.uint8)
    yield "objects", fsjax.Detector().fit(small[:3]), small[1:5]
    fields = {"backbone": "none", "embedding_size": 8, "scorer": "ridge"}
    changes = {f"model.{name}": value for name, value in fields.items()}
    ridge = fsjax.Estimator(method="fewsome", config=changes, folds=2)
    yield "fewsome-ridge", ridge.fit(small[:20]), small[18:]


def write_models():
    expected = {}
    for models in (fit_tables(), fit_logs(expected), fit_series(), fit_images()):
        for name, estimator, x in models:
            new = DIRECTORY / x if isinstance(x, str) else x
            expected[f"{name}/x"] = x
            expected[f"{name}/scores"] = estimator.decision_function(new)
            expected[f"{name}/p_values"] = estimator.p_values(new)
            expected[f"{name}/explanations"] = np.asarray(estimator.explain(new), np.float16)
            save_compressed(estimator, name)
            print(name, estimator.recipe_)
    return expected


def write_workdirs():
    settings = config.defaults("neutral")
    settings.update({"seeds": (0,), "data": {"source": "sample", "normal_classes": (1,)}})
    settings.data.update({"shots": 12, "test_limit": 100, "image_size": 4})
    settings.model.update({"network": "image", "transformations": 2, "latent": 4})
    settings.train.update({"epochs": 5, "batch_size": 8, "halve_every": 2})
    settings.engine.update({"checkpoint_seconds": 0.0, "tensorboard": False})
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
