"""The report's plots, as data URIs."""

import base64
import io
import warnings
from typing import Any

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

NORMAL, SCORED, ALARM = "#3b8a5a", "#33618f", "#c8372d"
MAX_MAGNITUDE = 1e30  # Matplotlib's axis limits overflow near the largest float.
MAX_LINE_POINTS = 2000  # Along a line; a page cannot show more.

# By name, the values and their normal range if it is known.
Lines = dict[str, tuple[np.ndarray, Any]]


def plot_distribution(scores: np.ndarray, held_out: np.ndarray, threshold: float | None) -> str:
    figure, (axes,) = _create_figure(9, 2.6)
    both = np.concatenate([scores, held_out]).astype(float)
    # A few extreme scores would otherwise squeeze all the rest into one bar.
    is_skewed = both.min() >= 0 and both.max() > 20 * np.median(both) > 0
    low = max(both.min(), np.median(both) / 20) if is_skewed else both.min()
    bins = np.geomspace(low, both.max(), 41) if is_skewed else np.histogram_bin_edges(both, 40)
    for values, color, label in (
        (held_out, NORMAL, "held-out normal"),
        (scores, SCORED, "scored"),
    ):
        if len(values):
            counts = np.histogram(values.clip(bins[0], bins[-1]), bins)[0]
            axes.stairs(
                100 * counts / len(values), bins, fill=True, color=color, alpha=0.55, label=label
            )
    if threshold is not None:
        axes.axvline(threshold, color=ALARM, label="threshold")
    axes.set(xlabel="score", ylabel="% of examples", xscale="log" if is_skewed else "linear")
    axes.legend(frameon=False)
    return _to_data_uri(figure)


def plot_curves(true: np.ndarray, false: np.ndarray, point: tuple[float, float] | None) -> str:
    """`point` is the false-alarm rate and the recall at the threshold."""
    figure, (roc, precision) = _create_figure(9, 3.4, columns=2)
    kept = np.unique(np.linspace(0, len(true) - 1, MAX_LINE_POINTS).astype(int))
    true, false = true[kept], false[kept]
    roc.plot([0, 1], [0, 1], ":", color="grey")
    roc.plot(false / false[-1], true / true[-1], color=SCORED)
    if point:
        roc.plot(*point, "o", color=ALARM, label="threshold")
        roc.legend(frameon=False, loc="lower right")
    roc.set(title="The trade-off (ROC)", xlabel="false-alarm rate", ylabel="recall")
    precision.step(true[1:] / true[-1], true[1:] / (true + false)[1:], color=SCORED)
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision")
    precision.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    return _to_data_uri(figure)


def plot_channels(steps: np.ndarray, lines: Lines, marked: tuple[Any, ...] | None = None) -> str:
    figure, panels = _create_figure(9, 2, columns=max(1, len(lines)))
    for axes in _draw_lines(panels, steps, lines):
        if marked:
            axes.axvspan(*marked, color=ALARM, alpha=0.15, linewidth=0)
    return _to_data_uri(figure)


def plot_timeline(steps: np.ndarray, lines: Lines, threshold: float | None) -> str:
    """Plots `lines`, of which the first is the scores, and shades the flagged rows."""
    figure, panels = _create_figure(9, 1.4 * len(lines) + 0.3, rows=len(lines))
    for axes in _draw_lines(panels, steps, lines):
        if threshold is not None:
            shading = {"color": ALARM, "alpha": 0.15, "linewidth": 0, "step": "post"}
            flagged = (next(iter(lines.values()))[0] > threshold).astype(float)
            axes.fill_between(steps, 0, flagged, transform=axes.get_xaxis_transform(), **shading)
    if threshold is not None:
        panels[0].axhline(threshold, color=ALARM, linewidth=1)
    panels[-1].set(xlabel="" if steps.dtype.kind == "M" else "row")
    return _to_data_uri(figure)


def _create_figure(
    width: float, height: float, rows: int = 1, columns: int = 1
) -> tuple[Figure, Any]:
    figure = Figure((width, height), dpi=110, layout="constrained")
    panels = figure.subplots(rows, columns, sharex="col", squeeze=False).ravel()
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure, panels


def _draw_lines(panels: Any, steps: np.ndarray, lines: Lines) -> Any:
    for axes, (name, (values, normal)) in zip(panels, lines.items(), strict=False):
        if normal is not None:
            axes.fill_between(
                steps,
                *np.clip(normal, -MAX_MAGNITUDE, MAX_MAGNITUDE),
                color=NORMAL,
                alpha=0.2,
                linewidth=0,
            )
        axes.plot(steps, values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), color=SCORED, linewidth=0.9)
        axes.set_title(name[:50], loc="left", fontsize=9, parse_math=False)  # "$" stays text.
        rows = FuncFormatter(lambda row, _: f"{row:,.0f}")
        dated = steps.dtype.kind == "M"
        axes.xaxis.set_major_formatter(
            ConciseDateFormatter(axes.xaxis.get_major_locator()) if dated else rows
        )
    return panels


def _to_data_uri(figure: Figure) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return encode_data_uri(figure.savefig, "png")


def encode_data_uri(save: Any, kind: str) -> str:
    save(buffer := io.BytesIO(), format=kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
