"""What an experiment keeps on disk or in a bucket. Every file appears atomically.

experiment.json     the format version, the config, the provenance, checksums of the data, the runs
encodings/          how the runs turn data into examples
runs/N/             the models of the chunk that begins with run N, without optimiser state
runs/N.fsjax        in its place, the model of a run of `Detector`
runs/N.json         their results
scores/N.npz        their test scores and labels
history/N.json      their metrics by epoch, and the seconds that they trained for
unfinished/N-*/     the whole training state of a chunk that takes long
tensorboard/        event files for each run
results.csv
"""

import io
import json
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fsjax import config as configs
from fsjax.engine import checkpoints, remote
from fsjax.engine.chunks import Chunk, StackedRuns, StreamedChunk
from fsjax.engine.devices import shard
from fsjax.errors import InputError, report_read_errors
from fsjax.evaluation import tables
from fsjax.experiment.trial import TestOutputs, Trial
from fsjax.modalities import AnyModality
from fsjax.modalities.base import Modality
from fsjax.pipeline import storage
from fsjax.serialization import archive, migration

FORMAT_VERSION = 4


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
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
        """Returns `experiment.json` in the current format. It needs none of the user's code."""
        if not self.is_started:
            raise InputError(f"{self.path}: holds no experiment; run train.py first")
        with report_read_errors(self._manifest):
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path}: was written by a newer fsjax; upgrade to open it")
            return migration.migrate_manifest(manifest)

    def read_complete_manifest(self) -> dict[str, Any]:
        """Also fills the config with the defaults of the fields that have been added since."""
        manifest = self.read_manifest()
        return manifest | {"config": configs.fill_defaults(manifest["config"])}

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        remote.write_bytes(self._manifest, json.dumps(manifest, indent=2).encode())

    def load_encodings(self) -> dict[str, Modality]:
        encodings = {}
        for path in remote.find_paths(self.path / "encodings", "*.zip"):
            with report_read_errors(path):
                tree = archive.read_archive(io.BytesIO(path.read_bytes()))
                encodings[path.stem] = archive.validate_tree(
                    migration.migrate_modality(tree), AnyModality
                )
        return encodings

    def save_encodings(self, fitted: dict[str, Modality]) -> None:
        for name in fitted.keys() - {
            path.stem for path in remote.find_paths(self.path / "encodings", "*.zip")
        }:
            archive.write_archive(buffer := io.BytesIO(), fitted[name])
            remote.write_bytes(self.path / "encodings" / f"{name}.zip", buffer.getvalue())

    def save_models(
        self, numbers: Sequence[int], finished: StackedRuns, oracle_aucs: list[float]
    ) -> None:
        tree = finished.fetch() | {"indices": np.array(numbers)}
        tree |= {"oracle_auc": np.array(oracle_aucs)} if oracle_aucs else {}
        checkpoints.save(self.path / "runs" / str(numbers[0]), tree)

    def save_detector(self, number: int, saved: storage.SavedModel) -> None:
        storage.write_model(buffer := io.BytesIO(), saved)
        remote.write_bytes(self.path / "runs" / f"{number}.fsjax", buffer.getvalue())

    def load_detector(self, number: int) -> storage.SavedModel | None:
        path: Any = self.path / "runs" / f"{number}.fsjax"
        return storage.load_model(path) if path.exists() else None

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
        """Returns the result of `StackedRuns.fetch`, and the runs' numbers as "indices"."""
        return migration.migrate_chunk(checkpoints.load(self.path / "runs" / str(first)))

    def save_results(
        self, trials: Sequence[Trial], outputs: Sequence[TestOutputs], rows: Sequence[tables.Row]
    ) -> None:
        """Marks the runs as finished, by writing their rows last."""
        first, arrays = trials[0].number, {}
        for trial, output in zip(trials, outputs, strict=True):
            arrays[f"{trial.number}.scores"] = output.scores
            arrays[f"{trial.number}.labels"] = trial.split.anomalous
        np.savez(buffer := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        remote.write_bytes(self.path / "scores" / f"{first}.npz", buffer.getvalue())
        by_number = {trial.number: row for trial, row in zip(trials, rows, strict=True)}
        remote.write_bytes(self.path / "runs" / f"{first}.json", json.dumps(by_number).encode())
        for directory in remote.find_paths(self.path / "unfinished", f"{first}-*"):
            directory.rmtree()

    def read_results(self) -> dict[int, tables.Row]:
        return self._read_run_files("runs")

    def read_scores(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Returns the test scores and labels by run number. Formats 1 to 3 did not keep them."""
        arrays: dict[str, np.ndarray] = {}
        for path in remote.find_paths(self.path / "scores", "[0-9]*.npz"):
            with report_read_errors(path):
                arrays |= np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        numbers = {name.partition(".")[0] for name in arrays}
        return {int(x): (arrays[f"{x}.scores"], arrays[f"{x}.labels"]) for x in numbers}

    def save_histories(self, histories: dict[int, dict[str, Any]]) -> None:
        content = json.dumps(histories).encode()
        remote.write_bytes(self.path / "history" / f"{min(histories)}.json", content)

    def read_histories(self) -> dict[int, dict[str, Any]]:
        stored = self._read_run_files("history")
        return {number: migration.migrate_history(history) for number, history in stored.items()}

    def write_table(self, rows: list[tables.Row]) -> None:
        remote.write_bytes(self.path / "results.csv", tables.to_csv(rows).encode())

    def prepare_progress(self, numbers: Sequence[int], chunk: Chunk) -> Callable[[], None]:
        """Copies a chunk's state to the host, and returns a function that saves that copy."""
        tree = {"leaves": jax.device_get(jax.tree.leaves(chunk.state)), "seconds": chunk.seconds}
        name = _get_checkpoint_name(numbers, chunk)
        position = f"{chunk.epoch}_{chunk.step}" if chunk.step else str(chunk.epoch)

        def save() -> None:
            older = self._list_progress(name)
            checkpoints.save(self.path / "unfinished" / f"{name}-{position}", tree)
            for directory in older.values():
                directory.rmtree()

        return save

    def restore_progress(self, numbers: Sequence[int], chunk: Chunk) -> None:
        """Sets a chunk to its latest saved state, if there is one."""
        saved = self._list_progress(_get_checkpoint_name(numbers, chunk))
        if not saved and len(numbers) == 1:  # Several devices can continue what one has begun.
            saved = self._list_progress(_get_checkpoint_name(numbers, chunk, (1, 1)))
        if saved:
            chunk.epoch, chunk.step = max(saved)
            stored = checkpoints.load(saved[max(saved)])
            state = jax.tree.unflatten(jax.tree.structure(chunk.state), stored["leaves"])
            state = jax.tree.map(lambda x, y: np.broadcast_to(x, y.shape), state, chunk.state)
            chunk.state = shard(state, chunk.devices)
            chunk.seconds = float(stored.get("seconds", 0))

    def _read_run_files(self, directory: str) -> dict[int, tables.Row]:
        rows: dict[str, tables.Row] = {}
        for path in remote.find_paths(self.path / directory, "[0-9]*.json"):
            with report_read_errors(path):
                rows |= json.loads(path.read_bytes())
        return {int(number): row for number, row in rows.items()}

    def _list_progress(self, name: str) -> dict[tuple[int, ...], Any]:
        """Returns a chunk's saves by epoch and step. One that Orbax never finished has a suffix."""
        paths = remote.find_paths(self.path / "unfinished", f"{name}-*")
        complete = (path for path in paths if not path.suffix and checkpoints.is_complete(path))
        return {(*map(int, path.name.split("-")[-1].split("_")), 0)[:2]: path for path in complete}


def _get_checkpoint_name(numbers: Sequence[int], chunk: Chunk, shape: tuple[int, ...] = ()) -> str:
    """It differs for another chunking, whose state would not fit. Those runs then start again."""
    shape = shape or chunk.runs.seed.shape
    layout = [numbers, shape, *["streamed"] * isinstance(chunk, StreamedChunk)]
    return f"{numbers[0]}-{zlib.crc32(json.dumps(layout).encode()):08x}"
