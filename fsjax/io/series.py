"""Whole series: an array `(n, time, channels)`, a list of any lengths, or a UEA `.ts` file."""

import re
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped

from fsjax.errors import InputError, report_read_errors
from fsjax.io.source import Indices, Source, compute_checksum

Series = Float[np.ndarray, "time channels"]


class SeriesSource(Source):
    kind = noun = "series"

    def __init__(
        self, series: Any, name: str = "the series", labels: list[str] | None = None
    ) -> None:
        self.series, self.name, self.labels = series, name, labels

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: int) -> Series:
        series = np.asarray(self.series[index], float)
        series = series[:, None] if series.ndim == 1 else series
        if series.ndim != 2 or len(series) < 2:
            raise InputError(
                f"{self.name}, number {index + 1}: needs two or more steps of channels"
            )
        if np.isinf(series).any() or np.isnan(series).all(0).any():
            raise InputError(
                f"{self.name}, number {index + 1}: has an infinite value or an empty channel"
            )
        return series

    def take(self, indices: Indices) -> Self:
        return type(self)([self[index] for index in indices], self.name)

    def compute_checksum(self) -> int:
        return compute_checksum(self[index] for index in range(len(self)))

    def get_classes(self, column: str = "") -> Shaped[np.ndarray, " n"] | None:
        self._reject_column(column)
        return np.array(self.labels) if self.labels else None


def resample_series(series: Series, length: int) -> Float[np.ndarray, "length channels"]:
    """Resamples linearly, interpolating missing values."""
    times, expected = np.linspace(0, 1, len(series)), np.linspace(0, 1, length)
    known = ~np.isnan(series)
    channels = [np.interp(expected, times[k], x[k]) for x, k in zip(series.T, known.T, strict=True)]
    return np.stack(channels, 1)


def parse_ts_file(path: Path) -> tuple[list[Series], list[str]]:
    """Returns the series, and their labels unless the header says that there are none."""
    with report_read_errors(path):
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    series: list[Series] = []
    labels, described = [], {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith("@"):
            tag, *values = line[1:].lower().split() or [""]
            described[tag] = values[:1] == ["true"]
        if not line or line.startswith(("#", "@", "%")):
            continue
        if described.get("timestamps"):  # Each value is "(time,value)", and a time may have colons.
            line = re.sub(r"\([^()]*,([^(),]*)\)", r"\1", line)
        channels = line.replace("?", "nan").split(":")
        with report_read_errors(f"{path}, line {number}"):
            if described.get("classlabel", "targetlabel" not in described) or described.get(
                "targetlabel"
            ):
                labels.append(channels.pop().strip())
                if "," in labels[-1] or not labels[-1] or not channels:
                    raise ValueError("no class label: is the file truncated?")
            result = np.array([channel.split(",") for channel in channels], float).T
            if series and len(channels) != series[0].shape[1]:
                raise ValueError(f"{len(channels)} channels where {series[0].shape[1]} are due")
            if series and described.get("equallength") and len(result) != len(series[0]):
                raise ValueError(f"{len(result)} steps where {len(series[0])} are due")
            if np.isinf(result).any() or np.isnan(result).all(0).any():
                raise ValueError("an infinite value or an empty channel")
        series.append(result)
    if not series:
        raise InputError(f"{path}: holds no series")
    return series, labels
