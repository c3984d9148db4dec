import csv
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsjax import config as configs
from fsjax import experiment
from fsjax.engine.chunks import Chunk
from fsjax.errors import InputError
from fsjax.experiment.plan import Plan
from tests.helpers import draw_normal, load_config, make_batch

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[2]
# A linear head on raw pixels: FewSOME's whole path, at no cost.
CHEAP = {
    "model__backbone": "none",
    "model__embedding_size": 8,
    "data__normal_classes": (0, 1),
    "seeds": (0, 1),
}


def make_cheap_config(**changes):
    return load_config("fewsome_sample", **CHEAP | changes)


def build_command(workdir, *extra, **changes):
    flags = [
        f"--config.{name.replace('__', '.')}={value}" for name, value in (CHEAP | changes).items()
    ]
    script = [sys.executable, ROOT / "train.py", f"--config={ROOT}/configs/fewsome_sample.py"]
    return [*script, f"--workdir={workdir}", *flags, *extra]


def read_results(workdir):
    return list(csv.DictReader((workdir / "results.csv").read_text().splitlines()))


def test_train_resume_and_evaluate(tmp_path, monkeypatch):
    config = make_cheap_config(sweep__alpha=(0.1, 1.0), sweep__shots=(5, 30))
    rows = experiment.train(config, tmp_path)
    header = "method,dataset,normal_class,seed,auc,ap,f1,balanced_accuracy,alpha,shots"
    assert (tmp_path / "results.csv").read_text().splitlines()[0] == header
    assert len({row["auc"] for row in rows}) == 16
    monkeypatch.delattr(Chunk, "advance")
    assert experiment.train(config, tmp_path) == rows
    assert experiment.evaluate(tmp_path) == rows
    with pytest.raises(InputError, match=r"data\.test_limit is 99 but was 0"):
        experiment.train(
            make_cheap_config(sweep__alpha=(0.1, 1.0), sweep__shots=(5, 30), data__test_limit=99),
            tmp_path,
        )


def test_evaluate_on_another_source(tmp_path, sample):
    rows = experiment.train(make_cheap_config(), tmp_path / "run")
    arrays = {
        "x_train": sample.x_train[:40],
        "y_train": sample.y_train[:40],
        "y_test": sample.y_test,
    }
    np.savez(tmp_path / "same.npz", x_test=sample.x_test, **arrays)
    np.savez(tmp_path / "inverted.npz", x_test=255 - sample.x_test, **arrays)
    script = [sys.executable, ROOT / "eval.py", f"--workdir={tmp_path}/run"]
    subprocess.run([*script, f"--config.data.source={tmp_path}/same.npz"], check=True)
    assert [float(row["auc"]) for row in read_results(tmp_path / "run")] == pytest.approx(
        [r["auc"] for r in rows]
    )
    other = experiment.evaluate(tmp_path / "run", str(tmp_path / "inverted.npz"))
    assert other[0]["dataset"] == "inverted"
    assert other[0]["auc"] != rows[0]["auc"]


def test_an_interrupted_chunk_goes_on_from_its_saved_state(tmp_path, monkeypatch):
    config = make_cheap_config(train__patience=0, engine__checkpoint_seconds=0.0)
    expected, advance, begun = experiment.train(config, tmp_path / "whole"), Chunk.advance, []

    def interrupted(chunk, epochs=0):
        begun.append(chunk.epoch)
        if len(begun) == 4:
            raise KeyboardInterrupt
        advance(chunk, 1)

    monkeypatch.setattr(Chunk, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        experiment.train(config, tmp_path / "broken")
    assert experiment.train(config, tmp_path / "broken") == expected
    assert begun == [0, 1, 2, 3, 3, 4, 5]
    assert not list((tmp_path / "broken" / "unfinished").iterdir())


def kill_when(process, workdir, pattern):
    deadline = time.monotonic() + 120
    while not list(workdir.glob(pattern)):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)
    process.kill()
    process.wait()


# Chunks of one run a device, so that there are many checkpoints to be killed in.
MANY = {"seeds": tuple(range(6)), "engine__memory_mb": 1, "model__embedding_size": 64}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    subprocess.run(build_command(workdir, **MANY), check=True)
    return read_results(workdir)


@pytest.mark.integration
def test_killed_while_saving_and_restarted(tmp_path, unbroken):
    for pattern in ("runs/*tmp*", "runs/*.json"):
        kill_when(subprocess.Popen(build_command(tmp_path, **MANY)), tmp_path, pattern)
        assert not (tmp_path / "results.csv").exists()
    subprocess.run(build_command(tmp_path, **MANY), check=True)
    assert read_results(tmp_path) == unbroken


@pytest.mark.integration
def test_two_hosts_share_the_runs_and_resume_after_a_kill(tmp_path, unbroken):
    def hosts():
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            flags = (
                "--distributed",
                f"--coordinator=127.0.0.1:{free.getsockname()[1]}",
                "--processes=2",
            )
        return [
            subprocess.Popen(build_command(tmp_path, *flags, f"--process={i}", **MANY))
            for i in (0, 1)
        ]

    first, second = hosts()
    try:
        kill_when(second, tmp_path, "runs/6")
    finally:
        first.kill()  # As a cluster does when one host of a job is lost.
        second.kill()
    assert not (tmp_path / "results.csv").exists()
    assert [host.wait(120) for host in hosts()] == [0, 0]
    assert read_results(tmp_path) == unbroken


