"""Bias-free convolution of `(batch, *spatial, channels)`, in the fastest form for the target."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsjax import backend
from fsjax.kernels import cpu_convolution, onnx_convolution, winograd
from fsjax.kernels.bilinear import Bilinear
from fsjax.kernels.layout import FeatureMap, to_batch_first, to_spatial_first

# Maps a function of the kernel to its value, which may have been computed ahead of time.
KernelCache = Callable[[Callable[..., FeatureMap]], FeatureMap]
# cuDNN uses tensor cores if the input channels of a 16-bit convolution are a multiple of this.
CHANNEL_ALIGNMENT = 4
# The fewest input and output channels in one group of a grouped convolution.
MIN_GROUP_CHANNELS = 32


def convolve(
    x: FeatureMap, size: int, stride: int, reflect: bool, derive: KernelCache
) -> FeatureMap:
    """Convolves in the type of `x`, with the padding that preserves lengths at stride 1.

    Args:
        x: Shape `(batch, *spatial, inputs)`.
        size: The side of the window.
        stride: For every spatial axis.
        reflect: Whether to pad by reflection instead of with zeros.
        derive: `derive(f)` returns `f(kernel)`, for a kernel `(*window, inputs, outputs)`.
    """
    if (target := backend.get_target()) == "cpu":
        return to_batch_first(_convolve_on_cpu(to_spatial_first(x), size, stride, reflect, derive))
    form = onnx_convolution.convolve_channels_first if target == "onnx" else convolve_natively
    return form(x, derive(jnp.asarray), stride, reflect)


def convolve_natively(
    x: FeatureMap, kernel: FeatureMap, stride: int, reflect: bool, group_count: int = 1
) -> FeatureMap:
    """Runs XLA's convolution in the channels-last layout that cuDNN and TPUs use."""
    axes = "HW"[: x.ndim - 2]
    shape = (len(x), *(math.ceil(n / stride) for n in x.shape[1:-1]), kernel.shape[-1])
    padding = [(len(kernel) // 2,) * 2] * len(axes)
    if reflect:
        x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], "reflect"), [(0, 0)] * len(axes)
    missing_count = -x.shape[-1] % CHANNEL_ALIGNMENT
    if x.dtype != jnp.float32 and missing_count and group_count == 1:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing_count)])
        kernel = jnp.pad(kernel, [(0, 0)] * len(axes) + [(0, missing_count), (0, 0)])
    convolution = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=[stride] * len(axes),
        padding=padding,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=group_count,
    )
    is_same_shape = stride == 1 and not reflect and len(kernel) % 2
    if is_same_shape and group_count == 1 and kernel.size > math.prod(shape):
        x_gradient = functools.partial(_compute_input_gradient, convolution)
        return Bilinear(convolution, x_gradient)(x, kernel, shape)
    return Bilinear(convolution)(x, kernel, shape)


def _compute_input_gradient(
    convolution: Callable[..., FeatureMap], kernel: FeatureMap, cotangent: FeatureMap
) -> FeatureMap:
    """Mirrors the feature map twice, where JAX's own rule would mirror the larger kernel."""
    spatial_axes = range(1, cotangent.ndim - 1)
    return jnp.flip(convolution(jnp.flip(cotangent, spatial_axes), kernel.mT), spatial_axes)


def convolve_copies(
    x: Float[Array, "batch height width channels"],
    kernels: Float[Array, "copies size size inputs outputs"],
) -> FeatureMap:
    """Applies each copy's kernel to that copy's own channels of `x`, at stride 1.

    Tensor cores are idle on narrow groups, so several copies share a block-diagonal kernel.
    """
    copy_count, size, _, inputs, outputs = kernels.shape
    divisors = [n for n in range(1, copy_count) if copy_count % n == 0]
    wide_enough = (n for n in divisors if n * min(inputs, outputs) >= MIN_GROUP_CHANNELS)
    block_count = next(wide_enough, copy_count)
    blocks = kernels.reshape(-1, block_count, *kernels.shape[1:]).transpose(2, 3, 1, 4, 0, 5)
    diagonal = jnp.eye(block_count, dtype=kernels.dtype)[None, None, :, None, None, :, None]
    kernel = (blocks[..., None, :] * diagonal).reshape(size, size, block_count * inputs, -1)
    return convolve_natively(x, kernel, 1, False, copy_count // block_count)


def _convolve_on_cpu(
    x: FeatureMap, size: int, stride: int, reflect: bool, derive: KernelCache
) -> FeatureMap:
    *lengths, _, channels = x.shape
    if x.ndim == 4 and x.dtype == jnp.float32 and size > 1 and not reflect and min(lengths) > 4:
        if stride == 1 and size == 3 and _should_use_winograd(x):
            return winograd.convolve(x, derive(winograd.transform_kernel))
        if stride == 1:
            return cpu_convolution.convolve_directly(x, derive(jnp.asarray))
        if stride == 2 and channels <= 16:  # With more, its extra products outweigh unfolding.
            return cpu_convolution.convolve_strided(x, derive(jnp.asarray))
    padding = [(size // 2, size // 2)] * len(lengths) + [(0, 0)] * 2
    x = jnp.pad(x, padding, "reflect" if reflect else "constant")
    return cpu_convolution.convolve_unfolded(x, derive(jnp.asarray), stride)


def _should_use_winograd(x: FeatureMap) -> bool:
    """The transforms cost more than they save on wide maps, or with few tiles per kernel."""
    height, width, batch_size, channels = x.shape
    tile_count = batch_size * math.ceil(height / 4) * math.ceil(width / 4)
    return max(height, width) <= channels // 2 and channels >= 64 and tile_count >= 32
