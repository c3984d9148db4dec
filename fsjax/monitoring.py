"""A log's events, and its rows judged as they come."""

import collections
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import field, structs

from fsjax import files
from fsjax.errors import InputError, report_read_errors
from fsjax.io.dialect import Dialect
from fsjax.io.source import compute_checksum
from fsjax.io.tables import TableSource
from fsjax.modalities.log import events
from fsjax.modalities.log.events import Record
from fsjax.modalities.log.modality import LogModality
from fsjax.modalities.log.sequential import SequentialModality
from fsjax.modalities.log.stream_state import STALE_DRIFT, StreamState
from fsjax.modalities.log.tracking import CLOSED, EventTracker, detect_outages
from fsjax.pipeline import storage
from fsjax.pipeline.model import Model
from fsjax.reporting.score_table import ScoreTable, collect_scores, iterate_score_tables, to_frame
from fsjax.serialization import archive
from fsjax.serialization.schema import Stored

# If most of this many of the latest rows are flagged, or of so many windows, the model is stale.
RECENT_ROWS, RECENT_WINDOWS = 1000, 4
# So many steps back in time, one after the other, are no late row and no change of the clocks.
MAX_BACKWARD_STEPS = 3


class MonitorState(Stored):
    format_version: int = field(name="format_version")
    encoding: int = field(name="encoding")  # A checksum of the scales that its values are on.
    rows: int = field(name="rows", default=0)
    recent: list[bool] = field(name="recent", default_factory=list)  # The latest verdicts.
    tracks: dict[str, StreamState] = field(name="tracks", default_factory=dict)
    trackers: dict[str, EventTracker] = field(name="trackers", default_factory=dict)
    machine_names: dict[str, str] = field(name="machine_names", default_factory=dict)
    event_count: int = field(name="event_count", default=0)
    # By machine and its tracker's own number, the numbers of the events that are open.
    open_events: dict[str, int] = field(name="open_events", default_factory=dict)
    journal: Any = field(name="journal", default=None)  # Of the command that writes its results.
    served_events: list[dict[str, Any]] = field(name="served_events", default_factory=list)


class Monitor:
    """Judges rows as they come, each by its past alone, so a backtest equals the live run.

    An estimator's `monitor` makes one. `stale` says whether the log has left the model behind,
    and `events` has the events that the latest `update` opened, updated or closed.
    """

    def __init__(
        self, model: Model, rate: float, dialect: Dialect, state: str | Path | None = None
    ) -> None:
        if (kind := model.modality.source) is not TableSource:
            raise InputError(f"live scoring needs a table, not {kind.noun}")
        self._model, self._dialect, self._threshold = model, dialect, model.find_threshold(rate)
        self.state = MonitorState(1, _compute_encoding_checksum(model))
        if state is not None:
            stored = load_state(Path(state).expanduser())
            if stored.encoding != self.state.encoding:
                raise InputError(f"{state}: is the state of another model's monitor")
            self.state = stored
        self._recent = collections.deque(self.state.recent, _get_recent_row_count(model))
        self._records: list[Record] = []

    def update(self, rows: Any, keep: Sequence[str] = ()) -> pd.DataFrame:
        """`inspect`'s table for these rows, with ids that go on and a log's `time`.

        One row may be a dict.
        """
        rows = pd.DataFrame([rows]) if isinstance(rows, dict) else rows
        table = self.score_source(self._model.modality.open(rows, self._dialect), keep)
        return to_frame(table)

    def score_source(self, source: Any, keep: Sequence[str] = ()) -> pa.Table:
        """`update`, for an open source. If it raises, the state is as it was."""
        modality, parts, was_stale = self._model.modality, None, self._is_mostly_flagged
        states, runs = {name: structs.replace(one) for name, one in self.state.tracks.items()}, []
        if isinstance(modality, SequentialModality):
            runs = modality.split_by_machine(source, states)
            parts = modality.encode_runs(source, runs, live=True)
        if any(state.max_backward >= MAX_BACKWARD_STEPS for state in states.values()):
            raise InputError(
                f"{source.name}: goes back in time, and live rows must come oldest first"
            )
        table, attributions = collect_scores(
            iterate_score_tables(self._model, source, self._threshold, keep, parts=parts)
        )
        self._records = []
        if isinstance(modality, LogModality) and self._threshold is not None:
            self._track_events(modality, source, runs, table, attributions)
        ids = self.state.rows + 1 + np.arange(len(table))
        self.state.tracks, self.state.rows = states, int(ids[-1])
        recent = table["is_anomaly"][-_get_recent_row_count(self._model) :]
        self._recent.extend(map(bool, recent.to_pylist()))
        if self._is_mostly_flagged and not was_stale:
            warnings.warn(describe_staleness(len(self._recent)), stacklevel=3)
        if (
            isinstance(modality, SequentialModality)
            and modality.axis
            and "time" not in table.column_names
        ):
            table = table.append_column("time", modality.axis.read_column(source))
        return table.set_column(0, "id", pa.array(ids))

    def report_silence(self) -> None:
        """Opens an outage for each machine. Call it when no row has come for `max_silence`."""
        self._records = []
        for machine, tracker in self.state.trackers.items():
            self._add_records((machine, *change) for change in tracker.open_outage())

    @property
    def max_silence(self) -> float:
        """The seconds without a row that are an outage."""
        axis = getattr(self._model.modality, "axis", None)
        return axis.get_max_silence() if axis else np.inf

    @property
    def events(self) -> pd.DataFrame:
        """The columns of the estimator's `events`, with each `event`'s number and its `status`."""
        return events.build_event_table(
            require_log(self._model), self._records, lambda rows: rows + 1, self.state.machine_names
        )

    @property
    def has_events(self) -> bool:
        return bool(self._records)

    @property
    def stale(self) -> bool:
        """Whether the log has left the model behind: by drift, or by being flagged for long."""
        drifts = (np.abs(state.offset).max() for state in self.state.tracks.values())
        return self._is_mostly_flagged or bool(max(drifts, default=0) >= STALE_DRIFT)

    def save(self, path: str | Path) -> None:
        """Writes what it knows of the past, which includes the latest rows."""
        if (path := Path(path).expanduser()).exists():
            storage.require_replaceable(path)
            with report_read_errors(path):
                is_state = "tracks" in archive.read_manifest(path)
            if not is_state:
                raise InputError(f"{path}: is a model, so a monitor's state does not replace it")
        with files.write_atomically(path) as temporary, temporary.open("wb") as file:
            archive.write_archive(file, structs.replace(self.state, recent=list(self._recent)))

    def _track_events(
        self,
        modality: LogModality,
        source: Any,
        runs: list[Any],
        table: pa.Table,
        attributions: Any,
    ) -> None:
        assert self._threshold is not None
        state, rules = self.state, events.build_rules(modality, self._threshold, live=True)
        if any(run.machine not in state.machine_names for run in runs) and modality.by:
            names = events.get_machine_names(modality, source, runs)
            state.machine_names |= {machine: str(name) for machine, name in names.items()}
        for run in runs:
            tracker = state.trackers.setdefault(run.machine, EventTracker())
            self._add_records(
                events.track_run(modality, run, tracker, table, attributions, rules, state.rows)
            )
        now = state.trackers[max(runs, key=lambda run: run.members[-1]).machine].elapsed
        for machine, tracker in state.trackers.items():
            if (
                now
                and tracker.elapsed
                and detect_outages(np.array([tracker.elapsed, now]), rules.max_silence)[0]
            ):
                self._add_records((machine, *change) for change in tracker.open_outage())

    def _add_records(self, records: Iterable[Record]) -> None:
        """Numbers the events across machines."""
        for machine, status, event in records:
            if (key := f"{event.number} {machine}") not in self.state.open_events:
                self.state.open_events[key] = self.state.event_count = self.state.event_count + 1
            number = (
                self.state.open_events.pop
                if status == CLOSED
                else self.state.open_events.__getitem__
            )(key)
            self._records.append((machine, status, structs.replace(event, number=number)))

    @property
    def _is_mostly_flagged(self) -> bool:
        return len(self._recent) == self._recent.maxlen and 2 * self._recent.count(True) > len(
            self._recent
        )


