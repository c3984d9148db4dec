import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

from fsjax import backend, files
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.methods.fewsome import FewSOMEMethod
from fsjax.methods.neutral import NeuTraLADMethod
from fsjax.methods.neutral_extensions import ExtendedNeuTraLAD
from tests.helpers import (
    assert_trees_close,
    build_score_function,
    draw_normal,
    fit_method,
    make_batch,
)

HEAD = FewSOMEMethod(backbone="none", embedding_size=8, partners=2)
METHODS = {
    "fewsome": HEAD,
    "smart": HEAD.replace(smart=True),
    "neutral": NeuTraLADMethod(transformations=3, encoder_depth=2, batch_norm=True, scaling="all"),
}
POOL = draw_normal(60, 5)


def make_ragged_members(method):
    """Runs that differ in seed, rows, batch size, steps an epoch and learning rate."""
    return [
        MemberSpec(
            method, Schedule(1e-3 * (i + 1), 0.01, 4 + i, epochs=3), i, np.arange(i, 9 + 7 * i)
        )
        for i in range(5)
    ]


def train_and_score(members, **options):
    runs = Population(members, POOL, **options).train()
    return [
        (
            run.model["params"],
            run.losses,
            build_score_function(members[0].method, run.model)(POOL + 1),
        )
        for run in runs
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_run_alone_equals_it_in_a_population(name):
    members = make_ragged_members(METHODS[name])
    assert_trees_close(
        train_and_score(members[1:2])[0],
        train_and_score(members, devices=tuple(jax.devices()[:2]))[1],
        2e-5,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "memory", "chunks"), [(1, 1, 5), (2, 1, 3), (2, 0, 1), (3, 0, 1)]
)
def test_devices_and_chunks_do_not_change_results(devices, memory, chunks):
    members, options = (
        make_ragged_members(HEAD),
        {"devices": tuple(jax.devices()[:devices]), "memory": memory},
    )
    assert len(list(Population(members, POOL, **options).iterate_chunks())) == chunks
    together = train_and_score(members, devices=tuple(jax.devices()[:1]))
    assert_trees_close(train_and_score(members, **options), together, 2e-6)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "shape", "count", "size"),
    [
        (
            ExtendedNeuTraLAD(**vars(METHODS["neutral"]), exposure="hard"),
            (5,),
            900,
            800,
        ),  # The last batch leaves two devices with nothing.
        (NeuTraLADMethod(network="series", transformations=2, encoder_depth=3), (64, 2), 20, 13),
        (HEAD, (64, 4), 40, 25),
    ],
)
def test_one_fit_shared_by_devices_equals_it_on_one(method, shape, count, size):
    member = MemberSpec(method, Schedule(1e-4, 0.01, size, epochs=3), 0, np.arange(count))
    shared, alone = (
        Population([member], draw_normal(count, *shape), devices=tuple(jax.devices()[:n]))
        for n in (3, 1)
    )
    assert (shared.shard_count, alone.shard_count) == (3, 1)
    (shared,), (alone,) = shared.train(), alone.train()
    assert_trees_close((shared.model, shared.losses), (alone.model, alone.losses), 2e-5)


@pytest.mark.slow
def test_a_shared_batch_gives_the_gradient_of_the_whole():
    """Adam hardly depends on the scale of a gradient, so its first moment is compared."""
    member = MemberSpec(METHODS["neutral"], Schedule(1e-3, 0.0, 800, epochs=1), 0, np.arange(770))
    moments = []
    for count in (3, 1):
        population = Population([member], draw_normal(770, 5), devices=tuple(jax.devices()[:count]))
        (chunk := next(population.iterate_chunks())).advance()
        first = optax.tree.get(chunk.state.optimizer_state, "mu")
        moments.append(jax.tree.map(lambda x: np.asarray(x)[0], first))
    assert max(np.abs(x).max() for x in jax.tree.leaves(moments[1])) > 1e-3
    assert_trees_close(*moments, 1e-6)


def test_a_diverging_run_is_reported_and_spoils_no_other():
    pool, members = POOL.copy(), make_ragged_members(HEAD)
    pool[0] = np.nan  # Only the first run draws it.
    runs = list(Population(members, pool, devices=tuple(jax.devices()[:1])).train())
    assert [run.status for run in runs] == ["diverged", "ok", "ok", "ok", "ok"]
    assert len(runs[0].losses) == 1
    expected = train_and_score(members, devices=tuple(jax.devices()[:1]))
    assert_trees_close([run.model["params"] for run in runs[1:]], [e[0] for e in expected[1:]], 0)


