"""Learning from a few known anomalies."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import fsjax
from fsjax import Detector, InputError
from fsjax.calibration import reranking
from fsjax.calibration.groups import GroupAssignment
from fsjax.cli import main
from tests.helpers import draw_normal


def draw_anomalies(count, seed):
    """Each value is within the normal range."""
    x = draw_normal(count, 12, seed=seed)
    x[:, :2] = 1.8 + 0.3 * x[:, :2]
    return x


@pytest.mark.slow
def test_known_anomalies_improve_the_ranking_and_keep_the_rate_and_other_faults(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.save("normal.npy", normal := draw_normal(1500, 12))
    np.save("bad.npy", draw_anomalies(20, 1))
    assert main(["fit", "normal.npy", "--anomalies", "bad.npy", "--out", "model"]) == 0
    informed, plain = fsjax.load("model"), Detector().fit(normal)
    x = np.r_[draw_normal(3000, 12, seed=2), draw_anomalies(100, 3)]
    before, after = (
        average_precision_score(np.arange(3100) >= 3000, one.decision_function(x))
        for one in (plain, informed)
    )
    assert after > 0.5 > 2 * before
    assert 0.03 < informed.predict(x[:3000]).mean() < 0.07
    (unseen := x[:50].copy())[:, 7] -= 9
    assert informed.predict(unseen).all()
    with pytest.raises(InputError, match="folds must not be 0"):
        Detector(folds=0).fit(normal, anomalies=x[-5:])


def test_no_reranker_is_kept_where_the_scores_separate_already():
    normal, anomalies = draw_normal(200, 30, 100), draw_normal(6, 30, 100, seed=1)
    scores, groups = np.linspace(1, 2, 200, dtype="f4"), GroupAssignment(np.arange(200), 0)
    kept, unchanged = reranking.fit_reranker((normal, scores), (anomalies, scores[:6] + 5), groups)
    assert kept is None and unchanged is scores
    assert reranking.fit_reranker((normal, scores), (anomalies + 1, scores[:6]), groups)[0]
