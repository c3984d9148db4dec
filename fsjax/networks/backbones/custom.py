"""A user's own Flax module as a backbone."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from fsjax.errors import InputError
from fsjax.networks import layers

# The usual names of the arguments that select inference, with the values that do.
INFERENCE_ARGUMENTS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}


class Backbone(NamedTuple):
    """Your own network, for the `backbone` of `Detector` or `FewSOME`.

    Attributes:
        module: A Flax Linen or NNX module. It maps float32 pixels from 0 to 255, with shape
            `(batch, height, width, 3)`, to a feature map `(batch, rows, columns, channels)`, and
            does its own preprocessing. It always runs as in inference: dropout is off, and batch
            normalisation uses its stored statistics.
        checkpoint: All its variables, by collection; or a hub name, a directory or a `.safetensors`
            file. With None, an NNX module keeps its own weights, and a Linen one gets random ones.
        convert_weights: From such a file's tensors by name to the variables. By default the names
            are the variables' paths, as `params/Conv_0/kernel`.
        stride: The pixels along one cell of the feature map.
        image_size: The side that whole images are resized to.
    """

    module: Any
    checkpoint: Mapping[str, Any] | str | Path | None = None
    convert_weights: Callable[[dict[str, np.ndarray]], Mapping[str, Any]] | None = None
    stride: int = 16
    image_size: int = 224


def convert_to_linen(module: Any) -> nn.Module:
    """Returns a Linen module that belongs to no other. That of an NNX one starts at its weights."""
    if isinstance(module, nn.Module):
        return module.clone(parent=None, name=None)
    from fsjax.networks.backbones.nnx_adapter import NNXAdapter  # NNX is slow to import.

    return NNXAdapter.from_module(module)


def describe_architecture(module: nn.Module) -> tuple[str, str]:
    """Returns the name of a module's class, and a text that is the same for equal modules."""
    if described := getattr(module, "nnx_description", None):
        return described
    return type(module).__name__, re.sub(r" at 0x\w+", "", repr(module))


def get_inference_arguments(function: Callable[..., Any]) -> dict[str, bool]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in INFERENCE_ARGUMENTS.items() if name in parameters}


class CustomNetwork(nn.Module):
    """Gives a user's module the methods of a built-in family."""

    module: nn.Module
    stride: int

    def __call__(self, images: layers.Images) -> Float[Array, "batch dim"]:
        return self.extract_patches(images).mean((1, 2))

    def extract_patches(self, images: layers.Images) -> Float[Array, "batch rows columns dim"]:
        pixels = jnp.broadcast_to(images.astype(jnp.float32), (*images.shape[:3], 3))
        features = self.module(pixels, **get_inference_arguments(self.module.__call__))
        if features.ndim not in (2, 4):
            raise InputError(
                f"the backbone returns shape {features.shape}; "
                "expected (batch, rows, columns, channels)"
            )
        return (features if features.ndim == 4 else features[:, None, None]).astype(jnp.float32)
