"""What the benchmarks share: where the data is, and how to run a config."""

import argparse
import dataclasses
import functools
import importlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsjax.evaluation import tables
from fsjax.threads import count_cores

# Where Debian's package dataset-fashion-mnist puts it.
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def build_parser(description: str | None, parts: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a directory laid out as docs/benchmarks.md says")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    return parser


def list_small_image_sources(data: Path) -> dict[str, str]:
    """The source of each ten-class set, by the name that its configs have."""
    fashion = data / "fashion_mnist"
    return {
        "mnist": str(data / "mnist"),
        "fashion_mnist": str(fashion) if fashion.exists() else FASHION_MNIST,
        "cifar10": str(data / "cifar10.npz"),
    }


def load_arrays(source: str | Path) -> Any:
    """A labelled set with its examples as arrays, and its series of one length."""
    from fsjax import modalities
    from fsjax.datasets import sources
    from fsjax.io.dispatch import open_source
    from fsjax.modalities.base import Options

    dataset = sources.load(str(source))
    train, test = open_source(dataset.x_train), open_source(dataset.x_test)
    modality = modalities.fit_modality(train, Options(standardise=False, colour=False))
    x_train, x_test = (np.concatenate(list(modality.examples(x))) for x in (train, test))
    return dataclasses.replace(dataset, x_train=x_train, x_test=x_test)


def run(config_name: str, changes: dict[str, Any]) -> list[tables.Row]:
    """Runs a file of configs/ with some fields changed, as `train.py` would, and keeps nothing."""
    return train_config(importlib.import_module(f"configs.{config_name}").get_config(), changes)


def train_config(config: Any, changes: dict[str, Any]) -> list[tables.Row]:
    from fsjax import experiment  # Not above, or the peers would import JAX too.

    config.update_from_flattened_dict(changes)
    with tempfile.TemporaryDirectory() as workdir:
        return experiment.train(config, workdir)


def time_call(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def time_process(*arguments: str) -> tuple[float, float]:
    """Runs Python afresh, and returns the seconds that it took and its peak memory in GB."""
    # Through a small parent, since a child's peak starts at the size of whatever forked it.
    watch = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", watch, sys.executable, *arguments]
    seconds, kilobytes = time_call(subprocess.check_output, command)
    return seconds, int(kilobytes) * 1024 / 1e9


def use_compilation_cache(directory: Path) -> None:
    """For the processes that this one starts."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def show(*cells: Any) -> None:
    """Prints a row of a Markdown table as soon as it is known."""
    text = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(text)} |", flush=True)


@functools.cache
def print_provenance() -> None:
    """Prints the first line of a result file: the command, the commit and the hardware."""
    module = getattr(sys.modules["__main__"].__spec__, "name", "").removesuffix(".__main__")
    arguments = ("DATA" if Path(one).is_dir() else one for one in sys.argv[1:])
    commit = subprocess.getoutput("git rev-parse --short HEAD 2>/dev/null") or "unknown"
    cpu = subprocess.getoutput("sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo 2>/dev/null")
    command = shlex.join(["python", "-m", module, *arguments])
    print(f"`{command}`, commit {commit}, {count_cores()} cores of {cpu or platform.machine()}")


def print_header(*names: str) -> None:
    print_provenance()
    print()
    show(*names)
    show(*["---"] * len(names))
