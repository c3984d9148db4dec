"""Parses dates and times in any spelling, as seconds on the wall clock of one time zone."""

import contextlib
import datetime
import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool
from pandas.tseries.api import guess_datetime_format

from fsjax.io import cells

DAY = 86_400
SPREADSHEET_1970 = 25_569
COMPACT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
DATE_FIELDS = ("year", "month", "day", "hour", "minute", "second")
FORMAT_SAMPLE_CELLS = 8
COMPACT_YEARS = (1900, 2100)
# The order of day and month is inferred from the steps if one order gives a span of under so many
# median steps for each row, and the other gives so many times more.
MAX_EVEN_SPREAD, MIN_SPREAD_RATIO = 2.0, 3.0

# The parser would make a date of nearly anything, so a cell must have a year and something more.
_DATED = r"\d{4}\D+\d|[a-z\d]\W+\d{4}|\d\d?[-/. ]+\w+[-/., ]+\d\d(?:\s|$)|\d{8}t\d|[a-z]{3}\d{4}"
_EITHER_ORDER = r"^(?:[a-z]+,? )?(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?\d\d"
_ZONED = r":\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?(?:z|utc|gmt|(?:utc|gmt)?[-+]\d\d(?::?\d\d)?)$"
_OFFSET = r"(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?$"
_INTERVAL = r"^(\d{4}-\d\d-\d\d|.*?\d.*? \d\d?:\d\d\S*?|\S+t\d\d\S*?)(?:/| [-–] | to )[\dp].*$"  # noqa: RUF001
_HOUR_24 = r"([ t])24(:00(?::00(?:\.0+)?)?(?:[^:\d]|$))"
_CLOCK = (
    r"^(?P<hour>\d\d?)[:.h](?P<minute>[0-5]\d)(?:[:.](?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]?)(?:\.?m\.?)?$"
)


