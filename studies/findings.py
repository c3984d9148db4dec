"""What a study yields: its runs, its tables, its plot, and its verdicts on the paper's claims."""

import csv
import dataclasses
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsjax import files
from fsjax.evaluation import tables
from fsjax.evaluation.tables import Row, group_rows

# Points by which a figure may fall short of the paper's and still count as reproduced.
TOLERANCE = 0.5


@dataclasses.dataclass(frozen=True)
class Claim:
    text: str  # With the test that decides it.
    ours: str
    holds: bool | None  # None if what it needs was not run.

    @property
    def verdict(self) -> str:
        return {None: "undecided", True: "reproduced", False: "not reproduced"}[self.holds]


@dataclasses.dataclass(frozen=True)
class Findings:
    title: str
    rows: list[Row]
    text: str
    figure: Figure
    claims: list[Claim]

    def write(self, directory: Path, name: str, budget: str) -> None:
        scalars = [{k: v for k, v in row.items() if not isinstance(v, list)} for row in self.rows]
        table = io.StringIO()
        columns = list(dict.fromkeys(key for row in scalars for key in row))
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({k: tables.escape_formula(v) for k, v in row.items()} for row in scalars)
        files.write_text(directory / f"{name}.csv", table.getvalue())
        self.figure.savefig(directory / f"{name}.png", dpi=80)
        page = f"# {self.title}\n\n{budget}\n\n{self.text}\n\n![{self.title}]({name}.png)\n"
        files.write_text(directory / f"{name}.md", page)


def select(rows: Sequence[Row], **expected: Any) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in expected.items())]


def mean(rows: Sequence[Row], metric: str = "auc", **expected: Any) -> float:
    """In percent, or NaN if no such run has a result."""
    values = [row[metric] for row in select(rows, **expected) if row[metric] is not None]
    return 100 * float(np.mean(values)) if values else math.nan


def format_list(values: Sequence[float], digits: int = 1) -> str:
    return ", ".join("-" if math.isnan(value) else f"{value:.{digits}f}" for value in values)


def is_at_least(text: str, ours: Sequence[float], bars: Sequence[float], slack: float = 0) -> Claim:
    margins = np.subtract(ours, bars)
    decided = margins.size and not np.isnan(margins).any()
    holds = bool((margins >= -slack).all()) if decided else None
    return Claim(text, f"{format_list(ours)} against {format_list(bars)}", holds)


def compare_with_paper(
    rows: Sequence[Row], across: str, paper: dict[str, dict[Any, float]], metric: str = "auc"
) -> str:
    """A line a method and a column for each value of `across`, the paper's figure in brackets."""
    columns = list(dict.fromkeys(row[across] for row in sorted(rows, key=_not_fewsome)))

    def cell(method: str, column: Any) -> str:
        ours = tables.format_mean_and_deviation(
            select(rows, method=method, **{across: column}), metric
        )
        return ours + (f" ({paper[method][column]})" if column in paper.get(method, {}) else "")

    methods = dict.fromkeys([*(row["method"] for row in rows), *paper])
    lines = [[method, *(cell(method, column) for column in columns)] for method in methods]
    return tables.format_markdown([across.capitalize(), *map(str, columns)], lines)


def create_panels(down: int, across: int) -> tuple[Figure, Any]:
    figure = Figure((4.2 * max(across, 1), 3.2 * down), layout="constrained")
    return figure, figure.subplots(down, max(across, 1), squeeze=False)


def plot_curves(
    axes: Axes, rows: Sequence[Row], across: str, paper: dict[str, dict[Any, float]]
) -> None:
    """Each method's AUC, with the paper's dotted in the same colour."""
    for (method,), runs in group_rows(rows, ["method"]).items():
        points = sorted({run[across] for run in runs})
        aucs = [mean(runs, **{across: point}) for point in points]
        (line,) = axes.plot(points, aucs, "o-", label=method)
        if printed := paper.get(method):
            axes.plot(list(printed), list(printed.values()), ":", color=line.get_color())
    axes.set(xlabel=across, ylabel="AUC, % (dotted: the paper)")


def add_legend(figure: Figure) -> None:
    """One for all panels, beside them, where it hides no point."""
    if (entries := figure.axes[0].get_legend_handles_labels())[0]:
        figure.legend(*entries, loc="outside right upper")


def _not_fewsome(row: Row) -> bool:
    return row["method"] != "FewSOME"
