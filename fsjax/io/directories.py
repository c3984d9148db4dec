"""Which files a directory stands for."""

import os
from pathlib import Path

from fsjax.errors import InputError

# What systems leave in directories, beside hidden files.
IGNORED_PREFIXES = (".", "__macosx", "thumbs.db", "desktop.ini", "~$")


def list_files(directory: Path) -> list[Path]:
    """Lists files at any depth, sorted. A directory is entered once, whatever links to it."""
    result: list[Path] = []
    entered, pending_count = set(), [directory]
    for top in pending_count:
        for parent, inner, names in os.walk(top, onerror=_raise_listing_error):
            if (real := os.path.realpath(parent)) in entered or Path(
                real
            ) in directory.resolve().parents:
                inner.clear()
                continue
            entered.add(real)
            inner[:] = sorted(
                name for name in inner if not name.lower().startswith(IGNORED_PREFIXES)
            )
            pending_count += [path for name in inner if (path := Path(parent, name)).is_symlink()]
            result += [
                Path(parent, name)
                for name in names
                if not name.lower().startswith(IGNORED_PREFIXES)
            ]
    return sorted(result)


def find_mvtec_categories(directory: Path) -> list[Path]:
    """`folder` itself if it is laid out as a category of MVTec AD, or else the categories in it."""
    if (directory / "train" / "good").is_dir():
        return [directory]
    return sorted(good.parent.parent for good in directory.glob("*/train/good"))


def select_split_directory(directory: Path, fitting: bool) -> Path:
    """Returns an MVTec category's good training images or its tests, or else `directory`."""
    if (categories := find_mvtec_categories(directory)) == [directory]:
        return directory / ("train/good" if fitting else "test")
    if categories:
        raise InputError(
            f"{directory}: holds several categories; give one, such as {categories[0]}"
        )
    return directory


def _raise_listing_error(error: OSError) -> None:
    raise InputError(f"{error.filename}: cannot be listed ({error.strerror})")