def test_updates_are_adam_with_coupled_decay_and_a_halving_rate():
    method, x = HEAD.replace(smart=True), POOL[:6]  # One batch, whose order does not matter.
    model = jax.device_put(fit_method(method, x, epochs=0).model)
    w, m, v = np.asarray(model["params"]["head"]["kernel"], float), 0, 0

    @jax.jit
    @jax.grad
    def gradient(kernel):
        variables = model | {"params": {"head": {"kernel": kernel}}}
        return method.loss(variables, make_batch(x), jax.random.key(0), jax.numpy.int32(0))[0]

    for t, rate in enumerate([0.01, 0.01, 0.005], 1):
        g = np.asarray(gradient(w.astype(np.float32))) + 0.1 * w
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - rate * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    trained = fit_method(method, x, epochs=3, learning_rate=0.01, weight_decay=0.1, halve_every=2)
    np.testing.assert_allclose(trained.model["params"]["head"]["kernel"], w, atol=1e-5)


@pytest.mark.slow
def test_each_run_stops_when_its_own_loss_stalls():
    method = HEAD.replace(smart=True)
    members = [
        MemberSpec(method, Schedule(r, epochs=8, patience=2), 0, np.arange(6)) for r in (1e-5, 1e-2)
    ]
    stalled, improving = Population(members, POOL, devices=tuple(jax.devices()[:1])).train()
    assert (len(stalled.losses), len(improving.losses)) == (3, 8)
    three_epochs = fit_method(method, POOL[:6], epochs=3, learning_rate=1e-5)
    assert_trees_close(stalled.model["params"], three_epochs.model["params"], 1e-7)


def test_keep_best_returns_the_epoch_with_the_lowest_loss():
    best = fit_method(HEAD, POOL[:8], epochs=12, learning_rate=0.3, batch_size=4, keep_best=True)
    epochs = int(best.losses.argmin()) + 1
    assert epochs < 12
    stopped = fit_method(HEAD, POOL[:8], epochs=epochs, learning_rate=0.3, batch_size=4)
    assert_trees_close(best.model["params"], stopped.model["params"], 1e-5)


def test_no_number_of_examples_compiles_anew_or_changes_a_score(caplog):
    score, x = (
        build_score_function(HEAD, fit_method(HEAD, POOL, epochs=1).model),
        draw_normal(60_000, 5),
    )
    expected = score(x)
    score(x[:1])  # The other of the two programs.
    with jax.log_compiles():
        for count in (1, 2, 8, 9, 255, 257, 30_001):
            np.testing.assert_allclose(score(x[-count:]), expected[-count:], rtol=1e-6)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["none", "all"])
@pytest.mark.parametrize("devices", [1, 2])
def test_the_loop_compiles_once(caplog, scaling, devices):
    method = NeuTraLADMethod(transformations=2, latent=7, scaling=scaling)
    members = [
        MemberSpec(method, Schedule(epochs=3), seed, np.arange(9)) for seed in range(devices)
    ]
    with jax.log_compiles():
        chunk = next(
            Population(members, POOL, devices=tuple(jax.devices()[:devices])).iterate_chunks()
        )
        for _ in range(3):
            chunk.advance(1)
    assert caplog.text.count("Compiling ") == 3  # With initialisation and finishing.


def test_a_segment_is_timed_without_its_compilation(monkeypatch):
    clock = [0.0]

    class SlowProgram:
        def wait_until_compiled(self):
            clock[0] += 0 if clock[0] else 50

        def __call__(self, state, runs, pool, first, stop):
            clock[0] += 0.25 * int(stop - first)
            return state

    chunk = next(
        Population([MemberSpec(HEAD, Schedule(epochs=99), 0, np.arange(8))], POOL).iterate_chunks()
    )
    chunk._advance = SlowProgram()
    monkeypatch.setattr("fsjax.engine.chunks.time.perf_counter", lambda: clock[0])
    for _ in range(3):
        chunk.advance()
    assert (chunk.epoch, chunk.seconds) == (32 + 4 + 4, 10)


@pytest.mark.integration
@pytest.mark.skipif(not backend.MAPPING_LIMIT.exists(), reason="a limit of Linux's CPUs")
def test_fits_of_many_shapes_stay_under_the_limit_on_memory_mappings(tmp_path):
    script = """if True:
        import pathlib, sys, numpy as np, fsjax
        from fsjax import backend
        def mappings(columns):
            fsjax.Detector().fit(np.random.default_rng(0).normal(size=(50, columns)))
            return backend.MAPPINGS.read_text().count("\\n")
        first, second = mappings(2), mappings(3)
        backend.MAPPING_LIMIT = pathlib.Path(sys.argv[1])
        backend.MAPPING_LIMIT.write_text(str(2 * second))
        assert max(map(mappings, range(4, 9))) < second + 2 * (second - first)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "limit"], check=True)


def test_the_cache_of_programs_loses_its_oldest_past_the_limit(tmp_path):
    (tmp_path / "autotune").mkdir()  # XLA creates such a subdirectory for a GPU.
    os.utime(tmp_path / "autotune", (0, 0))
    for age, name in ((3, "3"), (1, "1"), (4, "autotune/4"), (2, "2")):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1e9 - age,) * 2)
    files.prune_directory(tmp_path, 250)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["1", "2", "autotune"]
