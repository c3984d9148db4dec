import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsjax import FewSOME, InputError
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.methods.fewsome import FewSOMEMethod
from fsjax.networks import weights
from tests.helpers import (
    assert_gradient_matches,
    build_score_function,
    draw_normal,
    fit_method,
    make_batch,
)

KEY, EPOCH = jax.random.key(0), jnp.int32(0)
HEAD = FewSOMEMethod(backbone="none", embedding_size=16, alpha=0.3)


def embed(params, x):
    return 1 / (1 + np.exp(-x @ np.asarray(params["head"]["kernel"], float)))


def d(a, b):
    return np.linalg.norm(a - b) / np.sqrt(len(a))


def paper_loss(method, params, x, anchor, batch):
    f, total = embed(params, x), 0
    for i in batch:
        others = [d(f[i], f[(i + k) % len(x)]) for k in range(1, len(x))]
        partners = (sorted(others, reverse=True) if method.smart else others)[: method.partners]
        total += (sum(partners) + method.alpha * d(f[i], anchor)) ** 2 / 2
    return total


@pytest.mark.parametrize(("smart", "partners"), [(False, 1), (False, 3), (True, 1), (True, 2)])
@pytest.mark.parametrize(("start", "members"), [(0, [0, 1, 2, 3]), (4, [4, 5, 6])])
def test_loss_and_gradient_follow_the_equations(smart, partners, start, members):
    method, x = HEAD.replace(smart=smart, partners=partners), draw_normal(7, 5)
    variables = method.init(KEY, make_batch(draw_normal(7, 5, seed=1)), {})
    anchor = np.asarray(variables["memory"]["anchor"], float)

    def loss(variables):
        return method.loss(variables, make_batch(x, 4, start), KEY, EPOCH)[0]

    def reference(params):
        return paper_loss(method, params, x, anchor, members)

    value, gradient = jax.jit(jax.value_and_grad(loss))(variables)
    np.testing.assert_allclose(value, reference(variables["params"]), rtol=1e-5)
    assert_gradient_matches(gradient["params"], variables["params"], reference)
    assert not gradient["memory"]["anchor"].any()


def test_score_follows_the_equation_and_the_anchor_stays_frozen():
    x, tests = draw_normal(40, 5), draw_normal(9, 5, seed=1)
    before, after = (fit_method(HEAD.replace(anchor=2), x, epochs=n).model for n in (0, 3))
    anchor = embed(before["params"], x[2])
    np.testing.assert_allclose(after["memory"]["anchor"], anchor, atol=1e-6)
    expected = [
        min(d(t, r) for r in embed(after["params"], x)) + 0.3 * d(t, anchor)
        for t in embed(after["params"], tests)
    ]
    np.testing.assert_allclose(build_score_function(HEAD, after)(tests), expected, rtol=1e-5)


def test_identical_references_give_no_nan_and_are_reported():
    trained = fit_method(HEAD, np.ones((40, 5), np.float32), epochs=3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trained.model))
    assert trained.status == "collapsed"


@pytest.mark.integration
def test_training_vgg_pulls_the_references_together(sample):
    method, x = FewSOMEMethod(embedding_size=64), sample.x_train[sample.y_train == 0][:8]
    # No weight decay, which would shrink all distances whatever the gradient.
    members = [
        MemberSpec(method, Schedule(rate, 0.0, 4, epochs=4), 0, np.arange(8))
        for rate in (0.0, 1e-4)
    ]
    still, moved = Population(members, x, weights.load("vgg3", "pretrained")).train()
    before, after = (run.model["memory"]["references"].std(0).mean() for run in (still, moved))
    assert after < 0.7 * before
    kernels = (run.model["params"]["backbone"]["conv0"]["kernel"] for run in (still, moved))
    assert not np.array_equal(*kernels)
    jax.tree.map(np.testing.assert_array_equal, still.model["frozen"], moved.model["frozen"])


@pytest.mark.integration
def test_bfloat16_scores_are_close_to_float32s(sample):
    method = FewSOMEMethod(weights="kaiming", embedding_size=64)
    x, tests = sample.x_train[:6, ::2, ::2], sample.x_test[:8, ::2, ::2]
    full, half = (
        build_score_function(m, fit_method(m, x, epochs=1, learning_rate=1e-5).model)(tests)
        for m in (method, method.replace(dtype="bfloat16"))
    )
    np.testing.assert_allclose(half, full, rtol=0.03)
    assert not np.array_equal(half, full)


@pytest.mark.integration
@pytest.mark.parametrize(("backbone", "layers"), [("vgg3", 3), ("vgg3", 7), ("resnet18", 4)])
def test_frozen_layers_run_apart_and_leave_the_network_as_it_was(backbone, layers, sample):
    settings = {"backbone": backbone, "epochs": 0, "folds": 0, "embedding_size": 32}
    full, split = (
        FewSOME(frozen_layers=n, **settings).fit(sample.x_train[:3]) for n in (0, layers)
    )
    np.testing.assert_allclose(
        *(one.decision_function(sample.x_test[:2]) for one in (split, full)), 2e-3
    )
    with pytest.raises(InputError, match="frozen_layers is 10"):
        FewSOME(frozen_layers=10, **settings).fit(sample.x_train[:3])


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "moved"), [(None, []), (6, ["conv14"])])
def test_only_the_layers_that_are_not_frozen_train(layers, moved, sample):
    estimator = FewSOME(frozen_layers=layers, epochs=1, folds=0, embedding_size=8)
    model = estimator.fit(sample.x_train[:3, :8, :8]).model_
    pretrained, kept = model.method.load_pretrained(), model.variables["params"]["backbone"]
    same = {
        n: np.array_equal(x["kernel"], pretrained[f"params/{n}/kernel"]) for n, x in kept.items()
    }
    assert len(same) == 7 and [name for name in same if not same[name]] == moved
