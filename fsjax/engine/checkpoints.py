"""Trees of arrays on disk or in a bucket. A checkpoint exists whole or not at all.

On disk, Orbax writes to a temporary directory and renames it. A bucket cannot rename, so it gets
a copy of such a directory, and then a mark that the copy is whole.
"""

import errno
import functools
import importlib
import json
import logging
import multiprocessing
import os
import shutil
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from etils import epath

from fsjax.engine import remote
from fsjax.errors import report_read_errors

ORBAX = "orbax.checkpoint.experimental.v1"
UPLOADED, TREE = "uploaded", "state"
CHUNK_BYTES = 1 << 25


class _UncopiedArray(np.ndarray):
    """Orbax copies a NumPy array in case it changes during a save. These saves block instead."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def save(path: epath.Path, tree: Any) -> None:
    if not remote.is_in_bucket(path):
        _save_locally(Path(os.fspath(path)).absolute(), jax.device_get(tree))
        return
    if path.exists():  # An upload that was cut short.
        path.rmtree()
    with tempfile.TemporaryDirectory() as temporary:
        save(local := epath.Path(temporary, "checkpoint"), tree)
        remote.copy_tree(local, path)
    (path / UPLOADED).write_bytes(b"\n")


def load(path: epath.Path) -> Any:
    with report_read_errors(path):
        if not remote.is_in_bucket(path):
            loaded = _call_on_this_host("load_checkpointables", Path(os.fspath(path)).absolute())
            return jax.tree.map(_decode_leaf, loaded[TREE])
        with tempfile.TemporaryDirectory() as temporary:
            remote.copy_tree(path, local := epath.Path(temporary, "checkpoint"))
            (local / UPLOADED).unlink(missing_ok=True)
            return load(local)


def is_complete(path: epath.Path) -> bool:
    """Returns whether a checkpoint is whole. One copied into a bucket needs its results file."""
    marks = path / UPLOADED, path.with_suffix(".json")
    return not remote.is_in_bucket(path) or any(mark.exists() for mark in marks)


def import_in_background() -> None:
    """Orbax takes a second to import, which can pass while the devices train."""
    threading.Thread(target=importlib.import_module, args=[ORBAX]).start()


def _encode_leaf(leaf: Any) -> Any:
    """Orbax cannot store an array of size zero, so its shape and type are stored as JSON."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    return leaf.view(_UncopiedArray) if leaf.size else json.dumps([leaf.shape, leaf.dtype.name])


def _decode_leaf(leaf: Any) -> Any:
    return np.zeros(*json.loads(leaf)) if isinstance(leaf, str) else leaf


def _save_locally(path: Path, tree: Any) -> None:
    tree = jax.tree.map(_encode_leaf, tree)
    try:
        _call_on_this_host("save_checkpointables", path, {TREE: tree})
    except Exception as error:  # TensorStore buries the system's reason in a ValueError.
        for temporary in remote.find_paths(path.parent, f"{path.name}.*tmp*"):
            shutil.rmtree(temporary, ignore_errors=True)
        known = (text for text in map(os.strerror, errno.errorcode) if text in str(error))
        reason = max(known, key=len, default=str(error).partition("\n")[0])
        raise OSError(f"{path}: cannot be written ({reason})") from error


def _call_orbax(function: str, *arguments: Any) -> Any:
    orbax = importlib.import_module(ORBAX)
    # Weights hardly compress. Chunks let several threads write one large array, and files of one
    # chunk are written at once instead of being gathered in memory.
    saving = orbax.options.ArrayOptions.Saving
    storage = saving.StorageOptions(chunk_byte_size=CHUNK_BYTES)
    options = orbax.options.ArrayOptions(
        saving=saving(
            use_compression=False, storage_options=storage, ocdbt_target_data_file_size=CHUNK_BYTES
        )
    )
    with orbax.Context(array_options=options):
        return getattr(orbax, function)(*arguments)


def _call_on_this_host(function: str, *arguments: Any) -> Any:
    """In a cluster, Orbax expects all hosts to save one tree together, and takes NumPy arrays from
    the first alone. Here each host has its own runs, so a process outside the cluster saves them.
    """
    if jax.process_count() == 1:
        return _call_orbax(function, *arguments)
    return _get_checkpoint_process().submit(_call_orbax, function, *arguments).result()


@functools.cache
def _get_checkpoint_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_checkpoint_process)


def _start_checkpoint_process() -> None:
    """Restricts the process to the CPU, and ends it with its parent, even on a kill."""
    jax.config.update("jax_platforms", "cpu")
    logging.disable()  # Its errors reach the parent.

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
