"""The functional core, called as a researcher would."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fsjax import config as configs
from fsjax import datasets, experiment, losses, training
from fsjax.engine import loop
from fsjax.experiment.plan import Plan
from fsjax.methods.fewsome import FewSOMEMethod
from fsjax.methods.neutral import NeuTraLADMethod
from tests.helpers import assert_trees_close, draw_normal

KEY, X = jax.random.key(0), draw_normal(12, 5)
METHODS = {
    "fewsome": FewSOMEMethod(backbone="none", embedding_size=8),
    "neutral": NeuTraLADMethod(transformations=3, encoder_depth=2, batch_norm=True),
}
each_method = pytest.mark.parametrize("name", METHODS)


@pytest.mark.parametrize("module", [losses, training])
def test_the_docstrings_examples_run(module):
    with jax.numpy_dtype_promotion("standard"):
        failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def get_examples_of_train_py(config):
    """Returns the only run's training set, that set in each epoch's order, and its test set."""
    plan = Plan(configs.resolve_config(config))
    (trial,), population = plan.trials, plan.build_population(plan.trials)
    run, pool = jax.tree.map(lambda x: jnp.asarray(x[0]), population.runs), population.pool
    epochs = [pool[loop.get_epoch_order(run, epoch)] for epoch in range(config.train.epochs)]
    test_source = plan.encodings.open_test_source(trial).take(trial.split.test)
    x_test = np.concatenate(list(plan.encodings[trial].examples(test_source)))
    return jax.device_get((pool[run.rows], epochs, x_test))


# In `train.py`, FewSOME's last reference in a batch is paired with the first of the next batch.
@pytest.mark.parametrize(("name", "batch_size"), [("fewsome", 12), ("neutral", 4)])
def test_a_plain_loop_gives_the_scores_of_train_py(tmp_path, name, batch_size):
    method, config = METHODS[name], configs.defaults(name)
    config.seeds = (3,)
    config.data.source = datasets.from_arrays("rows", x=draw_normal(30, 5), y=np.arange(30) >= 24)
    config.model.update(method.to_mapping())
    config.train.update(
        {"epochs": 3, "batch_size": batch_size, "learning_rate": 0.01, "weight_decay": 0.1}
    )
    config.train.patience = 0
    experiment.train(config, tmp_path)
    x_train, epochs, x_test = get_examples_of_train_py(config)

    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01))
    state = training.create_train_state(method, jax.random.key(3), x_train, optimizer)
    untrained = training.score_examples(state, x_train, x_test)
    for x_epoch in epochs:
        for x_batch in x_epoch.reshape(-1, batch_size, 5):
            state, _ = jax.jit(training.train_step)(state, x_batch, KEY)
    scores = training.score_examples(state, x_train, x_test)

    np.testing.assert_allclose(scores, experiment.load_run(tmp_path, 0).scores, rtol=1e-3)
    assert not np.allclose(scores, untrained, rtol=0.02)


@each_method
def test_vmap_and_pmap_train_each_seed_as_it_trains_alone(name):
    def train_and_score(key):
        state = training.create_train_state(METHODS[name], key, X, optax.sgd(0.1, 0.9))
        state, _ = jax.lax.scan(
            lambda state, x: training.train_step(state, x, key), state, X.reshape(2, 6, 5)
        )
        return training.score_examples(state, X, X + 1)

    keys = jax.random.split(KEY, 3)
    expected = np.stack([jax.jit(train_and_score)(key) for key in keys])
    assert not np.allclose(expected[0], expected[1], rtol=0.01)
    for mapped in (jax.jit(jax.vmap(train_and_score)), jax.pmap(train_and_score)):
        np.testing.assert_allclose(mapped(keys), expected, rtol=1e-3)


@each_method
def test_both_modes_differentiate_a_score_with_respect_to_the_learning_rate(name):
    def compute_score(learning_rate):
        state = training.create_train_state(METHODS[name], KEY, X, optax.sgd(learning_rate))
        state, _ = training.train_step(state, X, KEY)
        return training.score_examples(state, X, X + 1).mean()

    rate, step = jnp.float32(0.01), 1e-3
    ahead, behind = (jax.jit(compute_score)(rate + x) for x in (step, -step))
    reverse = jax.jit(jax.grad(compute_score))(rate)
    _, forward = jax.jit(lambda x: jax.jvp(compute_score, (x,), (jnp.float32(1),)))(rate)
    np.testing.assert_allclose(forward, reverse, rtol=1e-3)
    np.testing.assert_allclose(reverse, (ahead - behind) / (2 * step), rtol=0.1)


@pytest.mark.parametrize(
    ("method", "shape"),
    [
        (FewSOMEMethod(weights="kaiming", embedding_size=8), (28, 28, 1)),
        (NeuTraLADMethod(network="series", transformations=2, encoder_depth=3), (16, 2)),
        (NeuTraLADMethod(network="image", transformations=2), (16, 16, 1)),
    ],
)
def test_a_convolutional_step_has_a_forward_derivative(method, shape):
    def train_and_score(x):
        state = training.create_train_state(method, KEY, x, optax.sgd(0.1))
        return training.score_examples(training.train_step(state, x, KEY)[0], x, x)

    x = jax.ShapeDtypeStruct((40, *shape), np.float32)
    assert jax.eval_shape(lambda x: jax.jvp(train_and_score, (x,), (x,))[1], x).shape == (40,)


def test_fewsomes_equations_match_numpy():
    embeddings, partners, anchor = draw_normal(4, 6), draw_normal(4, 2, 6, seed=1), draw_normal(6)

    def measure(a, b):
        return np.linalg.norm(a - b, axis=-1) / np.sqrt(6)

    total = measure(embeddings[:, None], partners).sum(1) + 0.3 * measure(embeddings, anchor)
    assert_trees_close(losses.fewsome_loss(embeddings, partners, anchor, 0.3), total**2 / 2, 1e-5)
    nearest = measure(embeddings[:, None], partners[0]).min(1)
    expected = nearest + 0.3 * measure(embeddings, anchor)
    assert_trees_close(losses.fewsome_score(embeddings, partners[0], anchor, 0.3), expected, 1e-5)
