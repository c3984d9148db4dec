"""Fills the docs' tables of figures from benchmarks/results/: python -m docs.results

`<!-- results: FILE INDEX PATTERN -->` stands for the rows of that file's table that match the
pattern, and `<!-- results: NAME -->` for one of `SUMMARIES`. Each lasts to `<!-- end -->`.
FILE may be several files with the same columns, as glob patterns that are separated by commas.
"""

import re
from pathlib import Path

import pandas as pd
from scipy.stats import gmean

from benchmarks.neutral_ensembles import PUBLISHED

ROOT = Path(__file__).parents[1]
RESULTS, PAGES = ROOT / "benchmarks/results", (ROOT / "README.md", ROOT / "docs/benchmarks.md")
TITLES = {
    "thyroid": "Thyroid",
    "arrhythmia": "Arrhythmia",
    "natops": "NATOPS",
    "racket_sports": "RacketSports",
    "epilepsy": "Epilepsy",
}
MARKER = re.compile(r"(?s)(<!-- results: (.*?) -->\n).*?(<!-- end -->)")


def read_table(name, index=0, pattern=""):
    """Returns the file's caption, and a table's header and matching rows as lists of cells."""
    caption, *tables = (RESULTS / f"{name}.md").read_text().strip().split("\n\n")
    header, _, *lines = tables[int(index)].splitlines()
    if not (lines := [line for line in lines if re.search(pattern, line)]):
        raise LookupError(f"no row of table {index} in {name}.md matches {pattern!r}")
    return caption, [[cell.strip() for cell in x.split("|")[1:-1]] for x in (header, *lines)]


def read_tables(patterns, *selectors):
    """Returns the captions of all files that match, and one table of their rows."""
    paths = []
    for pattern in patterns.split(","):
        if not (matches := sorted(RESULTS.glob(f"{pattern}.md"))):
            raise LookupError(f"no file in {RESULTS} matches {pattern}.md")
        paths += matches
    captions, tables = zip(*(read_table(path.stem, *selectors) for path in paths), strict=True)
    return captions, [tables[0][0], *(row for _, *rows in tables for row in rows)]


def read_records(patterns):
    header, *rows = read_tables(patterns)[1]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def get_cells(name, column, pattern="", index=0):
    header, *rows = read_table(name, index, pattern)[1]
    return ", ".join(row[header.index(column)] for row in rows)


def format_table(header, *rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def compute_speed_ratios():
    """Returns the peer's time over ours, by model and for all."""
    table = pd.read_csv(RESULTS / "throughput.csv")
    groups = pd.concat([table, table.assign(Model="All")]).groupby("Model", sort=False)
    return groups.agg({"Ratio": gmean, "First-run ratio": "median"}).map("{:.2f}".format)


def summarize_throughput():
    rows = compute_speed_ratios().reset_index().to_numpy()
    return format_table(["Model", "Once compiled, geometric mean", "First run, median"], *rows)


def summarize_speed():
    ratios = compute_speed_ratios()["Ratio"].drop("All")
    return format_table(["Model and input", "Times as fast as the fastest peer"], *ratios.items())


def summarize_papers():
    rows = [
        ["FewSOME", data, "AUC", record["AUC"], record["Paper's AUC"]]
        for data, record in read_records("fewsome_accuracy_*").items()
    ]
    records = read_records("neutral_accuracy_*")
    for name, published in PUBLISHED.items():
        metric, figure = published.split()
        rows.append(["NeuTraL AD", TITLES[name], metric, records[name][metric], f"{figure} †"])
    return format_table(["Method", "Data", "Metric", "fsjax", "Paper"], *rows)


def summarize_accuracy():
    rows = {
        "11 industrial sets, from 20 photos on a varying line": (
            get_cells("line_variation", "AUC", "Mean"),
            get_cells("line_variation_peers", "AUC", r"AnomalyDINO \| Mean") + " for AnomalyDINO",
        ),
        "27 ADBench tables": (
            get_cells("tables_accuracy", "Detector", "mean"),
            get_cells("tables_accuracy_peers", "PyOD KNN (5)", "Half") + " for nearest neighbours",
        ),
        "35 sensor logs, scored after the fact": (
            get_cells("detector_logs", "AUC", r"auto \| all")
            + f" ({get_cells('detector_logs', 'AUC', 'live . all')} when scored live)",
            get_cells("detector_logs_peers", "AUC", "PCA") + " for PCA",
        ),
    }
    header = ["Data", "AUC of `Detector`, %", "Of the best other method that was run"]
    return format_table(header, *([data, *figures] for data, figures in rows.items()))


def summarize_adbench():
    ours = ["`Detector`", *(get_cells("tables_accuracy", "Detector", "mean", i) for i in range(3))]
    peers = read_table("tables_accuracy_peers")[1]
    table = format_table(*([row[0], own, *row[1:]] for row, own in zip(peers, ours, strict=True)))
    return f"{table}\n`python -m benchmarks.tables_accuracy DATA`\n"


SUMMARIES = {
    "adbench": summarize_adbench,
    "accuracy": summarize_accuracy,
    "papers": summarize_papers,
    "speed": summarize_speed,
    "throughput": summarize_throughput,
}


def build_table(selection):
    if selection in SUMMARIES:
        return SUMMARIES[selection]()
    captions, table = read_tables(*selection.split(" ", 2))
    table = zip(*(column for column in zip(*table, strict=True) if any(column[1:])), strict=True)
    commands = ";\n".join(caption.rpartition(", ")[0] for caption in captions)
    return f"{format_table(*table)}\n{commands}\n"


def fill_tables(text):
    return MARKER.sub(lambda match: match[1] + build_table(match[2]) + match[3], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fill_tables(page.read_text()))
