"""A map that is vectorised on an accelerator and sequential on a CPU."""

from collections.abc import Callable
from typing import Any

import jax

from fsjax import backend
from fsjax.kernels.sizing import MAX_INTERMEDIATE_BYTES


def map_items(function: Callable[[Any], Any], items: Any, item_bytes: int) -> Any:
    """Applies `function` along the leading axis of the pytree `items`.

    Args:
        function: Of one item.
        items: Arrays of equal length.
        item_bytes: The size of the largest intermediate array for one item. An accelerator takes
            as many items at once as fit in `MAX_INTERMEDIATE_BYTES`.
    """
    if not backend.has_accelerator_target():
        return jax.lax.map(function, items)
    batch_size = max(1, MAX_INTERMEDIATE_BYTES // item_bytes)
    if batch_size >= len(jax.tree.leaves(items)[0]):
        return jax.vmap(function)(items)
    return jax.lax.map(function, items, batch_size=batch_size)
