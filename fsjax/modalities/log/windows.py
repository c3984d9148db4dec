"""Windows of a signal as examples, each in a time that does not depend on its length."""

from typing import Final

import numpy as np
from jaxtyping import Float, Int

from fsjax.modalities.log.stream_state import Signal

# The statistics are the mean, deviation, maximum, minimum, mean step and largest step.
STATISTIC_COUNT: Final = 6
# A shape has this many segments, or with more than a few channels as many as there are statistics.
SEGMENT_COUNT: Final = 32
MAX_SEGMENTED_CHANNELS: Final = 4

Rows = Int[np.ndarray, " rows"]


def get_window_lengths(window: int) -> list[int]:
    shorter = (window // part for part in (4096, 512, 64, 8, 2))
    return [*(length for length in shorter if length >= 4), window]


def get_descriptor_shape(window: int, channels: int) -> tuple[int, int, int]:
    """Returns the row itself, then the statistics and the shape at each scale."""
    return (
        1 + 2 * len(get_window_lengths(window)),
        channels,
        SEGMENT_COUNT if channels <= MAX_SEGMENTED_CHANNELS else STATISTIC_COUNT,
    )


class Windows:
    """Each is centred on its row, or else is the nearest that lies within the row's stretch."""

    def __init__(self, signal: Signal, window: int, deviation_floor: float) -> None:
        self.signal, self.window, self.deviation_floor = signal, window, deviation_floor
        self._low = self._high = 0

    def describe(self, rows: Rows) -> Float[np.ndarray, "rows descriptions channels width"]:
        """Returns each row's descriptors, with NaN at a scale longer than its unbroken stretch."""
        self._cache_range(rows)
        _, channels, width = shape = get_descriptor_shape(self.window, self._values.shape[1])
        result = np.zeros((len(rows), *shape), np.float32)
        result[:, 0, :, 0] = self.signal.values[self.signal.row_positions[rows]]
        for number, length in enumerate(get_window_lengths(self.window)):
            starts, full = self._find_starts(rows, length)
            statistics, profile = result[:, 2 * number + 1], result[:, 2 * number + 2]
            if full.any():
                starts = np.where(full, starts, starts[full.argmax()])
                mean, square = np.split(
                    (self._sums[starts + length] - self._sums[starts]) / length, 2, 1
                )
                deviation = np.sqrt(np.maximum(square - mean**2, 0))
                step = (self._step_sums[starts + length - 1] - self._step_sums[starts]) / (
                    length - 1
                )
                high, low, jump = np.split(self._compute_extremes(length)[starts], 3, 1)
                statistics[..., :STATISTIC_COUNT] = np.stack(
                    [mean, deviation, high, low, step, jump], 2
                )
                means = self._compute_segment_means(
                    starts, length, min(width, length), channels
                ).swapaxes(1, 2)
                profile[..., :length] = (means - mean[..., None]) / (
                    deviation[..., None] + self.deviation_floor
                )
            statistics[~full] = profile[~full] = np.nan
        return result

    def extract_raw(self, rows: Rows, steps: int) -> Float[np.ndarray, "rows steps channels"]:
        """Averaged down to `steps`. A stretch that is shorter is mirrored to fill it."""
        self._cache_range(rows)
        starts, full = self._find_starts(rows, self.window)
        lengths = (self.signal.stops[rows] - self.signal.starts[rows])[:, None]
        offsets = (np.arange(steps) * self.window // steps) % (2 * lengths)
        result = self._values[starts[:, None] + np.minimum(offsets, 2 * lengths - 1 - offsets)]
        if steps < self.window and full.any():
            result[full] = self._compute_segment_means(
                starts[full], self.window, steps, result.shape[2]
            )
        return result

    def _find_starts(self, rows: Rows, length: int) -> tuple[Rows, np.ndarray]:
        positions, starts, stops = (one[rows] for one in self.signal[1:])
        first = np.maximum(np.minimum(positions - length // 2, stops - length), starts)
        return first - self._low, stops - starts >= length

    def _compute_segment_means(
        self, starts: Rows, length: int, count: int, channels: int
    ) -> Float[np.ndarray, "rows count channels"]:
        edges = np.arange(count + 1) * length // count
        sums = self._sums[:, :channels][starts[:, None] + edges]
        return np.diff(sums, axis=1) / np.diff(edges)[:, None]

    def _cache_range(self, rows: Rows) -> None:
        """Running sums around these rows, and far enough beyond to serve the next too."""
        positions, count = self.signal.row_positions[rows], len(self.signal.values)
        low, high = max(positions.min() - self.window, 0), min(positions.max() + self.window, count)
        if self._low <= low and high <= self._high:
            return
        padding = max(high - low, 8192)
        self._low, self._high = max(low - padding, 0), min(high + padding, count)
        self._values = x = self.signal.values[self._low : self._high]
        wide, steps = x.astype(float), np.abs(np.diff(x, axis=0, append=x[-1:]))
        self._sums, self._step_sums = (
            np.cumsum(np.vstack([np.zeros_like(one[:1]), one]), 0, float)
            for one in (np.hstack([wide, wide**2]), steps)
        )
        self._steps, self._extremes = steps, dict[int, np.ndarray]()

    def _compute_extremes(self, length: int) -> Float[np.ndarray, "starts channels"]:
        """Returns the maximum, the minimum and the largest step of the window from each start."""
        from scipy import ndimage  # Slow to import.

        if length not in self._extremes:
            filters = (
                (ndimage.maximum_filter1d, self._values, length),
                (ndimage.minimum_filter1d, self._values, length),
                (ndimage.maximum_filter1d, self._steps, length - 1),
            )
            self._extremes[length] = np.hstack(
                [apply(x, size, axis=0, origin=-(size // 2)) for apply, x, size in filters]
            )
        return self._extremes[length]
