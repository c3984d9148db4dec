import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn import metrics as reference

from fsjax.calibration import conformal
from fsjax.calibration.folds import split_folds
from fsjax.calibration.groups import GroupAssignment
from fsjax.calibration.heatmaps import normalize_heatmaps
from fsjax.evaluation.metrics import compute_metrics


@given(st.integers(0, 1000), st.integers(0, 8))
def test_metrics_equal_scikit_learns(seed, digits):
    random = np.random.default_rng(seed)
    anomalous = np.r_[True, False, random.random(48) < 0.7]
    scores = (random.normal(size=50) + anomalous).round(digits)
    measured = compute_metrics(scores, anomalous)
    assert measured["auc"] == pytest.approx(reference.roc_auc_score(anomalous, scores))
    assert measured["ap"] == pytest.approx(reference.average_precision_score(anomalous, scores))
    if len(set(scores)) == len(scores):
        flagged = scores > np.quantile(scores, 1 - anomalous.mean())
        assert measured["f1"] == pytest.approx(reference.f1_score(anomalous, flagged))
        balanced = reference.balanced_accuracy_score(anomalous, flagged)
        assert measured["balanced_accuracy"] == pytest.approx(balanced)


def test_constant_scores_are_chance():
    measured = compute_metrics(np.zeros(10), np.arange(10) > 0)
    assert (measured["auc"], measured["balanced_accuracy"]) == pytest.approx((0.5, 0.5))


@pytest.mark.slow
@given(
    st.integers(0, 1000), st.sampled_from([19, 30, 199]), st.integers(0, 6), st.floats(0.05, 0.5)
)
def test_p_values_are_within_a_step_of_conformal_and_match_the_threshold(seed, count, digits, rate):
    scores = np.random.default_rng(seed).exponential(size=count + 300).round(digits).astype("f4")
    held_out = scores[:count]
    p = np.asarray(conformal.compute_p_values(scores, conformal.build_curve(held_out)), float)
    step_p = (1 + (held_out >= scores[:, None]).sum(1)) / (1 + count)
    assert (p >= step_p - 1 / (1 + count) - 1e-7).all()
    assert (np.diff(p[np.argsort(scores)]) <= 0).all()
    np.testing.assert_array_equal(
        scores.astype(float) > conformal.compute_threshold(held_out, rate), p <= rate
    )


@pytest.mark.parametrize("count", [19, 30, 1000])
def test_false_alarms_average_the_rate(count):
    draws = np.random.default_rng(0).exponential(size=(3000, count))
    rates = [np.exp(-conformal.compute_threshold(held_out, 0.05)) for held_out in draws]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.003)


def test_scores_equal_to_all_the_normal_ones_are_not_flagged():
    assert 0 <= conformal.compute_threshold(np.zeros(50), 0.05) < 1e-3


@given(st.integers(2, 6000), st.integers(2, 10), st.integers(0, 40))
def test_no_fold_is_fitted_on_what_touches_its_held_out_examples(count, number, overlap):
    found = split_folds(GroupAssignment(np.arange(count), overlap), number, 0)
    assert found or overlap >= count / 2 - 1
    for fitted, held in found:
        near = (held[:, None] + np.arange(-overlap, overlap + 1)).ravel()
        assert not np.isin(fitted, near).any()


def test_heat_is_smoothed_as_scipy_does():
    maps = np.random.default_rng(0).random((3, 4, 7), np.float32)
    smoothed = gaussian_filter(maps, 0.6, mode="nearest", axes=(1, 2))
    expected = np.log2(1 + np.exp(5 * (smoothed - 0.75) / 0.5))
    np.testing.assert_allclose(normalize_heatmaps(maps, np.float32([0.25, 0.75])), expected, 1e-4)
