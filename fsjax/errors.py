"""The one error that users are meant to see."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from types import ModuleType


class InputError(ValueError):
    """A fault in the data, config or files given. Front ends print it without a traceback."""


class RowError(InputError):
    """A fault in some rows, without which the others could be scored."""


@contextlib.contextmanager
def report_read_errors(source: object) -> Iterator[None]:
    """Turns whatever a decoder raises on a missing or damaged file into an error naming it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{source}: no such file") from error
    except UnicodeError as error:
        raise InputError(
            f"{source}: is not text in that encoding; give --encoding ({error})"
        ) from error
    except Exception as error:
        raise InputError(f"{source}: cannot be read ({error or type(error).__name__})") from error


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises an `ImportError` that names its `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise ImportError(f"it needs {module_name}: pip install 'fsjax[{extra}]'") from None


def escape_control_characters(text: object) -> str:
    """Keeps a name from sending control codes to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def simplify_warnings() -> None:
    """Prints each warning as one line, without the source location."""
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
    warnings.formatwarning = lambda message, *_, **__: (
        f"warning: {escape_control_characters(message)}\n"
    )
