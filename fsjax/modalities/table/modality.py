"""Tables. Encoded, a row is each used column's numbers, then a flag for each that had gaps."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int, UInt64
from msgspec import field, structs

from fsjax.errors import InputError
from fsjax.io.dialect import Dialect, Hints
from fsjax.io.tables import MAX_COLUMNS, Part, TableSource
from fsjax.modalities import reasons
from fsjax.modalities.base import (
    EXPORT_CHECK_EXAMPLE_COUNT,
    CalibrationConfig,
    EncodedBatch,
    Examples,
    Explanations,
    ExportInterface,
    Illustration,
    Modality,
    Options,
    ScoredInputs,
    TrainingSet,
    select_input_dtype,
)
from fsjax.modalities.standardizer import MISSING_VALUE, Standardizer
from fsjax.modalities.table.columns import (
    AnyColumn,
    CounterColumn,
    NumberColumn,
    TimeColumn,
    UnusedColumn,
    UnusedReason,
)
from fsjax.threads import map_in_threads

# Scales are measured on about this many values of a larger table.
MAX_SAMPLE_VALUES = 1 << 24
MAX_CELL_CHARACTERS = 60

Values = Float[np.ndarray, "rows width"]


class TableModality(Modality, tag="table"):
    columns: list[AnyColumn] = field(name="columns")
    named: bool = field(name="named")
    gapped: Int[np.ndarray, " gapped"] = field(name="gapped")
    standardizer: Standardizer | None = field(name="standardiser")
    # The 1st and 99th percentiles, for the report.
    normal_range: Float[np.ndarray, "2 width"] = field(name="normal_range")
    dialect: Dialect = field(name="dialect")  # Of the normal data, and the default for later files.

    source: ClassVar = TableSource
    kind: ClassVar = "table"

    @classmethod
    def from_columns(cls, columns: list[AnyColumn], source: TableSource, options: Options) -> Self:
        measured = build_standardization_mask(columns, source)
        values, standardizer = _sample_values(columns, source), None
        if options.standardise:
            standardizer = Standardizer.fit(values, len(values), measured, tails=True)
        gapped, dialect = np.flatnonzero(np.isnan(values).any(0)), source.dialect
        return cls(
            columns, source.named, gapped, standardizer, compute_normal_range(values), dialect
        )

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (len(self.owners),)

    @property
    def owners(self) -> Int[np.ndarray, " encoded"]:
        """The column that each encoded number comes from."""
        owners = np.repeat(np.arange(len(self.columns)), [column.width for column in self.columns])
        return np.concatenate([owners, owners[self.gapped]])

    def get_hints(self, given: Dialect) -> Hints:
        return Hints(
            given, self.dialect, self.list_source_names() if self.named else [], fitted=True
        )

    def list_source_names(self) -> list[str]:
        return [name for column in self.columns for name in column.list_source_names()]

    def find_column_positions(self, source: TableSource) -> Sequence[int]:
        """Returns each column's position, or -1: by name if both have names, else in order."""
        if self.named and source.named:
            return [_find_column(source, column) for column in self.columns]
        if (given := len(source.columns)) != (fitted := len(self.columns)):
            message = f"{source.name}: has {given} columns, but the model was fitted on {fitted}"
            if isinstance(source.table, np.ndarray):  # scikit-learn's tools look for these words.
                message += (
                    f". X has {given} features, but it is expecting {fitted} features as input"
                )
            raise InputError(message)
        return range(fitted)

    def encode(self, source: TableSource) -> Iterator[EncodedBatch]:
        positions, width = self._resolve_columns(source), self.normal_range.shape[1]
        parsed = (
            (parse_numbers(self.columns, positions, source, p), p)
            for p in source.iterate_parts(width)
        )
        yield from map_in_threads(
            lambda pair: EncodedBatch(self.encode_numbers(pair[0]), pair[1].first - 1, pair[1]),
            parsed,
        )

    def hash_rows(self, source: TableSource) -> UInt64[np.ndarray, " rows"]:
        """Returns keys that are equal for rows that the model reads alike."""
        numbers = parse_numbers(
            self.columns, self._resolve_columns(source), source, source.load_all()
        )
        return hash_numbers(numbers)

    def get_calibration_config(self) -> CalibrationConfig:
        return CalibrationConfig(excuses_neighbors=True)

    def get_export_interface(self) -> ExportInterface:
        """Rows in and around the normal ranges, with a gap and an infinity in the last two."""
        ranges = [
            one.get_typical_range(*self.get_normal_range(at)) for at, one in enumerate(self.columns)
        ]
        low, high = np.transpose(ranges)
        spans = np.linspace(0.2, 3, EXPORT_CHECK_EXAMPLE_COUNT)[:, None] * (high - low)
        x = (low + high) / 2 + spans * np.random.default_rng(0).uniform(-0.5, 0.5, spans.shape)
        x[-2:, self.owners[0]] = np.nan, np.inf
        used = np.unique(self.owners)
        kind = select_input_dtype(high[used], (high - low)[used] / 4)
        if any(isinstance(one, TimeColumn) for one in self.columns):
            kind = np.float64
        return ExportInterface(
            [x.astype(kind)], {"columns": [one.describe_for_export() for one in self.columns]}
        )

    def encode_numbers(self, x: Float[Any, "rows columns"]) -> Float[Any, "rows encoded"]:
        return self._standardize(expand_numbers(self.columns, x))

    def map_explanations(
        self, explained: Explanations, source: Any
    ) -> Float[np.ndarray, "n columns"]:
        owners = self.owners
        if np.array_equal(owners, np.arange(len(self.columns))):
            return explained
        totals = np.zeros((len(self.columns), len(explained)), np.float32)
        np.add.at(totals, owners, explained.T)
        return totals.T

    def format_reasons(
        self,
        explained: Explanations,
        source: Any,
        part: EncodedBatch,
        selected: Int[np.ndarray, " n"],
    ) -> Any:
        positions = self.find_column_positions(source)
        return reasons.format_reasons(
            self.map_explanations(explained, source),
            [column.name for column in self.columns],
            lambda column, rows: format_cells(part.cells, positions[column], selected[rows]),
        )

    def illustrate(
        self, source: TableSource, cases: list[int], scored_inputs: ScoredInputs
    ) -> tuple[list[Illustration], list[str]]:
        taken, positions = source.take(cases), self.find_column_positions(source)

        def describe_cell(row: int, index: int, share: float) -> dict[str, Any]:
            (value,) = format_cells(taken.load_all(), positions[index], np.array([row])).to_pylist()
            name = self.columns[index].name
            normal = self.columns[index].format_normal_range(*self.get_normal_range(index))
            return {"name": name, "value": value, "normal": normal, "share": share}

        return [
            {
                "columns": [
                    describe_cell(row, *top_columns)
                    for top_columns in reasons.get_top_attributions(contributions)
                ]
            }
            for row, contributions in enumerate(
                self.map_explanations(scored_inputs.explain(cases), source)
            )
        ], []

    def set_report_examples(self, source: TableSource) -> Self:
        self._resolve_columns(source)
        return structs.replace(
            self, normal_range=compute_normal_range(_sample_values(self.columns, source))
        )

    def get_column_names(self) -> list[str | None]:
        return [column.name if self.named else None for column in self.columns]

    def uses_column(self, source: TableSource, column: str) -> bool:
        pairs = zip(self.columns, self.find_column_positions(source), strict=True)
        return source.require_column(column) in [
            position for one, position in pairs if one.is_required
        ]

    def describe_columns(self) -> dict[str, str]:
        return {column.name: str(column) for column in self.columns}

    def list_unused_columns(self) -> list[str]:
        unused = (one for one in self.columns if isinstance(one, UnusedColumn))
        return [
            one.name
            for one in unused
            if one.why not in (UnusedReason.IGNORED, UnusedReason.TIME, UnusedReason.MACHINE)
        ]

    def select_training_set(self, source: Any, indices: Int[np.ndarray, " n"]) -> TrainingSet:
        """Adds the times in the first column of dates, if there is one."""
        training = super().select_training_set(source, indices)
        for column, position in zip(self.columns, self.find_column_positions(source), strict=True):
            if isinstance(column, TimeColumn):
                taken = source.take(indices)
                times = column.parse(taken, taken.load_all(), position)
                return dataclasses.replace(training, times=times)
        return training

    def estimate_recurrence_probability(self, distinct: Examples) -> Float[np.ndarray, " n"]:
        """Multiplies each value's frequency in these rows, as if the columns were independent."""
        chance, owners = np.ones(len(distinct)), self.owners
        for column in np.unique(owners)[:64]:
            mixed = distinct[:, owners == column] @ np.sqrt(2 + np.arange((owners == column).sum()))
            _, inverse_indices, counts = np.unique(
                mixed.round(9), return_inverse=True, return_counts=True
            )
            chance *= (counts[inverse_indices] - 0.99) / len(distinct)
        return chance

    def select_category_codes(self, examples: Examples) -> Float[np.ndarray, "n codes"]:
        coded = [not flag for column in self.columns for flag in column.measured]
        return examples[:, np.flatnonzero(coded + [True] * len(self.gapped))]

    def extend_vocabulary(self, source: TableSource) -> Self:
        pairs = zip(self.columns, self.find_column_positions(source), strict=True)
        part = source.load_all()
        columns = [
            one.extend_vocabulary(part.get_column(at)) if one.is_required else one
            for one, at in pairs
        ]
        return structs.replace(self, columns=columns)

    def get_kept_column(self, source: TableSource, part: EncodedBatch, column: str) -> Any:
        return part.cells.get_column(source.require_column(column))

    def get_normal_range(self, index: int) -> Float[np.ndarray, " 2"]:
        return self.normal_range[:, (self.owners == index).argmax()]

    def _standardize(self, values: Values) -> Examples:
        values = self.standardizer(values) if self.standardizer else values.astype(np.float32)
        return self._encode_missing(values, self.standardizer)

    def _encode_missing(self, values: Any, standardizer: Standardizer | None) -> Examples:
        """Replaces NaN in standardised values: with 0 and a flag where normal data had gaps."""
        xp = values.__array_namespace__()
        missing_value = standardizer.missing_value if standardizer else MISSING_VALUE
        fill = np.full(values.shape[1], missing_value, np.float32)
        fill[self.gapped] = 0
        values = xp.where(gaps := xp.isnan(values), fill, values)
        return xp.hstack([values, gaps[:, self.gapped]]) if len(self.gapped) else values

    def _resolve_columns(self, source: TableSource) -> Sequence[int]:
        """Returns the columns' positions, and infers the decimal mark from the numbers there."""
        pairs = zip(self.columns, positions := self.find_column_positions(source), strict=True)
        source.resolve_decimal_mark(
            at for one, at in pairs if type(one) in (NumberColumn, CounterColumn)
        )
        return positions


