"""Table files, one or several, as frames a part at a time."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from fsjax.errors import InputError, report_read_errors
from fsjax.io import cells
from fsjax.io.dialect import Dialect, Hints
from fsjax.io.headers import HEAD_ROWS, find_header, normalize_name, warn_skipped_rows
from fsjax.io.text import DECOMPRESSORS, TextTable

WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
# What is taken from a directory. A file that is named may have any suffix.
SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".log", *WORKBOOKS, *PARQUET, *DECOMPRESSORS)
PART_ROWS = 16384
MAX_CACHED_BYTES = 1 << 27
# Cells and their total are rounded separately.
TOTAL_RELATIVE_TOLERANCE = 0.005

_TOTAL_LABEL = r"(?i)\s*((grand )?totals?|sum):?\s*"


class TableFiles:
    """The rows of each file in turn, in the columns of the first."""

    def __init__(self, paths: list[Path], hints: Hints) -> None:
        self.paths, self.hints = paths, hints
        self.first_rows: dict[int, Path] = {}  # Of each file that has been reached, from 0.
        self._texts: dict[Path, TextTable] = {}
        self._cached_frames: list[pd.DataFrame] | None = None
        self._unread_frames: Iterator[pd.DataFrame] | None = None
        for path in paths:
            if path.suffix.lower() not in (*WORKBOOKS, *PARQUET):
                with report_read_errors(path):
                    self._texts[path] = TextTable(path, hints)
        dialects = [text.dialect for text in self._texts.values()] or [Dialect()]
        if len({dialect.delimiter for dialect in dialects}) > 1:
            raise InputError(
                f"{paths[0]} and the other files differ in delimiter; give them one at a time"
            )
        self.dialect = dialects[0]

    def peek_first_frame(self) -> pd.DataFrame | None:
        """Returns the first frame, which the next `iterate_frames` does not parse again."""
        if (frame := next(parser := self._parse_frames(), None)) is not None:
            self._unread_frames = itertools.chain([frame], parser)
        return frame

    def iterate_frames(self) -> Iterator[pd.DataFrame]:
        """Parses the files once, unless their frames are too large to cache."""
        if self._cached_frames is not None:
            yield from self._cached_frames
            return
        frames, byte_count = list[pd.DataFrame](), 0
        parser, self._unread_frames = self._unread_frames or self._parse_frames(), None
        for frame in parser:
            byte_count += frame.memory_usage().sum()
            frames = [*frames, frame] if byte_count <= MAX_CACHED_BYTES else []
            yield frame
        self._cached_frames = frames or None

    def _parse_frames(self) -> Iterator[pd.DataFrame]:
        names: list[str] = []
        rows = 0
        for path in self.paths:
            self.first_rows[rows] = path
            with report_read_errors(path):
                frames: Iterator[Any] = itertools.chain(self._read_rows(path), [None])
                for frame, following in itertools.pairwise(frames):
                    names = names or list(frame)
                    if following is None and self._is_total_row(path, frame.iloc[-1:]):
                        warn_skipped_rows(path, "a row of totals", frame.iloc[-1].dropna())
                        frame = frame[:-1]
                    frame = _align_columns(frame, names, path, self.hints)
                    rows += len(frame)
                    yield frame

    def _read_rows(self, path: Path) -> Iterator[pd.DataFrame]:
        if path in self._texts:
            frames = self._texts[path].iterate_frames()
        elif path.suffix.lower() in WORKBOOKS:
            frames = _read_workbook(path, self.hints)
        else:
            frames = _read_parquet(path)
        return filter(len, (_drop_repeated_headers(path, frame) for frame in frames))

    def _is_total_row(self, path: Path, last_row: pd.DataFrame) -> bool:
        """Returns whether the last row is labelled as a total, and a cell in it sums its column."""
        if not last_row.iloc[:, 0].astype(str).str.fullmatch(_TOTAL_LABEL).any():
            return False
        totals, sums = _sum_columns(last_row), sum(map(_sum_columns, self._read_rows(path)))
        is_sum = np.isclose(sums - totals, totals, TOTAL_RELATIVE_TOLERANCE, 0) & (totals != 0)
        return bool(is_sum.any() or not totals.any())


def _read_workbook(path: Path, hints: Hints) -> Iterator[pd.DataFrame]:
    """Reads the first visible sheet. Cells keep their types."""
    from python_calamine import SheetVisibleEnum

    with pd.ExcelFile(path, engine="calamine") as book:
        sheets = [one for one in book.book.sheets_metadata if one.name in book.sheet_names]
        name, *other_names = [one.name for one in sheets if one.visible == SheetVisibleEnum.Visible]
        frame = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
    if other_names:
        listed = ", ".join(map(repr, other_names))
        warnings.warn(
            f"{path}: only the first sheet, {name!r}, is read, and not {listed}", stacklevel=1
        )
    rows = [list(map(str, row)) for row in frame.head(HEAD_ROWS).to_numpy()]
    names, first = find_header(rows, frame.shape[1], path, hints)
    yield frame.where(frame != "")[first:].set_axis(names, axis=1).dropna(how="all")


def _read_parquet(path: Path) -> Iterator[pd.DataFrame]:
    """A named index that pandas saved becomes a column, as it would in a CSV file."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        for frame in (batch.to_pandas() for batch in file.iter_batches(PART_ROWS)):
            names = [one for one in frame.index.names if one in file.schema.names]
            yield frame.reset_index(names) if names else frame


def _sum_columns(frame: pd.DataFrame) -> Float[np.ndarray, "2 columns"]:
    """Returns the sums under each decimal mark."""
    parsed = [
        [cells.parse_numbers(column, mark)[0] for _, column in frame.items()] for mark in ".,"
    ]
    return np.nan_to_num(parsed, posinf=0, neginf=0).sum(-1)


def _align_columns(frame: pd.DataFrame, names: list[str], path: Path, hints: Hints) -> pd.DataFrame:
    """Reorders to `names`. Only columns that a model does not use may differ between files."""
    if list(frame) == names:
        return frame
    actual, expected = ([normalize_name(str(name)) for name in each] for each in (frame, names))
    differing = set(actual) ^ set(expected)
    if len(set(actual)) < len(actual) or (
        differing & set(map(normalize_name, hints.names)) if hints.names else differing
    ):
        raise InputError(
            f"{path}: has other columns than the first file: {', '.join(map(str, frame))}"
        )
    return frame.set_axis(actual, axis=1).reindex(columns=expected).set_axis(names, axis=1)


def _drop_repeated_headers(path: Path, frame: pd.DataFrame) -> pd.DataFrame:
    """Files that were concatenated, and loggers that restart, repeat their header."""
    if not frame.columns[-1] or not (frame.iloc[:, -1] == frame.columns[-1]).any():
        return frame
    text = frame.astype("string").fillna("").to_numpy(object)
    if not (data_mask := (text != frame.columns.to_numpy(object)).any(1)).all():
        warn_skipped_rows(path, "each repeat of the header", frame.columns)
    return frame[data_mask]
