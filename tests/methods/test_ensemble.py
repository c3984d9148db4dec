import jax
import numpy as np
import pytest

import fsjax
from fsjax.methods.ensemble import build_ensemble
from fsjax.methods.fewsome import FewSOMEMethod
from fsjax.methods.neutral import NeuTraLADMethod
from tests.helpers import (
    assert_trees_close,
    build_score_function,
    draw_normal,
    fit_method,
    make_rows,
    measure_false_alarms,
)


@pytest.mark.parametrize(
    "method",
    [
        NeuTraLADMethod(transformations=3, encoder_depth=2, batch_norm=True),
        FewSOMEMethod(backbone="none", embedding_size=8),
    ],
    ids=["neutral", "fewsome"],
)
def test_the_first_member_is_the_single_model_and_the_score_is_the_mean(method):
    x, ensemble = draw_normal(12, 5), build_ensemble(method, 3)
    schedule = {"epochs": 2, "batch_size": 4, "weight_decay": 0.1}
    model, single = (fit_method(each, x, **schedule).model for each in (ensemble, method))
    members = [
        {
            name: jax.tree.map(lambda a, i=i, n=name: a.take(i, -(n == "memory")), collection)
            for name, collection in model.items()
        }
        for i in range(3)
    ]
    assert_trees_close(members[0]["params"], single["params"], 1e-5)
    scores = np.stack([build_score_function(method, member)(x + 1) for member in members])
    assert not np.allclose(scores[0], scores[1], rtol=0.01)
    np.testing.assert_allclose(build_score_function(ensemble, model)(x + 1), scores.mean(0), 1e-4)


@pytest.mark.slow
def test_an_estimators_ensemble_is_calibrated_explained_and_stored(tmp_path):
    estimator = fsjax.NeuTraLAD(ensemble_size=2, transformations=3, epochs=5, folds=2)
    estimator.fit(make_rows(200, 0)).save(tmp_path / "model")
    loaded, x = fsjax.load(tmp_path / "model"), make_rows(300, 1)
    assert loaded.ensemble_size == 2 and measure_false_alarms(loaded, x) < 0.15
    np.testing.assert_array_equal(loaded.decision_function(x), estimator.decision_function(x))
    x[0, 3] += 5000
    assert loaded.explain(x[:1]).argmax() == 3
