import importlib

import jax
import jax.numpy as jnp
import numpy as np

from fsjax.batches import Batch
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.pipeline import model
from fsjax.pipeline.apply import Params

SCALES = np.array([1e-6, 1, 1e9, 30, 1, 1])


def make_batch(x, size=None, start=0):
    size = size or len(x)
    scalars = map(jnp.int32, (len(x), start, size))
    return Batch(jnp.asarray(x), jnp.arange(len(x)), *scalars, size)


def fit_method(method, x, **schedule):
    member = MemberSpec(method, Schedule(**schedule), 0, np.arange(len(x)))
    return next(Population([member], x).train())


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def load_config(name, **changes):
    config = importlib.import_module(f"configs.{name}").get_config()
    config.update_from_flattened_dict({k.replace("__", "."): v for k, v in changes.items()})
    return config


def assert_trees_close(actual, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=0), actual, expected)


def assert_gradient_matches(gradient, params, reference_loss):
    """Against central differences of a float64 loss, along a random direction for each kernel."""
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda x: np.asarray(x, float), params))
    for index, slope in enumerate(jax.tree.leaves(gradient)):
        direction = draw_normal(*slope.shape, seed=index).astype(float)
        ahead, behind = (
            reference_loss(
                structure.unflatten(
                    [*leaves[:index], leaves[index] + step * direction, *leaves[index + 1 :]]
                )
            )
            for step in (1e-7, -1e-7)
        )
        expected = (ahead - behind) / 2e-7
        assert abs(expected) > 1e-6
        np.testing.assert_allclose(np.sum(slope * direction), expected, rtol=2e-3, atol=1e-6)


def build_score_function(method, variables):
    stream = model.build_scorer(Params(method.to_arrays(), variables))
    return lambda x: stream(x).score


def build_explain_function(method, variables):
    stream = model.build_explainer(Params(method.to_arrays(), variables))
    return lambda x: stream(x).explanation


def make_rows(count, seed):
    x = draw_normal(count, 6, seed=seed).astype(float)
    x[:, 1] += x[:, 0]
    x[:, 5] = 7  # A constant column.
    return (x + 3) * SCALES


def make_waves(count, seed):
    random = np.random.default_rng(seed)
    phases = random.uniform(0, 6.3, (count, 1, 2))
    return np.sin(np.arange(16)[:, None] / 2 + phases) + 0.1 * random.normal(size=(count, 16, 2))


def measure_false_alarms(estimator, normal, column=None):
    """Returns the share of `normal` that is flagged, once a fault planted in it has been caught."""
    faulty, middle = normal.copy(), len(normal) // 2
    if column is None:
        faulty[middle] += 200
    else:
        value = 1e4 if faulty[column].dtype.kind == "f" else "unseen"
        faulty.iloc[middle, faulty.columns.get_loc(column)] = value
    assert estimator.predict(faulty)[middle] == 1
    return estimator.predict(normal).mean()
