"""Puts anomaly maps on a common scale: near 0 where normal images usually are, 1 at their peaks."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Heatmaps = Float[Any, "n rows columns"]
# One value per feature, from a method whose features have no spatial layout.
RawMaps = Heatmaps | Float[Any, "n features"]


def fit_heatmap_scale(maps: RawMaps) -> tuple[float, float]:
    """Returns the median of held-out normal maps, and the 90th percentile of their peaks."""
    maps = _smooth_heatmaps(maps)
    median = float(np.median(maps))
    return median, max(float(np.quantile(maps.max((1, 2)), 0.9)), median + 1e-6)


def normalize_heatmaps(maps: RawMaps, scale: Float[Array, " 2"]) -> Heatmaps:
    """Applies a softplus that maps the two values of `fit_heatmap_scale` to about 0 and to 1."""
    median, peak = scale
    return jnp.logaddexp(0, 5 * (_smooth_heatmaps(maps) - peak) / (peak - median)) / math.log(2)


def _smooth_heatmaps(maps: RawMaps) -> Heatmaps:
    """Applies a Gaussian blur, which moves the peak from a defect's edge to its middle."""

    def build_blur_matrix(length: int) -> Float[np.ndarray, "n length length"]:
        offsets = np.arange(-2, 3)
        taps = np.eye(length)[(np.arange(length)[:, None] + offsets).clip(0, length - 1)]
        weights = np.exp(-0.5 * (offsets / 0.6) ** 2)
        return np.tile((weights / weights.sum() @ taps).astype(np.float32), (len(maps), 1, 1))

    maps = maps.sum(1)[:, None, None] if maps.ndim == 2 else maps
    return build_blur_matrix(maps.shape[1]) @ maps @ build_blur_matrix(maps.shape[2]).mT
