"""An accelerator's results against the CPU's in float32. Without one, its forms run on the CPU.

These tests need no network and no TFDS.
"""

import dataclasses
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks.throughput import random_weights
from fsjax import Detector, backend, experiment
from fsjax.engine.devices import get_program
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.kernels import attention, precision, sizing
from fsjax.methods.deep_svdd import DeepSVDD
from fsjax.methods.fewsome import FewSOMEMethod
from fsjax.methods.neutral import NeuTraLADMethod
from fsjax.neighbors import search
from fsjax.pipeline import model
from fsjax.pipeline.apply import Params, apply_unexplained
from tests.helpers import build_score_function, draw_normal, load_config, make_batch, make_rows

VGG = FewSOMEMethod(weights="kaiming", embedding_size=16)
AUTOMATIC = {"jax_platforms": types.SimpleNamespace(value=None)}
IMAGES = 128 + 40 * draw_normal(8, 8, 8, 1)


def run_on_device(function, *arguments):
    outputs = get_program(function, backend.get_local_devices()[:1], 0)(*arguments)
    return jax.tree.map(lambda x: np.asarray(x)[0], outputs)


@pytest.fixture
def small_batches(monkeypatch):
    """A CPU takes too long over the padding of an accelerator's batches."""
    monkeypatch.setattr(sizing, "get_batch_sizes", lambda position_count: (2, 4))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "x", "tolerance"),
    [
        (VGG, IMAGES, 2e-2),
        (
            NeuTraLADMethod(network="series", transformations=2, encoder_depth=3),
            draw_normal(8, 9, 2),
            1e-3,
        ),
        (NeuTraLADMethod(network="image", transformations=2), IMAGES, 2e-2),
        (DeepSVDD(size="small", warm_up=1), IMAGES, 2e-3),
    ],
    ids=["fewsome", "series", "image", "autoencoder"],
)
def test_a_population_trains_and_scores_as_on_the_cpu(
    use_accelerator, small_batches, method, x, tolerance
):
    schedule = Schedule(1e-6, 0, 4, epochs=1)
    members = [MemberSpec(method, schedule, seed, np.arange(6)) for seed in (0, 1)]

    def train_and_score():
        runs = Population(members, x).train()
        return [np.r_[run.losses, build_score_function(method, run.model)(x[6:7])] for run in runs]

    expected = train_and_score()
    use_accelerator()
    np.testing.assert_allclose(train_and_score(), expected, rtol=tolerance)


@pytest.mark.slow
def test_float16_gradients_equal_float32s_even_when_they_would_underflow():
    x, kernels = jnp.asarray(draw_normal(4, 32)), jnp.asarray(draw_normal(2, 32, 32, seed=1) / 6)

    def compute_loss(kernels, dtype):
        def apply_network(kernels):
            hidden = jnp.tanh(x.astype(dtype) @ kernels[0].astype(dtype))
            return (hidden @ kernels[1].astype(dtype)).astype(jnp.float32)

        return 1e-9 * (precision.apply_network(apply_network, dtype, dtype, kernels) ** 2).sum()

    actual, expected = (jax.grad(compute_loss)(kernels, d) for d in ("float16", "float32"))
    np.testing.assert_allclose(actual, expected, atol=5e-3 * np.abs(expected).max())


@pytest.mark.slow
def test_table_scores_are_exact_and_verdicts_the_same(use_accelerator):
    expected = Detector().fit(make_rows(1500, 0)).inspect(make_rows(3000, 1))
    use_accelerator(emulated_capability=9.0)
    actual = Detector().fit(make_rows(1500, 0)).inspect(make_rows(3000, 1))
    np.testing.assert_allclose(actual["score"], expected["score"], rtol=1e-3, atol=1e-4)
    assert (actual["is_anomaly"] != expected["is_anomaly"]).mean() < 1e-3
    assert actual["is_anomaly"].any()


@pytest.mark.parametrize(("reference_count", "dim"), [(9000, 2), (2000, 40), (100, 3)])
def test_the_two_pass_search_finds_the_true_neighbors(use_accelerator, reference_count, dim):
    use_accelerator(emulated_capability=9.0)
    references, queries = draw_normal(reference_count, dim), draw_normal(200, dim, seed=1)
    mask = np.random.default_rng(0).random((reference_count, 200)) < 0.9

    def find_neighbors(queries, references, mask):
        similarities = search.compute_similarities(queries, references, mask)
        return search.find_neighbors(queries, references, similarities, 16)[0]

    expected = np.argsort(np.where(mask.T, cdist(queries, references), np.inf))[:, :16]
    assert (run_on_device(find_neighbors, queries, references, mask) == expected).mean() > 0.998


