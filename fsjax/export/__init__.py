"""A fitted model as one ONNX file, which is checked against Python before it is written."""

import dataclasses
import importlib.util
import json
from pathlib import Path
from typing import IO, Any

import numpy as np

from fsjax import backend, files, methods
from fsjax.errors import InputError
from fsjax.hyperparameters import validate_field
from fsjax.pipeline.model import Model

METHODS = (
    "memory",
    "table_memory",
    "series_memory",
    "patch_memory",
    "defect_memory",
    "inspection_memory",
    "fewsome",
    "neutral",
)
PRODUCER = "fsjax"
# Relative to a typical score, or to the score itself if it is higher.
TOLERANCE, RESIZED_TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 1e-2, 2e-2


def export_model(
    model: Model, rate: float, path: str | Path, heat: bool = True, dtype: str = "float32"
) -> float:
    """Converts a model, checks the result under ONNX Runtime, and writes it.

    Args:
        model: What to export.
        rate: The false-alarm rate of its verdicts.
        path: The file to write.
        heat: Whether an image model also gives heat maps.
        dtype: "float32", or "float16" for the pretrained backbones and the patch search.

    Returns:
        The largest relative difference between the file's scores and Python's.
    """
    validate_field("dtype", dtype, str, choices=("float32", "float16"))
    if dtype == "float16" and model.features.name == "none":
        raise InputError("dtype float16 is for a Detector of images")
    samples, legend = model.modality.get_export_interface()
    if (name := methods.get_method_name(model.method)) not in METHODS:
        raise InputError(f"the method {name} cannot be exported; {', '.join(METHODS)} can")
    if "bfloat16" in (model.method.dtype, model.features.dtype):
        raise InputError('a model in bfloat16 cannot be exported: fit with dtype="auto"')
    threshold = model.get_threshold(rate)
    files.require_replaceable(
        path := Path(path).expanduser(), "an exported model", _is_exported_model
    )
    if not importlib.util.find_spec("jax2onnx"):
        raise InputError('export needs its extra: run pip install ".[export]" in a clone of fsjax')
    import onnx
    import onnxruntime

    from fsjax.export import graph

    model.ensure_heatmap_scale()
    method_dtype = "float32" if model.method.EXPLAINS_BY_GRADIENT else dtype
    method, features = (
        model.method.configure({"dtype": method_dtype}),
        model.features.replace(dtype=dtype),
    )
    exported = graph.convert_model(
        dataclasses.replace(model, method=method, features=features),
        threshold,
        samples[0],
        heat and model.modality.has_heatmaps,
    )
    exported.producer_name = PRODUCER
    legend |= {"kind": model.modality.kind, "threshold": threshold, "false_alarm_rate": rate}
    onnx.helper.set_model_props(exported, {key: json.dumps(x) for key, x in legend.items()})
    onnx.checker.check_model(content := exported.SerializeToString())
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    difference = max(_measure_difference(model, session, x, dtype) for x in samples)
    with files.write_atomically(path) as temporary:
        temporary.write_bytes(content)
    return difference


def _measure_difference(model: Model, session: Any, x: np.ndarray, dtype: str) -> float:
    modality, (actual,) = model.modality, session.run(["score"], {"x": x})
    if modality.has_heatmaps:
        expected = np.asarray(model.apply(modality.open(x)).score)
    else:
        expected = model.scorer(modality.encode_numbers(x.astype(float))).score
    typical = np.median(model.calibration_scores if len(model.calibration_scores) else expected)
    difference = float(
        np.max(abs(actual - expected) / np.maximum(abs(expected), abs(typical) + 1e-6))
    )
    resized = modality.has_heatmaps and x.shape[1:] != modality.example_shape
    # An accelerator's "auto" rounds Python's scores too.
    is_rounded = dtype == "float16" or backend.get_platform() != "cpu"
    if not difference <= max(
        TOLERANCE, RESIZED_TOLERANCE * resized, FLOAT16_TOLERANCE * is_rounded
    ):
        raise InputError(
            f"the exported scores differ from Python's by {difference:.2%}, so nothing was written"
        )
    return difference


def _is_exported_model(file: IO[bytes]) -> bool:
    """Checks the producer, which an ONNX file names in its first bytes."""
    return file.read(9)[2:] == b"\x12\x05" + PRODUCER.encode()
