"""Converts `apply`, with the encoding before it and the verdict after it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnx_ir
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from fsjax import backend
from fsjax.export import frames
from fsjax.modalities.image.modality import ImageModality
from fsjax.pipeline.apply import apply
from fsjax.pipeline.model import Model

OUTPUTS = ("score", "p_value", "is_anomaly", "heat")


def convert_model(
    model: Model, threshold: float, sample: np.ndarray, heat: bool
) -> onnx.ModelProto:
    """`sample` is a batch like those that it is to take. Examples are judged one after another."""
    modality, params = model.modality, jax.tree.map(jnp.asarray, model.params)
    shape = (1, *(modality.example_shape if modality.has_heatmaps else sample.shape[1:]))
    given = jax.ShapeDtypeStruct(shape, np.float32 if modality.has_heatmaps else sample.dtype)
    # Rounded down, so that comparing in float32 decides as comparing in float64 does.
    level = np.float32(threshold)
    level = np.nextafter(level, np.float32(-np.inf)) if float(level) > threshold else level

    def scored_inputs(example: Array) -> tuple[Array, ...]:
        score, p_value, grid = apply(params, example, explain=heat)
        p_value = jnp.nan * score if p_value is None else p_value
        gaps = jnp.isnan(example).any()[None]  # Only in a series, which Python would interpolate.
        score, p_value = (jnp.where(gaps, jnp.nan, x) for x in (score, p_value))
        outputs = score, p_value, gaps | (score > level), grid
        return tuple(each[0] for each in outputs if each is not None)

    encoded = jax.ShapeDtypeStruct((1, *modality.example_shape), np.float32)
    encode, judge = (
        _trace_to_primitives(modality.encode_numbers, given, True),
        _trace_to_primitives(scored_inputs, encoded, False),
    )

    names = [*OUTPUTS[:3], *(["grid"] if heat else [])]
    with jax.enable_x64(True):
        converted = jax2onnx.to_onnx(
            lambda one: judge(*encode(one[None])),
            [jax.ShapeDtypeStruct(shape[1:], given.dtype)],
            opset=frames.OPSET,
            output_names=[f"{name}_of_one" for name in names],
            return_mode="ir",
        )
    converted = onnx_ir.to_proto(DeduplicateHashedInitializersPass()(converted).model)
    graph = _map_over_examples(converted.graph, "pixels" if modality.has_heatmaps else "x", names)
    if isinstance(modality, ImageModality):
        graph = frames.wrap_with_resizing(graph, modality, heat)
    return onnx.helper.make_model(
        graph, opset_imports=converted.opset_import, ir_version=converted.ir_version
    )


def _map_over_examples(one: onnx.GraphProto, source: str, results: list[str]) -> onnx.GraphProto:
    """Returns a graph that applies `one` to any number of examples in turn."""

    def stacked(name: str, like: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        tensor = like.type.tensor_type
        shape = ["n", *(side.dim_value for side in tensor.shape.dim)]
        return onnx.helper.make_tensor_value_info(name, tensor.elem_type, shape)

    used = {name for node in one.node for name in node.input}
    for index in reversed(range(len(one.initializer))):
        if one.initializer[index].name not in used:  # A runtime would warn of each.
            del one.initializer[index]
    scan = onnx.helper.make_node("Scan", [source], results, body=one, num_scan_inputs=1)
    outputs = list(map(stacked, results, one.output))
    return onnx.helper.make_graph([scan], "fsjax", [stacked(source, one.input[0])], outputs)


def _trace_to_primitives(
    function: Callable[[Array], Any], like: Any, doubles: bool
) -> Callable[..., Any]:
    """Traces `function` first, as the converter patches much of JAX and Flax while it traces."""
    token = backend.EXPORTING.set(True)
    try:
        with (
            jax.disable_jit(),  # Unrolls loops, whose shapes the converter may get wrong.
            jax.enable_x64(doubles),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return jaxpr_as_fun(jax.make_jaxpr(function)(like))
    finally:
        backend.EXPORTING.reset(token)
