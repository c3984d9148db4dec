"""Reports, on a directory of tables."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from fsjax import InputError, cli, experiment
from fsjax import config as configs
from fsjax.evaluation import comparison, metrics
from tests.helpers import draw_normal

TABLES = ("a_1%", "b")


def train_memory(root, name, **changes):
    config = configs.defaults("memory")
    fields = {"seeds": (0, 1, 2), "data.source": str(root / "tables")} | changes
    config.update_from_flattened_dict(fields)
    experiment.train(config, root / name)
    return root / name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    (root / "tables").mkdir()
    for seed, name in enumerate(TABLES):
        y = np.arange(60) >= 40
        np.savez(root / "tables" / f"{name}.npz", X=draw_normal(60, 3, seed=seed) + y[:, None], y=y)
    train_memory(root, "ridge")
    train_memory(root, "nearest", **{"model.neighbours": 1})
    return root


def test_means_and_paired_intervals_equal_pandas_and_scipys(root):
    text = experiment.report([root / "ridge", root / "nearest"], "csv")
    cells = pd.read_csv(io.StringIO(text)).set_index(["method", "dataset"])
    ridge, nearest = (
        100 * pd.read_csv(root / name / "results.csv").pivot(index="seed", columns="dataset")["auc"]
        for name in ("ridge", "nearest")
    )
    for table in (ridge, nearest):
        table["Mean"] = table.mean(axis=1)
    for name in (*TABLES, "Mean"):
        new, old = (x[name].astype(float) for x in (nearest, ridge))
        expected = [new.mean(), new.std(), 3, (new - old).mean()]
        expected += stats.ttest_rel(new, old).confidence_interval()
        assert cells.loc["memory, neighbours=1", name].tolist()[1:] == pytest.approx(expected)


def test_the_command_escapes_names_and_plots_a_sweep(root, tmp_path, capsys):
    swept = train_memory(root, "swept", **{"sweep.shrinkage": (0.01, 1.0)})
    assert cli.main(["report", str(swept), "--format", "latex", "--out", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert text == (tmp_path / "report.tex").read_text() and text.count(r"\begin{tabular}") == 2
    assert r"Method & a\_1\% & b & Mean \\" in text and "memory, shrinkage=1.0 & " in text
    assert {path.stem for path in tmp_path.glob("*.png")} == {"sweeps", "roc"}
    assert np.ptp(np.asarray(Image.open(tmp_path / "roc.png"))) == 255
    assert r"| A \| B" in experiment.report({"A | B": root / "ridge"})


def test_other_test_sets_are_refused_and_other_training_sets_are_labelled(root):
    limited = train_memory(root, "limited", **{"data.test_limit": 30})
    with pytest.raises(InputError, match=r"different splits.*data\.test_limit"):
        experiment.report([root / "ridge", limited])
    few = train_memory(root, "few", **{"data.shots": 10})
    assert "| memory, shots=10 " in experiment.report([root / "ridge", few])
    with pytest.raises(InputError, match="given twice"):
        experiment.report([few, few])


def test_a_seed_with_a_failed_run_is_left_out_of_means_and_pairs():
    def make_rows(aucs):
        keys = [(seed, name) for seed in (0, 1) for name in "ab"]
        return [
            {"dataset": "set", "seed": seed, "normal_class": name, "auc": auc}
            for (seed, name), auc in zip(keys, aucs, strict=True)
        ]

    runs = {"old": make_rows([0.5, 0.7, 0.6, 1.0]), "new": make_rows([0.6, 0.8, None, 1.0])}
    _, new = comparison.compare_methods(runs, "auc", "old")
    assert (new.mean, new.seed_count, new.difference) == pytest.approx((70, 1, 10))
    assert np.isnan(new.low)


@given(st.integers(0, 1000), st.sampled_from([2, 5, 1000]))
def test_auc_and_average_precision_equal_scikit_learns_among_ties(seed, distinct_count):
    random = np.random.default_rng(seed)
    scores = random.integers(distinct_count, size=50).astype(np.float32)
    labels = random.permutation(50) < random.integers(1, 50)
    measured = metrics.compute_metrics(scores, labels)
    assert measured["auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert measured["ap"] == pytest.approx(average_precision_score(labels, scores))
