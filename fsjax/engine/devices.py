"""Compiles functions for the local devices. The only module that uses `jax.pmap`."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from fsjax import backend

AXIS = "devices"

Devices = tuple[jax.Device, ...]

_HAS_COMPILED = threading.Event()
_COMPILER = ThreadPoolExecutor(thread_name_prefix="fsjax-compiler")


def isolate(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes it run in 32 bits and outside any mesh, whatever the calling program has set."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(False), jax.set_mesh(None):
            return function(*arguments)

    return call


class Program:
    """A function compiled for some devices, with float32 products at full precision.

    Its first `sharded_count` arguments and its result have a leading axis with one entry per
    device. The other arguments are replicated.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        devices: Devices,
        sharded_count: int,
        donated: tuple[int, ...] = (),
    ) -> None:
        def call_on_device(*arguments: Any) -> Any:
            _HAS_COMPILED.set()  # This body runs once per trace.
            with jax.default_matmul_precision("highest"):  # `kernels.precision` relaxes some.
                return function(*arguments[:-1], *arguments[-1][0])

        def call_on_single_device(*arguments: Any) -> Any:
            shards = jax.tree.map(lambda x: x[0], arguments[:-1])
            return jax.tree.map(lambda x: x[None], call_on_device(*shards, arguments[-1]))

        call_on_device.__name__ = call_on_single_device.__name__ = function.__name__
        self._sharded_count = sharded_count
        self._pending: set[Future[Any]] = set()
        self._result_shapes: dict[Any, Any] = {}
        # Nested, because `pmap` assigns flat axes to leaves if there are as many of each.
        axes = (0,) * sharded_count + ((None,),)
        self._mapped = jax.vmap(call_on_device, axes, axis_name=AXIS, axis_size=len(devices))
        if len(devices) == 1:  # Dispatching `pmap` can take longer than scoring one example.
            sharding = SingleDeviceSharding(devices[0])
            self.compiled: Any = jax.jit(
                call_on_single_device,
                in_shardings=sharding,
                out_shardings=sharding,
                donate_argnums=donated,
            )
        else:
            self.compiled = jax.pmap(
                call_on_device, AXIS, in_axes=axes, devices=devices, donate_argnums=donated
            )

    @isolate
    def __call__(self, *arguments: Any) -> Any:
        backend.require_unforked_process()
        self.wait_until_compiled()
        return self.compiled(*self._group(arguments))

    def wait_until_compiled(self) -> None:
        if self._pending:  # A failed compilation is repeated by the call, which raises its error.
            self._pending = wait(self._pending).not_done

    @isolate
    def precompile(self, *arguments: Any) -> Any:
        """Starts compiling on another thread, so that independent programs compile in parallel.

        Args:
            *arguments: Arrays or `ShapeDtypeStruct`s, as in the later call.

        Returns:
            The shapes of the result, with which the next program can be precompiled.
        """
        backend.require_unforked_process()
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *((np.shape(x), getattr(x, "dtype", None)) for x in leaves)
        if (
            key not in self._result_shapes and jax.process_count() > 1
        ):  # `pmap` cannot lower shapes.
            self._result_shapes[key] = jax.eval_shape(self._mapped, *self._group(arguments))
        if key not in self._result_shapes:
            lowered = self.compiled.lower(*self._group(arguments))
            if jax.tree.leaves(lowered.out_info):
                self._pending = self._pending | {_COMPILER.submit(isolate(lowered.compile))}
            self._result_shapes[key] = lowered.out_info
        return self._result_shapes[key]

    def _group(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return *arguments[: self._sharded_count], (arguments[self._sharded_count :],)


def get_program(
    function: Callable[..., Any],
    devices: Devices,
    sharded_count: int,
    donated: tuple[int, ...] = (),
) -> Program:
    """Returns the `Program` with these arguments, for the target that kernels now select."""
    target = backend.get_target(), backend.get_compute_capability()
    return _get_cached_program(target, function, devices, sharded_count, donated)


@functools.lru_cache(maxsize=256)
def _get_cached_program(target: tuple[str, float], *arguments: Any) -> Program:
    return Program(*arguments)


def release_programs_near_limit() -> None:
    """Clears JAX's caches if they hold too many programs. It precedes a new model's compilation."""
    if _HAS_COMPILED.is_set():
        _HAS_COMPILED.clear()
        backend.clear_caches_near_mmap_limit()


@isolate
def replicate(tree: Any, devices: Devices) -> Any:
    """Puts a copy on each device."""
    return jax.device_put(tree, _get_sharding(devices, PartitionSpec()))


@isolate
def shard(tree: Any, devices: Devices) -> Any:
    """Puts one entry of the leading axis on each device. The transfer is asynchronous."""
    return jax.device_put(tree, _get_sharding(devices, PartitionSpec(AXIS)))


@functools.cache
def _get_sharding(devices: Devices, partition: PartitionSpec) -> jax.sharding.Sharding:
    if len(devices) == 1:
        return SingleDeviceSharding(devices[0])
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), partition)
