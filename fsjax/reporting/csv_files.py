"""Writes score tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from jaxtyping import Float
from tqdm import tqdm

from fsjax import files
from fsjax.evaluation.tables import FORMULA, escape_formula


def write_scores(
    out: Path, tables: Iterable[pa.Table], total: int | None
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Streams the rows to `out`, and returns the scores and p-values, NaN where there are none."""
    scores, p_values, written = [], [], None
    with (
        files.write_atomically(out) as temporary,
        temporary.open("wb") as file,
        ThreadPoolExecutor(1) as writer,  # Writes a part while the next is scored.
        tqdm(total=total, desc="scoring", unit="", leave=False, disable=None, delay=1) as bar,
    ):
        for table in tables:
            if written:
                written.result()
            else:
                file.write(format_header(table))
            written = writer.submit(append_rows, file, table)
            scores.append(table["score"].to_numpy())
            p_values.append(table["p_value"].to_numpy())
            bar.update(len(table))
        if written:
            written.result()
    return np.concatenate(scores, dtype=float), np.concatenate(p_values)


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    files.write_text(path, format_frame(frame))


def format_frame(frame: pd.DataFrame, header: bool = True) -> str:
    safe = frame.map(lambda cell: escape_formula(cell) if isinstance(cell, str) else cell)
    return safe.to_csv(index=False, header=header, lineterminator="\n")


def format_header(table: pa.Table) -> bytes:
    """Arrow would put every name in quotes."""
    writer = csv.writer(names := io.StringIO(), lineterminator="\n")
    writer.writerow(map(escape_formula, table.column_names))
    return names.getvalue().encode()


def append_rows(file: BinaryIO, table: pa.Table) -> None:
    pa.csv.write_csv(
        _prepare_for_spreadsheets(table), file, pa.csv.WriteOptions(include_header=False)
    )


def _prepare_for_spreadsheets(table: pa.Table) -> pa.Table:
    """Rounds the p-values, and escapes any text that would be run as a formula."""
    columns = {
        name: _escape_formulas(column)
        if column.type in (pa.string(), pa.large_string())
        else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return pa.table(columns | {"p_value": pc.round(table["p_value"].cast(pa.float64()), 6)})


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Escapes text that begins as a formula does, unless it is a negative number."""
    if not pc.any(is_formula := pc.match_substring_regex(column, FORMULA)).as_py():
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, r"^[-+][0-9.,]+$"))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
