"""Layers that several networks share. Feature maps are `(batch, *spatial, channels)`."""

from collections.abc import Callable
from typing import Final

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Real

from fsjax.errors import InputError
from fsjax.kernels.convolution import convolve, convolve_copies
from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.normalization import BatchMean, normalize_batch
from fsjax.kernels.preparation import derive_once
from fsjax.kernels.products import apply_linear, is_thin_product

IMAGENET_MEAN: Final = (0.485, 0.456, 0.406)
IMAGENET_STD: Final = (0.229, 0.224, 0.225)

# PyTorch's default, uniform in +-1/sqrt(fan-in).
uniform_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
kaiming_init = nn.initializers.kaiming_uniform()
BATCH_NORM_MOMENTUM: Final = 0.9

Images = Real[Array, "batch height width channels"]


class Linear(nn.Module):
    """A bias-free linear layer that computes in the type of its input."""

    features: int

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*batch inputs"],
        next_kernel: Float[Array, "features outputs"] | None = None,
    ) -> Float[Array, "*batch outputs"]:
        """`next_kernel` is that of a linear layer that follows, to be folded into this one."""
        kernel = self.param("kernel", uniform_init, (x.shape[-1], self.features))
        if next_kernel is not None:
            kernel = derive_once(self, "folded", lambda: (kernel @ next_kernel).astype(x.dtype))
        elif kernel.dtype != x.dtype and not is_thin_product(x, kernel):
            kernel = derive_once(self, "cast", lambda: kernel.astype(x.dtype))
        return apply_linear(x, kernel)


class Conv(nn.Module):
    """A bias-free convolution in the type of its input. Stride 1 preserves the lengths.

    With a `copy_count`, that many copies of the layer, with stacked kernels, each take their own
    consecutive channels of an image.
    """

    features: int
    size: int = 3
    stride: int = 1
    reflect: bool = False
    kernel_init: nn.initializers.Initializer = uniform_init
    copy_count: int = 0

    @nn.compact
    def __call__(self, x: FeatureMap, scale: Float[Array, " features"] | None = None) -> FeatureMap:
        """`scale` multiplies each output channel, and is folded into the kernel."""
        window = [self.size] * (x.ndim - 2)
        if self.copy_count:
            stacked = (self.copy_count, *window, x.shape[-1] // self.copy_count, self.features)
            kernels = self.param("kernel", self.kernel_init, stacked)
            return convolve_copies(x, kernels.astype(x.dtype))
        shape = (*window, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)

        def scale_kernel() -> Array:
            wide = kernel.astype(jnp.float32)
            return (wide if scale is None else wide * jnp.broadcast_to(scale, shape)).astype(
                x.dtype
            )

        def derive_kernel(transform: Callable[[Array], Array]) -> Array:
            return derive_once(self, transform.__name__, lambda: transform(scale_kernel()))

        return convolve(x, self.size, self.stride, self.reflect, derive_kernel)


class BatchNorm(nn.Module):
    """Without scale or offset. Flax's cannot weigh unequal shards of a batch on several devices."""

    @nn.compact
    def __call__(self, x: FeatureMap, batch_mean: BatchMean | None) -> FeatureMap:
        """Uses the running statistics if `batch_mean` is None, and updates them otherwise."""
        mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[-1], "float32")
        variance = self.variable("batch_stats", "var", jnp.ones, x.shape[-1], "float32")
        # Copies that lie side by side in the channels have stacked statistics.
        y, statistics = normalize_batch(
            x, batch_mean or (mean.value.ravel(), variance.value.ravel())
        )
        if batch_mean:
            for running, value in zip((mean, variance), statistics, strict=True):
                momentum = BATCH_NORM_MOMENTUM
                update = value.reshape(running.value.shape)
                running.value = momentum * running.value + (1 - momentum) * update
        return y


def get_frozen_vector(module: nn.Module, name: str, size: int, value: float) -> Array:
    """Returns a constant that pretrained weights may replace, and training never changes."""
    return module.variable("frozen", name, jnp.full, size, value, jnp.float32).value


def add_frozen_offset(module: nn.Module, name: str, x: Array) -> Array:
    offset = get_frozen_vector(module, name, x.shape[-1], 0.0)
    return x + jnp.broadcast_to(offset.astype(x.dtype), x.shape)


def apply_frozen_scale(module: nn.Module, name: str, x: Array) -> Array:
    scale = get_frozen_vector(module, name, x.shape[-1], 1.0)
    return x * jnp.broadcast_to(scale.astype(x.dtype), x.shape)


def normalize_pixels(
    images: Images, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD
) -> Float[Array, "batch height width 3"]:
    """Standardises greyscale or RGB pixels between 0 and 255."""
    if images.shape[3] not in (1, 3):
        raise InputError(f"the backbone needs images with 1 or 3 channels, not {images.shape[3]}")
    offsets, scales = np.array([mean, std], np.float32).reshape(2, 1, 1, 1, 3)
    return (images.astype(jnp.float32) / 255 - offsets) / scales
