"""The methods by name. Your own is a subclass of `fsjax.methods.base.Method`."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from fsjax.errors import InputError
from fsjax.methods.base import Method
from fsjax.methods.ensemble import get_member
from fsjax.plugins import find_plugin, import_plugin

# The module and the class of each name. Configs and stored models hold these names.
BUILT_IN = {
    "fewsome": ("fewsome_extensions", "ExtendedFewSOME"),
    "neutral": ("neutral_extensions", "ExtendedNeuTraLAD"),
    "deep_svdd": ("deep_svdd", "DeepSVDD"),
    "drocc": ("drocc", "DROCC"),
    "memory": ("memory", "Memory"),
    "series_memory": ("memory", "SeriesMemory"),
    "table_memory": ("memory", "TableMemory"),
    "scale_memory": ("memory", "ScaleMemory"),
    "patch_memory": ("memory", "PatchMemory"),
    "defect_memory": ("memory", "DefectMemory"),
    "inspection_memory": ("memory", "InspectionMemory"),
}


def __getattr__(name: str) -> Any:
    # A method's module is imported on demand, because Flax is slow to import.
    if name in ("fewsome", "neutral", "deep_svdd", "drocc", "memory"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def import_method(method: str | type[Method]) -> str:
    """Imports a method that a user has given, and returns its name for `get_method_class`."""
    if isinstance(method, type) and issubclass(method, Method):
        return get_method_name(method)
    if not isinstance(method, str):
        raise InputError(f"method is {method!r}; it must be a name, or a subclass of Method")
    if method not in BUILT_IN:
        try:
            import_plugin(method, "method")
        except InputError as error:
            raise InputError(
                f"{error}; it must be one of {', '.join(sorted(BUILT_IN))}, or your own module"
            ) from error
    return method


def get_method_class(name: str) -> type[Method]:
    """Returns a built-in method, or one that has been imported. It runs no code of the user's."""
    if name in BUILT_IN:
        module, class_name = BUILT_IN[name]
        return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    defined = [cls for cls in _iterate_subclasses(Method) if get_method_name(cls) == name]
    found = find_plugin(name, "METHOD") or next(reversed(defined), None)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(
            f"the method {name!r} is not built in or imported, and no code is loaded from a file: "
            "pass its class as method=, or give --method MODULE, where the module defines METHOD"
        )
    return found


def get_method_name(method: Method | type[Method]) -> str:
    cls: Any = method if isinstance(method, type) else type(get_member(method))
    if not cls.__module__.startswith(f"{__name__}."):
        return f"{cls.__module__}:{cls.__qualname__}"
    names = {class_name: name for name, (_, class_name) in BUILT_IN.items()}
    return names.get(cls.__name__) or cls.__module__.rpartition(".")[2]  # A paper's own class.


def is_built_in(method: Method) -> bool:
    return get_method_name(method) in BUILT_IN


def shares_batches(method: Method) -> bool:
    """Returns `SHARES_BATCHES`, which a subclass that replaces `loss` does not inherit."""
    for cls in type(get_member(method)).__mro__:
        if {"SHARES_BATCHES", "loss"} & vars(cls).keys():
            return vars(cls).get("SHARES_BATCHES", False)
    return False


def list_unused_fields(cls: type[Method], values: Mapping[str, Any]) -> list[str]:
    """Returns the entries of a `model` section that `cls` has no field for.

    A subclass of a paper's method lacks the fields of its extensions. Those are not listed if they
    have their defaults, with which the extensions do nothing.
    """
    known = cls.from_mapping(values).to_mapping()
    bases = (get_method_name(base) for base in cls.__mro__ if issubclass(base, Method))
    built_in = next((name for name in bases if name in BUILT_IN), None)
    defaults = get_method_class(built_in)().to_mapping() if built_in else {}
    return [
        name for name, x in values.items() if name not in known and defaults.get(name, ...) != x
    ]


def _iterate_subclasses(cls: type[Method]) -> Iterator[type[Method]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)
