import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fsjax
from fsjax import Detector, FewSOME, InputError, NeuTraLAD
from fsjax.evaluation.metrics import compute_auc
from tests.helpers import SCALES, draw_normal, make_rows, make_waves

pytestmark = pytest.mark.slow


def texture(seed, height=90, width=120):
    stripes = 128 + 60 * np.sin(np.arange(width) / 3 + seed)[None, :, None]
    return (stripes + 4 * draw_normal(height, width, 3, seed=seed)).astype(np.uint8)


@pytest.fixture(scope="module", params=[Detector, NeuTraLAD])
def on_rows(request):
    return request.param().fit(make_rows(1000, 0))


@pytest.fixture(scope="module", params=[Detector(), NeuTraLAD(folds=2, epochs=15)], ids=repr)
def on_series(request):
    return clone(request.param).fit(make_waves(40, 0))


def assert_reloads(estimator, x, directory):
    estimator.save(directory / "model.fsjax")
    loaded = fsjax.load(directory / "model.fsjax")
    assert loaded.recipe_ == estimator.recipe_
    assert type(loaded) is type(estimator)
    for call in ("decision_function", "p_values", "explain"):
        np.testing.assert_array_equal(getattr(loaded, call)(x), getattr(estimator, call)(x))


@pytest.mark.integration
def test_false_alarm_rate_on_rows(on_rows):
    unseen = make_rows(4000, 1)
    assert 0.02 < on_rows.predict(unseen).mean() < 0.08
    np.testing.assert_array_equal(on_rows.predict(unseen), on_rows.p_values(unseen) <= 0.05)


def test_rows_of_the_wrong_magnitude_stand_out(on_rows):
    x = make_rows(500, 1)
    usual = np.quantile(on_rows.decision_function(x), 0.99)
    assert (on_rows.decision_function(x * [100, 100, 100, 100, 100, 1]) > usual).all()
    for column in range(6):
        spiked = x + 50 * SCALES * (np.arange(6) == column)
        assert (on_rows.decision_function(spiked) > usual).all()


@pytest.mark.parametrize("column", [0, 3, 5])
def test_explain_ranks_a_shifted_column_first(on_rows, column):
    shifted = make_rows(50, 2) + 8 * SCALES * (np.arange(6) == column)
    assert (on_rows.explain(shifted).argmax(1) == column).mean() >= 0.9


def test_a_table_model_reloads(on_rows, tmp_path):
    assert_reloads(on_rows, make_rows(20, 3), tmp_path)


@pytest.mark.integration
def test_series_magnitude_explanation_and_reload(on_series, tmp_path):
    x = make_waves(200, 1)
    usual, spiked = np.quantile(on_series.decision_function(x), 0.99), x.copy()
    spiked[:, 7, 1] += 50 * x.std()
    assert (on_series.decision_function(100 * x) > usual).all()
    assert (on_series.decision_function(spiked) > usual).all()
    assert (on_series.explain(spiked[:20]).argmax(1) == 1).all()
    assert_reloads(on_series, x[:5], tmp_path)
    with pytest.raises(InputError, match=r"fitted on \(16, 2\)"):
        on_series.predict(x[:, :9])


def test_series_of_unequal_lengths():
    def ramp(length):
        return np.linspace(0, 1, length)[:, None] + 0.02 * draw_normal(length, 1, seed=length)

    detector = Detector().fit([ramp(length) for length in range(20, 45)])
    assert detector.predict([ramp(50)[::-1], ramp(17)[::-1]]).tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(10, 1), (10, 2000)])
def test_neutral_on_extreme_shapes(shape):
    x = draw_normal(*shape)
    estimator = NeuTraLAD(folds=0, epochs=3).fit(x)
    assert estimator.decision_function(100 + x).min() > estimator.decision_function(x).max()


def test_too_few_examples_still_score_and_predict_says_how_many():
    detector = Detector().fit(make_rows(10, 0))
    assert detector.decision_function(make_rows(3, 1)).shape == (3,)
    with pytest.raises(InputError, match=r"at least 19 .* had 10"):
        detector.predict(make_rows(3, 1))
    assert detector.set_params(false_alarm_rate=0.1).predict(100 * make_rows(3, 1)).all()


@pytest.mark.integration
def test_heat_map_finds_a_planted_patch_and_good_parts_stay_dark(tmp_path):
    detector = Detector(resolution=192).fit([texture(0), texture(1, 100, 110), texture(2)])
    assert "defects" in detector.recipe_
    good, bad = texture(5), texture(5)
    bad[20:34, 80:96] = (200, 30, 30)
    assert np.diff(detector.decision_function([good, bad])) > 0
    calm, hot = detector.explain([good, bad])
    row, column = np.unravel_index(hot.argmax(), (90, 120))
    assert 20 <= row < 34 and 80 <= column < 96
    assert np.median(calm) < 0.1 and calm.max() < 2 < hot.max()
    assert [m.shape for m in detector.explain([good, texture(6, 50, 200)])] == [
        (90, 120),
        (50, 200),
    ]
    assert_reloads(detector, np.stack([good, bad]), tmp_path)


@pytest.mark.integration
def test_detector_tells_small_objects_apart_from_one_image(sample):
    detector = Detector().fit(sample.x_train[sample.y_train == 1][:1, ..., 0])
    assert "vgg3+dinov2" in detector.recipe_
    assert (
        compute_auc(detector.decision_function(sample.x_test[:40]), sample.y_test[:40] != 1) > 0.95
    )
    with pytest.raises(InputError, match="had 0"):
        detector.p_values(sample.x_test[:1])


