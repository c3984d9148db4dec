"""A file a method. Each defines `METHOD`, a subclass of `fsjax.methods.base.Method`."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any

from fsjax.errors import InputError
from fsjax.methods.base import Method
from fsjax.plugins import find_plugin, import_plugin


def import_method(method: str | type[Method]) -> str:
    """Imports a method that a user has given, and returns its name for `get_method_class`."""
    if isinstance(method, type) and issubclass(method, Method):
        return get_method_name(method)
    if not isinstance(method, str):
        raise InputError(f"method is {method!r}; it must be a name, or a subclass of Method")
    if method not in _list_builtin_names():
        try:
            import_plugin(method, "method")
        except InputError as error:
            raise InputError(
                f"{error}; it must be one of {', '.join(_list_builtin_names())}, or your own module"
            ) from error
    return method


def get_method_class(name: str) -> type[Method]:
    """Returns a built-in method, or one that has been imported. It runs no code of the user's."""
    if name in _list_builtin_names():
        return importlib.import_module(f"{__name__}.{name}").METHOD
    defined = [one for one in _iterate_subclasses(Method) if get_method_name(one) == name]
    found = find_plugin(name, "METHOD") or next(reversed(defined), None)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(
            f"the method {name!r} is not built in or imported, and no code is loaded from a file: "
            "pass its class as method=, or give --method MODULE, where the module defines METHOD"
        )
    return found


def get_method_name(method: Method | type[Method]) -> str:
    kind: Any = method if isinstance(method, type) else type(method)
    if kind.__module__.startswith(f"{__name__}."):
        return kind.__module__.removeprefix(f"{__name__}.")
    return f"{kind.__module__}:{kind.__qualname__}"


def _list_builtin_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def _iterate_subclasses(kind: type[Method]) -> Iterator[type[Method]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)
