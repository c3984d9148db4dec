"""Sets that stay at their source, the standard tables, and event files."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from tensorboardX.proto.event_pb2 import Event

from fsjax import experiment
from fsjax.datasets import industrial, sources, tfds
from fsjax.engine import chunks
from fsjax.evaluation import pixels
from fsjax.experiment.workdir import Workdir
from tests.datasets import test_sources  # noqa: F401 (It registers a builder.)
from tests.experiment.test_running import make_cheap_config
from tests.helpers import load_config


def read_scalars(path):
    content = path.read_bytes()
    events = (
        Event.FromString(content[start:][:length]) for start, length in tfds._index_tfrecord(path)
    )
    return [(value.tag, value.simple_value) for event in events for value in event.summary.value]


@pytest.mark.slow
def test_a_streamed_run_equals_a_resident_one_across_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(chunks, "WINDOW_BYTES", 15_000)
    monkeypatch.setattr(chunks, "SEGMENT_SECONDS", 0)
    changes = {
        "data__source": "tfds:tiny_fashion",
        "data__shots": 0,
        "data__normal_count": 3,
        "model__partners": 2,
    }
    changes |= {"train__batch_size": 2, "train__epochs": 2, "engine__checkpoint_seconds": 0.0}
    resident = experiment.train(make_cheap_config(**changes), tmp_path / "resident")
    config = make_cheap_config(**changes, engine__stream="always")
    prepare = Workdir.prepare_progress
    positions = []

    def save_and_stop(self, numbers, chunk):
        prepare(self, numbers, chunk)()
        positions.append(position := (chunk.epoch, chunk.step))
        if position[0] == 1 and position[1] and len(set(positions)) == len(positions) < 50:
            positions.append(position)
            raise OSError("stopped")
        return lambda: None

    monkeypatch.setattr(Workdir, "prepare_progress", save_and_stop)
    with pytest.raises(OSError, match="stopped"):
        experiment.train(config, tmp_path / "streamed")
    stopped_count = len(positions)
    assert experiment.train(config, tmp_path / "streamed") == [
        pytest.approx(row, abs=1e-6) for row in resident
    ]
    assert all(position > positions[stopped_count - 1] for position in positions[stopped_count:])
    histories = [Workdir(tmp_path / name).read_histories() for name in ("resident", "streamed")]
    np.testing.assert_allclose(
        *([run["loss"] for run in one.values()] for one in histories), rtol=1e-5
    )
    scalars = read_scalars(next(tmp_path.glob("resident/tensorboard/0,*/events*")))
    assert [x for tag, x in scalars if tag == "train/loss"] == pytest.approx(
        histories[0][0]["loss"], rel=1e-5
    )
    assert dict(scalars)["test/auc"] == pytest.approx(resident[0]["auc"])


def test_pixel_metrics_follow_their_definitions():
    maps, masks = np.random.default_rng(0).random((3, 256, 256), "f"), np.zeros((3, 256, 256), bool)
    masks[0, :100, :100] = masks[1, 5:9, 5:9] = True
    maps[0, :100, :100] += 1  # The large region is found at once, and the small one by chance.
    measured = pixels.compute_pixel_metrics(list(maps), masks)
    assert measured["pixel_auc"] == pytest.approx(
        roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-3
    )
    levels = np.quantile(maps[~masks], 1 - np.linspace(0, 0.3, 300))
    overlap = np.mean([(1 + (maps[1, 5:9, 5:9] > level).mean()) / 2 for level in levels])
    assert measured["aupro"] == pytest.approx(overlap, abs=5e-3)


def write_visa(root):
    rows, random = [], np.random.default_rng(0)
    for category in ("candle", "fryum"):
        (root / category).mkdir(parents=True)
        for index, (split, label) in enumerate(
            [("train", "normal")] * 3 + [("test", "normal"), ("test", "anomaly")]
        ):
            photo = random.integers(100, 130, (60, 80, 3), np.uint8)
            mask = np.zeros((60, 80), np.uint8)
            if label == "anomaly":
                photo[10:30, 50:70], mask[10:30, 50:70] = 255, 2
                Image.fromarray(mask).save(root / category / "mask.png")
            Image.fromarray(photo).save(root / category / f"{index}.png")
            rows.append(
                [
                    category,
                    split,
                    label,
                    f"{category}/{index}.png",
                    f"{category}/mask.png" * bool(mask.any()),
                ]
            )
    (root / "split_csv").mkdir()
    pd.DataFrame(rows, columns=["object", "split", "label", "image", "mask"]).to_csv(
        root / "split_csv/1cls.csv", index=False
    )


@pytest.mark.integration
def test_a_root_of_categories_gives_pixel_metrics_at_any_image_size(tmp_path):
    write_visa(tmp_path / "visa")
    assert industrial.load_mask(
        sources.load(str(tmp_path / "visa/fryum")).masks[1]
    ).mean() == pytest.approx(1 / 12, rel=0.1)
    changes = {
        "data__source": str(tmp_path / "visa"),
        "data__shots": 3,
        "model__resolution": 100,
    }
    rows = experiment.train(load_config("defects_mvtec", seeds=(0,), **changes), tmp_path / "run")
    assert [row["normal_class"] for row in rows] == ["candle", "fryum"]
    assert all(row["pixel_auc"] > 0.9 and row["aupro"] > 0.7 for row in rows)
    assert list(pd.read_csv(tmp_path / "run/results.csv"))[-2:] == ["pixel_auc", "aupro"]
