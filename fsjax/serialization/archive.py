"""A tree of JSON values and arrays as a zip file: `fsjax.json`, and the `.npy` that it names."""

import io
import json
import os
import zipfile
from typing import IO, Any

import msgspec
import numpy as np

MANIFEST = "fsjax.json"


def is_archive(file: IO[bytes]) -> bool:
    """The manifest's name follows the 30 bytes of the first header, even in a truncated file."""
    return file.read(30 + len(MANIFEST))[30:] == MANIFEST.encode()


def write_archive(file: IO[bytes], tree: Any) -> None:
    arrays: list[np.ndarray] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            return os.fspath(value)
        arrays.append(value)
        return {"$array": f"{len(arrays)}.npy"}

    manifest = json.dumps(msgspec.to_builtins(tree, enc_hook=plain))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, manifest)
        for number, array in enumerate(arrays, 1):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def read_archive(file: IO[bytes]) -> Any:
    """Each entry is read whole before it is parsed, which is what verifies its checksum."""
    with zipfile.ZipFile(file) as archive:

        def fetched(value: dict[str, Any]) -> Any:
            if "$array" not in value:
                return value
            return np.lib.format.read_array(
                io.BytesIO(archive.read(value["$array"])), allow_pickle=False
            )

        return json.loads(archive.read(MANIFEST), object_hook=fetched)


def read_manifest(path: os.PathLike[str]) -> Any:
    """Returns the tree without its arrays."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST))


def validate_tree(tree: Any, schema: Any) -> Any:
    """Converts to `schema`, whose annotations also give each array's dtype and rank."""
    return msgspec.convert(tree, schema, dec_hook=lambda _, array: array)
