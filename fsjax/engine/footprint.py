"""How much of a device's memory a function needs, from shapes alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var, jaxprs_in_params

from fsjax import backend
from fsjax.engine.devices import isolate

# The fraction of an accelerator's memory for one batch. The rest may hold a population in training.
BATCH_MEMORY_FRACTION = 0.25
# Large enough that the memory that does not grow with the batch is negligible.
PROBE_BATCH_SIZE = 256

_BYTES_PER_EXAMPLE: dict[Any, float] = {}


def limit_batch_size(
    batch_size: int, function: Callable[..., Any], params: Any, example_shape: tuple[int, ...]
) -> int:
    """Lowers `batch_size` to a power of two at which `function(params, batch)` fits the device."""
    if not (memory := backend.get_device_memory()):
        return batch_size
    leaves, structure = jax.tree.flatten(params)
    key = (backend.get_target(), function, structure, *map(np.shape, leaves), example_shape)
    if key not in _BYTES_PER_EXAMPLE:
        dtype = "f4" if example_shape else "i4"  # Scalar examples are indices.
        batch = jax.ShapeDtypeStruct((PROBE_BATCH_SIZE, *example_shape), dtype)
        jaxpr = isolate(jax.make_jaxpr(function))(params, batch).jaxpr
        _BYTES_PER_EXAMPLE[key] = _estimate_peak_bytes(jaxpr) / PROBE_BATCH_SIZE
    max_count = BATCH_MEMORY_FRACTION * memory / _BYTES_PER_EXAMPLE[key]
    return min(batch_size, 1 << max(0, int(math.log2(max_count))))


def _estimate_peak_bytes(jaxpr: Any) -> int:
    """Returns the most that its intermediate values take at once, before XLA fuses any away."""
    last_use = {
        variable: index
        for index, equation in enumerate(jaxpr.eqns)
        for variable in equation.invars
        if isinstance(variable, Var)
    } | {variable: len(jaxpr.eqns) for variable in jaxpr.outvars if isinstance(variable, Var)}
    freed_after, live, peak = [0] * (len(jaxpr.eqns) + 1), 0, 0
    for index, equation in enumerate(jaxpr.eqns):
        for variable in equation.outvars:
            size = variable.aval.size * variable.aval.dtype.itemsize
            live += size
            freed_after[last_use.get(variable, index)] += size
        peak = max(
            peak,
            live + max(map(_estimate_peak_bytes, jaxprs_in_params(equation.params)), default=0),
        )
        live -= freed_after[index]
    return peak
