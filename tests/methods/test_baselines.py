"""Deep SVDD and DROCC against their equations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from fsjax import InputError
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.evaluation.metrics import compute_auc
from fsjax.methods.deep_svdd import DeepSVDD
from fsjax.methods.drocc import DROCC
from tests.helpers import (
    assert_gradient_matches,
    assert_trees_close,
    build_score_function,
    draw_normal,
    fit_method,
    make_batch,
)

IMAGES = 128 + 40 * draw_normal(6, 8, 8, 1)
SVDD, CLASSIFIER = DeepSVDD(size="small", warm_up=2), DROCC(size="small", warm_up=1, ascent_steps=4)
KEY = jax.random.key(0)


def leaky(x):
    return np.where(x > 0, x, 0.01 * x)


def lenet(params, x, statistics=None):
    for layer in range(2):
        patches = sliding_window_view(np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]), (5, 5), (1, 2))
        x = np.einsum("bhwcij,ijco->bhwo", patches, params[f"Conv_{layer}"]["kernel"])
        own = {"mean": x.mean((0, 1, 2)), "var": x.var((0, 1, 2))}
        norm = statistics[f"BatchNorm_{layer}"] if statistics else own
        x = (x - norm["mean"]) / np.sqrt(norm["var"] + 1e-5)
        x = leaky(x.reshape(len(x), -1, 2, x.shape[2] // 2, 2, x.shape[3]).max((2, 4)))
    return x.reshape(len(x), -1) @ params["Linear_0"]["kernel"]


def contrast(x):
    x = x.astype(float) - x.mean((1, 2, 3), keepdims=True)
    return x / (np.abs(x).mean((1, 2, 3), keepdims=True) + 1e-3)


@pytest.mark.integration
def test_svdd_freezes_its_centre_at_the_mean_code_after_warming_up():
    warmed, later = (fit_method(SVDD, IMAGES, epochs=n, learning_rate=0.01).model for n in (2, 4))
    codes = lenet(warmed["params"]["encoder"], contrast(IMAGES), warmed["batch_stats"]["encoder"])
    center = np.sign(codes.mean(0)) * np.maximum(np.abs(codes.mean(0)), 0.1)
    np.testing.assert_allclose(later["memory"]["centre"], center, atol=1e-5)
    scores = build_score_function(SVDD, warmed)(IMAGES)
    np.testing.assert_allclose(scores, ((codes - center) ** 2).sum(1), rtol=1e-4)


@pytest.mark.slow
def test_svdd_descends_the_squared_distance_to_the_centre():
    model = jax.device_put(fit_method(SVDD, IMAGES, epochs=0).model)

    def loss(encoder):
        variables = model | {"params": model["params"] | {"encoder": encoder}}
        return SVDD.loss(variables, make_batch(IMAGES), KEY, jnp.int32(2))[0]

    def reference(encoder):
        center = np.asarray(model["memory"]["centre"])
        return ((lenet(encoder, contrast(IMAGES)) - center) ** 2).sum(1).mean()

    encoder = model["params"]["encoder"]
    assert_gradient_matches(jax.jit(jax.grad(loss))(encoder), encoder, reference)


@pytest.mark.slow
def test_early_stopping_waits_for_the_warm_up_and_then_starts_anew():
    run = fit_method(SVDD.replace(warm_up=5), IMAGES, epochs=20, learning_rate=1e-9, patience=2)
    assert len(run.losses) == 5 + 3


@pytest.mark.slow
def test_drocc_finds_more_normal_points_in_the_shell_and_trains_against_them():
    model = jax.device_put(fit_method(CLASSIFIER, IMAGES, epochs=0).model)
    host, x = jax.device_get(model), (IMAGES - IMAGES.mean()) / IMAGES.std()

    def logits(params, points, statistics=None):
        return (leaky(lenet(params["LeNet_0"], points, statistics)) @ params["Linear_0"]["kernel"])[
            :, 0
        ]

    search = jax.jit(CLASSIFIER.find_adversarial_points)
    start, found = (np.asarray(search(model, x, KEY, jnp.int32(n)), float) for n in (0, 4))
    lengths = np.linalg.norm((found - x).reshape(len(x), -1), axis=1)
    assert ((lengths > 4 - 1e-4) & (lengths < 8 + 1e-4)).all()  # r is half the root of 64.
    running = host["batch_stats"]["LeNet_0"]
    assert (logits(host["params"], found, running) > logits(host["params"], start, running)).all()
    scores = build_score_function(CLASSIFIER, host)(IMAGES)
    np.testing.assert_allclose(scores, -logits(host["params"], x, running), atol=1e-5)

    @jax.jit
    @jax.grad
    def gradient(params, epoch):
        return CLASSIFIER.loss(model | {"params": params}, make_batch(IMAGES), KEY, epoch)[0]

    for epoch in (0, 1):  # The adversarial term counts from the second.

        def reference(params, weight=epoch):
            normal, adversarial = logits(params, x.astype(float)), logits(params, found)
            return np.mean(np.logaddexp(0, -normal) + weight * np.logaddexp(0, adversarial))

        assert_gradient_matches(
            gradient(model["params"], jnp.int32(epoch)), model["params"], reference
        )


@pytest.mark.integration
@pytest.mark.parametrize("method", [SVDD, CLASSIFIER])
def test_a_baseline_alone_equals_it_beside_a_longer_run(method):
    members = [MemberSpec(method, Schedule(1e-4, epochs=3), 0, np.arange(n)) for n in (4, 6)]
    alone, beside = (next(Population(subset, IMAGES).train()) for subset in (members[:1], members))
    assert_trees_close(alone.model, beside.model, 2e-5)


@pytest.mark.integration
def test_svdd_tells_trousers_from_other_clothes(sample):
    method, x = SVDD.replace(warm_up=20), sample.x_train[sample.y_train == 1][:30]
    run = fit_method(method, x, epochs=40, learning_rate=1e-3)
    assert run.losses[19] < run.losses[0] and run.losses[-1] < run.losses[20] / 2
    assert (
        compute_auc(build_score_function(method, run.model)(sample.x_test), sample.y_test != 1)
        > 0.9
    )


@pytest.mark.parametrize("method", [SVDD, CLASSIFIER])
def test_a_baseline_refuses_a_table(method):
    with pytest.raises(InputError, match="needs images"):
        fit_method(method, draw_normal(6, 5))
