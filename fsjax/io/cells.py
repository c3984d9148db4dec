"""Parses the text of a table's cells as numbers, durations and labels, each cell on its own."""

import contextlib
import numbers
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

MISSING_MARKERS = ("", *"na n/a #n/a nan null none nat - -- ? \u2013 \u2014".split())  # noqa: SIM905
BOOLEAN_VALUES = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# The value of a cell that is not of its column's type.
INVALID = np.inf

_QUANTITY = re.compile(
    r"(?:eur|usd|gbp|chf|jpy|cny|inr|cad|aud)?[$€£¥ ]*(?P<sign>[-+(\u2212]?)[$€£¥ ]*"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,]|[ '\u2019](?=[0-9]{3}))*(?:e[-+]?[0-9]+)?)"
    r"[$€£¥ ]*(?P<unit>[^\d\s:.,)/-][^:)]{0,11}?)?(?P<after>[-)]?)"
)
# With a full stop as the decimal mark. Digits are grouped in threes, or as in India.
_NUMBER = re.compile(r"(\d*|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?(e[-+]?\d+)?")
_SWAP_MARKS = str.maketrans(",.", ".,")
# A currency, or the prefix that tells milli from mega.
_MARKER = re.compile(
    r"[$€£¥]|^(?i:eur|usd|gbp|chf|jpy|cny|inr|cad|aud)|(?<=[\d ])[mM](?=(?:W|V|J|N|Pa|Hz|Ω))"
)
_CURRENCY_SYMBOLS = {"EUR": "€", "USD": "$", "GBP": "£", "JPY": "¥"}

Values = Float[np.ndarray, " rows"]


class Quantity(NamedTuple):
    readings: dict[str, float]  # By each decimal mark under which it is a number.
    unit: str = ""


class Unit(NamedTuple):
    """The unit of a column's numbers."""

    name: str = ""  # In lower case.
    marker: str = ""  # From `find_unit_marker`. With "", any marker is accepted.
    scales: Mapping[str, float] = {}  # Factors for its other units, by marker and name.

    def get_scale(self, name: str, marker: str) -> float | None:
        """Returns the factor for a cell with this unit, or None if the column has no such unit."""
        is_main = name in ("", self.name) and (not marker or self.marker in ("", marker))
        return self.scales.get(marker + name, 1.0 if is_main else None)


def normalize_text(cells: pd.Series) -> pd.Series:
    """Returns stripped lower-case text, with "" for every spelling of an empty cell."""
    text = pc.fill_null(pa.array(cells.astype("string[pyarrow]")), "")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(text, "NFKC")))
    is_missing = pc.is_in(text, pa.array(MISSING_MARKERS, text.type))
    return pd.Series(
        pc.if_else(is_missing, pa.scalar("", text.type), text), dtype="string[pyarrow]"
    )


def parse_quantity(text: str) -> Quantity:
    """Parses a cell from `normalize_text`, such as "-1.234,5 kg"."""
    if not (match := _QUANTITY.fullmatch(BOOLEAN_VALUES.get(text, text))):
        return Quantity({})
    digits, unit = re.sub("[ '\u2019]", "", match["digits"]), match["unit"] or ""
    sign = -1 if match["sign"] not in ("", "+") or match["after"] == "-" else 1
    readings = {
        mark: sign * float(spelled.replace(",", "")) / (100 if unit == "%" else 1)
        for mark, spelled in ((".", digits), (",", digits.translate(_SWAP_MARKS)))
        if _NUMBER.fullmatch(spelled)
    }
    return Quantity(readings, "" if unit == "%" else unit)


def find_unit_marker(cell: object) -> str:
    """Returns the part of a raw cell's unit that `parse_quantity` omits: a currency, m or M."""
    marker = match[0] if (match := _MARKER.search(str(cell).strip())) else ""
    return _CURRENCY_SYMBOLS.get(marker.upper(), marker.upper()) if marker[1:] else marker


