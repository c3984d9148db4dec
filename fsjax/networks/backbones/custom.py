"""A user's own Flax module as a backbone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from fsjax.errors import InputError
from fsjax.networks import layers


class Backbone(NamedTuple):
    """Your own network, for the `backbone` of `Detector` or `FewSOME`.

    Attributes:
        module: Maps float32 pixels from 0 to 255, `(batch, height, width, 3)`, to a feature map
            `(batch, rows, columns, channels)`. It does its own preprocessing.
        checkpoint: Its variables; or a hub name, a directory or a `.safetensors` file. With None,
            it is initialised at random.
        convert_weights: From such a file's tensors by name to the variables. By default the names
            are the variables' paths, as `params/Conv_0/kernel`.
        stride: The pixels along one cell of the feature map.
        image_size: The side that whole images are resized to.
    """

    module: nn.Module
    checkpoint: Mapping[str, Any] | str | Path | None = None
    convert_weights: Callable[[dict[str, np.ndarray]], Mapping[str, Any]] | None = None
    stride: int = 16
    image_size: int = 224


class CustomNetwork(nn.Module):
    """Gives a user's module the methods of a built-in family."""

    module: nn.Module
    stride: int

    def __call__(self, images: layers.Images) -> Float[Array, "batch dim"]:
        return self.extract_patches(images).mean((1, 2))

    def extract_patches(self, images: layers.Images) -> Float[Array, "batch rows columns dim"]:
        features = self.module(jnp.broadcast_to(images.astype(jnp.float32), (*images.shape[:3], 3)))
        if features.ndim not in (2, 4):
            raise InputError(
                f"the backbone returns shape {features.shape}; "
                "expected (batch, rows, columns, channels)"
            )
        return (features if features.ndim == 4 else features[:, None, None]).astype(jnp.float32)
