"""Paths that may be in a bucket, where a directory is only a prefix and nothing can be locked."""

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from fsjax import files
from fsjax.errors import InputError

SCHEMES = ("gs", "s3", "az")


def resolve_path(path: str | os.PathLike[str]) -> epath.Path:
    if not (url := files.URL.match(os.fspath(path))):
        local_path = Path(path).expanduser()
        # epath reads /gs/bucket as gs://bucket, and leaves a relative path alone.
        is_like_url = local_path.is_absolute() and local_path.parts[1:2] in [(s,) for s in SCHEMES]
        return epath.Path(os.path.relpath(local_path) if is_like_url else local_path)
    if url["scheme"] not in SCHEMES:
        raise InputError(f"{path}: a bucket's address starts with {'://, '.join(SCHEMES)}://")
    _configure_buckets()
    return epath.Path(f"{url['scheme']}://{url['rest']}")


def _configure_buckets() -> None:
    import fsspec

    # If TensorFlow is installed, as on Colab, epath would use it in place of gcsfs and s3fs.
    os.environ.setdefault("EPATH_USE_TF", "0")
    for scheme in SCHEMES:  # A cached listing would hide the runs that other processes finish.
        fsspec.config.conf.setdefault(scheme, {}).setdefault("use_listings_cache", False)


def is_in_bucket(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def find_paths(directory: epath.Path, pattern: str) -> list[epath.Path]:
    """Returns the entries whose names match. epath's `glob` takes `directory` as a pattern too."""
    entries = directory.iterdir() if directory.is_dir() else ()
    return [path for path in entries if fnmatch.fnmatchcase(path.name, pattern)]


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Writes atomically, locally or in a bucket."""
    if is_in_bucket(path):
        path.write_bytes(content)
    else:
        with files.write_atomically(Path(os.fspath(path))) as temporary:
            temporary.write_bytes(content)


def copy_tree(source: epath.Path, target: epath.Path) -> None:
    for names in _list_files(source):
        copy = target.joinpath(*names)
        if not is_in_bucket(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.joinpath(*names).read_bytes())


def _list_files(directory: epath.Path) -> Iterator[tuple[str, ...]]:
    for path in directory.iterdir():
        yield from ((path.name, *rest) for rest in (_list_files(path) if path.is_dir() else [()]))


class Lock:
    """Refuses a second process. The system releases it if the first is killed."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self._lock = None if is_in_bucket(path) else filelock.FileLock(os.fspath(path), timeout=0)

    def acquire(self) -> None:
        if self._lock and not self._lock.is_locked:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise InputError(f"{self.path.parent}: is in use by another train.py") from None

    def release(self) -> None:
        if self._lock:
            self._lock.release()
