"""What scoring derives from a network's kernels once, and not for every batch."""

from collections.abc import Callable
from typing import Any

from flax import linen as nn


def prepare_variables(network: nn.Module, variables: Any, *inputs: Any) -> dict[str, Any]:
    """Returns the "prepared" collection: all that `network` derives for inputs of these shapes."""
    return dict(network.apply(variables, *inputs, mutable=["prepared"])[1])


def derive_once(module: nn.Module, name: str, derive: Callable[[], Any]) -> Any:
    """Returns `derive()`, from the module's "prepared" collection if that has this name."""
    is_preparing = module.is_mutable_collection("prepared") and not module.is_initializing()
    if is_preparing or module.has_variable("prepared", name):
        return module.variable("prepared", name, derive).value
    return derive()
