"""Anomaly detection learned from normal examples alone, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from fsjax.errors import InputError

if TYPE_CHECKING:
    from fsjax.estimators import Detector, Estimator, FewSOME, NeuTraLAD, load
    from fsjax.networks.backbones.custom import Backbone

__all__ = ["Backbone", "Detector", "Estimator", "FewSOME", "InputError", "NeuTraLAD", "load"]


def __getattr__(name: str) -> Any:
    # On demand, so that `fsjax --help` and `train.py` do not wait for what they never use.
    if name in __all__:
        module = "networks.backbones.custom" if name == "Backbone" else "estimators"
        return getattr(importlib.import_module(f"fsjax.{module}"), name)
    if name in ("config", "experiment", "losses", "methods", "training"):
        return importlib.import_module(f"fsjax.{name}")
    raise AttributeError(f"module 'fsjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
