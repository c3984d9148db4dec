"""The programs that a GPU and a TPU receive, checked without one."""

import re

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from fsjax.calibration import conformal
from fsjax.engine import loop
from fsjax.engine.devices import Program
from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.engine.streaming import BlockLoop
from fsjax.methods.deep_svdd import DeepSVDD
from fsjax.methods.drocc import DROCC
from fsjax.methods.fewsome_extensions import ExtendedFewSOME
from fsjax.methods.memory import DefectMemory, Memory, PatchMemory
from fsjax.methods.neutral import NeuTraLADMethod
from fsjax.pipeline.apply import Params, apply_unexplained
from fsjax.pipeline.extractor import Extractor
from tests.helpers import make_batch

# The platform, the compute capability, the lowering target, and the type that "auto" selects.
H100, T4, TPU = (
    ("gpu", 9.0, "cuda", "f16"),
    ("gpu", 7.5, "cuda", "f16"),
    ("tpu", 0.0, "tpu", "bf16"),
)
VGG = ExtendedFewSOME(weights="kaiming", embedding_size=16)


@pytest.fixture(params=[H100, T4, TPU], ids=["H100", "T4", "TPU"])
def device(request, emulate_platform, monkeypatch):
    emulate_platform(*request.param[:2])
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda value: value == "9.0")
    return request.param


def lower(device, function, *arguments):
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(lambda *arguments: function(*arguments)).trace(*arguments)
    return traced.lower(lowering_platforms=(device[2],)).as_text()


def get_feature_type(device):
    """bfloat16 moves the AUC of frozen features and the patch search by more than 0.1."""
    return "f32" if device == TPU else "f16"


def find_operations(text, name):
    """Returns each operation's line, and the element types of its two operands and its result."""
    lines = [line for line in text.splitlines() if f"stablehlo.{name}" in line]
    return [(line, tuple(re.findall(r"x(b?f\d\d)>", line)[-3:])) for line in lines]


def build_abstract_params(method, x):
    def fit():
        return method.finish(method.init(jax.random.key(0), make_batch(x), {}), make_batch(x))

    return Params(method.to_arrays(), jax.eval_shape(fit))


def test_the_photo_backbones_use_16_bits_channels_last_and_one_scanned_block(device):
    features, x = Extractor("resnet18+dinov2", 280), jax.ShapeDtypeStruct((4, 448, 448, 3), "u1")
    variables = jax.eval_shape(features.network.init, jax.random.key(0), x)
    text, half = lower(device, features.extract, variables, x), get_feature_type(device)
    convolutions = find_operations(text, "convolution")
    assert len(convolutions) == 15
    for line, types in convolutions:
        assert "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line and types == (half,) * 3
    assert "pad = [[3, 3], [3, 3]]" in convolutions[0][0] and "stablehlo.reduce_window" in text
    linear = [types for line, types in find_operations(text, "dot_general") if "x401x" in line]
    assert len(linear) == (8 if device == TPU else 6)  # A T4's attention is padded to 408 tokens.
    assert {types[:2] for types in linear} == {(half, half)}
    assert ("__cudnn$fmhaSoftmax" in text) == (device == H100)
    assert "algorithm = " not in text  # A T4 refuses the bfloat16 one.
    assert {types[-1] for _, types in find_operations(text, "rsqrt")} == {"f32"}


@pytest.mark.parametrize(
    ("method", "token_count", "product_count"),
    [
        (DefectMemory.from_mapping({"rows": 5, "columns": 5, "coarse_columns": 4}), 1 + 16 + 25, 2),
        (PatchMemory(), 26, 1),
    ],
)
def test_the_patch_search_is_one_product_for_the_batch(device, method, token_count, product_count):
    params = build_abstract_params(method, np.zeros((100, token_count, 384), "f2"))
    x = jax.ShapeDtypeStruct((7, token_count, 384), "f2")
    text = lower(device, method.explain, params.variables, x)
    operand = get_feature_type(device)
    products = find_operations(text, "dot_general")
    searches = [one for one in products if re.search(r"-> tensor<(112|175)x\d{4}x", one[0])]
    assert [types for _, types in searches] == [(operand, operand, "f32")] * product_count
    assert any("-> tensor<175x3072xf32>" in line for line, _ in searches)
    assert "stablehlo.while" not in text