def to_datetime_column(column: pd.Series) -> pd.Series | None:
    """Returns typed datetimes, the starts of typed periods or intervals, or else None."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.start_time
    if isinstance(column.dtype, pd.IntervalDtype):
        column = pd.Series(column.array.left)
    return column if pd.api.types.is_datetime64_any_dtype(column) else None


def parse_dates(column: pd.Series, zone: str, day_first: bool) -> cells.Values:
    """Parses text or typed dates. An interval gives its start, and 24:00 is the next midnight.

    Args:
        column: The cells.
        zone: Cells that name their own zone are converted to this one, unless it is "".
        day_first: How to read a date such as 03/04/2024.

    Returns:
        Seconds since 1970 on the wall clock, NaN for an empty cell and `INVALID` for any other.
    """
    if (typed := to_datetime_column(column)) is not None:
        return _to_wall_seconds(typed, zone)
    text = _normalize_dates(column)
    if (hour_24_mask := text.str.contains(_remove_groups(_HOUR_24)).to_numpy(bool)).any():
        text = text.str.replace(_HOUR_24, r"\g<1>00\2", regex=True)
    values, dated_mask = np.full(len(text), np.nan), text.str.contains(_DATED).to_numpy(bool)
    zoned_mask = text.str.contains(_ZONED).to_numpy(bool)
    swapped_mask = day_first & text.str.contains(_remove_groups(_EITHER_ORDER)).to_numpy(bool)
    for swapped in (False, True):
        for selected, target_zone in ((zoned_mask, zone), (~zoned_mask, "UTC")):
            if (rows := dated_mask & selected & (swapped_mask == swapped)).any():
                values[rows] = _parse_with_formats(text[rows].str.upper(), target_zone, swapped)
    return cells.mark_invalid(values + DAY * hour_24_mask, text)


def parse_timestamps(
    column: pd.Series, zone: str, day_first: bool, compact: bool = False
) -> cells.Values:
    """As `parse_dates`, for a column that is known to hold dates, in which a number is one too.

    A number is a spreadsheet's day, Unix time in any unit, or if `compact`, such as 20241231.
    """
    values = parse_dates(column, zone, day_first)
    if (number_mask := np.isinf(values)).any():
        numbers = cells.parse_numbers(column[number_mask], "")[0]
        unix_seconds = convert_unix_to_seconds(numbers)
        is_unix = np.isfinite(unix_seconds)
        moments = pd.Series(pd.to_datetime(np.where(is_unix, unix_seconds, 0), unit="s", utc=True))
        compact_seconds = parse_compact_dates(numbers) if compact else np.full(len(numbers), np.nan)
        with np.errstate(over="ignore"):
            spreadsheet_seconds = np.round((numbers - SPREADSHEET_1970) * DAY)
        values[number_mask] = np.select(
            [np.isfinite(compact_seconds), is_unix, (numbers > 1e4) & (numbers < 1e5)],
            [compact_seconds, _to_wall_seconds(moments, zone), spreadsheet_seconds],
            cells.INVALID,
        )
    return values


def convert_unix_to_seconds(numbers: cells.Values) -> cells.Values:
    """Converts Unix time in s, ms, µs or ns. A number outside 1973 to 2286 gives NaN."""
    seconds = numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], numbers)
    return np.where((seconds > 1e8) & (seconds < 1e10), seconds, np.nan)


def is_recent_unix_time(seconds: cells.Values) -> Bool[np.ndarray, " rows"]:
    """Returns which results of `convert_unix_to_seconds` lie in the years 2001 to 2039."""
    return abs(seconds - 1.6e9) < 6e8


def parse_compact_dates(numbers: cells.Values) -> cells.Values:
    """Parses integers in any of `COMPACT_FORMATS` as seconds. Any other number gives NaN."""
    seconds = np.full(len(numbers), np.nan)
    for digit_count, layout in COMPACT_FORMATS.items():
        low, high = np.multiply(COMPACT_YEARS, 10.0 ** (digit_count - 4))
        if (rows := (numbers > low) & (numbers < high) & (np.floor(numbers) == numbers)).any():
            text = pd.Series(numbers[rows].astype(np.int64).astype(str))
            seconds[rows] = _to_wall_seconds(
                pd.to_datetime(text, format=layout, errors="coerce"), ""
            )
    return seconds


def combine_date_fields(fields: list[cells.Values]) -> cells.Values:
    """Returns seconds from the first three or more `DATE_FIELDS`, or `INVALID` for no date."""
    year, month, day, *clock = fields
    with np.errstate(invalid="ignore", over="ignore"):
        seconds = parse_compact_dates(10_000 * year + 100 * month + day)
        for values, (unit, limit) in zip(clock, [(3600, 24), (60, 59), (1, 60)], strict=False):
            seconds += np.where((values >= 0) & (values <= limit), unit * values, np.nan)
    is_valid = (
        np.isfinite(seconds) & (abs(month) <= 12) & (abs(day) <= 31) & (year < COMPACT_YEARS[1])
    )
    return np.where(is_valid, seconds, np.where(np.isnan(fields).any(0), np.nan, cells.INVALID))


def parse_times_of_day(column: pd.Series, digit_count: int = 0) -> cells.Values:
    """Returns seconds since midnight, NaN for an empty cell and `INVALID` for any other.

    Args:
        column: Text such as "18:30:00" or "6:30 PM", typed times, or integers.
        digit_count: 2, 4 or 6 for integers spelled HH, HHMM or HHMMSS, and otherwise 0.
    """
    if pd.api.types.is_timedelta64_dtype(column):
        return cells.parse_durations(column)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    text = spelled = cells.normalize_labels(pd.Series(distinct))
    if digit_count:
        padded = text.where(text == "", text.str.zfill(digit_count) + "0" * (6 - digit_count))
        spelled = padded.str.replace(r"^(\d\d)(\d\d)(\d\d)$", r"\1:\2:\3", regex=True)
    fields = spelled.astype(object).str.replace(",", ".").str.extract(_CLOCK)
    hour, minute, second = fields[["hour", "minute", "second"]].to_numpy(float, na_value=np.nan).T
    hour = np.where(fields["half"] == "", hour, hour % 12 + 12 * (fields["half"] == "p"))
    seconds = 3600 * hour + 60 * minute + np.nan_to_num(second)
    return cells.mark_invalid(np.where(seconds <= DAY, seconds, np.nan), text)[codes]


def detect_timezone(column: pd.Series) -> str:
    """Returns the zone of the column, or its most common offset, or "" if it names none."""
    if (typed := to_datetime_column(column)) is not None:
        if (zone := typed.dt.tz) is None or not repr(zone).startswith("tz"):
            return str(zone or "")
        # dateutil's zones have no name attribute.
        if path := re.search(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", repr(zone)):
            return path[1]
        return str(datetime.timezone(zone.utcoffset(datetime.datetime(2000, 1, 1))))
    text = _normalize_dates(column)
    zoned = text[text.str.contains(_ZONED)].head(1000)
    offsets = zoned.str.extract(r"([-+]\d\d):?(\d\d)?$").fillna({0: "+00", 1: "00"})
    return f"UTC{(offsets[0] + ':' + offsets[1]).mode()[0]}" if len(zoned) else ""


def read_utc_offsets(column: pd.Series) -> cells.Values:
    """Returns the seconds by which each cell's own clock leads UTC, or NaN if it names no zone."""
    if (typed := to_datetime_column(column)) is not None:
        if typed.dt.tz is None:
            return np.full(len(column), np.nan)
        return _to_wall_seconds(typed, "") - _to_wall_seconds(typed, "UTC")
    text = _normalize_dates(column)
    fields = text.astype(pd.ArrowDtype(pa.string())).str.extract(_OFFSET).replace("", "0")
    hours, minutes = (
        fields[name].astype("double[pyarrow]").fillna(0).to_numpy(float)
        for name in ("hours", "minutes")
    )
    seconds = (3600 * hours + 60 * minutes) * np.where(fields["sign"].fillna("") == "-", -1, 1)
    return np.where(text.str.contains(_ZONED).to_numpy(bool), seconds, np.nan)


