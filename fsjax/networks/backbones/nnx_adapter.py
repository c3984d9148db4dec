"""Runs an NNX module as a Linen one, whose variables are plain arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jaxtyping import Array

from fsjax.errors import InputError
from fsjax.networks.backbones.custom import get_inference_arguments


@dataclasses.dataclass(frozen=True, eq=False)
class _SplitModule:
    """The result of `nnx.split`, in an object that Linen neither copies nor compares."""

    graph: Any
    random_state: Any
    collections: dict[str, Any]


class NNXAdapter(nn.Module):
    """Holds the NNX parameters in "params", and the other variables in "frozen"."""

    split: _SplitModule
    nnx_description: tuple[str, str]

    @classmethod
    def from_module(cls, module: Any) -> "NNXAdapter":
        if not isinstance(module, nnx.Module):
            raise InputError(
                f"the backbone's module is a {type(module).__name__}; expected an instance of a "
                "Flax Linen or NNX module"
            )
        (module := nnx.clone(module)).eval()
        graph, random_state, *states = nnx.split(module, nnx.RngState, nnx.Param, ...)
        collections = dict(zip(("params", "frozen"), states, strict=True))
        shapes = [(_get_name(p), jnp.shape(x)) for p, x in jax.tree.leaves_with_path(collections)]
        description = type(module).__name__, repr(shapes)
        return cls(_SplitModule(graph, random_state, collections), description, parent=None)

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        def declare_variables(collection: str, state: Any) -> Any:
            return jax.tree.map_with_path(
                lambda path, x: self.variable(collection, _get_name(path), lambda: x).value, state
            )

        states = [declare_variables(*item) for item in self.split.collections.items()]
        module = nnx.merge(self.split.graph, self.split.random_state, *states, copy=True)
        return module(pixels, **get_inference_arguments(module.__call__))


def _get_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
