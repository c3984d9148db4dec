"""Recognises the numbers that instruments write for a missing value, such as -9999."""

import re

import numpy as np
from jaxtyping import Float

# A sentinel occurs at least this often. Rarer extreme values are outliers, and set no scale either.
MIN_REPEAT_COUNT = 3
# It lies this many widths of the other values' middle 90% outside them.
FENCE_WIDTHS = 3.0
MIN_OTHER_DISTINCT_COUNT = 5
MAX_SENTINEL_COUNT = 4

_REPEATED_DIGITS = re.compile(r"9{3,}(\.9*)?|-?99\.9+|-99|-\d?(7{3,}|8{3,}|9{3,})(\.\d*)?|8{4,}")
_NEGATIVE_ROUND_NUMBER = re.compile(r"-[1-9]0*")
# Also as a sensor's tenths or hundredths.
_TYPE_LIMITS = {
    (2.0**bits - offset) / unit
    for bits in (15, 16, 31, 32)
    for offset in (0, 1)
    for unit in (1, 10, 100)
}


def is_sentinel_pattern(value: float) -> bool:
    """Returns whether a number is spelled as sentinels are: -9999, -200, or a type's limit."""
    text = f"{value:.7g}" if value % 1 else f"{value:.0f}"
    is_limit = (
        abs(value) in _TYPE_LIMITS
        or abs(float(text)) in _TYPE_LIMITS
        or 1e30 <= abs(value) < np.inf
    )
    return is_limit or bool(
        _REPEATED_DIGITS.fullmatch(text) or _NEGATIVE_ROUND_NUMBER.fullmatch(text)
    )


def find_sentinels(values: Float[np.ndarray, " n"]) -> list[float]:
    """Returns the extreme values that repeat, have a sentinel's pattern and lie far out."""
    rest, candidates = values[np.isfinite(values)], list[float]()
    while len(rest) and len(candidates) < MAX_SENTINEL_COUNT:
        for extreme in (float(rest.min()), float(rest.max())):
            if is_sentinel_pattern(extreme) and (rest == extreme).sum() >= MIN_REPEAT_COUNT:
                rest = rest[rest != extreme]
                candidates.append(extreme)
                break
        else:
            break
    if not candidates or not len(rest):
        return []
    low, high = np.quantile(rest.astype(float), [0.05, 0.95])
    if low == high or len(np.unique(rest)) < MIN_OTHER_DISTINCT_COUNT:  # Then most are codes.
        candidates = [one for one in candidates if one <= -999]
    margin = FENCE_WIDTHS * (high - low)
    return [one for one in candidates if not low - margin <= one <= high + margin]