def build_typed_number_mask(cells: pd.Series) -> Bool[np.ndarray, " rows"]:
    """Returns which cells are stored as numbers, as in a workbook, and so have no spelling."""
    if cells.dtype != object:
        return np.full(len(cells), pd.api.types.is_numeric_dtype(cells))
    return np.fromiter((isinstance(cell, numbers.Number) for cell in cells.array), bool, len(cells))


def parse_numbers(
    cells: pd.Series, mark: str, unit: Unit | None = None
) -> tuple[Values, Bool[np.ndarray, " rows"]]:
    """Parses a column of numbers. A cell that shows its own decimal mark is read by it.

    Args:
        cells: Of any dtype.
        mark: The decimal mark, or "" if it is unknown.
        unit: The column's unit.

    Returns:
        The values, with NaN for an empty cell and `INVALID` for text or another unit, and a mask of
        the cells whose value depends on the unknown decimal mark.
    """
    values, ambiguous_mask = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    bare_scale = (unit := unit or Unit()).scales.get("", 1.0)
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(float, na_value=np.nan) * bare_scale, ambiguous_mask
    text = pa.array(cells.astype("string[pyarrow]"))
    if mark == "." and bare_scale == 1:
        with contextlib.suppress(pa.ArrowInvalid):  # The usual case, at a fraction of the cost.
            return text.cast(pa.float64()).to_numpy(zero_copy_only=False), ambiguous_mask
    fraction = f"([{mark}][0-9]+)?" if mark else ""
    is_plain = pc.match_substring_regex(text, f"^-?[0-9]+{fraction}$").fill_null(False)
    plain = pc.replace_substring(text.filter(is_plain), ",", ".").cast(pa.float64())
    other_mask, typed_mask = ~np.asarray(is_plain), build_typed_number_mask(cells)
    values[~other_mask] = plain.to_numpy() * bare_scale
    values[typed_mask], other_mask[typed_mask] = (
        bare_scale * cells[typed_mask].to_numpy(float),
        False,
    )
    codes, distinct = pd.factorize(cells[other_mask], use_na_sentinel=False)
    pairs = zip(normalize_text(pd.Series(distinct)).tolist(), distinct.tolist(), strict=True)
    parsed = np.array([_parse_number(*pair, mark, unit) for pair in pairs]).reshape(-1, 2)
    values[other_mask], ambiguous_mask[other_mask] = parsed[codes].T
    return values, ambiguous_mask


def parse_durations(cells: pd.Series) -> Values:
    """Returns durations, or times of day since midnight, in seconds."""
    if pd.api.types.is_timedelta64_dtype(cells):
        return cells.dt.total_seconds().to_numpy(float, na_value=np.nan)
    text = normalize_text(cells)
    formatted = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    formatted = formatted.where(~formatted.str.startswith("p"), formatted.str.upper())  # ISO 8601.
    # pandas would take a bare number for nanoseconds, and "m" for minutes in "1,5 m".
    has_unit = formatted.str.contains(r"\d:\d|\d ?[a-zA-Z]") & ~text.str.contains(r"\d,\d")
    durations = pd.to_timedelta(formatted.where(has_unit).astype(object), errors="coerce")
    return mark_invalid(durations.dt.total_seconds().to_numpy(float, na_value=np.nan), text)


def mark_invalid(values: Values, text: pd.Series) -> Values:
    """Replaces NaN with `INVALID` where the normalised `text` is not empty."""
    return np.where(np.isnan(values) & (text != "").to_numpy(bool), INVALID, values)


def normalize_labels(cells: pd.Series) -> pd.Series:
    """Returns categories as text, in which a code reads the same as 7 and as 7.0."""
    return normalize_text(cells).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def _parse_number(text: str, raw_cell: object, mark: str, unit: Unit) -> tuple[float, bool]:
    readings, unit_name = parse_quantity(text)
    if not readings or (scale := unit.get_scale(unit_name, find_unit_marker(raw_cell))) is None:
        return INVALID if text else np.nan, False
    first, *others = readings.values()
    return scale * readings.get(mark, first), not mark and others not in ([], [first])