def test_a_table_search_proposes_on_tensor_cores_and_factorises(device):
    params = build_abstract_params(
        Memory.from_mapping({"neighbours": 16}), np.zeros((4096, 30), "f")
    )
    text = lower(device, apply_unexplained, params, np.zeros((64, 30), "f"))
    (search, _), *exact = find_operations(text, "dot_general")
    assert ("4096x90xf32" in search and "[HIGH, HIGH]" in search) == (device == H100)
    assert all("HIGHEST" in line for line, _ in exact)
    assert "tensor<64x256x30xf32>" in text  # The differences from the candidates.
    assert re.search("cholesky|potrf", text) and "stablehlo.while" not in text


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_only_fewsomes_network_is_rounded(device, dtype):
    x, operand = np.zeros((8, 8, 8, 1), "f"), device[3] if dtype == "auto" else "f32"
    params = build_abstract_params(VGG.replace(dtype=dtype, scorer="ridge"), x)
    text = lower(device, apply_unexplained, params, x)
    head, *distances = find_operations(text, "dot_general")
    network = [head, *find_operations(text, "convolution")]
    assert {types for _, types in network} == {(operand,) * 3}
    assert {types for _, types in distances} == {("f32",) * 3}
    assert all("HIGHEST" in line for line, _ in distances + network * (dtype == "float32"))


def test_fewsome_trains_resnet_in_float32_unless_asked(device):
    method = ExtendedFewSOME(backbone="resnet18")
    assert method.build_network().backbone.dtype == "float32"
    assert method.replace(dtype="float16").build_network().backbone.dtype == "float16"


@pytest.mark.parametrize(
    ("changes", "shape", "is_16_bit"),
    [
        ({"network": "image"}, (8, 8, 1), True),
        ({"network": "features", "scaling": "unit"}, (8,), False),
        ({"network": "series", "encoder_depth": 3}, (8, 2), False),
        ({"network": "table"}, (8,), False),
    ],
)
def test_neutral_networks_use_tensor_cores_unless_float32_is_asked(
    device, changes, shape, is_16_bit
):
    method, x = NeuTraLADMethod(transformations=2, **changes), np.zeros((4, *shape), "f")
    variables = build_abstract_params(method, x).variables

    def find_products(dtype):
        text = lower(device, lambda *a: method.replace(dtype=dtype).embed_views(*a), variables, x)
        return find_operations(text, "dot_general") + find_operations(text, "convolution")

    rounded, exact = find_products("auto"), find_products("float32")
    assert (device[3] in {types[0] for _, types in rounded}) == is_16_bit
    assert not any("HIGHEST" in line for line, _ in rounded)
    assert exact and all("HIGHEST" in line for line, _ in exact)


@pytest.mark.integration
@pytest.mark.parametrize("platform", [H100, TPU], ids=["GPU", "TPU"])
@pytest.mark.parametrize(
    ("method", "shape"),
    [
        (VGG.replace(smart=True), (28, 28, 1)),
        (NeuTraLADMethod(network="series", encoder_depth=3), (12, 2)),
        (NeuTraLADMethod(network="image", transformations=2), (16, 16, 1)),
        (DeepSVDD(size="small"), (16, 16, 1)),
        (DROCC(size="small"), (16, 16, 1)),
    ],
)
def test_training_and_scoring_lower_for_two_devices(emulate_platform, platform, method, shape):
    emulate_platform(*platform[:2])
    schedule, pool = Schedule(**method.SCHEDULE), np.zeros((9, *shape), np.float32)
    runs = Population([MemberSpec(method, schedule, s, np.arange(9)) for s in range(4)], pool).runs
    states = jax.eval_shape(loop.initialize, runs, pool, {})
    model = jax.eval_shape(
        lambda *a: jax.tree.map(lambda x: x[0], loop.finish(*a)["model"]), states, runs, pool
    )

    def lower_program(function, sharded, replicated, donated=()):
        program = Program(function, tuple(jax.devices()[:2]), len(sharded), donated)
        traced = jax.jit(program.compiled, donate_argnums=donated).trace(*sharded, (replicated,))
        return traced.lower(lowering_platforms=(platform[2],)).as_text()

    def split(tree):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, 2, *x.shape[1:]), x.dtype), tree)

    block, counts = np.zeros((2, 1, 4, *shape), np.float32), np.ones(2, np.int32)
    params = Params(method.to_arrays(), model, curve=conformal.build_curve(np.arange(9.0)))
    scoring = lower_program(BlockLoop(apply_unexplained), ((block,), counts, {}), (params,))
    training = lower_program(loop.advance, (split(states), split(runs)), (pool, 0, 1), (0,))
    assert "jax.buffer_donor" in training or "tf.aliasing_output" in training
    for line, _ in find_operations(scoring, "convolution"):
        assert re.search(r"\[b, 0, (1, )?f\]x", line)
    for text in (scoring, training):
        assert "stablehlo.convolution" in text
        assert not any(word in text for word in ("callback", "outfeed", "stablehlo.send", "<36x"))


def test_a_frame_too_large_for_one_product_is_searched_in_parts(emulate_platform):
    emulate_platform("gpu")
    method = DefectMemory.from_mapping(
        {"rows": 256, "columns": 256, "coarse_columns": 4, "fine_capacity": 65536}
    )
    params = build_abstract_params(method, np.zeros((2, 17 + 256**2, 8), "f2"))
    x = jax.ShapeDtypeStruct((1, 17 + 256**2, 8), "f2")
    compiled = jax.jit(method.explain).lower(params.variables, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5 << 30  # One product has 16 GB.
