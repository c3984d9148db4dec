"""Appends to several files exactly once, whenever the process dies.

What is to be appended is first saved with the state that it follows from. A restart completes it.
No file is ever truncated.
"""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec import field

from fsjax.serialization.schema import Stored


class Append(Stored):
    offset: int = field(name="offset")  # The file's length before it.
    content: np.ndarray = field(name="content")  # Bytes.


def append_once(
    contents: dict[str, bytes], paths: dict[str, Path], save: Callable[[dict[str, Append]], None]
) -> None:
    """Appends each of `contents` to the path of the same key, after `save` has stored them."""
    appends = {
        key: Append(get_length(paths[key]), np.frombuffer(content, np.uint8))
        for key, content in contents.items()
        if content
    }
    save(appends)
    complete_appends(appends, paths)


def complete_appends(appends: dict[str, Append], paths: dict[str, Path]) -> None:
    """Writes whatever is missing. A file that has since been rotated or replaced is left alone."""
    for key in appends.keys() & paths.keys():
        path, offset, content = paths[key], appends[key].offset, appends[key].content.tobytes()
        if not offset <= get_length(path) < offset + len(content):
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(offset)
                if content.startswith(written := file.read()):
                    file.write(content[len(written) :])
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise OSError(f"{path}: cannot be written ({error.strerror or error})") from error


def get_length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
