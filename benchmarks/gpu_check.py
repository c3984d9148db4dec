"""The whole check of an accelerator, in under 10 minutes and with no network, as a page of docs."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECONDS = 570
TESTS = "pytest -q --tb=short tests/kernels/test_device.py"
THROUGHPUT = "benchmarks.throughput --dtype auto"
# Each command with its share of the time. What one leaves unused passes to those after it.
PARTS = {
    "Tests": (f"{TESTS} -n 6", 2),
    "The 100-model table": ("benchmarks.paper_table", 2),
    "Beside tuned PyTorch": (
        f"{THROUGHPUT} --full --sizes accelerator --population 32 --jobs 24",
        8,
    ),
}
REHEARSAL = {
    "Tests": (f"{TESTS} -k attention_follows", 1),
    "The 100-model table": ("benchmarks.paper_table --smoke", 1),
    "Beside tuned PyTorch": (f"{THROUGHPUT} --sizes smoke --jobs 2 --only rows", 1),
}
DEVICES = "from fsjax import backend; print(backend.describe_devices())"


def run(arguments, seconds):
    """What it printed, and what went wrong."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    with tempfile.TemporaryFile("w+") as printed:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=printed, env=environment, start_new_session=True)
        try:
            fault = f"It failed with status {process.returncode}." if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            fault = f"It was stopped after {seconds:.0f} s."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        printed.seek(0)
        return printed.read().strip(), fault


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="at a small size, on any device")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    devices, fault = run(["-c", DEVICES], 60)
    if fault or (devices.endswith("cpu") and not options.rehearse):
        sys.exit(f"error: JAX finds no accelerator. {fault or devices}")
    versions = f"Python {platform.python_version()} and JAX {importlib.metadata.version('jax')}"
    page, faults = [f"# {devices}", f"From `make gpu-check`, with {versions}."], []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    parts = REHEARSAL if options.rehearse else PARTS
    for index, (title, (command, share)) in enumerate(parts.items()):
        shares_left = sum(share for _, share in list(parts.values())[index:])
        print(f"{title}...", flush=True)
        text, fault = run(
            ["-m", *command.split()], (deadline - time.monotonic()) * share / shares_left
        )
        text = f"```\n{text}\n```" if command.startswith("pytest") else text
        page += filter(None, [f"## {title}", f"`python -m {command}`", text, fault])
        faults += [f"{title}: {fault}"] if fault else []
        options.out.write_text("\n\n".join(page) + "\n", encoding="utf-8")
    print(f"Wrote {options.out}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
