import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import traverse_util
from hypothesis import given, settings
from hypothesis import strategies as st

from fsjax.kernels import convolution, cpu_convolution, pooling, winograd
from fsjax.kernels.layout import to_batch_first, to_spatial_first
from fsjax.networks import layers, weights
from fsjax.networks.backbones.registry import BACKBONES, build_network
from fsjax.networks.checkpoints import describe_backbone
from tests.helpers import assert_trees_close, draw_normal
from tests.make_references import (
    FAMILY_SHAPE,
    GENERATED,
    PUBLISHED,
    REFERENCES,
    SHAPES,
    generate_tensors,
    probe,
)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [(n, s) for n in SHAPES for s in SHAPES[n]])
def test_backbone_equals_its_pytorch_original(name, shape):
    variables = traverse_util.unflatten_dict(weights.load(name, "pretrained"), sep="/")

    def apply(variables, x):
        if name == "dinov2":
            token, hidden = BACKBONES[name]().apply(variables, x, method="encode")
            return jnp.concatenate([token[:, None], hidden[9][:, 22::23]], 1)
        return BACKBONES[name]().apply(variables, x)

    expected = np.load(REFERENCES)[f"{name}{shape}"]
    if name == "dinov2":  # The original lists a block's class token ahead of its patches.
        expected = np.delete(expected, 1, 1)
    actual = jax.jit(apply)(variables, probe(*shape))
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


def write_checkpoint(directory, name):
    config, shapes = json.loads(str(np.load(REFERENCES)[f"{name}.json"]))
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(generate_tensors(shapes), directory / "model.safetensors")
    return directory


# The published checkpoints are 1.2 GB, so they are checked on request.
@pytest.mark.parametrize("name", GENERATED + PUBLISHED * ("FSJAX_TEST_PUBLISHED" in os.environ))
def test_each_family_equals_pytorch(name, tmp_path):
    backbone = describe_backbone(write_checkpoint(tmp_path, name) if name in GENERATED else name)
    variables = traverse_util.unflatten_dict(weights.load(backbone, "pretrained"), sep="/")
    actual = jax.jit(build_network(backbone, "float32").apply)(variables, probe(*FAMILY_SHAPE))
    expected = np.load(REFERENCES)[name]
    assert np.abs(actual - expected).max() < 2e-4 * np.abs(expected).max()


@pytest.mark.parametrize("name", BACKBONES)
def test_only_kernels_are_trained_and_offsets_can_be_dropped(name):
    x = jnp.zeros((1, 32, 32, 3))
    variables = jax.eval_shape(BACKBONES[name](offsets=False).init, jax.random.key(0), x)
    paths = traverse_util.flatten_dict(variables, sep="/")
    assert all(path.endswith("kernel") for path in paths if path.startswith("params"))
    assert not any("offset" in path or "bias" in path for path in paths)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.tuples(st.integers(1, 13), st.integers(1, 13), st.sampled_from([1, 3, 4])),
    st.sampled_from([(3, 4), (8, 3), (9, 16)]),
    st.sampled_from([(3, 1), (3, 2), (5, 1), (7, 2)]),
)
def test_cpu_convolutions_and_their_gradients_equal_xlas(shape, channels, window):
    size, stride = window

    def padded(x):
        return jnp.pad(x, [(size // 2, size // 2)] * 2 + [(0, 0)] * 2)

    forms = [
        lambda x, k: to_spatial_first(
            convolution.convolve_natively(to_batch_first(x), k, stride, False)
        ),
        lambda x, k: cpu_convolution.convolve_unfolded(padded(x), k, stride),
        cpu_convolution.convolve_directly if stride == 1 else cpu_convolution.convolve_strided,
    ]
    if window == (3, 1):
        forms.append(lambda x, k: winograd.convolve(x, winograd.transform_kernel(k)))

    def results(x, k):
        return [
            (f(x, k), *jax.grad(lambda *a, f=f: (f(*a) ** 2).sum(), (0, 1))(x, k)) for f in forms
        ]

    x, kernels = draw_normal(2, *shape, channels[0]), draw_normal(2, size, size, *channels, seed=1)
    expected, *others = jax.jit(jax.vmap(results))(x, kernels)
    for other in others:
        for actual, reference in zip(other, expected, strict=True):
            np.testing.assert_allclose(actual, reference, atol=3e-5 * np.abs(reference).max())


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 9), st.integers(1, 9))
def test_pooling_and_doubling_equal_flaxs_and_numpys(height, width):
    x = jnp.abs(draw_normal(2, height, width, 3))
    pooled = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
    np.testing.assert_array_equal(pooling.max_pool_3x3(x), pooled)
    np.testing.assert_array_equal(pooling.upsample_2x(x), x.repeat(2, 1).repeat(2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_batch_norm_and_its_gradient_equal_flaxs(emulate_platform, platform):
    emulate_platform(platform)
    x, weights = 3 * draw_normal(5, 4, 6, 3) + 1, draw_normal(5, 4, 6, 3, seed=1)
    flax = nn.BatchNorm(False, momentum=0.9, use_bias=False, use_scale=False)
    initial = flax.init(jax.random.key(0), x)

    def outcome(norm, *arguments):
        def weighted(x):
            y, statistics = norm.apply(initial, x, *arguments, mutable=["batch_stats"])
            return (y * weights).sum(), (y, statistics)

        return jax.grad(weighted, has_aux=True)(jnp.asarray(x))

    assert_trees_close(outcome(layers.BatchNorm(), lambda v: v.mean(0)), outcome(flax), 1e-5)
