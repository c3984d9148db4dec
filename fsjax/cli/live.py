"""`fsjax score --live`."""

import contextlib
import csv
import io
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import field

from fsjax import monitoring
from fsjax.cli import options, output
from fsjax.cli.results import EVENT_DECIMALS, Results
from fsjax.errors import InputError, RowError
from fsjax.evaluation.tables import escape_formula
from fsjax.io import live
from fsjax.io.dialect import Dialect
from fsjax.io.replay import Keys, ReplayFilter
from fsjax.io.tables import TableSource
from fsjax.pipeline.model import Model
from fsjax.reporting import journal
from fsjax.reporting.csv_files import append_rows, format_frame, format_header
from fsjax.serialization import archive
from fsjax.serialization.schema import Stored

STANDARD_STREAM = Path("-")
# The latest so many inputs without times are recognised when they are sent again.
MAX_INPUT_STARTS = 100


class Journal(Stored):
    appends: dict[str, journal.Append] = field(name="appends", default_factory=dict)
    input_starts: list[int] = field(name="input_starts", default_factory=list)  # In the row keys.


class LiveRun:
    """Scores inputs, and appends each row and each change of an event to the outputs once.

    Args:
        model: What scores.
        monitor: With the state so far.
        results: The outputs.
        state: Where the state is saved before each append, if anywhere.
    """

    def __init__(
        self, model: Model, monitor: monitoring.Monitor, results: Results, state: Path | None
    ) -> None:
        self.modality: Any = model.modality
        self.monitor, self.keep, self.state = monitor, results.keep, state
        self.row_count = self.flagged_count = self.skipped_count = 0
        self.stdout = sys.stdout.buffer if results.out == STANDARD_STREAM else None
        paths = {
            "scores": None if self.stdout else results.out,
            "events": results.events,
            "rows": state and _get_row_keys_path(state),
        }
        self.paths = {key: path for key, path in paths.items() if path}
        self.journal = archive.validate_tree(monitor.state.journal or {}, Journal)
        journal.complete_appends(self.journal.appends, self.paths)
        self.replay: ReplayFilter | None = None
        self.is_first_row = True

    def start_input(self) -> None:
        self.skipped_count += self.replay.skipped_count if self.replay else 0
        starts = None if getattr(self.modality, "axis", None) else [*self.journal.input_starts]
        self.replay = ReplayFilter(self.paths["rows"], starts) if self.state else None
        self.is_first_row = True

    def add_rows(self, source: TableSource) -> None:
        for readable, keys in _skip_bad_rows(self.modality.hash_rows, source):
            for new, new_keys in (
                self.replay.filter_rows(readable, keys) if self.replay else [(readable, keys)]
            ):
                self._score_rows(new, new_keys)

    def report_silence(self) -> None:
        self.monitor.report_silence()
        if self.monitor.has_events:
            self._commit({})

    def _score_rows(self, source: TableSource, keys: Keys) -> None:
        for scored, table in _skip_bad_rows(
            lambda rows: self.monitor.score_source(rows, self.keep), source
        ):
            if self.is_first_row and self.replay and not self.replay.skipped_count:
                start = journal.get_length(self.paths["rows"]) // 8
                self.journal.input_starts = [
                    *self.journal.input_starts[1 - MAX_INPUT_STARTS :],
                    start,
                ]
            own_keys = keys if scored is source else self.modality.hash_rows(scored)
            contents = {
                "scores": self._format_scores(table),
                "rows": own_keys.astype("<u8").tobytes(),
            }
            with _defer_interrupt():
                if self.stdout:  # A pipe cannot be read back, so a kill may repeat these rows.
                    self.stdout.write(contents["scores"])
                    self.stdout.flush()
                self._commit(contents)
            self.is_first_row, self.row_count = False, self.row_count + len(table)
            self.flagged_count += int(np.nansum(table["is_anomaly"].to_numpy()))

    def _format_scores(self, table: pa.Table) -> bytes:
        """An output that has a header already gets the columns that it names."""
        content, names = io.BytesIO(), _read_header(self.paths.get("scores"))
        if names:
            by_header = {escape_formula(name): name for name in table.column_names}
            if not set(names) <= by_header.keys() <= {*names, "time"}:
                raise InputError(
                    f"{self.paths['scores']}: has other columns than this run would add to it"
                )
            table = table.select([by_header[name] for name in names])
        elif not (self.stdout and self.row_count):
            content.write(format_header(table))
        append_rows(content, table)
        return content.getvalue()

    def _commit(self, contents: dict[str, bytes]) -> None:
        if (path := self.paths.get("events")) and (
            self.monitor.has_events or not journal.get_length(path)
        ):
            events, names = self.monitor.events.round(EVENT_DECIMALS), _read_header(path)
            if names not in ([], list(events)):
                raise InputError(f"{path}: has other columns than this run would add to it")
            contents["events"] = format_frame(events, header=not names).encode()
        journal.append_once(
            {key: contents[key] for key in contents.keys() & self.paths.keys()},
            self.paths,
            self._save,
        )

    def _save(self, appends: dict[str, journal.Append]) -> None:
        self.journal.appends, self.monitor.state.journal = appends, self.journal
        if self.state:
            self.monitor.save(self.state)


