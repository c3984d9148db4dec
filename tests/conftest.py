"""The tests run on three CPU devices. `test_device.py` also uses any accelerator."""

import gc
import os

import jax
import pytest
from hypothesis import settings

from fsjax import InputError, backend
from fsjax.datasets import sources

ACCELERATOR = {"GPU": "cuda", "TPU": "tpu"}.get((backend.detect_accelerator() or [None])[0])
os.environ["JAX_PLATFORMS"] = "cpu"  # For subprocesses.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers share a GPU.
jax.config.update("jax_platforms", f"cpu,{ACCELERATOR}" if ACCELERATOR else "cpu")
# Most tests take longer to compile than to run.
if not ACCELERATOR:
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.__version_info__ < (0, 11):  # XLA ends the process on a flag that it has dropped.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_optimization_level=0"
gc.set_threshold(100_000)  # Tracing makes millions of small objects.
jax.config.update("jax_num_cpu_devices", 3)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
backend.configure()

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With HF_HUB_OFFLINE=1, a test that needs weights that are not cached is skipped."""
    report = yield
    is_offline = os.environ.get("HF_HUB_OFFLINE") == "1"
    error = call.excinfo and call.excinfo.value
    if is_offline and isinstance(error, InputError) and "are not cached" in str(error):
        report.outcome = "skipped"
        report.longrepr = item.location[0], item.location[1], "needs pretrained weights"
    return report


@pytest.fixture(scope="session")
def sample():
    return sources.load("sample")


@pytest.fixture
def emulate_platform(monkeypatch):
    """Makes kernels take the forms of "gpu" or "tpu", while programs still run on the CPU."""

    def emulate(platform, compute_capability=0.0):
        monkeypatch.setattr(backend, "get_platform", lambda: platform)
        monkeypatch.setattr(backend, "get_compute_capability", lambda: compute_capability)
        monkeypatch.setattr(backend, "get_local_devices", lambda: tuple(jax.devices()[:1]))

    return emulate


@pytest.fixture
def use_accelerator(monkeypatch, emulate_platform):
    """Switches to the real accelerator, or else to a GPU's forms on the CPU."""

    def switch(emulated_capability=7.5):
        if not ACCELERATOR:
            emulate_platform("gpu", emulated_capability)
            return
        monkeypatch.setattr(backend, "get_local_devices", lambda: tuple(jax.devices(ACCELERATOR)))

    return switch
