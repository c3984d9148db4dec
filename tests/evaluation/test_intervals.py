import numpy as np
import pytest
from scipy import stats

import fsjax
from fsjax import Detector, InputError
from fsjax.calibration import conformal
from fsjax.cli import main
from fsjax.evaluation import intervals
from tests.helpers import draw_normal


def test_an_interval_with_no_miss_has_the_closed_form():
    result = intervals.evaluate_scores(np.zeros(30), np.ones(10), 0.5)
    assert result["recall_interval"] == pytest.approx((0.025 ** (1 / 10), 1))
    assert result["false_alarm_rate_interval"] == pytest.approx((0, 1 - 0.025 ** (1 / 30)))
    assert result["auc"] == 1 and 0.75 < result["auc_interval"][0] < 0.95


@pytest.mark.parametrize("distance", [1.0, 3.0])
def test_the_auc_interval_covers_the_true_auc_and_not_a_wrong_one(distance):
    random, true_auc = np.random.default_rng(0), stats.norm.cdf(distance / 2**0.5)
    pairs = random.normal(size=(300, 40, 1)) < random.normal(distance, size=(300, 1, 20))
    low, high = np.transpose(
        [intervals.compute_auc_interval(auc, 40, 20) for auc in pairs.mean((1, 2))]
    )
    assert ((low <= true_auc) & (true_auc <= high)).mean() > 0.92
    assert (low <= true_auc - 0.25).mean() < 0.2


def test_a_recall_threshold_catches_that_share_of_new_anomalies():
    random = np.random.default_rng(0)
    thresholds = [
        conformal.compute_recall_threshold(random.normal(size=200), random.normal(2, size=39), 0.9)
        for _ in range(300)
    ]
    assert 0.89 < stats.norm.sf(thresholds, 2).mean() < 0.92


def test_evaluate_and_calibrate_to_a_recall_in_python_and_as_commands(tmp_path, capsys):
    good, bad = draw_normal(400, 3, seed=1), draw_normal(100, 3, seed=2) + 2
    detector = Detector().fit(draw_normal(300, 3))
    result = detector.evaluate(good, bad)
    assert result["recall"] == detector.predict(bad).mean() < 0.95
    assert result["false_alarm_rate"] == detector.predict(good).mean() > 0
    model, good_path, bad_path, report = (
        str(tmp_path / name) for name in ("m", "g.npy", "b.npy", "r.html")
    )
    detector.save(model), np.save(good_path, good), np.save(bad_path, bad)
    assert main(["evaluate", model, good_path, "--bad", bad_path, "--report", report]) == 0
    line = f"Recall on 100 bad examples: {result['recall']:.1%} (95% interval"
    assert line in capsys.readouterr().out and line in (tmp_path / "r.html").read_text()
    assert main(["calibrate", model, good_path, "--bad", bad_path, "--recall", "0.95"]) == 0
    assert fsjax.load(model).predict(bad).mean() == 0.96
    assert main(["evaluate", model, good_path, "--bad", bad_path, "--report", model]) == 2
    for arguments in ({"recall": 0.9}, {"bad": bad, "recall": 95}):
        with pytest.raises(InputError, match="recall"):
            detector.calibrate(good, **arguments)