@pytest.mark.integration
def test_a_failed_run_is_marked_and_the_oracle_has_its_own_column(tmp_path):
    config = make_cheap_config(
        sweep__learning_rate=(1e-4, 1e38), oracle=True, seeds=(0,), data__normal_classes=(0,)
    )
    finished, failed = experiment.train(config, tmp_path)
    assert (finished["status"], failed["status"], failed["auc"]) == ("ok", "diverged", None)
    by_epoch = [
        experiment.train(
            make_cheap_config(
                train__learning_rate=1e-4,
                train__epochs=epochs,
                seeds=(0,),
                data__normal_classes=(0,),
            ),
            tmp_path / f"{epochs} epochs [1]",  # Brackets in a name are not a glob pattern.
        )[0]["auc"]
        for epochs in range(config.train.epochs + 1)
    ]
    assert np.ptp(by_epoch) > 1e-3
    assert finished["oracle_auc"] == pytest.approx(max(by_epoch[1:]), abs=2e-4)
    assert list(read_results(tmp_path)[0])[-3:] == ["learning_rate", "oracle_auc", "status"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__normal_classes": (11,)}, "no class 11"),
        ({"data__shots": 101}, "has 100 training examples"),
        ({"model__partners": 30}, r"K = 30.*N = 30"),
        ({"data__source": "missing.npz"}, "missing.npz: no such file"),
        ({"model__backbone": "vgg"}, "backbone is 'vgg'"),
        ({"train__batch_size": 0}, "batch_size is 0"),
        ({"sweep__alpha": (0.1, -1)}, "alpha is -1"),
        ({"data__contamination": 2.0}, "contamination is 2"),
        ({"seeds": ()}, "seeds is empty"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        experiment.train(make_cheap_config(**changes), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "message"), [("data.shot=3", '"shots"'), ("data.shots=999", "999")]
)
def test_train_py_prints_one_line_for_a_mistake(tmp_path, flag, message):
    done = subprocess.run(
        build_command(tmp_path, f"--config.{flag}"), capture_output=True, text=True
    )
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert message in done.stderr


def test_workdir_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/data/format-1/workdir", tmp_path / "w")
    stored = [float(row["auc"]) for row in read_results(workdir)]
    assert [row["auc"] for row in experiment.evaluate(workdir)] == pytest.approx(stored, abs=1e-3)
    config = configs.defaults("memory")
    config.update(
        {"seeds": (0, 1), "data": {"source": "sample", "shots": 2, "normal_classes": (1,)}}
    )
    old, new = experiment.train(config, workdir)
    assert (old["auc"], new["seed"]) == (stored[0], 1)
    assert experiment.evaluate(workdir)[0]["auc"] == pytest.approx(stored[0], abs=1e-3)
    manifest = workdir / "experiment.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer"):
        experiment.evaluate(workdir)


SHAPES = {"table": (6,), "series": (20, 3)}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/*.py")))
def test_every_config_has_a_scalar_loss_and_a_score_for_each_example(tmp_path, name):
    config = load_config(name, seeds=(0,), data__normal_classes=(0,), data__shots=2)
    config.data.source = "sample"
    if shape := SHAPES.get(config.model.get("network")):
        config.data.source = str(tmp_path / "data.npz")
        x, y = draw_normal(12, *shape), np.arange(12) % 2
        np.savez(config.data.source, x_train=x, y_train=y, x_test=x, y_test=y)
    plan = Plan(configs.resolve_config(config))
    trial = plan.trials[-1]
    if plan.runs_detector:  # `test_streamed.py` runs that config.
        assert len(trial.split.train) == 2
        return
    method, features = trial.recipe.method, plan.get_feature_shape(trial)

    def run(x, key):
        batch = make_batch(x)
        variables = method.init(key, batch, {})
        loss = method.loss(variables, batch, key, jnp.int32(0))[0] if config.train.epochs else 0.0
        return loss, method.score(method.finish(variables, batch), x)

    x = jax.ShapeDtypeStruct((3, *features.shape[1:]), features.dtype)
    loss, scores = jax.eval_shape(run, x, jax.random.key(0))
    assert (loss.shape, scores.shape, scores.dtype) == ((), (3,), np.float32)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "length", "channels"), [("characters", 182, 3), ("arabic_digits", 50, 13)]
)
def test_series_configs_train_on_data_of_their_shape(tmp_path, name, length, channels):
    def line(index):
        steps = np.linspace(0, 6 + 30 * (index % 2), length - index)
        series = np.sin(steps) + 0.05 * draw_normal(channels, len(steps), seed=index)
        return ":".join([*(",".join(map(str, channel)) for channel in series), str(index % 2)])

    for split, first in (("TRAIN", 0), ("TEST", 8)):
        (tmp_path / f"X_{split}.ts").write_text("\n".join(map(line, range(first, first + 8))))
    changes = {"seeds": (0,), "data__normal_classes": (0,), "train__epochs": 4}
    config = load_config(f"neutral_{name}", data__source=str(tmp_path), **changes)
    (row,) = experiment.train(config, tmp_path / "run")
    assert (row["status"], row["auc"]) == ("ok", 1)


@pytest.mark.integration
def test_without_models_a_workdir_keeps_results_and_history(tmp_path):
    changes = {"model__backbone": "none", "data__normal_classes": (0,), "train__patience": 0}
    config = load_config("fewsome_sample", engine__keep_models=False, **changes)
    assert experiment.train(config, tmp_path) == experiment.train(
        load_config("fewsome_sample", **changes), tmp_path / "kept"
    )
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["0.json"]
    history = json.loads((tmp_path / "history" / "0.json").read_text())["0"]
    assert len(history["loss"]) == len(history["spread"]) == 6 and history["seconds"] > 0
    with pytest.raises(InputError, match="keep_models"):
        experiment.evaluate(tmp_path)
