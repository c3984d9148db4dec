"""Configures JAX, and describes the devices and the cluster that it runs on."""

import atexit
import contextlib
import contextvars
import functools
import gc
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import jax

from fsjax.files import get_cache_directory, prune_directory
from fsjax.threads import count_cores

# Each device holds its own copy of a model, so more would cost memory for little speed.
MAX_CPU_DEVICES = 8
# The limit on compiled programs on disk. JAX's own limit reads the directory at every write.
MAX_CACHE_BYTES = 1 << 29
MIN_COMPILE_TIME, JAX_MIN_COMPILE_SECONDS = "jax_persistent_cache_min_compile_time_secs", 1.0
# Google's PCI vendor, and the devices of its TPUs from v3 on.
GOOGLE_PCI_VENDOR, TPU_PCI_DEVICES = (
    "0x1ae0",
    ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"),
)
PCI = Path("/sys/bus/pci/devices")
MAPPINGS, MAPPING_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# JAX's own five minutes would have the first host to finish end all the others.
SHUTDOWN_TIMEOUT_SECONDS = 30 * 24 * 3600
# True while a function is traced for another runtime, which has fast forms of its own.
EXPORTING = contextvars.ContextVar("exporting", default=False)


@functools.cache
def configure() -> None:
    """Sets JAX up on first use, leaving alone whatever the user has set."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
        if jax.config.values[MIN_COMPILE_TIME] == JAX_MIN_COMPILE_SECONDS:
            jax.config.update(MIN_COMPILE_TIME, 0.05)
        atexit.register(prune_directory, get_cache_directory() / "xla", MAX_CACHE_BYTES)
    flags = os.environ.get("XLA_FLAGS", "")
    if "prefer_vector_width" not in flags:  # XLA leaves half of AVX-512 idle unless asked.
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()
    if "device_count" not in flags and jax.config.values["jax_num_cpu_devices"] < 1:
        # A device a core beats one device that splits every small product across the cores.
        with contextlib.suppress(RuntimeError):  # Too late once JAX has run something.
            jax.config.update("jax_num_cpu_devices", min(count_cores(), MAX_CPU_DEVICES))


def prefer_fast_compilation() -> None:
    """Halves a CPU's compilation time, if it precedes JAX's first computation.

    It suits image networks, whose time goes to library products. Tables score a third more slowly.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if "optimization_level" not in flags and not detect_accelerator():
        flags += " --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
        flags += " --xla_backend_extra_options="
        flags += "xla_cpu_disable_slp_vectorizer,xla_cpu_disable_loop_unrolling"
        flags += f" --xla_cpu_parallel_codegen_split_count={count_cores()}"
        if jax.__version_info__ < (0, 11):  # XLA ends the process on a flag that it has dropped.
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ["XLA_FLAGS"] = flags.strip()


def clear_caches_near_mmap_limit() -> None:
    """A program compiled for a CPU takes hundreds of memory mappings, and JAX keeps them all. At
    Linux's limit, which a hundred fits of different shapes reach, XLA ends the process."""
    if not MAPPING_LIMIT.exists():
        return
    if 2 * MAPPINGS.read_bytes().count(b"\n") > int(MAPPING_LIMIT.read_text()):
        jax.clear_caches()
        gc.collect()


def join_cluster(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Initialises JAX's distributed runtime. An argument that is None comes from the cluster."""
    configure()
    # Under Slurm or MPI, JAX gives a process one GPU, even if it has the host to itself.
    tasks, nodes = map(os.environ.get, ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES"))
    is_only_task = (tasks and tasks == nodes) or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    # The preemption service captures SIGTERM for the program to poll. A restart resumes instead.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        local_device_ids=[] if is_only_task else None,  # An empty list restricts nothing.
        shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS,
    )


@functools.cache
def get_local_devices() -> tuple[jax.Device, ...]:
    configure()
    devices = tuple(jax.local_devices())
    selected = (jax.config.values["jax_platforms"] or "").startswith("cpu")
    if devices[0].platform == "cpu" and not selected and (accelerator := detect_accelerator()):
        name, extra = accelerator
        warnings.warn(
            f"THE {name} IS NOT BEING USED: JAX has no working plug-in for it, so fsjax runs on "
            f'the CPU. Run pip install ".[{extra}]" and restart Python, or set JAX_PLATFORMS=cpu.',
            stacklevel=2,
        )
    return devices


def require_unforked_process() -> None:
    """Raises an error in a process that was forked after JAX started, where JAX would deadlock."""
    if _get_first_process_id() != os.getpid():
        raise RuntimeError(
            "fsjax cannot compute in a process that was forked after its parent used JAX: start "
            'workers with multiprocessing.get_context("spawn")'
        )


@functools.cache
def _get_first_process_id() -> int:
    return os.getpid()


def detect_accelerator() -> tuple[str, str] | None:
    """Returns the machine's accelerator, even if JAX cannot use it, and the extra for it."""
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False)
        if listed.stdout.startswith(b"GPU"):
            return "GPU", "cuda"
    for vendor in PCI.glob("*/vendor"):
        if (
            GOOGLE_PCI_VENDOR in vendor.read_text()
            and vendor.with_name("device").read_text().strip() in TPU_PCI_DEVICES
        ):
            return "TPU", "tpu"
    return None


def describe_devices() -> str:
    devices, hosts = get_local_devices(), jax.process_count()
    where = f" on host {jax.process_index() + 1} of {hosts}" if hosts > 1 else ""
    return f"{len(devices)} x {devices[0].device_kind}{where}"


def get_platform() -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    return get_local_devices()[0].platform


def get_target() -> str:
    """Returns what a program is being traced for: the platform, or "onnx" during an export."""
    return "onnx" if EXPORTING.get() else get_platform()


def has_accelerator_target() -> bool:
    return get_target() in ("gpu", "tpu")


def get_compute_capability() -> float:
    """Returns that of an NVIDIA GPU (7.5 for a T4, 9.0 for an H100), or 0 for any other device."""
    device = get_local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def get_device_memory() -> int | None:
    """Returns the bytes that JAX may use on an accelerator."""
    stats = get_local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else None