@contextlib.contextmanager
def hold_monitor(
    model: Model,
    rate: float,
    dialect: Dialect,
    state: Path,
    is_implicit: bool,
    is_new: bool = False,
) -> Iterator[Monitor]:
    """Locks a state file, and yields a monitor that goes on from it.

    Args:
        model: What scores.
        rate: The false-alarm rate.
        dialect: Of the rows.
        state: It need not exist.
        is_implicit: Whether the command chose the file. It then outlives a model: another one
            starts afresh, but for its numbering and its journal.
        is_new: Whether to discard what the file holds.
    """
    try:
        lock = filelock.FileLock(state.with_name(f".{state.name.lstrip('.')}.lock")).acquire(
            timeout=0
        )
    except filelock.Timeout:
        raise InputError(f"{state}: another fsjax command is using it") from None
    with lock:
        monitor = Monitor(model, rate, dialect)
        if is_new:
            state.unlink(missing_ok=True)
        if (
            state.exists()
            and is_implicit
            and (old := load_state(state)).encoding != monitor.state.encoding
        ):
            kept = {
                name: getattr(old, name)
                for name in ("rows", "event_count", "journal", "served_events")
            }
            monitor.state = structs.replace(monitor.state, **kept)
        elif state.exists():
            monitor = Monitor(model, rate, dialect, state)
        yield monitor


def load_state(path: Path) -> MonitorState:
    with report_read_errors(path), path.open("rb") as file:
        return archive.validate_tree(archive.read_archive(file), MonitorState)


def require_log(model: Model) -> LogModality:
    if not isinstance(model.modality, LogModality):
        raise InputError('events are for logs: fit with a window, such as "auto"')
    return model.modality


def find_events(
    model: Model, source: Any, parts: Iterable[ScoreTable], rate: float
) -> pd.DataFrame:
    """Returns the events, from the score tables of the whole of `source`."""
    modality, threshold = require_log(model), model.get_threshold(rate)
    return events.find_events(modality, source, *collect_scores(parts), threshold)


def estimate_false_events(model: Model, rate: float) -> tuple[float, str] | None:
    """Returns how many to expect from one machine, and in what time, if the model can tell."""
    threshold = model.find_threshold(rate)
    if not isinstance(model.modality, LogModality) or threshold is None or not len(model.held_out):
        return None
    flagged = (model.held_out > threshold) & ~np.isin(model.held_out_origins, model.outlier_indices)
    return events.estimate_false_events(model.modality, flagged, model.inputs)


def describe_staleness(rows: int) -> str:
    return (
        f"most of the last {rows:,} rows are flagged: either a fault lasts, or the model is stale"
    )


def _get_recent_row_count(model: Model) -> int:
    return max(RECENT_ROWS, RECENT_WINDOWS * getattr(model.modality, "window", 0))


def _compute_encoding_checksum(model: Model) -> int:
    baselines = list(getattr(model.modality, "baselines", {}).values())[:1]
    return compute_checksum(
        [np.array(model.modality.example_shape), *(one.standardizer.centre for one in baselines)]
    )
