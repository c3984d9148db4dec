"""The plots of a report. Each figure has a panel for each data set, and a line for each method."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from fsjax.evaluation.tables import compute_seed_means, group_rows

if TYPE_CHECKING:
    from fsjax.experiment.reports import Experiment

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
MAX_COLUMNS = 3
# An axis is logarithmic if its values are positive and span this factor.
LOG_AXIS_RATIO = 30


class Line(NamedTuple):
    """`deviation` is the standard deviation of `y` over the seeds, which is drawn as error bars."""

    title: str
    x_label: str
    label: str
    x: Sequence
    y: Sequence[float]
    deviation: Sequence[float] | None = None


def draw_figures(experiments: Sequence["Experiment"], metric: str) -> Iterator[tuple[str, Figure]]:
    """Yields each figure that has something to show, with its name."""
    for name, y_label, lines in (
        ("sweeps", f"{metric}, %", [x for e in experiments for x in _list_sweeps(e, metric)]),
        ("losses", "training loss", [x for e in experiments for x in _list_losses(e)]),
        ("roc", "true positive rate", [x for e in experiments for x in _list_roc_curves(e)]),
    ):
        if lines:
            with matplotlib.rc_context({"text.parse_math": False}):  # A name may contain "$".
                yield name, _draw_panels(lines, y_label)


def _list_sweeps(experiment: "Experiment", metric: str) -> Iterator[Line]:
    """Yields the metric against each swept field, at each value of the other swept fields."""
    for name in experiment.swept_names:
        others = [other for other in experiment.swept_names if other != name]
        for values, rows in group_rows(experiment.rows.values(), others).items():
            points = {
                x if isinstance(x, int | float) else str(x): list(means.values())
                for (x,), runs in group_rows(rows, [name]).items()
                if (means := compute_seed_means(runs, metric))
            }
            fixed = [f"{other}={value}" for other, value in zip(others, values, strict=True)]
            x = sorted(points)
            y = [float(np.mean(points[value])) for value in x]
            deviation = [float(np.std(points[v], ddof=len(points[v]) > 1)) for v in x]
            label = ", ".join([experiment.label, *fixed])
            yield Line(experiment.dataset, name, label, x, y, deviation)


def _list_losses(experiment: "Experiment") -> Iterator[Line]:
    """Yields the mean over the runs. One that has stopped early keeps its last loss."""
    histories = experiment.store.read_histories()
    for label, numbers in _group_run_numbers(experiment).items():
        if losses := [x for n in numbers if (x := histories.get(n, {}).get("loss"))]:
            length = max(map(len, losses))
            mean = np.mean([np.pad(x, (0, length - len(x)), "edge") for x in losses], 0)
            yield Line(experiment.dataset, "epoch", label, range(1, length + 1), mean)


def _list_roc_curves(experiment: "Experiment") -> Iterator[Line]:
    """Yields the runs' mean true positive rate at each false positive rate."""
    outputs = experiment.store.read_scores()
    for label, numbers in _group_run_numbers(experiment).items():
        curves = [roc_curve(outputs[n][1], outputs[n][0])[:2] for n in numbers if n in outputs]
        if curves:
            mean = np.mean([np.interp(FALSE_POSITIVE_RATES, *curve) for curve in curves], 0)
            x = FALSE_POSITIVE_RATES.tolist()
            yield Line(experiment.dataset, "false positive rate", label, x, mean)


def _group_run_numbers(experiment: "Experiment") -> dict[str, list[int]]:
    """Groups the runs that have not diverged by their row of the report."""
    groups: dict[str, list[int]] = {}
    for number, row in experiment.rows.items():
        if row["auc"] is not None:
            groups.setdefault(row["method"], []).append(number)
    return groups


def _draw_panels(lines: Sequence[Line], y_label: str) -> Figure:
    panel_keys = list(dict.fromkeys((line.title, line.x_label) for line in lines))
    labels = list(dict.fromkeys(line.label for line in lines))
    column_count = min(len(panel_keys), MAX_COLUMNS)
    row_count = math.ceil(len(panel_keys) / column_count)
    figure = Figure(
        (4 * column_count + 1, 3 * row_count + 0.25 * len(labels)), layout="constrained"
    )
    handles = {}
    for index, (title, x_label) in enumerate(panel_keys, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        shown = [line for line in lines if (line.title, line.x_label) == (title, x_label)]
        for line in shown:
            color, marker = f"C{labels.index(line.label)}", "o" if line.deviation else ""
            bars = axes.errorbar(line.x, line.y, line.deviation, color=color, marker=marker)
            handles[line.label] = bars[0]
        if shown[0].deviation and _spans_decades([x for line in shown for x in line.x]):
            axes.set_xscale("log")
        if x_label == "epoch" and _spans_decades([y for line in shown for y in line.y]):
            axes.set_yscale("log")
    figure.legend(handles.values(), handles, loc="outside lower center", frameon=False)
    return figure


def _spans_decades(values: Sequence) -> bool:
    is_positive = all(isinstance(x, int | float) and x > 0 for x in values)
    return is_positive and max(values, default=0) >= LOG_AXIS_RATIO * min(values, default=1)
