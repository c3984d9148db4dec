import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsjax
from fsjax.losses import deterministic_contrastive_loss
from fsjax.methods.neutral import NeuTraLADMethod
from fsjax.methods.neutral_extensions import ExtendedNeuTraLAD
from fsjax.networks.transformations import FORMS
from tests.helpers import (
    assert_gradient_matches,
    build_score_function,
    draw_normal,
    fit_method,
    make_batch,
)

KEY, EPOCH = jax.random.key(0), jnp.int32(0)
SMALL = NeuTraLADMethod(
    transformations=3, mask_width=8, encoder_width=16, encoder_depth=3, latent=6
)


def perceptron(layers, x, k=...):
    *hidden, last = (np.asarray(layers[name]["kernel"], float)[k] for name in sorted(layers))
    for kernel in hidden:
        x = np.maximum(x @ kernel, 0)
    return x @ last


def fractions(method, params, x):
    def h(a, b):
        a, b = perceptron(params["encoder"], a), perceptron(params["encoder"], b)
        return np.exp(a @ b / np.linalg.norm(a) / np.linalg.norm(b) / method.temperature)

    masks = [perceptron(params["mask"], x, k) for k in range(method.transformations)]
    views = {
        "feed_forward": masks,
        "residual": [m + x for m in masks],
        "multiplicative": [x / (1 + np.exp(-m)) for m in masks],
    }[method.form]
    return [
        h(view, x) / (h(view, x) + sum(h(view, v) for v in views if v is not view))
        for view in views
    ]


def paper_score(method, params, x):
    k = method.transformations
    return -np.log(fractions(method, params, x)).sum() / (k * np.log(k))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [4, 20])  # The wider folds the encoder into the masks.
@pytest.mark.parametrize("form", FORMS)
def test_loss_gradient_and_score_follow_the_formula(form, columns):
    method, x = SMALL.replace(form=form), draw_normal(7, columns)
    variables = jax.jit(method.init)(KEY, make_batch(x), {})

    def reference(params):
        return np.mean([paper_score(method, params, row) for row in x[4:]])

    def loss(variables):  # The last batch of the epoch, with three real rows in four.
        return method.loss(variables, make_batch(x, 4, 4), KEY, EPOCH)[0]

    value, gradient = jax.jit(jax.value_and_grad(loss))(variables)
    np.testing.assert_allclose(value, reference(variables["params"]), rtol=1e-4)
    assert_gradient_matches(gradient["params"], variables["params"], reference)
    expected = [paper_score(method, variables["params"], row) for row in x]
    np.testing.assert_allclose(build_score_function(method, variables)(x), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "shape"), [("features", (6,)), ("series", (9, 2)), ("image", (7, 6, 1))]
)
def test_stacked_transformations_equal_a_loop(network, shape):
    method, x = SMALL.replace(network=network), draw_normal(4, *shape)
    variables, views = jax.jit(method.init)(KEY, make_batch(x), {}), method.build_network(shape[-1])

    @jax.jit
    def both(variables, x):
        masks = {name: collection["mask"] for name, collection in variables.items()}
        each = [jax.tree.map(lambda a, k=k: a[k], masks) for k in range(3)]
        looped = jnp.stack([x + views.mask.apply(one, x, None) for one in each])
        return views.apply(variables, x, None, method="transform")[1:], looped

    stacked, looped = both(variables, jnp.asarray(x))
    np.testing.assert_allclose(stacked, looped, atol=1e-4)
    assert not np.allclose(stacked[0], stacked[1], atol=1e-3)


def test_initial_kernels_have_pytorchs_range():
    params = jax.jit(NeuTraLADMethod().init)(KEY, make_batch(draw_normal(2, 25)), {})["params"]
    assert np.abs(params["mask"]["Linear_0"]["kernel"]).max() == pytest.approx(1 / 5, rel=0.01)
    assert np.abs(params["encoder"]["Linear_1"]["kernel"]).max() == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.slow
def test_zero_rows_a_tiny_temperature_and_a_last_batch_of_one_stay_finite():
    method, x = SMALL.replace(temperature=0.001, batch_norm=True), draw_normal(9, 5)
    x[::2] = 0
    trained = fit_method(method, x, epochs=3, batch_size=4)
    assert trained.status == "ok"
    assert np.isfinite(build_score_function(method, trained.model)(x)).all()


def test_scores_do_not_depend_on_their_batch_under_batch_norm():
    method, x = SMALL.replace(batch_norm=True), draw_normal(600, 5)
    trained = fit_method(method, x[:9], epochs=3, batch_size=4)
    score = build_score_function(method, trained.model)
    together = score(x)
    np.testing.assert_allclose(score(x[555:556]), together[555:556], rtol=1e-6)
    np.testing.assert_allclose(score(x[::-1])[::-1], together, rtol=1e-6)
    assert all(leaf.any() for leaf in jax.tree.leaves(trained.model["batch_stats"]))


@given(st.integers(0, 1000), st.floats(1e-4, 10), st.floats(1e-3, 1e3))
def test_loss_is_finite_positive_and_blind_to_length(seed, temperature, scale):
    latents = jnp.asarray(draw_normal(4, 3, 5, seed=seed))
    loss = deterministic_contrastive_loss(latents, temperature)
    assert (np.isfinite(loss) & (loss >= 0)).all()
    scaled = deterministic_contrastive_loss(scale * latents, temperature)
    np.testing.assert_allclose(scaled, loss, atol=1e-5 / temperature)


@pytest.mark.parametrize(("exposure", "weight"), [("hard", 1), ("soft", 0.5)])
def test_outlier_exposure_trains_the_worst_share_as_anomalies(exposure, weight):
    method = ExtendedNeuTraLAD(**vars(SMALL), exposure=exposure, anomaly_share=0.3)
    method, x = method.replace(temperature=1.0), draw_normal(7, 4)
    variables = jax.jit(method.init)(KEY, make_batch(x), {})
    p = np.array([fractions(method, variables["params"], row) for row in x])
    as_normal, as_anomaly = (-np.log(each).sum(1) / (3 * np.log(3)) for each in (p, 1 - p))
    y = weight * (np.argsort(np.argsort(as_anomaly - as_normal)) < 2)
    for epoch, expected in ((0, as_normal), (5, (1 - y) * as_normal + y * as_anomaly)):
        loss = method.loss(variables, make_batch(x, 9), KEY, jnp.int32(epoch))[0]
        np.testing.assert_allclose(loss, expected.mean(), rtol=1e-4)


def test_unit_scaling_scores_a_row_by_its_direction():
    method, x = SMALL.replace(scaling="unit", form="multiplicative"), draw_normal(7, 4)
    variables = jax.jit(method.init)(KEY, make_batch(x), {})
    expected = [paper_score(method, variables["params"], row / np.linalg.norm(row)) for row in x]
    np.testing.assert_allclose(method.score(variables, jnp.asarray(30 * x)), expected, rtol=1e-4)


@pytest.mark.slow
def test_described_series_are_normal_at_any_phase_and_not_at_another_frequency():
    def waves(count, period, seed):
        phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, (count, 1, 1))
        steps = np.arange(48)[:, None] * 2 * np.pi / period
        return np.sin(steps + phases + [0, 1]) + 0.1 * draw_normal(count, 48, 2, seed=seed)

    detector = fsjax.NeuTraLAD(folds=0).fit(waves(30, 16, 0))
    good, bad = (detector.decision_function(waves(20, period, 1)) for period in (16, 6))
    assert "described" in detector.recipe_ and good.max() < bad.min()