def run(
    model: Model,
    data: list[Path],
    results: Results,
    rate: float,
    dialect: Dialect,
    state: Path | None,
) -> None:
    if results != Results(results.out, None, None, results.keep, events=results.events):
        raise InputError(
            "--live writes scores and events alone: leave out --report, --label and the like"
        )
    if results.events:
        monitoring.require_log(model)
        model.get_threshold(rate)
    to_stdout, is_implicit = results.out == STANDARD_STREAM, state is None
    if (beside := results.events if to_stdout else results.out) and is_implicit:
        state = beside.with_name(f".{beside.name}.state")
    with contextlib.ExitStack() as held:
        # A service is stopped by this signal, and ends as on Ctrl-C.
        held.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        monitor = monitoring.Monitor(model, rate, dialect)
        if state:
            is_new = not state.exists() or bool(is_implicit and beside and not beside.exists())
            monitor = held.enter_context(
                monitoring.hold_monitor(model, rate, dialect, state, is_implicit, is_new)
            )
            if is_new:
                _get_row_keys_path(state).unlink(missing_ok=True)
        live_run = LiveRun(model, monitor, results, state)
        held.enter_context(contextlib.redirect_stdout(sys.stderr if to_stdout else sys.stdout))
        options.start_backend(model.modality.kind)
        live_run.start_input()
        timeout = monitor.max_silence if results.events else np.inf
        for piece in _read_pieces(model, data, dialect, timeout):
            if piece is live.PipeSignal.SILENCE:
                live_run.report_silence()
            elif piece is live.PipeSignal.RESTART:
                live_run.start_input()
            else:
                live_run.add_rows(piece)
        live_run.start_input()
        if live_run.skipped_count:
            output.print_message(
                f"Skipped {live_run.skipped_count:,} rows that were scored before."
            )
        output.print_message(f"Flagged {live_run.flagged_count:,} of {live_run.row_count:,}.")


@contextlib.contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Delays a first SIGINT or SIGTERM to the end of the block. A second one acts at once."""
    received: list[int] = []

    def record_signal(number: int, _: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            restore.callback(signal.signal, number, signal.signal(number, record_signal))
        yield
    if received:
        signal.raise_signal(received[0])


def _read_pieces(model: Model, data: list[Path], dialect: Dialect, timeout: float) -> Iterator[Any]:
    if data == [STANDARD_STREAM]:
        stdin: Any = sys.stdin
        return live.read_tables(stdin.buffer, model.modality.get_hints(dialect), timeout)
    source: Any = model.modality.open(options.unwrap_single(data), dialect)
    return source.iterate_pieces()


def _skip_bad_rows(function: Any, source: TableSource) -> Iterator[tuple[TableSource, Any]]:
    """Yields parts of `source` with their results, bisecting around rows that raise `RowError`."""
    try:
        result = function(source)
    except RowError as error:
        if len(source) == 1:
            warnings.warn(f"skipped a line: {error}", stacklevel=2)
            return
    else:
        yield source, result
        return
    for rows in np.array_split(np.arange(len(source)), 2):
        yield from _skip_bad_rows(function, source.take(rows))


def _get_row_keys_path(state: Path) -> Path:
    return state.with_name(f".{state.name.lstrip('.')}.rows")


def _read_header(path: Path | None) -> list[str]:
    if not path or not journal.get_length(path):
        return []
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return next(csv.reader(file))