def test_with_none_to_hold_out_a_displaced_copy_sets_the_heat_scale(sample, tmp_path):
    image = sample.x_train[sample.y_train == 5][:1]
    detector = Detector().fit(image)
    detector.save(tmp_path / "model")  # Before any map has been asked for.
    displaced = np.roll(image[:, :, ::-1], 1, (1, 2))
    heat = fsjax.load(tmp_path / "model").explain(displaced)
    assert 0.8 < heat.max() <= 1.001
    np.testing.assert_array_equal(Detector().fit(image).explain(displaced), heat)


@pytest.mark.integration
def test_fewsome(sample, tmp_path):
    trousers, tests = sample.x_train[sample.y_train == 1], sample.x_test[:100]
    estimator = FewSOME(folds=2, epochs=1, embedding_size=256).fit(trousers[:20])
    scores = estimator.decision_function(tests)
    assert compute_auc(scores, sample.y_test[:100] != 1) > 0.95
    assert estimator.predict(trousers[20:]).mean() < 0.2
    assert estimator.predict(tests)[sample.y_test[:100] != 1].mean() > 0.6
    np.testing.assert_allclose(estimator.decision_function(tests[7:8]), scores[7:8], rtol=1e-5)
    np.testing.assert_allclose(estimator.decision_function(tests / 255), scores, rtol=1e-3)
    planted = trousers[30:31].copy()
    planted[:, 2:8, 21:27] = 255
    row, column = np.unravel_index(estimator.explain(planted).argmax(), (28, 28))
    assert row < 10 and column > 18
    assert_reloads(estimator, tests[:3], tmp_path)
    with pytest.raises(InputError, match="FewSOME needs images"):
        FewSOME().fit(pd.DataFrame({"a": [1.0, 2.0]}))


def test_in_a_pipeline():
    pipeline = clone(make_pipeline(StandardScaler(), Detector())).fit(make_rows(100, 0))
    assert pipeline.predict(5 * make_rows(4, 1)).all()


def test_inspect_agrees_with_each_single_answer(on_rows):
    x = pd.DataFrame(make_rows(300, 4))
    x.loc[7, 3] = 4500.5
    table = on_rows.inspect(x)
    assert list(table) == ["id", "score", "p_value", "is_anomaly", "reasons"]
    np.testing.assert_array_equal(table["id"], np.arange(1, 301))
    np.testing.assert_allclose(table["score"], on_rows.decision_function(x), rtol=1e-5)
    np.testing.assert_allclose(table["p_value"], on_rows.p_values(x), rtol=1e-3)
    np.testing.assert_array_equal(table["is_anomaly"], on_rows.predict(x))
    assert table["reasons"][7].startswith("column 4 = 4500.5 (")
    flagged = table["is_anomaly"] == 1
    named = [f"column {index + 1}" for index in on_rows.explain(x[flagged]).argmax(1)]
    assert (table["reasons"][flagged].str[:8] == named).mean() > 0.7  # Reasons may be rougher.


def test_a_model_knows_where_its_references_and_held_out_scores_came_from():
    x = draw_normal(20_000, 3)
    detector = Detector().fit(x)
    model, sampled = detector.model_, np.isfinite(detector.held_out_scores_)
    references = model.variables["memory"]["references"][model.variables["memory"]["valid"]]
    np.testing.assert_allclose(
        references, 3 * np.arcsinh(x[model.reference_origins] / 3), atol=0.05
    )
    assert len(sampled) == len(x) and sampled.sum() == 16_384
    far = np.linalg.norm(x[sampled], axis=1)
    assert np.corrcoef(far, detector.held_out_scores_[sampled])[0, 1] > 0.5


@pytest.mark.integration
def test_any_method_has_an_estimator(sample, tmp_path):
    config = {"model.size": "small", "model.warm_up": 5, "train.epochs": 10}
    estimator = fsjax.Estimator(method="deep_svdd", config=config, folds=2)
    estimator.fit(sample.x_train[sample.y_train == 1][:20])
    assert compute_auc(estimator.decision_function(sample.x_test), sample.y_test != 1) > 0.85
    assert_reloads(estimator, sample.x_test[:3], tmp_path)
    with pytest.raises(InputError, match=r"no field model\.sise"):
        estimator.set_params(config={"model.sise": "small"}).fit(sample.x_train[:5])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "shape"),
    [
        ("scale_memory", (400, 2)),
        ("defect_memory", (2, 32, 32, 3)),
        ("memory", (30, 12, 12, 3)),
        ("memory", (30, 12, 2)),
    ],
)
def test_each_memory_works_at_its_defaults(method, shape):
    x = draw_normal(2, *shape)
    x[1, -1] = 9 if len(shape) < 4 else 9 * np.sign(x[1, -1])
    normal, new = x if len(shape) < 4 else (128 + 10 * x).astype(np.uint8)
    estimator = fsjax.Estimator(method=method).fit(normal)
    scores, explained = estimator.decision_function(new), estimator.explain(new)
    assert scores[-1] == pytest.approx(scores.max(), rel=0.1) and scores[-1] > 1.1 * scores[0]
    assert explained.shape == (shape[:3] if len(shape) == 4 else (shape[0], shape[-1]))
    assert estimator.inspect(new)["reasons"].notna().all()
