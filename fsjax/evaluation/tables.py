"""Results as a CSV file and as a table to read."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fsjax.evaluation import metrics, pixels

Row = dict[str, Any]

LEADING_COLUMNS = ("method", "dataset", "normal_class", "seed", *metrics.NAMES)
METRIC_COLUMNS = (*metrics.NAMES, *pixels.NAMES, "oracle_auc")
FORMULA = r"^[-=+@\t\r]"


def escape_formula(cell: Any) -> Any:
    """Keeps a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell


def to_csv(rows: Sequence[Row]) -> str:
    """Formats the rows, with a `status` column if any run diverged or collapsed."""
    columns = [
        *LEADING_COLUMNS,
        *_get_swept_names(rows),
        *_get_metric_names(rows)[len(metrics.NAMES) :],
    ]
    if any(row["status"] != "ok" for row in rows):
        columns.append("status")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(
        [columns, *([escape_formula(row.get(name)) for name in columns] for row in rows)]
    )
    return text.getvalue()


def format_summary(rows: Sequence[Row]) -> str:
    """Mean and standard deviation over seeds, in percent, for each class and point of the sweep."""
    measured, swept = _get_metric_names(rows), _get_swept_names(rows)
    is_suite = len({row["dataset"] for row in rows}) > 1
    unit, lines = "dataset" if is_suite else "normal_class", []
    for point, runs in group_rows(rows, swept).items():
        classes = group_rows(runs, [unit])
        parts = [*classes.items(), (("mean",), runs)] if len(classes) > 1 else classes.items()
        lines += [
            [*point, *name, *(format_mean_and_deviation(part, m) for m in measured)]
            for name, part in parts
        ]
    failures = [
        f"\nclass {row['normal_class']}, seed {row['seed']}"
        + "".join(f", {name} {row[name]}" for name in swept)
        + f": {row['status']}"
        for row in rows
        if row["status"] != "ok"
    ]
    data = f"{len(group_rows(rows, [unit]))} data sets" if is_suite else rows[0]["dataset"]
    title = f"{rows[0]['method']} on {data}, {len(rows)} runs"
    header = [*swept, "dataset" if is_suite else "class", *measured]
    return f"{title}\n\n{format_markdown(header, lines)}\n" + "".join(failures)


def format_mean_and_deviation(rows: Sequence[Row], metric: str) -> str:
    """The mean of the runs that have a result, and its standard deviation from seed to seed."""
    means = list(compute_seed_means(rows, metric).values())
    if len(means) < 2:
        return f"{means[0]:.1f}" if means else "-"
    return f"{np.mean(means):.1f} ± {np.std(means, ddof=1):.1f}"


def compute_seed_means(rows: Sequence[Row], metric: str) -> dict[int, float]:
    """Returns each seed's mean in percent, over the classes and then over the data sets."""
    means = {}
    measured = (row for row in rows if row.get(metric) is not None)
    for (seed,), runs in group_rows(measured, ["seed"]).items():
        by_dataset = group_rows(runs, ["dataset"]).values()
        means[seed] = 100 * float(
            np.mean([np.mean([row[metric] for row in x]) for x in by_dataset])
        )
    return means


def group_rows(rows: Iterable[Row], names: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        values = (row[name] for name in names)
        groups[tuple(tuple(x) if isinstance(x, list) else x for x in values)].append(row)
    return groups


def format_markdown(header: Sequence[str], lines: Sequence[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _get_metric_names(rows: Sequence[Row]) -> list[str]:
    return [name for name in METRIC_COLUMNS if any(name in row for row in rows)]


def _get_swept_names(rows: Sequence[Row]) -> list[str]:
    return [name for name in rows[0] if name not in (*LEADING_COLUMNS, *METRIC_COLUMNS, "status")]
