"""The kinds of data. Each encodes, explains and draws its own. Imports no JAX."""

from fsjax.errors import InputError
from fsjax.io.source import Source
from fsjax.io.tables import TableSource
from fsjax.modalities.base import Modality, Options
from fsjax.modalities.image.modality import ImageModality
from fsjax.modalities.log import row_ordering
from fsjax.modalities.log.long_format import LongLogModality
from fsjax.modalities.log.modality import LogModality
from fsjax.modalities.log.ordered import OrderedModality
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
    | LongLogModality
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
    columns = inference.infer_columns(source, options)
    if options.window and (pivoted := LongLogModality.detect_and_fit(columns, source, options)):
        return pivoted
    if options.window or options.by or options.time or "counter" in options.columns.values():
        ordering = row_ordering.infer_row_ordering(columns, source, options)
        if options.window:
            return LogModality.from_window(ordering, source, options)
        if ordering.is_needed:
            return OrderedModality.from_ordering(ordering, source, options)
        columns = ordering.columns
    return TableModality.from_columns(columns, source, options)
