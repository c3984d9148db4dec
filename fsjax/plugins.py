"""A user's own code, named as "package.module" or "package.module:NAME".

Only a name that the user has given is imported. One that a file holds is just looked up.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

from fsjax.errors import InputError


def import_plugin(name: str, parameter: str) -> None:
    """Imports the module, which may also be in the working directory, as under `python -m`."""
    if (module := name.partition(":")[0]) in sys.modules:
        return
    sys.path.append(directory := str(Path.cwd()))
    try:
        importlib.import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"{parameter} is {name!r}, which cannot be imported ({error})") from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(directory)]


def find_plugin(name: str, default_attribute: str) -> Any:
    """Returns the object if its module has been imported, or else None."""
    module, _, attribute = name.partition(":")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute or default_attribute)