@pytest.mark.integration
@pytest.mark.parametrize("task", ["defects", "objects"])
def test_photos_score_as_in_float32_on_the_cpu(use_accelerator, small_batches, tmp_path, task):
    random_weights.write_random_weights(tmp_path)
    x = np.random.default_rng(0).integers(0, 256, (7, 8, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    options = {"task": task, "turns": False, "effort": "fast", "resolution": 64}

    def fit_and_score():
        detector = Detector(weights=tmp_path, **options).fit(x[:4])
        outputs = detector.model_.apply(detector.model_.modality.open(x[4:]), explain=True)
        return np.r_[detector.held_out_scores_, outputs.score], outputs.explanation

    expected_scores, expected_maps = fit_and_score()
    use_accelerator()
    scores, maps = fit_and_score()
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-2)
    np.testing.assert_allclose(maps, expected_maps, atol=0.05 * expected_maps.max())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_attention_follows_its_equation(use_accelerator, dtype, tolerance):
    query, key, value = draw_normal(3, 2, 7, 3, 64)
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", query[:, :2], key) / 8)
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), value)
    operands = [x.astype(dtype) for x in (query[:, :2], key, value)]
    for switch in (lambda: None, use_accelerator):
        switch()
        actual = run_on_device(attention.compute_attention, *operands)
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@dataclasses.dataclass
class Counts:
    compilations: int = 0
    downloads: int = 0
    uploads: int = 0


@pytest.mark.integration
def test_compilations_and_transfers_do_not_grow_with_the_number_of_models(
    use_accelerator, monkeypatch, tmp_path, caplog, capfd
):
    use_accelerator()
    monkeypatch.setattr(sizing, "get_training_budget", lambda: 1 << 30)
    device_get, results = jax.device_get, []

    def count_download(tree):
        results[-1].downloads += sum(isinstance(x, jax.Array) for x in jax.tree.leaves(tree))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", count_download)
    for seed_count in (2, 3, 12):  # The first run also compiles what all sizes share.
        changes = {"model__backbone": "none", "model__embedding_size": 8, "train__patience": 0}
        config = load_config("fewsome_sample", seeds=tuple(range(seed_count)), **changes)
        results.append(counts := Counts())
        caplog.clear()
        with jax.log_compiles(), jax.transfer_guard_host_to_device("log_explicit"):
            table = experiment.train(config, tmp_path / str(seed_count))
        counts.compilations = caplog.text.count("Compiling ")
        counts.uploads = capfd.readouterr().err.count("host-to-device transfer")
        assert len(table) == 10 * seed_count and np.mean([row["auc"] for row in table]) > 0.6
    assert results[1] == results[2] and min(dataclasses.astuple(results[1])) > 0
    assert results[1].compilations == 4  # Initialisation, training, finishing, and testing.


def test_a_batch_shrinks_until_xla_finds_that_it_fits(emulate_platform, monkeypatch):
    emulate_platform("gpu")
    method, x = VGG.replace(dtype="float32"), np.zeros((3, 32, 32, 3), "f")
    variables = jax.eval_shape(
        lambda: method.finish(method.init(jax.random.key(0), make_batch(x), {}), make_batch(x))
    )
    params, batch_sizes = Params(method.to_arrays(), variables), []
    for memory in (80 << 30, 1 << 30):
        monkeypatch.setattr(backend, "get_device_memory", lambda memory=memory: memory)
        batch_sizes.append(model.build_scorer(params).get_layouts((32, 32, 3))[-1].batch_size)
    batch = jax.ShapeDtypeStruct((batch_sizes[1], 32, 32, 3), "f")
    needed = jax.jit(apply_unexplained).lower(params, batch).compile().memory_analysis()
    assert batch_sizes[1] < batch_sizes[0] and 1 << 24 < needed.temp_size_in_bytes < 1 << 29


def test_a_users_cache_threshold_is_kept():
    script = (
        "import jax; from fsjax import backend; backend.configure();"
        "assert jax.config.jax_persistent_cache_min_compile_time_secs == 7"
    )
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "7"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="It imitates Linux's files.")
@pytest.mark.parametrize("name", ["GPU", "TPU"])
def test_an_accelerator_that_goes_unused_is_named_loudly(tmp_path, monkeypatch, name):
    if name == "GPU":
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0: Tesla T4\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    for slot, device in (("network", "0x0042"), ("tpu", "0x0063")):
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text("0x1ae0\n")
        (tmp_path / slot / "device").write_text(f"{device}\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(backend, "PCI", tmp_path)
    monkeypatch.setattr(jax.config, "_value_holders", jax.config._value_holders | AUTOMATIC)
    with pytest.warns(UserWarning, match=f"THE {name} IS NOT BEING USED"):
        backend.get_local_devices.__wrapped__()


@pytest.mark.parametrize(("tasks", "visible"), [("2", "all"), ("8", "3")])
def test_under_slurm_a_task_that_has_a_host_sees_all_its_gpus(monkeypatch, tasks, visible):
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "localhost", "NTASKS": tasks, "STEP_NUM_NODES": "2"}
    for name, value in (slurm | {"PROCID": "1", "LOCALID": "3"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    set_, waits = {}, []

    def client(*address, **options):
        raise InterruptedError

    def initialize(*arguments, shutdown_timeout_seconds, **options):
        waits.append(shutdown_timeout_seconds)
        jax._src.distributed.State().initialize(*arguments, **options)

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax._src.distributed.config, "update", set_.__setitem__)
    monkeypatch.setattr(jax._src.distributed._jax, "get_distributed_runtime_client", client)
    with pytest.raises(InterruptedError):  # Where JAX would connect.
        backend.join_cluster(None, None, None)
    assert not jax.config.values["jax_enable_preemption_service"]  # It would capture SIGTERM.
    assert set_.get("jax_cuda_visible_devices", "all") == visible and waits[0] > 7 * 24 * 3600