def _find_column(source: TableSource, column: AnyColumn) -> int:
    if column.is_required:
        return source.require_column(column.name)
    position = source.find_column(column.name) if column.is_parsed else None
    return -1 if position is None else position


def build_standardization_mask(
    columns: list[AnyColumn], source: TableSource
) -> Bool[np.ndarray, " width"]:
    """Returns which of their numbers are to be standardised."""
    measured = np.array([flag for column in columns for flag in column.measured], bool)
    if not any(column.is_required for column in columns):
        decided = "; ".join(f"{column.name}: {column}" for column in columns[:10])
        raise InputError(f"{source.name}: has no column to learn from ({decided})")
    if len(measured) > MAX_COLUMNS:
        raise InputError(
            f"{source.name}: its categories make {len(measured):,} columns, past the limit of "
            f"{MAX_COLUMNS:,}; leave some out with --ignore or ignore="
        )
    return measured


def parse_numbers(
    columns: list[AnyColumn], positions: Sequence[int], source: TableSource, part: Part
) -> Float[np.ndarray, "rows columns"]:
    """Returns a number for each cell, as `Column.parse` gives it, and NaN in an unused column."""
    if all(one.is_plain_number for one in columns):
        if isinstance(part.rows, np.ndarray):
            return part.rows
        if all(isinstance(kind, np.dtype) and kind.kind in "fiu" for kind in part.rows.dtypes):
            return part.rows.to_numpy(float)[:, positions]
    numbers = np.full((len(columns), len(part.rows)), np.nan)
    for index, (column, position) in enumerate(zip(columns, positions, strict=True)):
        if column.is_parsed:
            numbers[index] = column.parse(source, part, position)
    return numbers.T


