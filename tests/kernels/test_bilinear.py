"""Products and convolutions with chosen gradients, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsjax.kernels import convolution, products
from fsjax.kernels.resizing import resize_images
from tests.helpers import assert_trees_close, draw_normal


def convolve_with_lax(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, NHWC)


def convolve_each_copy(x, kernels):
    parts = jnp.split(x, len(kernels), -1)
    return jnp.concatenate(list(map(convolve_with_lax, parts, kernels)), -1)


NHWC = ("NHWC", "HWIO", "NHWC")
CASES = {
    "cpu product": ("cpu", products.apply_linear, jnp.matmul, (3, 5), (5, 4)),
    "thin product": ("gpu", products.apply_linear, jnp.matmul, (3, 8), (8, 9)),
    # The kernel is larger than the feature map, so the gradient mirrors the map.
    "convolution": (
        "gpu",
        lambda x, kernel: convolution.convolve_natively(x, kernel, 1, False),
        convolve_with_lax,
        (1, 3, 4, 5),
        (3, 3, 5, 2),
    ),
    "copies": (
        "gpu",
        convolution.convolve_copies,
        convolve_each_copy,
        (2, 3, 4, 6),
        (3, 3, 3, 2, 4),
    ),
}


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("name", CASES)
def test_value_and_both_derivatives_under_vmap(emulate_platform, monkeypatch, name, in_axes):
    platform, function, reference, *shapes = CASES[name]
    emulate_platform(platform)
    monkeypatch.setattr(products, "MIN_THIN_KERNEL_SIZE", 64)
    operands = [
        draw_normal(*[2] * (axis == 0), *shape, seed=len(shape) + shape[0]) / 3
        for axis, shape in zip(in_axes, shapes, strict=True)
    ]

    def differentiate(function):
        def compute_total(*operands):
            return jnp.sin(jax.vmap(function, in_axes)(*operands)).sum()

        gradient = jax.grad(compute_total, (0, 1))
        return jax.jit(lambda *x: (compute_total(*x), jax.jvp(gradient, x, x)))(*operands)

    assert_trees_close(differentiate(function), differentiate(reference), 2e-4)


def test_a_gpu_resizes_images_as_a_cpu_does(emulate_platform):
    images = np.random.default_rng(0).integers(0, 256, (2, 9, 12, 3), np.uint8)
    expected = jax.image.resize(images.astype("f"), (2, 5, 7, 3), "cubic")
    emulate_platform("gpu")
    np.testing.assert_allclose(resize_images(jnp.asarray(images), 5, 7), expected, atol=1e-3)
