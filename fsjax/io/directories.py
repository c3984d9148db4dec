"""Which files a directory stands for."""

import os
from pathlib import Path

from fsjax.errors import InputError

# What systems leave in directories, beside hidden files.
IGNORED_PREFIXES = (".", "__macosx", "thumbs.db", "desktop.ini", "~$")


def list_files(directory: Path) -> list[Path]:
    """Lists files at any depth, sorted. A directory is entered once, whatever links to it."""
    paths: list[Path] = []
    visited, roots = set(), [directory]
    for root in roots:  # Links are appended, so that a directory is first seen under its own name.
        for parent, subdirectories, names in os.walk(root, onerror=_raise_listing_error):
            real_path = Path(parent).resolve()
            if real_path in visited or real_path in directory.resolve().parents:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(filter(_is_listed, subdirectories))
            roots += filter(Path.is_symlink, (Path(parent, name) for name in subdirectories))
            paths += [Path(parent, name) for name in names if _is_listed(name)]
    return sorted(paths)


def _is_listed(name: str) -> bool:
    return not name.lower().startswith(IGNORED_PREFIXES)


def _raise_listing_error(error: OSError) -> None:
    raise InputError(f"{error.filename}: cannot be listed ({error.strerror})")
