"""Frozen dataclasses that are pytrees. Flax has the like, but a table should not wait for it."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax

# The metadata of a field that is part of the tree's structure, and not a leaf.
STATIC = {"static": True}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Tree:
    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)
