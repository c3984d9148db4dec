"""Whole series. Those of unequal lengths are stretched to one, and their gaps are interpolated."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float, Int
from msgspec import field

from fsjax.errors import InputError
from fsjax.io.series import Series, SeriesSource, resample_series
from fsjax.modalities import reasons
from fsjax.modalities.base import (
    EXPORT_CHECK_EXAMPLE_COUNT,
    EncodedBatch,
    Explanations,
    ExportInterface,
    Illustration,
    Modality,
    Options,
    ScoredInputs,
    select_input_dtype,
)
from fsjax.modalities.standardizer import Standardizer
from fsjax.threads import map_in_threads

PART = 256


class SeriesModality(Modality, tag="series"):
    length: int = field(name="length")
    channels: int = field(name="channels")
    stretches: bool = field(name="stretches")  # Or else another length is an error.
    standardizer: Standardizer | None = field(name="standardiser")

    source: ClassVar = SeriesSource
    kind: ClassVar = "series"

    @classmethod
    def fit(cls, source: SeriesSource, options: Options) -> Self:
        series = [source[index] for index in range(len(source))]
        if len({one.shape[1] for one in series}) > 1:
            raise InputError(f"{source.name}: differ in their number of channels")
        lengths, standardizer = set(map(len, series)), None
        if options.standardise:
            standardizer = Standardizer.fit(np.concatenate(series), len(series))
        stretches = len(lengths) > 1 or bool(options.length) or not options.standardise
        return cls(options.length or max(lengths), series[0].shape[1], stretches, standardizer)

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.length, self.channels

    def encode(self, source: SeriesSource) -> Iterator[EncodedBatch]:
        def encode_part(first: int) -> EncodedBatch:
            x = source.series[first : first + PART]
            is_array = isinstance(x, np.ndarray) and x.shape[1:] == self.example_shape
            if not (is_array and x.dtype.kind == "f" and self.length > 1 and np.isfinite(x).all()):
                x = np.stack(
                    [self._conform_series(source, first + index) for index in range(len(x))]
                )
            return EncodedBatch(self.encode_numbers(x), first)

        return map_in_threads(encode_part, range(0, len(source), PART))

    def get_export_interface(self) -> ExportInterface:
        x = np.random.default_rng(0).normal(size=(EXPORT_CHECK_EXAMPLE_COUNT, *self.example_shape))
        kind: type = np.float32
        if scale := self.standardizer:
            x, kind = (
                x * scale.deviation + scale.centre,
                select_input_dtype(scale.centre, scale.deviation),
            )
        return ExportInterface([x.astype(kind)], {})

    def encode_numbers(self, x: Float[Any, "n steps channels"]) -> Float[Any, "n steps channels"]:
        return self.standardizer(x) if self.standardizer else x.astype(np.float32)

    def format_reasons(
        self,
        explained: Explanations,
        source: Any,
        part: EncodedBatch,
        selected: Int[np.ndarray, " n"],
    ) -> Any:
        return reasons.format_reasons(explained, [f"channel {c + 1}" for c in range(self.channels)])

    def illustrate(
        self, source: SeriesSource, cases: list[int], scored_inputs: ScoredInputs
    ) -> tuple[list[Illustration], list[str]]:
        from fsjax.modalities import plots  # Matplotlib is slow to import.

        result = []
        for case, contributions in zip(cases, scored_inputs.explain(cases), strict=True):
            series, chief = source[case], reasons.get_top_attributions(contributions)
            lines = {f"channel {c + 1} ({share:.0%})": (series[:, c], None) for c, share in chief}
            result.append({"plot": plots.plot_channels(np.arange(len(series)) + 1, lines)})
        return result, []

    def _conform_series(self, source: SeriesSource, index: int) -> Series:
        series, shape = source[index], self.example_shape
        if series.shape[1] != self.channels or not (self.stretches or series.shape == shape):
            raise InputError(
                f"{source.name}, number {index + 1}: has (steps, channels) {series.shape}, "
                f"but the model was fitted on {shape}"
            )
        intact = series.shape == shape and not np.isnan(series).any()
        return series if intact else resample_series(series, self.length)
