"""Which columns or channels are most at fault, and how that is put in words."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

# Named for an example: at most so many, each with at least this share of its score.
MAX_REASON_COUNT, MIN_REASON_SHARE = 3, 0.05

Ranks = Int[np.ndarray, "n shown"]


def rank_attributions(
    contributions: Float[np.ndarray, "n columns"], minimum: float = MIN_REASON_SHARE
) -> tuple[Ranks, Float[np.ndarray, "n shown"], Bool[np.ndarray, "n shown"]]:
    """Returns the leading columns of each example, their shares, and which are worth naming."""
    left, rows = contributions.copy(), np.arange(len(contributions))
    order = np.zeros((len(rows), min(MAX_REASON_COUNT, left.shape[1])), int)
    for rank in order.T:  # Several times sooner than sorting.
        rank[:] = left.argmax(1)
        left[rows, rank] = -1
    totals = np.maximum(contributions.sum(1, keepdims=True), 1e-30)
    shares = contributions[rows[:, None], order] / totals
    # Blame that is divided among many columns still names some.
    return order, shares, shares > np.minimum(minimum, shares[:, :1] / 2)


def get_top_attributions(
    contributions: Float[np.ndarray, " columns"], minimum: float = MIN_REASON_SHARE
) -> list[tuple[int, float]]:
    (order,), (shares,), (named,) = rank_attributions(contributions[None], minimum)
    return list(zip(order[named].tolist(), shares[named].tolist(), strict=True))


def format_reasons(
    contributions: Float[np.ndarray, "n columns"],
    names: list[str],
    values: Callable[[int, Int[np.ndarray, " rows"]], pa.Array] | None = None,
) -> pa.Array:
    """Formats as "heat = 90 (71%); flow = 45 (20%)". `values(column, rows)` gives the cells."""
    order, shares, named = rank_attributions(contributions)
    rows, columns = named.nonzero()[0], order[named]
    pieces = [pa.array(names).take(columns)]
    if values and len(rows):
        by_column = np.argsort(columns.astype(np.int16), kind="stable")
        used, starts = np.unique(columns[by_column], return_index=True)
        cells = pa.concat_arrays(list(map(values, used, np.split(rows[by_column], starts[1:]))))
        back = np.empty_like(by_column)
        back[by_column] = np.arange(len(back))
        pieces += [" = ", cells.take(back)]
    percentages = pa.array([f" ({share}%)" for share in range(101)])
    pieces.append(percentages.take(np.rint(100 * shares[named]).astype(int)))
    offsets = np.r_[0, named.sum(1).cumsum()].astype(np.int32)
    phrases = pa.ListArray.from_arrays(offsets, pc.binary_join_element_wise(*pieces, ""))
    return pc.if_else(named[:, 0], pc.binary_join(phrases, "; "), None)
