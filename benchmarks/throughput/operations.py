"""The machine's rate of matrix products, and the operations that a row needs by the textbook."""

import math
import re
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from fsjax import backend
from fsjax.engine.devices import get_program
from fsjax.kernels import convolution, precision


def matmul_rate(dtype):
    """Operations a second, with every device multiplying square matrices of its own."""
    devices, side = backend.get_local_devices(), 1024 if backend.get_platform() == "cpu" else 8192

    def product(x):
        with precision.allow_tensor_cores(dtype):
            return jnp.matmul(x, x, preferred_element_type=jnp.float32)

    program = get_program(product, devices, 1)
    x = get_program(jnp.sin, devices, 1)(
        np.ones((len(devices), side, side), jnp.dtype(precision.resolve_dtype(dtype)))
    )
    times = []
    for _ in range(30):
        began = time.perf_counter()
        program(x).block_until_ready()
        times.append(time.perf_counter() - began)
    return len(devices) * 2 * side**3 / min(times)


def count_operations(jaxpr):
    """Those of its products and convolutions."""
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        shapes = [operand.aval.shape for operand in equation.invars]
        if name == "dot_general":
            inner = math.prod(shapes[0][axis] for axis in settings["dimension_numbers"][0][0])
            total += 2 * inner * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            outputs = shapes[1][settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * math.prod(shapes[1]) / outputs * equation.outvars[0].aval.size
        elif name == "bilinear":
            forward = jax.make_jaxpr(settings["function"].forward)(*settings["shapes"][:2])
            total += count_operations(forward.jaxpr)
        else:
            total += settings.get("length", 1) * sum(
                map(count_operations, jaxprs_in_params(settings))
            )
    return total


def count_example_operations(function, variables, x):
    """What a second example adds, which leaves out work on the weights; and a result's like."""
    one, two = (jax.make_jaxpr(function)(variables, np.repeat(x, n, 0)) for n in (1, 2))
    result = one.out_avals[0]
    return count_operations(two.jaxpr) - count_operations(one.jaxpr), np.zeros(
        result.shape, result.dtype
    )


def count_row_operations(row, model, x, epochs):
    """Convolutions count as direct ones, and a step of training as three passes."""
    count, *models = map(int, re.findall(r"\d+", row.replace(",", "")))
    features = model.features
    extracting = 0
    with (
        mock.patch.object(backend, "get_platform", return_value="tpu"),
        mock.patch.object(convolution, "MIN_GROUP_CHANNELS", 1),  # No block-diagonal zeros count.
    ):
        if features.name != "none":
            extracting, x = count_example_operations(features.extract, model.backbones, x)
        scoring, _ = count_example_operations(model.method.score, model.variables, x)
    if row.startswith("score"):
        return count * (extracting + scoring)
    if epochs:
        return count * math.prod(models) * 3 * epochs * scoring
    return count * (extracting * (4 if features.rotations else 1))
