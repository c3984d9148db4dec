"""Fetches, caches and reads pretrained weights."""

import functools
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from fsjax import files
from fsjax.errors import InputError, report_read_errors
from fsjax.networks import checkpoints
from fsjax.networks.backbones.registry import BACKBONES, Pretrained, parse_description, prefix_paths
from fsjax.threads import map_in_threads

FILE = checkpoints.WEIGHTS_FILE


def load(backbone: str, weights: str) -> Pretrained:
    """`weights` is "pretrained", "kaiming" (nothing to load), a `.safetensors` file, or a directory
    that holds `BACKBONE.safetensors`."""
    if weights == "kaiming" or backbone == "none":
        return {}
    if description := parse_description(backbone):
        loaded = checkpoints.load_variables(description)
        return {path: np.asarray(x, order="C") for path, x in loaded.items()}
    path = _get_cached_path(backbone) if weights == "pretrained" else Path(weights).expanduser()
    if path.is_dir():
        path /= f"{backbone}.safetensors"
    with report_read_errors(path):
        stamp = path.stat()
    return dict(
        _read_weights(
            backbone, path.resolve(), weights == "pretrained", stamp.st_mtime_ns, stamp.st_size
        )
    )


@functools.lru_cache(maxsize=2)  # Reading them takes a third of a small fit.
def _read_weights(backbone: str, path: Path, verify: bool, *version: int) -> Pretrained:
    network = BACKBONES[backbone]
    with report_read_errors(path), safetensors.safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.startswith(network.TENSORS)]  # noqa: SIM118
        stored = ((name, file.get_tensor(name)) for name in names)
        tensors = {name: np.asarray(x, np.float32) for name, x in stored if x.dtype.kind != "i"}
    if verify and compute_checksum(tensors) != network.SHA256:
        raise InputError(f"{path}: is damaged, or not the published {backbone}; delete it")
    try:
        converted = network.convert(tensors)
    except KeyError as missing:
        raise InputError(f"{path}: has no tensor {missing}, so is not {backbone}") from None
    return dict(
        zip(converted, map_in_threads(np.ascontiguousarray, converted.values()), strict=True)
    )


def compute_checksum(tensors: dict[str, Any]) -> str:
    """Hashes names and values, so that a whole file and the part in use give one result."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name])
    return digest.hexdigest()


def build_variables(backbones: dict[str, Pretrained], unused: str = "") -> dict[str, Any]:
    """The variables of a network whose only submodules are these backbones, by name.

    With a pattern of `unused` paths, those are dropped and the kernels are in half precision.
    """
    flat: Pretrained = {}
    for name, pretrained in backbones.items():
        if not pretrained and name in BACKBONES:
            raise InputError("frozen features need pretrained weights")
        flat |= prefix_paths(pretrained, name)
    if unused:
        flat = {
            path: x.astype(np.float16) if path.startswith("params") else x
            for path, x in flat.items()
            if not re.search(unused, path)
        }
    return traverse_util.unflatten_dict(flat, sep="/")


def _get_cached_path(backbone: str) -> Path:
    path = files.get_cache_directory() / "weights" / f"{backbone}.safetensors"
    if path.exists():
        return path
    import huggingface_hub as hub

    network = BACKBONES[backbone]
    full = hub.try_to_load_from_cache(network.REPOSITORY, FILE, revision=network.REVISION)
    if isinstance(full, str):
        return Path(full)
    url = hub.hf_hub_url(network.REPOSITORY, FILE, revision=network.REVISION)
    try:
        tensors = _download_tensors(url, network.TENSORS)
        if compute_checksum(tensors) != network.SHA256:
            raise OSError("what arrived does not have the recorded checksum")
    except Exception as error:
        raise InputError(
            f"the weights of {backbone} are not cached and could not be fetched ({error}). "
            f"Download {url} and save it as {path}, or give its path as `weights`."
        ) from error
    with files.write_atomically(path) as temporary:
        safetensors.numpy.save_file(tensors, temporary)
    return path


def _download_tensors(url: str, prefixes: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Reads only the tensors needed, by byte range: VGG-3 is 7 MB of a 553 MB file."""
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers, http_backoff

    def fetch(start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        reply = http_backoff("GET", url, headers=headers, follow_redirects=True, timeout=timeout)
        if len(reply.raise_for_status().content) != stop - start:
            raise OSError("the server did not send the bytes asked for")
        return reply.content

    data_start = 8 + int.from_bytes(fetch(0, 8), "little")
    header = json.loads(fetch(8, data_start))

    def fetch_tensor(name: str) -> np.ndarray:
        start, stop = (data_start + offset for offset in header[name]["data_offsets"])
        return np.frombuffer(fetch(start, stop), "<f4").reshape(header[name]["shape"])

    names = [n for n in header if n.startswith(prefixes) and header[n]["dtype"] == "F32"]
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(fetch_tensor, names), strict=True))
