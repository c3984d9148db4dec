"""Runs fsjax as it would on a GPU, except that every program returns zeros instead of computing."""

import contextlib
from unittest import mock

import jax
import numpy as np

from fsjax import backend
from fsjax.engine import devices
from fsjax.kernels import attention


@contextlib.contextmanager
def simulate_gpu(compute_capability, memory_bytes, handle_program):
    """Makes fsjax select a GPU's kernels and batch sizes.

    Args:
        compute_capability: That of the card, such as 7.5 for a T4.
        memory_bytes: The memory that JAX may use on it.
        handle_program: Is called once for each program and shape of its input, with the function,
            the shapes of its arguments, and the positions of the arguments that it donates.
    """

    class SimulatedProgram(devices.Program):
        def __init__(self, function, local_devices, sharded_count, donated=()):
            super().__init__(function, local_devices, sharded_count, donated)
            self.donated = donated

        def precompile(self, *arguments):
            shapes = jax.eval_shape(lambda x: x, self._group(arguments))
            leaves, structure = jax.tree.flatten(shapes)
            key = structure, *((x.shape, x.dtype) for x in leaves)
            if key not in self._result_shapes:
                function = self.compiled.__wrapped__
                self._result_shapes[key] = jax.eval_shape(function, *shapes)
                if jax.tree.leaves(self._result_shapes[key]):
                    handle_program(function, shapes, self.donated)
            return self._result_shapes[key]

        def __call__(self, *arguments):
            shapes = self.precompile(*arguments)
            return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    one_device = backend.get_local_devices()[:1]
    with (
        mock.patch.object(devices, "Program", SimulatedProgram),
        # cuDNN's attention cannot be compiled without a device, so the plain form replaces it.
        mock.patch.object(attention, "MIN_CUDNN_CAPABILITY", np.inf),
        mock.patch.multiple(
            backend,
            get_platform=lambda: "gpu",
            get_compute_capability=lambda: compute_capability,
            get_device_memory=lambda: memory_bytes,
            get_local_devices=lambda: one_device,
        ),
    ):
        try:
            yield
        finally:
            devices._get_cached_program.cache_clear()
