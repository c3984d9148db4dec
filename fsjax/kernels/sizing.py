"""Batch sizes and memory budgets for the platform."""

import math

from fsjax import backend

# Bytes that the runs training together may take on a CPU, which is fastest within its cache.
CPU_TRAINING_BYTES = 16 << 20
# Bytes of examples that a CPU holds. It streams as fast, and does not repeat frozen features.
CPU_RESIDENT_BYTES, CPU_FEATURE_BYTES = 1 << 25, 1 << 28
# Bytes of one intermediate array on an accelerator, above which an operation is split.
MAX_INTERMEDIATE_BYTES = 1 << 31
# With this many bytes of activations, a step's kernels take much longer than their launches.
MIN_FILLING_BYTES = 1 << 28
# One call on a CPU loops over at most this many batches, and about this many values, per device.
CPU_BLOCK_BATCHES, CPU_BLOCK_VALUES = 32, 1 << 20


def get_training_budget() -> int:
    """Returns the bytes that the runs training together on one device may take."""
    return memory // 2 if (memory := backend.get_device_memory()) else CPU_TRAINING_BYTES


def fills_device(activation_bytes: int) -> bool:
    """Returns whether a training step with this many activations keeps an accelerator busy."""
    return backend.get_platform() != "cpu" and activation_bytes >= MIN_FILLING_BYTES


def get_resident_budget(has_features: bool, stream: str = "auto") -> int | float:
    """Returns the bytes of a training or test set that may stay on one device.

    Args:
        has_features: Whether the examples have passed a frozen network.
        stream: "always", "never", or "auto" to decide by the device.
    """
    if stream != "auto":
        return 0 if stream == "always" else math.inf
    if memory := backend.get_device_memory():
        return memory // 8
    return CPU_FEATURE_BYTES if has_features else CPU_RESIDENT_BYTES


def get_batch_sizes(position_count: int) -> tuple[int, int]:
    """Returns the scoring batch sizes for a short input and for a long one.

    A CPU's large batch keeps its activations in cache. An accelerator's fills the device.

    Args:
        position_count: The pixels or time steps that the network processes in one example.
    """
    batch_size = 1 << max(0, int(math.log2(256 / math.sqrt(position_count))))
    if backend.get_platform() == "cpu":
        return max(1, batch_size // 64), batch_size
    return 2 * batch_size, 64 * batch_size


def get_block_batch_count(values_per_batch: int) -> int:
    """Returns how many batches one call loops over, which amortises the dispatch of small ones."""
    if backend.get_platform() != "cpu":
        return 1
    return min(max(CPU_BLOCK_VALUES // values_per_batch, 1), CPU_BLOCK_BATCHES)


def get_max_small_batch_count() -> int:
    """Returns how many small batches cost less than one large batch that is mostly padding."""
    return 1 if backend.get_platform() == "cpu" else 8


def get_min_examples_per_device(position_count: int) -> int:
    """Returns the shard of a training batch that repays a device's exchange of gradients."""
    return math.ceil((256 if backend.get_platform() == "cpu" else 16384) / position_count)
