"""From a researcher's own file, through `train.py`, to a model that `fsjax score` applies to it."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fsjax
from fsjax import InputError, experiment
from fsjax.cli import main
from fsjax.config import defaults
from fsjax.evaluation.metrics import compute_auc
from fsjax.experiment.plan import Plan
from fsjax.experiment.workdir import Workdir
from tests.experiment.test_running import ROOT, make_cheap_config
from tests.helpers import draw_normal, make_waves
from tests.io.test_tables import make_machine_table

pytestmark = pytest.mark.slow


def make_config(method, source, **data):
    config = defaults(method)
    config.update({"seeds": (0, 1), "data": {"source": str(source), **data}})
    return config


def get_split(workdir, run):
    return Plan(Workdir(workdir).read_manifest()["config"]).trials[run].split


@pytest.mark.integration
@pytest.mark.parametrize("method", ["memory", "neutral"])
def test_a_table_with_a_label(tmp_path, method):
    frame = make_machine_table(600).assign(Failed=np.arange(600) % 20 == 0)
    frame.loc[frame["Failed"], "Temp °C"] += 900
    frame.assign(Leak=frame["Failed"]).to_csv(file := tmp_path / "own.csv", sep=";", decimal=",")
    config = make_config(method, file, label="failed", ignore=("Leak",))
    config.train.epochs = min(config.train.epochs, 20)
    results = experiment.train(config, workdir := tmp_path / "run")
    assert experiment.evaluate(workdir) == results
    script = [sys.executable, ROOT / "eval.py", f"--workdir={workdir}"]
    subprocess.run([*script, "--run=1", f"--save={tmp_path / 'model'}"], check=True)
    assert (
        main(["score", str(tmp_path / "model"), str(file), "--out", str(tmp_path / "s.csv")]) == 0
    )

    split = get_split(workdir, 1)
    tested = pd.read_csv(tmp_path / "s.csv").iloc[split.test]
    assert 0.6 < results[1]["auc"] < 1
    assert compute_auc(tested["score"], split.anomalous) == pytest.approx(
        results[1]["auc"], abs=1e-3
    )
    assert 0.005 < tested["is_anomaly"][~split.anomalous].mean() < 0.12
    model = fsjax.load(tmp_path / "model").model_
    assert set(model.held_out_origins) == set(model.reference_origins) == set(split.train)
    center = frame["Temp °C"].iloc[split.train].mean()
    assert np.isclose(model.modality.standardizer.centre, center).any()


@pytest.mark.parametrize(("method", "epochs"), [("memory", 0), ("neutral", 3)])
def test_train_py_and_an_estimator_give_the_same_scores(tmp_path, method, epochs):
    frame = make_machine_table(300).assign(Failed=np.arange(300) % 20 == 0)
    frame["Energy total"] = np.random.default_rng(0).uniform(5, 6, 300).cumsum()
    frame.to_csv(path := tmp_path / "own.csv", index=False)
    config = make_config(method, path, label="Failed")
    config.train.epochs = epochs
    experiment.train(config, workdir := tmp_path / "run")
    plan = Plan(Workdir(workdir).read_manifest()["config"])
    trial, expected = plan.trials[1], experiment.load_run(workdir, 1).scores

    rows, changes = pd.read_csv(path), {"train.epochs": epochs}
    estimator = fsjax.Estimator(method=method, config=changes, seed=1, folds=0, ignore="Failed")
    estimator.fit(rows.iloc[np.sort(trial.split.train)])
    np.testing.assert_allclose(
        estimator.decision_function(rows.iloc[trial.split.test]), expected, 1e-4
    )
    assert estimator.columns_ == plan.encodings[trial].describe_columns()


@pytest.mark.parametrize("method", ["memory", "fewsome"])
def test_a_saved_run_holds_its_examples_out_and_drops_its_outliers(tmp_path, method):
    x, labels = draw_normal(400, 6), np.arange(400) >= 380
    x[labels] += 4
    np.save(tmp_path / "y.npy", labels)
    config = make_config(method, tmp_path / "x.npy", label=str(tmp_path / "y.npy"), shuffle=False)
    if method == "fewsome":
        config.model.update({"backbone": "none", "embedding_size": 64})
    x[7] = 30
    np.save(tmp_path / "x.npy", x)
    experiment.train(config, tmp_path / "run")
    model = experiment.save(tmp_path / "run", 0, tmp_path / "model")
    assert 7 in model.outlier_indices and 7 not in model.reference_origins
    detector = fsjax.load(tmp_path / "model")
    np.testing.assert_allclose(
        detector.decision_function(x[:190]), detector.held_out_scores_[:190], 1e-3
    )
    assert detector.predict(x[7:8] + 0.1).all() and detector.predict(x[190:380]).mean() < 0.12


def test_images_in_a_folder_for_each_class_and_series_with_a_file_of_labels(tmp_path, sample):
    for name, label in (("bag", 8), ("trousers", 1)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index, image in enumerate(sample.x_train[sample.y_train == label][:10]):
            Image.fromarray(image[..., 0]).save(tmp_path / "photos" / name / f"{index}.png")
    config = make_config("memory", tmp_path / "photos", normal_classes=("trousers",))
    assert [row["auc"] > 0.9 for row in experiment.train(config, tmp_path / "a")] == [True] * 2

    np.save(tmp_path / "x.npy", np.vstack([make_waves(40, 0), draw_normal(5, 16, 2)]))
    np.save(tmp_path / "y.npy", np.arange(45) >= 40)
    with pytest.raises(InputError, match=r"has no labels; set data\.label"):
        experiment.train(make_config("series_memory", tmp_path / "x.npy"), tmp_path / "b")
    config = make_config("series_memory", tmp_path / "x.npy", label=str(tmp_path / "y.npy"))
    assert [row["auc"] for row in experiment.train(config, tmp_path / "b")] == [1, 1]


@pytest.mark.parametrize("white", [1, 1.01, 255])
def test_floats_are_pixels_by_the_estimators_rule_and_spare_examples_calibrate(
    tmp_path, sample, white
):
    x = {name: getattr(sample, name) * (white / 255) for name in ("x_train", "x_test")}
    np.savez(file := tmp_path / "own.npz", y_train=sample.y_train, y_test=sample.y_test, **x)
    changes = {"seeds": (0,), "data__normal_classes": (1,), "train__epochs": 0}
    (row,) = experiment.train(
        make_cheap_config(data__source=str(file), **changes), tmp_path / "run"
    )
    (same,) = experiment.train(make_cheap_config(**changes), tmp_path / "bytes")
    assert row["auc"] == pytest.approx(same["auc"], abs=0.01)
    model = experiment.save(tmp_path / "run", 0, tmp_path / "model")
    assert len(model.calibration_scores) == 70 and len(model.held_out) == 30
    scores = fsjax.load(tmp_path / "model").decision_function(file)
    assert compute_auc(scores, sample.y_test != 1) == pytest.approx(row["auc"], abs=1e-3)
    with pytest.raises(InputError, match=r"run is 1; it must be .* from 0 to 0"):
        experiment.save(tmp_path / "run", 1, tmp_path / "model")
