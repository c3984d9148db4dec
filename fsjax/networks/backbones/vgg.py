"""VGG-3: the first three blocks of VGG-16 (Simonyan and Zisserman, 2015)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from fsjax.errors import InputError
from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.module_mapping import apply_in_slices
from fsjax.kernels.pooling import max_pool_2x2
from fsjax.networks import layers
from fsjax.networks.layers import Conv, kaiming_init

# The index of each convolution in torchvision's `features`, its width, and whether a pool follows.
LAYERS = (
    (0, 64, False),
    (2, 64, True),
    (5, 128, False),
    (7, 128, True),
    (10, 256, False),
    (12, 256, False),
    (14, 256, True),
)


class VGG3(nn.Module):
    """Images to the flattened last feature map, an eighth of their size.

    From a later `first` layer it takes the map that `extract_feature_map` gives for those before.
    """

    dtype: str = "float32"
    offsets: bool = True
    first: int = 0

    DEPTH = len(LAYERS)
    REPOSITORY = "timm/vgg16.tv_in1k"
    REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
    SHA256 = "09bc150e30079193455c830341737203d86a2643c389becc2dd588a3be1102b6"
    TENSORS = tuple(f"features.{index}." for index, _, _ in LAYERS)

    def __call__(self, x: layers.Images) -> Float[Array, "batch features"]:
        return self.extract_feature_map(x, self.DEPTH).reshape(len(x), -1)

    @nn.compact
    def extract_feature_map(
        self, x: layers.Images, count: int
    ) -> Float[Array, "batch rows columns dim"]:
        """Returns the map after `count` convolutions."""
        if not self.first and min(x.shape[1:3]) < 8:
            raise InputError(f"VGG-3 needs images of 8x8 or more, not {x.shape[1:3]}")
        x = (x if self.first else layers.normalize_pixels(x)).astype(self.dtype)
        # The first maps are large and their kernels small, and the last the other way round.
        if early_specs := LAYERS[self.first : min(4, count)]:
            x = apply_in_slices(self, lambda self, x: self._convolve(x, early_specs), x, 4)
        return self._convolve(x, LAYERS[max(4, self.first) : count])

    @nn.nowrap
    def _convolve(self, x: FeatureMap, specs: Sequence[tuple[int, int, bool]]) -> FeatureMap:
        for index, width, is_pooled in specs:
            x = Conv(width, kernel_init=kaiming_init, name=f"conv{index}")(x)
            if is_pooled:  # Ahead of the offset and the activation, with which it commutes.
                x = max_pool_2x2(x)
            if self.offsets:
                x = layers.add_frozen_offset(self, f"offset{index}", x)
            x = nn.leaky_relu(x)
        return x

    @staticmethod
    def convert(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Converts the names and layouts of torchvision."""
        variables = {}
        for index, _, _ in LAYERS:
            kernel = tensors[f"features.{index}.weight"].transpose(2, 3, 1, 0)
            variables[f"params/conv{index}/kernel"] = kernel
            variables[f"frozen/offset{index}"] = tensors[f"features.{index}.bias"]
        return variables
