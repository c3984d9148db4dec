"""Blocks, devices, and life inside another JAX program."""

import json
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsjax import Detector, NeuTraLAD
from fsjax.engine.streaming import Stream, StreamStage
from fsjax.methods.memory import Memory
from fsjax.pipeline.apply import Params, apply
from tests.helpers import draw_normal, make_rows, make_waves

# For each call that the estimator makes: the real examples of each device, and those computed.
WITH_AN_ACCELERATORS_SIZES = """
import json, sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
import fsjax
from fsjax import backend
from fsjax.engine import streaming

# LAPACK deadlocks on several CPU devices.
jax.scipy.linalg.cho_solve = lambda factor, right_sides: right_sides
jax.numpy.linalg.cholesky = lambda matrix: matrix

random = np.random.default_rng(0)
cases = {
    "table": (0, random.standard_normal((150_001, 64), "f4")),
    "log": (16, random.standard_normal((330_001, 16), "f4")),
    "series": (0, random.standard_normal((170_001, 64, 4), "f4")),
    "images": (0, random.integers(0, 255, (45_001, 32, 32), "u1")),
}
for name, (window, x) in cases.items():
    estimator = fsjax.Estimator(config={"model.neighbours": 1}, folds=0, window=window)
    cases[name] = estimator.fit(x[:20]), x
backend.get_platform, launch, found = lambda: "tpu", streaming.Stream._launch, {}

def record_launch(stream, block):
    examples = np.asarray(block.examples)
    real = examples.reshape(*examples.shape[:3], -1).any(3).sum((1, 2))
    calls.append([real.tolist(), int(np.prod(examples.shape[:3]))])
    shapes.add(examples.shape)
    return launch(stream, block)

streaming.Stream._launch = record_launch
for name, (estimator, x) in cases.items():
    shapes = set()
    for size, count in (("long", len(x)), ("one", estimator.window or 1), (0, 900), (0, 9000)):
        some = x[:count]
        calls = found[f"{name} {size}"] = []
        assert len(estimator.decision_function(some)) == len(some)
    assert len(shapes) == 2
print(json.dumps(found))
"""


@pytest.mark.integration
@pytest.mark.parametrize("devices", [1, 8])
def test_an_accelerators_blocks_are_full_and_every_device_has_data(devices):
    command = [sys.executable, "-c", WITH_AN_ACCELERATORS_SIZES, str(devices)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for kind in ("table", "log", "series", "images"):
        real, computed = map(np.array, zip(*found[f"{kind} long"], strict=True))
        assert real.sum() > 0.9 * computed.sum(), kind
        assert len(real) > 1 and real.shape[1] == devices and real[:-1].all()
        assert len(found[f"{kind} one"]) == 1 and found[f"{kind} one"][0][1] <= computed[0] / 32


def doubled(params, batch):
    return {"twice": 2 * batch}


class EmptyMemory(Memory):
    """Has a memory's batch sizes, and no references to prepare."""

    def prepare(self, model, x):
        return {}


DOUBLING = Stream(StreamStage(doubled, Params(EmptyMemory())))


@given(st.lists(st.sampled_from([1, 2, 63, 64, 6143, 6144, 6145, 20_000]), min_size=1, max_size=6))
def test_each_part_gets_its_own_results_whatever_its_size(sizes):
    parts = np.split(draw_normal(sum(sizes), 2), np.cumsum(sizes)[:-1])
    for part, result in zip(parts, DOUBLING.map(parts), strict=True):
        np.testing.assert_array_equal(result["twice"], 2 * part)


def test_parts_are_read_ahead_on_a_thread_whose_errors_reach_the_caller():
    threads = []

    def parts():
        for _ in range(3):
            threads.append(threading.current_thread())
            yield draw_normal(6144, 2)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(DOUBLING.map(parts()))
    assert threading.current_thread() not in threads[1:]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("estimator", "make"),
    [(Detector(), make_rows), (NeuTraLAD(folds=2, epochs=2), make_rows), (Detector(), make_waves)],
)
def test_results_are_the_same_under_64_bits_and_a_mesh(estimator, make):
    expected = estimator.fit(make(40, 0)).inspect(x := make(300, 1))
    jax.clear_caches()
    with jax.enable_x64(True), jax.set_mesh(jax.make_mesh((3,), ("data",))):
        assert estimator.fit(make(40, 0)).inspect(x).equals(expected)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("estimator", [Detector(), NeuTraLAD(folds=2, epochs=2)], ids=repr)
def test_apply_is_a_pure_function_that_another_program_can_compile(estimator, x64):
    model, x = estimator.fit(make_rows(40, 0)).model_, make_rows(9, 1)
    batch = next(model.modality.examples(model.modality.open(x)))
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard" if x64 else "strict"):
        score, p_value, explanation = jax.jit(apply)(model.params, batch)
    np.testing.assert_allclose(score, estimator.decision_function(x), rtol=1e-4)
    np.testing.assert_allclose(p_value, estimator.p_values(x), rtol=1e-3)
    np.testing.assert_allclose(explanation, estimator.explain(x), rtol=1e-3, atol=1e-5)
