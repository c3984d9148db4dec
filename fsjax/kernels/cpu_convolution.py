"""Convolutions that are fast on a CPU. Feature maps are `(*spatial, batch, channels)`.

XLA hands its CPU library only NHWC convolutions without groups. Any other, such as the gradient of
one or a stack under `vmap`, is up to a hundred times slower inside a loop.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax.kernels.bilinear import Bilinear
from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.products import apply_linear

Kernel = Float[Array, "size size inputs outputs"]

# Channels below which the library is slower than unfolding, and from which it is at its best.
MIN_CHANNELS, FULL_CHANNELS = 8, 32


def slice_windows(padded: FeatureMap, size: int, stride: int) -> list[FeatureMap]:
    """Returns the values under each tap of a window that slides over the positions."""
    taps = [
        [slice(tap, length - size + tap + 1, stride) for tap in range(size)]
        for length in padded.shape[:-2]
    ]
    return [padded[tap] for tap in itertools.product(*taps)]


def convolve_unfolded(padded: FeatureMap, kernel: FeatureMap, stride: int) -> FeatureMap:
    """Convolves by one product of the kernel with each position's neighbourhood."""
    neighbourhoods = jnp.concatenate(slice_windows(padded, kernel.shape[0], stride), -1)
    return apply_linear(neighbourhoods, kernel.reshape(-1, kernel.shape[-1]))


def convolve_strided(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """Convolves at stride 2, as a convolution at stride 1 over blocks of 2x2 pixels."""
    x = jnp.pad(x, [(0, x.shape[0] % 2), (0, x.shape[1] % 2), (0, 0), (0, 0)])
    before = len(kernel) // 2 % 2
    kernel = jnp.pad(kernel, [(before, 1 - before)] * 2 + [(0, 0)] * 2)
    rows, columns, batch, _ = x.shape
    size = len(kernel) // 2
    blocks = x.reshape(rows // 2, 2, columns // 2, 2, batch, -1).transpose(0, 2, 4, 1, 3, 5)
    taps = kernel.reshape(size, 2, size, 2, -1).swapaxes(1, 2)
    return convolve_directly(
        blocks.reshape(*blocks.shape[:3], -1), taps.reshape(size, size, -1, kernel.shape[-1])
    )


def convolve_directly(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """Convolves in two dimensions at stride 1, with zero padding."""
    *positions, batch, inputs = x.shape
    size, _, _, outputs = kernel.shape
    # Several examples side by side, under a block-diagonal kernel, fill the library's vectors.
    packed_count = math.gcd(batch, 1 << (FULL_CHANNELS // (max(inputs, outputs) + 1)).bit_length())
    blocks = jnp.eye(packed_count)[None, None, :, None, :, None] * kernel[:, :, None, :, None]
    blocks = blocks.reshape(size, size, packed_count * inputs, -1)
    return _convolve_same(x.reshape(*positions, -1, packed_count * inputs), blocks).reshape(
        *positions, batch, -1
    )


def _convolve_same(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """Convolves with gradients that are plain convolutions too."""
    before, after = len(kernel) // 2, (len(kernel) - 1) // 2
    convolution = Bilinear(
        functools.partial(_convolve, before=before),
        lambda kernel, cotangent: _convolve(cotangent, kernel[::-1, ::-1].mT, after),
        functools.partial(_compute_kernel_gradient, padding=(before, after)),
    )
    return convolution(x, kernel, (*x.shape[:3], kernel.shape[3]))


def _convolve(x: FeatureMap, kernel: Kernel, before: int) -> FeatureMap:
    (height, width, batch, inputs), outputs = x.shape, kernel.shape[-1]
    margin = before, len(kernel) - 1 - before
    if inputs < MIN_CHANNELS:
        return convolve_unfolded(jnp.pad(x, [margin, margin, (0, 0), (0, 0)]), kernel, 1)
    # A row of the map is one axis, along which neighbouring pixels are `batch` entries apart.
    kernel = jnp.pad(kernel, [(0, 0)] * 3 + [(0, -outputs % MIN_CHANNELS)])
    padding = margin, (margin[0] * batch, margin[1] * batch)
    y = _call_library(x.reshape(1, height, width * batch, -1), kernel, padding, batch)
    return y.reshape(height, width, batch, -1)[..., :outputs]


def _call_library(
    x: FeatureMap, kernel: FeatureMap, padding: tuple[tuple[int, int], ...], dilation: int = 1
) -> FeatureMap:
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding=padding,
        rhs_dilation=(1, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return jax.custom_batching.sequential_vmap(convolve)(x, kernel)


def _compute_kernel_gradient(
    x: FeatureMap, cotangent: FeatureMap, padding: tuple[int, int]
) -> Kernel:
    """Convolves `x` with the cotangent, with the examples and the channels transposed."""
    outputs = cotangent.shape[-1]
    padded = jnp.pad(cotangent, [(0, 0)] * 3 + [(0, -outputs % MIN_CHANNELS)])
    taps = _call_library(x.transpose(3, 0, 1, 2), padded, (padding, padding))
    return taps[..., :outputs].transpose(1, 2, 0, 3)