def expand_numbers(
    columns: list[AnyColumn], numbers: Float[Any, "rows columns"]
) -> Float[Any, "rows width"]:
    if all(one.is_plain_number for one in columns):
        return numbers
    used = (one.expand(numbers[:, index]) for index, one in enumerate(columns) if one.width)
    return numbers.__array_namespace__().hstack([each.astype(numbers.dtype) for each in used])


def hash_numbers(numbers: Float[np.ndarray, "rows columns"]) -> UInt64[np.ndarray, " rows"]:
    """Ignores the last bits, in which two parsers of one text may differ."""
    bits = (np.nan_to_num(numbers.astype(float), nan=-1e300) + 0.0).view(np.uint64)
    rounded = pd.util.hash_array(((bits + np.uint64(128)) >> np.uint64(8)).ravel()).reshape(
        bits.shape
    )
    return rounded @ (2 * np.arange(bits.shape[1], dtype=np.uint64) + np.uint64(1))


def parse_columns(
    columns: list[AnyColumn], positions: Sequence[int], source: TableSource, part: Part
) -> Values:
    return expand_numbers(columns, parse_numbers(columns, positions, source, part))


def _sample_values(columns: list[AnyColumn], source: TableSource) -> Values:
    width = sum(column.width for column in columns)
    step, positions = math.ceil(len(source) * width / MAX_SAMPLE_VALUES), range(len(columns))
    parts = source.iterate_parts(width)
    return np.concatenate(
        [parse_columns(columns, positions, source, p)[::step].copy() for p in parts]
    )


def compute_normal_range(values: Values) -> Float[np.ndarray, "2 width"]:
    """Returns each column's 1st and 99th percentiles, or zeros if it has no finite value."""
    sample = values[:: math.ceil(len(values) / 2000)].astype(float)
    sample[np.isinf(sample)] = np.nan
    sample[:, np.isnan(sample).all(0)] = 0
    return np.nanquantile(sample, [0.01, 0.99], axis=0, method="nearest")


def format_cells(part: Part, position: int, rows: Int[np.ndarray, " rows"]) -> pa.Array:
    if position < 0:
        return pa.array(["(absent)"] * len(rows))
    cells = part.get_column(position).take(rows)
    numeric = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "fiu" and cells.dtype != "e"
    text = pa.array(cells if numeric else cells.astype("string[pyarrow]"), from_pandas=True)
    text = pc.utf8_slice_codeunits(text.cast(pa.string()), 0, MAX_CELL_CHARACTERS).fill_null(
        "(empty)"
    )
    return pa.chunked_array(text).combine_chunks() if isinstance(text, pa.ChunkedArray) else text
