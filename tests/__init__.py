from typing import Self

from beartype import beartype


def checked(function):
    """Skips a dataclass's `__init__`, which JAX calls with placeholders, and methods returning
    `Self`, which beartype can check only on a whole class."""
    is_skipped = function.__name__ == "__init__" or function.__annotations__.get("return") is Self
    return function if is_skipped else beartype(function)
