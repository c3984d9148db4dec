"""Pixel AUROC and AUPRO (Bergmann et al., 2021), from histograms, an image at a time."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

NAMES = ("pixel_auc", "aupro")
# Maps and masks are compared at this size, as is usual for MVTec AD.
SIDE = 256
# AUPRO averages the regions' overlap up to this share of normal pixels flagged.
MAX_FALSE_POSITIVE_RATE = 0.3
BIN_COUNT, SAMPLE_VALUES_PER_MAP = 4096, 1024

Mask = Bool[np.ndarray, "side side"]


def resize_plane(plane: np.ndarray) -> Float[np.ndarray, "side side"]:
    image = Image.fromarray(np.asarray(plane, np.float32))
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def binarize_mask(levels: np.ndarray) -> Mask:
    """Takes white for a defect, or in a dark mask, as VisA's are, any label but 0."""
    return resize_plane(levels > (64 if levels.max() > 64 else 0)) > 0.25


def compute_pixel_metrics(
    maps: Sequence[np.ndarray], masks: Iterable[Mask]
) -> dict[str, float | None]:
    """Measures maps of any size against masks from `binarize_mask`, or None without defects."""
    from scipy import ndimage  # Slow to import.

    sample = np.concatenate([one.ravel()[:: one.size // SAMPLE_VALUES_PER_MAP + 1] for one in maps])
    edges = np.unique(np.quantile(sample, np.linspace(0, 1, BIN_COUNT)))
    normal, anomalous, overlap = np.zeros((3, len(edges) + 1))
    for anomaly_map, mask in zip(maps, masks, strict=True):
        bins = len(edges) - np.searchsorted(edges, resize_plane(anomaly_map))  # Highest first.
        regions = ndimage.label(mask, np.ones((3, 3)))[0][mask]
        normal += np.bincount(bins[~mask], minlength=len(normal))
        anomalous += np.bincount(bins[mask], minlength=len(normal))
        overlap += np.bincount(bins[mask], 1 / np.bincount(regions)[regions], len(normal))
    if not anomalous.any() or not normal.any():
        return dict.fromkeys(NAMES)
    false, true, found = (np.r_[0, x.cumsum()] / x.sum() for x in (normal, anomalous, overlap))
    rates = MAX_FALSE_POSITIVE_RATE * (np.arange(1000) + 0.5) / 1000
    values = np.trapezoid(true, false), np.interp(rates, false, found).mean()
    return dict(zip(NAMES, map(float, values), strict=True))
