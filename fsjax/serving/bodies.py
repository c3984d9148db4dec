"""Request bodies as sources. Nothing in a body is ever taken for a path."""

import contextlib
import re
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from fsjax.errors import InputError
from fsjax.io.dialect import Dialect
from fsjax.io.source import Source
from fsjax.modalities.base import Modality

CSV, JSON, IMAGE = "text/csv", "application/json", "image"
NAME = "the request"
# Text that is read according to the rest of its table: a date in either order, or a decimal comma.
AMBIGUOUS_DATE, DECIMAL_COMMA = r"(?<![\d:./-])\d\d?([-/.]) ?\d\d?\1 ?\d\d", r"\d,\d"
AMBIGUOUS_CELL = re.compile(f"{AMBIGUOUS_DATE}|{DECIMAL_COMMA}")
# In CSV, so is anything but plain, comma-separated ASCII.
AMBIGUOUS_CSV = re.compile(f'{AMBIGUOUS_DATE}|[";\t|]|[^\n\r -~]'.encode())


class Body(NamedTuple):
    media_type: str
    items: list[Any]  # Records, rows, series, images, or lines of CSV.
    header: bytes = b""
    # Bodies with the same key give the same results together as apart. None stands alone.
    merge_key: Hashable = None


def get_media_type(content_type: str) -> str | None:
    """Returns `CSV`, `JSON` or `IMAGE`, or None for any other type."""
    name = content_type.partition(";")[0].strip().lower()
    is_image = name.startswith("image/") or name == "application/octet-stream"
    return IMAGE if is_image else name if name in (CSV, JSON) else None


def parse_body(media_type: str, content: bytes, modality: Modality) -> Body:
    """Does the little that must be done for each request on its own."""
    kind = modality.source.kind
    if not content.strip():
        raise InputError(f"{NAME}: has an empty body")
    if media_type != JSON and (media_type, kind) not in ((IMAGE, "images"), (CSV, "table")):
        raise InputError(
            f"{NAME}: is {media_type}, but the model was fitted on {modality.source.noun}"
        )
    if media_type == IMAGE:
        return Body(IMAGE, [content], merge_key=IMAGE)
    if media_type == CSV:
        header, *lines = content.strip().splitlines()
        if not lines or None in modality.get_column_names() or AMBIGUOUS_CSV.search(content):
            return Body(CSV, [content])
        return Body(CSV, lines, header, header)
    try:
        decoded = msgspec.json.decode(content)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"{NAME}: is not valid JSON ({error})") from None
    if isinstance(decoded, dict) and decoded.keys() == {"rows"}:
        decoded = decoded["rows"]
    items = [decoded] if isinstance(decoded, dict) else decoded
    if not isinstance(items, list) or not items:
        raise InputError(f"{NAME}: expected a record, or a list of records or of arrays")
    if kind == "table" and all(isinstance(item, dict) for item in items):
        cells = [cell for item in items for cell in item.values()]
        if any(isinstance(cell, list | dict) for cell in cells):
            raise InputError(f"{NAME}: a record's values must be numbers, text, booleans or null")
        is_ambiguous = any(isinstance(cell, str) and AMBIGUOUS_CELL.search(cell) for cell in cells)
        names = tuple(dict.fromkeys(name for item in items for name in item))
        return Body(JSON, items, merge_key=None if is_ambiguous else names)
    arrays = [_to_array(item) for item in items]
    return Body(JSON, arrays, merge_key=arrays[0].shape if kind != "images" else None)


@contextlib.contextmanager
def open_bodies(bodies: Sequence[Body], modality: Modality, dialect: Dialect) -> Iterator[Source]:
    """Yields one source for bodies that have the same `merge_key`."""
    first, items = bodies[0], [item for body in bodies for item in body.items]
    if first.media_type != CSV:
        source = modality.open(
            pd.DataFrame(items) if isinstance(items[0], dict) else items, dialect
        )
        source.name = NAME
        yield source
        return
    # Through a file, so that it is read exactly as Python reads one.
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "request.csv")).write_bytes(
            b"\n".join([first.header, *items] if first.header else items)
        )
        try:
            yield modality.open(path, dialect)
        except InputError as error:
            raise InputError(str(error).replace(str(path), NAME)) from None


def _to_array(item: Any) -> np.ndarray:
    try:
        if not isinstance(item, list):
            raise TypeError(f"{type(item).__name__} is not an array")
        return np.array(item, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{NAME}: expected records, or arrays of numbers ({error})") from None
