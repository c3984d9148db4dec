"""Writes a comparison of methods as Markdown, LaTeX or CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fsjax.errors import escape_control_characters
from fsjax.evaluation.comparison import Cell
from fsjax.evaluation.intervals import CONFIDENCE
from fsjax.evaluation.tables import escape_formula, format_markdown

# The file suffix of each format.
FORMATS = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, it would be an argument of the line break before it.
    "*": "{*}",
    "±": r"$\pm$",
}


class CaptionedTable(NamedTuple):
    caption: str
    header: list[str]
    lines: list[list[str]]


def format_comparison(cells: Sequence[Cell], metric: str, baseline: str, format_name: str) -> str:
    """Returns a table of methods by data sets and one of differences, or in CSV a row a cell."""
    if format_name == "csv":
        return _format_csv(cells, metric)
    seed_counts = sorted({cell.seed_count for cell in cells if cell.seed_count} or {0})
    seeds = " to ".join(map(str, dict.fromkeys([seed_counts[0], seed_counts[-1]])))
    caption = f"{metric} in percent: mean ± standard deviation over seeds (n = {seeds})."
    tables = [_build_table(caption, cells, _format_mean)]
    if others := [cell for cell in cells if cell.method != baseline]:
        caption = f"Difference from {baseline}, paired by seed, with its {CONFIDENCE:.0%} interval."
        tables.append(_build_table(caption, others, _format_difference))
    return "\n".join(map(_format_latex if format_name == "latex" else _format_markdown, tables))


def _build_table(
    caption: str, cells: Sequence[Cell], format_cell: Callable[[Cell], str]
) -> CaptionedTable:
    lines: dict[str, list[str]] = {}
    for cell in cells:
        lines.setdefault(cell.method, [cell.method]).append(format_cell(cell))
    header = ["Method", *dict.fromkeys(cell.dataset for cell in cells)]
    return CaptionedTable(caption, header, list(lines.values()))


def _format_mean(cell: Cell) -> str:
    if math.isnan(cell.mean):
        return "-"
    return f"{cell.mean:.1f}" + ("" if math.isnan(cell.deviation) else f" ± {cell.deviation:.1f}")


def _format_difference(cell: Cell) -> str:
    if math.isnan(cell.difference):
        return "-"
    interval = "" if math.isnan(cell.low) else f" ({cell.low:+.1f}, {cell.high:+.1f})"
    return f"{cell.difference:+.1f}{interval}"


def _format_markdown(table: CaptionedTable) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\|<`*\[]", r"\\\g<0>", escape_control_characters(text))

    header, *lines = ([escape(text) for text in line] for line in (table.header, *table.lines))
    return f"{escape(table.caption)}\n\n{format_markdown(header, lines)}\n"


def _format_latex(table: CaptionedTable) -> str:
    """The rules are those of the package booktabs."""

    def escape(text: str) -> str:
        escaped = escape_control_characters(text).translate(str.maketrans(LATEX_ESCAPES))
        return re.sub(r"(?<![\w.])-(?=\d)", "$-$", escaped)

    header, *rows = (
        " & ".join(map(escape, line)) + r" \\" for line in (table.header, *table.lines)
    )
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_csv(cells: Sequence[Cell], metric: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["metric", *Cell._fields])
    for cell in cells:
        values = ("" if isinstance(x, float) and math.isnan(x) else x for x in cell)
        writer.writerow([metric, *map(escape_formula, values)])
    return text.getvalue()
