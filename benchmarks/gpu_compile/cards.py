"""The GPUs that programs are compiled for."""

import dataclasses

from jax.experimental import topologies


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU, with rates that are a little below the maker's peak figures.

    Attributes:
        compute_capability: NVIDIA's version of the architecture.
        multiprocessor_count: The streaming multiprocessors.
        shared_memory_bytes: The most shared memory that one block of threads can have.
        memory_gib: The device's memory.
        bytes_per_second: The bandwidth of that memory.
        operations_per_second: The rate of matrix products, by the precision of their operands.
    """

    compute_capability: float
    multiprocessor_count: int
    shared_memory_bytes: int
    memory_gib: int
    bytes_per_second: float
    operations_per_second: dict[str, float]

    @property
    def usable_bytes(self):
        """JAX reserves three quarters of the memory by default."""
        return (self.memory_gib << 30) * 3 // 4

    def create_device(self):
        """Returns a device that XLA's CUDA plug-in can compile for, but not run on."""
        major, minor = divmod(round(10 * self.compute_capability), 10)
        fields = {
            "core_count": self.multiprocessor_count,
            "device_memory_size": self.memory_gib << 30,
            "memory_bandwidth": int(self.bytes_per_second),
            "shared_memory_per_block_optin": self.shared_memory_bytes,
            "shared_memory_per_core": self.shared_memory_bytes,
            "cuda_compute_capability": f"{{major: {major} minor: {minor}}}",
            **COMMON_FIELDS,
        }
        device_info = " ".join(f"{name}: {value}" for name, value in fields.items())
        target = (
            f'platform_name: "CUDA" gpu_device_info: {{{device_info}}} '
            "dnn_version_info: {major: 9 minor: 10}"
        )
        topology = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
        return topology.devices[0]


# The other fields of XLA's `GpuDeviceInfoProto`, which hardly affect the kernels that it emits.
COMMON_FIELDS = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.7,
    "fpus_per_core": 128,
    "l2_cache_size": 50_000_000,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
CARDS = {
    "H100": Card(9.0, 132, 227 << 10, 80, 3e12, {"half": 800e12, "tf32": 400e12, "exact": 55e12}),
    "T4": Card(7.5, 40, 64 << 10, 15, 0.28e12, {"half": 45e12, "tf32": 6e12, "exact": 6e12}),
}
