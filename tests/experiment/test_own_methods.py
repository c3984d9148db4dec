"""A researcher's own method: provenance, optimisers, metrics and stored outputs."""

import importlib
import json
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fsjax import InputError, cli, datasets, experiment
from fsjax import config as configs
from tests.helpers import draw_normal

pytestmark = pytest.mark.slow

SOURCE = """
import jax.numpy as jnp
import optax
from fsjax.methods.base import Method, Report

POWER = {power}

class Center(Method):
    SCHEDULE = {{"epochs": 3, "batch_size": 8, "learning_rate": 0.1}}

    def init(self, key, training_set, pretrained):
        return {{"params": {{"center": jnp.ones((1, 3)), "empty": jnp.ones((2, 0))}}}}

    def score(self, model, x):  {comment}
        return (jnp.abs(x - model["params"]["center"]) ** POWER).sum(1)

    def loss(self, variables, batch, key, epoch):
        metrics = {{"size": jnp.abs(variables["params"]["center"]).mean()}}
        loss = batch.mean(self.score(variables, batch.examples))
        return loss, Report(jnp.ones(()), {{}}, metrics)

    def build_optimizer(self, schedule):
        return {optimizer}

METHOD = Center
"""
X = np.r_[draw_normal(48, 3), 2 + draw_normal(8, 3, seed=1)]


@pytest.fixture
def write_method(tmp_path, monkeypatch):
    """Returns a function that writes the method's module, and returns a config for it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(power=2, optimizer=None, comment=""):
        source = SOURCE.format(power=power, optimizer=optimizer, comment=comment)
        (tmp_path / "center_method.py").write_text(source)
        sys.modules.pop("center_method", None)
        importlib.invalidate_caches()
        config = configs.defaults("center_method")
        config.seeds = tuple(np.arange(1))
        config.data.source = datasets.from_arrays("blobs", x=X, y=np.arange(56) >= 48)
        return config

    return write


def test_runs_of_edited_code_are_mixed_only_on_request(write_method, tmp_path):
    messages, workdir = [], tmp_path / "run"
    experiment.train(write_method(), workdir, log=messages.append)
    experiment.train(write_method(comment="# A comment."), workdir, log=messages.append)
    (edited := write_method(power=4)).seeds = (0, 1)
    with pytest.raises(InputError, match=r"center_method has changed.*--accept_code_changes"):
        experiment.train(edited, workdir)
    experiment.train(edited, workdir, accept_code_changes=True, log=messages.append)
    counts = [(0, 1), (1, 0), (1, 1)]
    assert messages == [f"Runs: {reused} reused, {new} to train" for reused, new in counts]
    first, second = json.loads((workdir / "experiment.json").read_text())["provenance"]
    assert first["code"] != second["code"] and first["versions"]["numpy"] == np.__version__


def test_a_run_keeps_its_scores_variables_metrics_and_auc_by_epoch(write_method, tmp_path):
    (config := write_method()).oracle = True
    (row,) = experiment.train(config, tmp_path / "run")
    run = experiment.load_run(tmp_path / "run", 0)
    assert roc_auc_score(run.labels, run.scores) == pytest.approx(row["auc"])
    assert run.variables["params"]["empty"].shape == (2, 0)
    assert (len(run.scores), run.labels.sum()) == (32, 8)
    assert run.history["oracle_auc"][-1] == pytest.approx(row["auc"])
    final_size = np.abs(run.variables["params"]["center"]).mean()
    assert np.all(np.diff([1, *run.history["size"], final_size]) < 0)
    with pytest.raises(InputError, match="index is 1"):
        experiment.load_run(tmp_path / "run", 1)


def test_an_optax_schedule_knows_the_step_count_and_an_unused_field_is_refused(
    write_method, tmp_path
):
    rate = "optax.warmup_cosine_decay_schedule(0.0, schedule.learning_rate, 1, schedule.step_count)"
    config = write_method(optimizer=f"optax.sgd({rate})")
    config.sweep.learning_rate = (0.01, 0.1)
    experiment.train(config, tmp_path / "run")
    slow, fast = (experiment.load_run(tmp_path / "run", i).history["size"][-1] for i in (0, 1))
    assert fast < slow < 1
    config.sweep.weight_decay = (0.0, 10.0)
    with pytest.raises(InputError, match=r"does not use schedule\.weight_decay"):
        experiment.train(config, tmp_path / "decayed")


def test_a_subclass_runs_under_a_bundled_config_with_a_field_of_its_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "scaled_neutral.py").write_text(
        "from fsjax.hyperparameters import traced\n"
        "from fsjax.methods.neutral import NeuTraLADMethod\n"
        "class METHOD(NeuTraLADMethod):\n"
        "    beta: float = traced(1.0)\n"
    )
    np.savez(tmp_path / "rows.npz", x=X, y=np.arange(56) >= 48)
    changes = {"method": "scaled_neutral", "model.beta": 0.5, "seeds": (0,), "train.epochs": 0}
    flags = [f"--config.{name}={value}" for name, value in changes.items()]
    flags += [f"--config.data.source={tmp_path}/rows.npz", f"--workdir={tmp_path}/run"]
    assert cli.main(["train", "--config=neutral_thyroid", *flags]) == 0
    method = experiment.load_run(tmp_path / "run", 0).method
    assert (type(method).__module__, method.beta) == ("scaled_neutral", 0.5)
