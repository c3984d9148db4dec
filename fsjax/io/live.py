"""Rows of a text table from a pipe, as soon as each line is whole."""

import codecs
import csv
import enum
import io
import itertools
import math
import operator
import os
import select
import warnings
from collections.abc import Iterator

import pandas as pd

from fsjax.errors import InputError
from fsjax.io import text
from fsjax.io.dialect import Hints
from fsjax.io.headers import HEAD_ROWS, normalize_name
from fsjax.io.tables import TableSource

NAME = "standard input"
MAX_LINE_CHARACTERS = 1 << 20
# Windows cannot wait on a pipe.
MAX_TIMEOUT = 1e8 if os.name == "posix" else 0


class PipeSignal(enum.Enum):
    SILENCE = enum.auto()
    RESTART = enum.auto()  # The header has come again, as when a file is sent from its start.


def read_tables(
    pipe: io.BufferedIOBase, hints: Hints, timeout: float = math.inf
) -> Iterator[TableSource | PipeSignal]:
    """Whatever has arrived, each time. The header is the first line that has the model's names.

    Args:
        pipe: The input.
        hints: Of the model.
        timeout: The seconds without input after which `PipeSignal.SILENCE` is yielded.
    """
    names: list[str] = []
    delimiter, expected, passed = hints.given.delimiter, set(map(normalize_name, hints.names)), 0
    for lines in _read_lines(
        pipe, hints.given.encoding or hints.usual.encoding or "utf-8", timeout
    ):
        if lines is None:
            yield PipeSignal.SILENCE
            continue
        while lines and not names:
            mark = hints.given.delimiter or text.detect_delimiter(lines[:1], hints.names)
            cells = _split_line(lines[0], mark)
            if expected <= set(map(normalize_name, cells)):
                names = [cell.strip() for cell in cells] if expected else [""] * len(cells)
                delimiter = mark
            elif (passed := passed + 1) > HEAD_ROWS:
                break
            lines = lines[bool(expected) :]
        if passed > HEAD_ROWS:
            break
        rows = (row for line in lines if any(row := _split_line(line, delimiter)))
        marked = [([cell.strip() for cell in row] == names, row) for row in rows]
        for is_header, group in itertools.groupby(marked, operator.itemgetter(0)):
            if is_header:
                yield PipeSignal.RESTART
            elif kept := [
                row for _, row in group if _check_field_count(row, len(names), delimiter)
            ]:
                frame = pd.DataFrame(
                    kept, columns=names if expected else None, dtype="string[pyarrow]"
                )
                yield TableSource(frame, NAME, hints, delimiter)
    if not names:
        raise InputError(f"{NAME}: has no header with the columns {', '.join(hints.names[:20])}")


def _check_field_count(row: list[str], count: int, delimiter: str) -> bool:
    if len(row) != count:
        warnings.warn(
            f"{NAME}: skipped a line of {len(row)} fields, where the table has {count}: "
            f"{delimiter.join(row)[:60]!r}",
            stacklevel=2,
        )
    return len(row) == count


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return text.split_rows([line], delimiter)[0][0]
    except csv.Error:  # A field past `csv.field_size_limit`, so the line is skipped as ragged.
        return [line]


def _read_lines(
    pipe: io.BufferedIOBase, encoding: str, timeout: float
) -> Iterator[list[str] | None]:
    """Yields None after `timeout` seconds without input. An undecodable line is skipped."""
    decoder, rest = codecs.getincrementaldecoder(encoding)("replace"), ""
    while True:
        while timeout < MAX_TIMEOUT and not select.select([pipe], [], [], timeout)[0]:
            yield None
        block = pipe.read1(text.HEAD_BYTES)
        decoded = rest + decoder.decode(block, final=not block) + "\n" * (not block)
        *lines, rest = decoded.replace("\ufeff", "").replace("\r", "\n").split("\n")
        rest = rest[:MAX_LINE_CHARACTERS]
        for line in (line for line in lines if "\ufffd" in line):
            message = f"{NAME}: skipped a line that is not {encoding} text: {line[:60]!r}"
            warnings.warn(f"{message}. If many are, give --encoding", stacklevel=2)
        yield [line for line in lines if line.strip() and "\ufffd" not in line]
        if not block:
            return
