"""Repeated applications of a Flax module: vectorised, scanned or unrolled, to suit the target."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from fsjax import backend
from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.preparation import derive_once

Stage = Callable[[Any, FeatureMap], FeatureMap]


def apply_in_slices(module: nn.Module, stage: Stage, x: FeatureMap, size: int) -> FeatureMap:
    """Computes `stage(module, x)`, on a CPU for `size` examples at a time."""
    if backend.get_target() != "cpu" or module.is_initializing() or len(x) <= size or len(x) % size:
        return stage(module, x)
    scan = nn.scan(
        lambda module, _, part: (None, stage(module, part)),
        variable_broadcast=True,
        check_constancy_invariants=module.is_mutable_collection("prepared"),
    )
    parts = scan(module, None, x.reshape(-1, size, *x.shape[1:]))[1]
    return parts.reshape(len(x), *parts.shape[2:])


def map_copies(
    module: nn.Module, stage: Callable[[Any], FeatureMap], copy_count: int, x: FeatureMap
) -> FeatureMap:
    """Stacks `stage(module)` over copies of the module with their own variables and input `x`.

    On an accelerator, a module of images runs its copies side by side in the channel axis, because
    `vmap` would transpose the feature maps around every convolution. Its call takes `copy_count`.
    """
    if x.ndim == 4 and backend.has_accelerator_target() and not module.is_initializing():
        return stage(functools.partial(_apply_side_by_side, module, copy_count))
    stacking: Any = {
        "variable_axes": {"params": 0, "batch_stats": 0, "prepared": 0},
        "split_rngs": {"params": True},
    }
    if x.ndim < 4 or backend.has_accelerator_target():
        return nn.vmap(stage, axis_size=copy_count, **stacking)(module)
    if backend.get_target() == "cpu":  # Recomputing activations is faster than stacking them.
        stage = nn.remat(stage, prevent_cse=False)
    scan = nn.scan(
        lambda module, _, __: (None, stage(module)),
        length=copy_count,
        check_constancy_invariants=False,
        **stacking,
    )
    return scan(module, None, None)[1]


def _apply_side_by_side(module: Any, copy_count: int, x: FeatureMap, *arguments: Any) -> FeatureMap:
    y = module(jnp.tile(x, (1, 1, 1, copy_count)), *arguments, copy_count=copy_count)
    return jnp.moveaxis(y.reshape(*y.shape[:3], copy_count, -1), 3, 0)


def scan_blocks(
    parent: nn.Module, block: nn.Module, names: Sequence[str], x: FeatureMap, dtype: str
) -> FeatureMap:
    """Applies identical blocks in sequence, and compiles only one of them.

    Args:
        parent: The module that holds the variables of each block under its name.
        block: An unbound module with their structure.
        names: Of the blocks, in order.
        x: The input of the first block.
        dtype: The type in which the blocks use their kernels.

    Returns:
        The output of each block, stacked.
    """
    if parent.is_initializing() or backend.get_target() == "onnx":
        return jnp.stack([x := block.clone(parent=parent, name=name)(x) for name in names])

    def stack_variables() -> dict[str, Any]:
        return {
            collection: jax.tree.map(
                lambda *arrays, kind=kind: jnp.stack(arrays).astype(kind),
                *(parent.get_variable(collection, name) for name in names),
            )
            for collection, kind in (("params", dtype), ("frozen", "float32"))
        }

    def apply_block(x: FeatureMap, variables: dict[str, Any]) -> tuple[Any, Any]:
        return (block.apply(variables, x),) * 2

    return jax.lax.scan(apply_block, x, derive_once(parent, "blocks", stack_variables))[1]