def detect_day_first(column: pd.Series) -> tuple[bool | None, Bool[np.ndarray, " rows"]]:
    """Returns whether the day comes first, if a cell shows it, and the ambiguous cells."""
    ambiguous_mask = np.zeros(len(column), bool)
    if to_datetime_column(column) is not None or pd.api.types.is_numeric_dtype(column):
        return None, ambiguous_mask
    text = cells.normalize_text(column)
    matching = text.str.contains(_remove_groups(_EITHER_ORDER)).to_numpy(bool)
    fields = text[matching].astype(pd.ArrowDtype(pa.string())).str.extract(_EITHER_ORDER)
    first, second = (fields[name].astype(int).to_numpy() for name in ("first", "second"))
    ambiguous_mask[matching] = (first <= 12) & (second <= 12) & (first != second)
    # No locale puts the month first between full stops.
    votes = ((first > 12) | (fields["mark"] == ".").to_numpy(bool)).sum() - (second > 12).sum()
    return bool(votes > 0) if votes else None, ambiguous_mask


def infer_day_first_from_steps(column: pd.Series, offsets: cells.Values | float) -> bool | None:
    """Returns whether the day comes first, if only one order spaces the distinct times evenly.

    `offsets` are seconds that another column adds to the dates.
    """
    spreads = []
    for day_first in (False, True):
        seconds = parse_dates(column, "", day_first) + offsets
        if len(steps := np.diff(np.unique(seconds[np.isfinite(seconds)]))) < 2:
            return None
        spreads.append(steps.mean() / np.median(steps))
    is_clear = min(spreads) < MAX_EVEN_SPREAD and max(spreads) > MIN_SPREAD_RATIO * min(spreads)
    return bool(np.argmin(spreads)) if is_clear else None


def _normalize_dates(column: pd.Series) -> pd.Series:
    text = cells.normalize_text(column)
    is_long = (text.str.len() > len("2024-12-31 23:59:59")).any()
    has_intervals = is_long and text.str.contains(_remove_groups(_INTERVAL)).any()
    return text.str.replace(_INTERVAL, r"\1", regex=True) if has_intervals else text


def _parse_with_formats(text: pd.Series, zone: str, day_first: bool) -> cells.Values:
    """Uses the fastest format that fits each cell."""
    values = np.full(len(text), np.nan)
    options = {"errors": "coerce", "utc": True, "dayfirst": day_first}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a date only makes sense in the other order.
        for layout in ("ISO8601", None, "mixed"):
            if (unparsed_mask := np.isnan(values)).any():
                unparsed = text[unparsed_mask].astype(object)
                with contextlib.suppress(ValueError, OverflowError):
                    layout = layout or _guess_format(unparsed, day_first)
                    moments = pd.to_datetime(unparsed, format=layout, **options)
                    values[unparsed_mask] = _to_wall_seconds(moments, zone)
    return values


def _guess_format(text: pd.Series, day_first: bool) -> str:
    """Returns a format that reads a sample of the cells as the general parser does."""
    sample = text.iloc[np.linspace(0, len(text) - 1, FORMAT_SAMPLE_CELLS).astype(int)]
    layout = guess_datetime_format(sample.iloc[0], day_first) or ""
    if not layout or ("%m" in layout and (layout.find("%d") < layout.find("%m")) != day_first):
        raise ValueError(f"the format of {sample.iloc[0]!r} contradicts day_first={day_first}")
    actual, expected = (
        pd.to_datetime(sample, format=one, errors="coerce", utc=True, dayfirst=day_first)
        for one in (layout, "mixed")
    )
    if (actual != expected)[actual.notna()].any():  # Equal fields, as in 02 Feb 02:00, mislead it.
        raise ValueError(f"the format {layout!r} misreads some cells")
    return layout


def _to_wall_seconds(moments: pd.Series, zone: str) -> cells.Values:
    if moments.dt.tz is not None:
        moments = (moments.dt.tz_convert(zone) if zone else moments).dt.tz_localize(None)
    return (moments.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")


def _remove_groups(pattern: str) -> str:
    """pandas warns of capture groups in a pattern that is only matched."""
    return re.sub(r"\((\?P<\w+>|(?!\?))", "(?:", pattern)
