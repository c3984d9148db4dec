"""What an experiment keeps on disk or in a bucket. Every file appears atomically.

experiment.json     the format version, the config, checksums of the data, and what each run is
encodings/          how the runs turn data into examples
runs/N/             the models of the chunk that begins with run N, without optimiser state
runs/N.json         their results
history/N.json      their loss and spread by epoch, and the seconds that they trained for
unfinished/N-*/     the whole training state of a chunk that takes long
tensorboard/        an event file for each run
results.csv
"""

import io
import json
import zlib
from pathlib import Path
from typing import Any

import jax

from fsjax import config as configs
from fsjax.engine import checkpoints, remote
from fsjax.engine.devices import shard
from fsjax.engine.population import Chunk, StreamedChunk, TrainedRun
from fsjax.errors import InputError, report_read_errors
from fsjax.evaluation import tables
from fsjax.modalities import AnyModality
from fsjax.modalities.base import Modality
from fsjax.serialization import archive, migration

FORMAT_VERSION = 3


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = remote.resolve_path(path)
        self._manifest = self.path / "experiment.json"
        with report_read_errors(self.path):
            if self.path.exists() and not self.path.is_dir():
                raise InputError(f"{self.path}: is a file, so cannot be a workdir")

    @property
    def is_started(self) -> bool:
        return self._manifest.exists()

    def lock(self, host: int) -> remote.Lock:
        return remote.Lock(self.path / f".lock-{host}")

    def read_manifest(self) -> dict[str, Any]:
        if not self.is_started:
            raise InputError(f"{self.path}: holds no experiment; run train.py first")
        with report_read_errors(self._manifest):
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path}: was written by a newer fsjax; upgrade to open it")
            manifest = migration.migrate_manifest(manifest)
            return manifest | {"config": configs.fill_defaults(manifest["config"])}

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        remote.write_bytes(self._manifest, json.dumps(manifest, indent=2).encode())

    def load_encodings(self) -> dict[str, Modality]:
        result = {}
        for path in remote.find_paths(self.path / "encodings", "*.zip"):
            with report_read_errors(path):
                tree = archive.read_archive(io.BytesIO(path.read_bytes()))
                result[path.stem] = archive.validate_tree(tree, AnyModality)
        return result

    def save_encodings(self, fitted: dict[str, Modality]) -> None:
        for name in fitted.keys() - {
            path.stem for path in remote.find_paths(self.path / "encodings", "*.zip")
        }:
            archive.write_archive(buffer := io.BytesIO(), fitted[name])
            remote.write_bytes(self.path / "encodings" / f"{name}.zip", buffer.getvalue())

    def save_models(self, finished: dict[str, Any]) -> None:
        checkpoints.save(self.path / "runs" / str(finished["indices"][0]), finished)

    def list_stored_chunks(self, *, untested: bool = False) -> list[int]:
        """Returns the index of the first run of each stored chunk."""
        paths = {path.name: path for path in remote.find_paths(self.path / "runs", "[0-9]*")}
        return sorted(
            int(name)
            for name, path in paths.items()
            if name.isdigit()
            and not (untested and f"{name}.json" in paths)
            and checkpoints.is_complete(path)
        )

    def load_models(self, first: int) -> dict[str, Any]:
        stored = checkpoints.load(self.path / "runs" / str(first))
        return stored | {"model": migration.migrate_variables(stored["model"])}

    def save_results(self, rows: dict[int, tables.Row]) -> None:
        remote.write_bytes(self.path / "runs" / f"{min(rows)}.json", json.dumps(rows).encode())
        for directory in remote.find_paths(self.path / "unfinished", f"{min(rows)}-*"):
            directory.rmtree()

    def read_results(self) -> dict[int, tables.Row]:
        return self._read_run_files("runs")

    def save_history(self, chunk: Chunk, runs: list[TrainedRun]) -> None:
        seconds = chunk.seconds * chunk.population.shard_count / chunk.runs.seed.size
        history = {
            index: {
                "seconds": seconds,
                "losses": run.losses.tolist(),
                "spreads": run.spreads.tolist(),
            }
            for index, run in zip(chunk.indices, runs, strict=True)
        }
        remote.write_bytes(
            self.path / "history" / f"{min(history)}.json", json.dumps(history).encode()
        )

    def read_history(self) -> dict[int, tables.Row]:
        return self._read_run_files("history")

    def write_table(self, rows: list[tables.Row]) -> None:
        remote.write_bytes(self.path / "results.csv", tables.to_csv(rows).encode())

    def save_progress(
        self, chunk: Chunk, position: tuple[int, int], seconds: float, state: Any
    ) -> None:
        """`position` is the next epoch, and the next step of it."""
        older, (epoch, step) = self._list_progress(chunk), position
        path = (
            self.path
            / "unfinished"
            / f"{_get_checkpoint_name(chunk)}-{epoch}{f'_{step}' * bool(step)}"
        )
        checkpoints.save(path, {"leaves": jax.tree.leaves(state), "seconds": seconds})
        for directory in older.values():
            directory.rmtree()

    def restore_progress(self, chunk: Chunk) -> None:
        if saved := self._list_progress(chunk):
            chunk.epoch, chunk.step = max(saved)
            stored = checkpoints.load(saved[max(saved)])
            state = jax.tree.unflatten(jax.tree.structure(chunk.state), stored["leaves"])
            chunk.state = shard(state, chunk.population.devices)
            chunk.seconds = float(stored.get("seconds", 0))

    def _read_run_files(self, directory: str) -> dict[int, tables.Row]:
        rows: dict[str, tables.Row] = {}
        for path in remote.find_paths(self.path / directory, "[0-9]*.json"):
            with report_read_errors(path):
                rows |= json.loads(path.read_bytes())
        return {int(index): row for index, row in rows.items()}

    def _list_progress(self, chunk: Chunk) -> dict[tuple[int, ...], Any]:
        """The saves of this chunk by position. Those that Orbax never finished have a suffix."""
        result = remote.find_paths(self.path / "unfinished", f"{_get_checkpoint_name(chunk)}-*")
        full = (path for path in result if not path.suffix and checkpoints.is_complete(path))
        return {(*map(int, path.name.split("-")[-1].split("_")), 0)[:2]: path for path in full}


def _get_checkpoint_name(chunk: Chunk) -> str:
    """Differs for another chunking, whose state would not fit: those runs then start again."""
    layout = json.dumps(
        [chunk.indices, chunk.runs.seed.shape, *["streamed"] * isinstance(chunk, StreamedChunk)]
    )
    return f"{chunk.indices[0]}-{zlib.crc32(layout.encode()):08x}"
