"""NeuTraL AD's masks and encoders for tables, series, images and pretrained features.

All are bias-free unless they say otherwise.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jaxtyping import Array, Float, PRNGKeyArray

from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.module_mapping import apply_in_slices, map_copies
from fsjax.kernels.normalization import BatchMean, normalize_instances
from fsjax.kernels.pooling import max_pool_2x2, upsample_2x
from fsjax.kernels.products import apply_linear
from fsjax.networks.layers import BatchNorm, Conv, Linear

Latents = Float[Array, "batch latent"]


# How a mask's output turns an example into a view.
FORMS = {
    "feed_forward": lambda mask, x: mask,
    "residual": lambda mask, x: mask + x,
    "multiplicative": lambda mask, x: nn.sigmoid(mask) * x,
}


class Views(nn.Module):
    """Embeds an example and its K transformations with one encoder. View 0 is the example."""

    mask: nn.Module
    encoder: nn.Module
    transformation_count: int
    form: str

    def __call__(
        self, x: FeatureMap, batch_mean: BatchMean | None
    ) -> Float[Array, "views batch latent"]:
        encoder: Any = self.encoder
        if self._can_fold_encoder(x):
            # (x + h W) E = x E + h (W E): the encoder's first layer folds into the masks' last,
            # and the views of a wide table never have to be formed.
            first_kernel = encoder.variables["params"]["Linear_0"]["kernel"]
            views = self.transform(x, batch_mean, next_kernel=first_kernel)
            encoder = functools.partial(encoder, skip_first=True)
        else:
            views = self.transform(x, batch_mean)
        view_count, batch_size = views.shape[:2]
        mean_over_views = batch_mean and (
            lambda values: batch_mean(values.reshape(view_count, batch_size, -1).mean(0))
        )
        latents = encoder(jax.lax.collapse(views, 0, 2), mean_over_views)
        return latents.reshape(view_count, batch_size, -1).astype(jnp.float32)

    def transform(self, x: FeatureMap, batch_mean: BatchMean | None, **folded: Array) -> FeatureMap:
        """Returns `x` and its K views, stacked."""
        masks = map_copies(
            self.mask, lambda mask: mask(x, batch_mean, **folded), self.transformation_count, x
        )
        example = (apply_linear(x, folded["next_kernel"]) if folded else x)[None]
        views = FORMS[self.form](masks, example)
        if x.ndim == 4 and self.form == "feed_forward":
            views = jnp.tanh(views)
        return jnp.concatenate([example, views])

    def _can_fold_encoder(self, x: FeatureMap) -> bool:
        mask: Any = self.mask
        encoder: Any = self.encoder
        is_table = x.ndim == 2 and not mask.normalised
        is_wide = is_table and x.shape[1] > encoder.widths[0] // 4
        return is_wide and self.form != "multiplicative" and not self.is_initializing()


def draw_kernels(params: dict[str, Any], key: PRNGKeyArray) -> dict[str, Any]:
    """Kernels uniform in +-1/sqrt(fan-in), all cut from one draw. Those under "mask" are stacks.

    A draw for each kernel, as `init` makes, takes longer to compile than a small model to train.
    """
    flat = traverse_util.flatten_dict(params)
    ends = np.cumsum([kernel.size for kernel in flat.values()])
    noise = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-1, maxval=1), ends[:-1])
    for (path, kernel), values in zip(flat.items(), noise, strict=True):
        fan_in = math.prod(kernel.shape[path[0] == "mask" : -1])
        flat[path] = values.reshape(kernel.shape) / math.sqrt(fan_in)
    return traverse_util.unflatten_dict(flat)


class Perceptron(nn.Module):
    """Linear layers of these widths, with a ReLU between each two."""

    widths: tuple[int, ...]
    normalised: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch inputs"],
        batch_mean: BatchMean | None,
        next_kernel: Array | None = None,
        skip_first: bool = False,
    ) -> Latents:
        """`next_kernel` is folded into the last layer. `skip_first` omits the first product."""
        *hidden, last = (Linear(width) for width in self.widths)
        for index, layer in enumerate(hidden):
            x = x if skip_first and not index else layer(x)
            x = nn.relu(BatchNorm()(x, batch_mean) if self.normalised else x)
        return last(x, next_kernel)


class SeriesMask(nn.Module):
    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time channels"], batch_mean: BatchMean | None
    ) -> FeatureMap:
        width = x.shape[-1]
        x = nn.relu(normalize_instances(Conv(width, reflect=True)(x)))
        for _ in range(3):
            branch = nn.relu(normalize_instances(Conv(width)(x)))
            x = nn.relu(x + normalize_instances(Conv(width)(branch)))
        return Conv(width, reflect=True)(x)


class SeriesEncoder(nn.Module):
    depth: int
    latent: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time channels"], batch_mean: BatchMean | None
    ) -> Latents:
        for width, stride in [(32, 1), *((32 << level, 2) for level in range(self.depth - 2))]:
            branch = nn.relu(Conv(x.shape[-1], size=1)(x))
            branch = nn.relu(Conv(x.shape[-1], stride=stride)(branch))
            x = nn.relu(Conv(width, size=1)(branch) + Conv(width, stride=stride)(x))
        with_bias = jnp.pad(x.reshape(len(x), -1), [(0, 0), (0, 1)], constant_values=1)
        return Linear(self.latent)(with_bias)


class ImageBlock(nn.Module):
    """A residual block of two convolutions."""

    width: int
    stride: int = 1
    normalised: bool = False
    copy_count: int = 0

    @nn.compact
    def __call__(self, x: FeatureMap, batch_mean: BatchMean | None) -> FeatureMap:
        def normalize(x: FeatureMap) -> FeatureMap:
            return BatchNorm()(x, batch_mean) if self.normalised else x

        convolution = functools.partial(Conv, self.width, copy_count=self.copy_count)
        branch = nn.relu(normalize(convolution(stride=self.stride)(x)))
        if self.stride > 1:
            x = convolution(size=1, stride=self.stride)(x)
        return nn.relu(x + normalize(convolution()(branch)))


class ImageMask(nn.Module):
    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch height width channels"],
        batch_mean: BatchMean | None,
        copy_count: int = 0,
    ) -> FeatureMap:
        """With a `copy_count`, `x` and the result hold the channels of that many masks."""
        _, height, width, channels = x.shape
        convolution = functools.partial(Conv, copy_count=copy_count)
        for features in (8, 16):
            x = nn.relu(BatchNorm()(convolution(features)(x), batch_mean))
        x = jnp.pad(x, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)])
        x = ImageBlock(16, normalised=True, copy_count=copy_count)(max_pool_2x2(x), batch_mean)
        x = upsample_2x(x)[:, :height, :width]
        output_layer = convolution(channels // max(copy_count, 1))
        return output_layer(nn.relu(BatchNorm()(convolution(8)(x), batch_mean)))


class ImageEncoder(nn.Module):
    latent: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], batch_mean: BatchMean | None
    ) -> Latents:
        def convolve(_: nn.Module, x: FeatureMap) -> FeatureMap:
            x = nn.relu(Conv(16)(x))
            for width in (32, 48):
                x = ImageBlock(width, stride=2)(x, batch_mean)
            return x

        return Linear(self.latent)(apply_in_slices(self, convolve, x, 8).reshape(len(x), -1))
