"""The kinds of data. Each encodes, explains and draws its own. Imports no JAX."""

from typing import Any

from fsjax.errors import InputError
from fsjax.io.source import Source
from fsjax.io.tables import TableSource
from fsjax.modalities.base import Modality, Options
from fsjax.modalities.image.modality import ImageModality
from fsjax.modalities.log import row_ordering
from fsjax.modalities.log.modality import LogModality
from fsjax.modalities.log.sequential import OrderedModality
from fsjax.modalities.series.modality import SeriesModality
from fsjax.modalities.table import inference
from fsjax.modalities.table.modality import TableModality
from fsjax.modalities.table.relational import RelationalModality

# All that a model file may hold.
AnyModality = (
    TableModality
    | RelationalModality
    | OrderedModality
    | LogModality
    | SeriesModality
    | ImageModality
)

BY_SOURCE: dict[str, type[Modality]] = {
    modality.source.kind: modality for modality in (TableModality, SeriesModality, ImageModality)
}


def fit_modality(source: Source, options: Options) -> Modality:
    """Learns from normal examples how to encode others."""
    if not isinstance(source, TableSource):
        if options.window or options.ignore or options.columns or options.time or options.by:
            raise InputError(
                f"{source.name}: is not a table, so it has no window, time, by or columns"
            )
        return BY_SOURCE[source.kind].fit(source, options)
    source = resolve_source(source, options)
    columns = inference.infer_columns(source, options)
    if options.window:
        return LogModality.from_columns(columns, source, options)
    if options.by or options.time or "counter" in options.columns.values():
        ordering = row_ordering.infer_row_ordering(columns, source, options)
        if ordering.is_needed:
            return OrderedModality.from_ordering(ordering, source)
        columns = ordering.columns
    return TableModality.from_columns(columns, source, options)


def resolve_source(source: Any, options: Options) -> Any:
    """Returns a table with the decimal mark that its columns show. Other sources are unchanged."""
    if not isinstance(source, TableSource):
        return source
    roles = inference.get_user_roles(source, options)
    positions = range(len(source.columns))
    return source.with_decimal_mark(
        i for i in positions if roles.get(i, "number") in ("number", "counter")
    )
