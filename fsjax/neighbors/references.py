"""The normal examples that a model compares others with, and which of them each example may use.

A model keeps them in its "memory" collection, as "references" and a mask "valid" that is False for
padding. To hold an example out, the pipeline adds the collection "holdout" to the model.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Variables = dict[str, Any]
ReferenceMask = Bool[Array, "references batch"]


def count_references(model: Variables) -> int:
    """Returns their number with the padding, or 0 for a model that keeps none."""
    return len(model.get("memory", {}).get("valid", ()))


def append_references(memory: Variables, added: Float[Array, "n dim"]) -> Variables:
    return memory | {
        "references": jnp.concatenate([memory["references"], added]),
        "valid": jnp.concatenate([memory["valid"], jnp.ones(len(added), bool)]),
    }


def hold_out_groups(
    model: Variables,
    reference_group_ids: Int[Any, " references"],
    group_ids: Int[Array, " batch"],
    margin: Any,
) -> Variables:
    """Returns the model in which no example uses a reference within `margin` of its own group."""
    mask = jnp.abs(reference_group_ids[:, None] - group_ids[None]) > margin
    return model | {"holdout": {"reference_mask": mask}}


def get_reference_mask(model: Variables, batch_size: int) -> ReferenceMask:
    """Returns True where a reference is neither padding nor held out for an example."""
    valid = model["memory"]["valid"]
    mask = jnp.broadcast_to(valid[:, None], (len(valid), batch_size))
    return mask & model["holdout"]["reference_mask"] if "holdout" in model else mask


def tile_reference_mask(model: Variables, copy_count: int) -> Variables:
    """Returns the model for a batch that is `copy_count` copies of the masked one."""
    if "holdout" not in model:
        return model
    mask = jnp.tile(model["holdout"]["reference_mask"], (1, copy_count))
    return model | {"holdout": {"reference_mask": mask}}
