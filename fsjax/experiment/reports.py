"""Joins finished experiments into one table of methods by data sets."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fsjax import files
from fsjax.errors import InputError
from fsjax.evaluation import comparison, documents, tables
from fsjax.evaluation.tables import Row
from fsjax.experiment.suites import list_workdirs
from fsjax.experiment.workdir import Workdir
from fsjax.hyperparameters import validate_field

# The `data` fields that decide a run's test set. Runs that differ in one cannot be compared.
TEST_SET_FIELDS = ("normal_count", "test_limit", "shuffle", "validation", "label", "reverse")
# These fields decide its training set. They may differ, and then they appear in the label.
TRAINING_SET_FIELDS = ("shots", "contamination")


@dataclasses.dataclass
class Experiment:
    """The finished runs on one data set, at all points of a sweep.

    Attributes:
        label: The name of the method in the report.
        rows: The results by run number. "method" is the label with the run's swept values.
    """

    label: str
    store: Workdir
    manifest: dict[str, Any]
    rows: dict[int, Row]

    @property
    def dataset(self) -> str:
        return next(iter(self.rows.values()))["dataset"]

    @property
    def swept_names(self) -> list[str]:
        return list(self.manifest["runs"][0]["swept"])


def report(
    workdirs: Sequence[str | Path] | Mapping[str, str | Path],
    format: str = "markdown",
    metric: str = "auc",
    output_directory: str | Path | None = None,
) -> str:
    """Compares experiments, in a table of methods by data sets and one of paired differences.

    Args:
        workdirs: Finished experiments, or a mapping from each method's name in the report to its
            experiment. Each point of a sweep is a row. The first row is the baseline.
        format: "markdown", "latex" or "csv".
        metric: A column of `results.csv`.
        output_directory: If given, it receives the text as `report.md`, `report.tex` or
            `report.csv`, and the plots `losses.png`, `roc.png` and, for a sweep, `sweeps.png`.

    Returns:
        The text.

    Raises:
        InputError: If an experiment is unfinished, or two have different test sets for a data set.
    """
    validate_field("format", format, str, choices=tuple(documents.FORMATS))
    experiments = _read_experiments(workdirs)
    rows = [row for experiment in experiments for row in experiment.rows.values()]
    measured = tuple(name for name in tables.METRIC_COLUMNS if any(name in row for row in rows))
    validate_field("metric", metric, str, choices=measured)
    runs = {method: group for (method,), group in tables.group_rows(rows, ["method"]).items()}
    baseline = rows[0]["method"]
    cells = comparison.compare_methods(runs, metric, baseline)
    text = documents.format_comparison(cells, metric, baseline, format)
    if output_directory is not None:
        from fsjax.experiment import plots  # Matplotlib is slow to import.

        directory = Path(output_directory).expanduser()
        files.write_text(directory / f"report{documents.FORMATS[format]}", text)
        for name, figure in plots.draw_figures(experiments, metric):
            with files.write_atomically(directory / f"{name}.png") as temporary:
                figure.savefig(temporary, format="png", dpi=120)
    return text


def _read_experiments(
    workdirs: Sequence[str | Path] | Mapping[str, str | Path],
) -> list[Experiment]:
    is_named = isinstance(workdirs, Mapping)
    paths = [workdirs] if isinstance(workdirs, str | Path) else workdirs
    named = workdirs.items() if isinstance(workdirs, Mapping) else [("", path) for path in paths]
    if not named:
        raise InputError("workdirs is empty")
    experiments = [
        _read_experiment(label, store) for label, path in named for store in list_workdirs(path)
    ]
    if not is_named:
        _assign_labels(experiments)
    for (dataset,), group in _group_experiments(experiments, "dataset").items():
        _require_same_test_sets(dataset, group)
    for experiment in experiments:
        for row in experiment.rows.values():
            swept = [f"{name}={row[name]}" for name in experiment.swept_names]
            row["method"] = ", ".join([experiment.label, *swept])
    return experiments


def _read_experiment(label: str, store: Workdir) -> Experiment:
    manifest, results = store.read_manifest(), store.read_results()
    if len(results) < len(manifest["runs"]):
        raise InputError(
            f"{store.path}: has {len(results)} of its {len(manifest['runs'])} runs; "
            "run train.py to finish"
        )
    rows = {number: results[number] for number in manifest.get("order") or sorted(results)}
    return Experiment(label or manifest["config"]["method"], store, manifest, rows)


def _assign_labels(experiments: list[Experiment]) -> None:
    """Extends a method's name by the fields in which its experiments on one data set differ."""
    for group in _group_experiments(experiments, "label").values():
        rivals = _group_experiments(group, "dataset").values()
        names = {name for same_data in rivals for name in _list_differing_fields(same_data)}
        for experiment in group:
            fields = _get_fields(experiment)
            values = [f"{name.partition('.')[2]}={fields.get(name)}" for name in sorted(names)]
            experiment.label = ", ".join([experiment.label, *values])
    for same_data in _group_experiments(experiments, "dataset").values():
        differing = set(_list_differing_fields(same_data))
        for experiment in same_data:
            for name in TRAINING_SET_FIELDS:
                if f"data.{name}" in differing and f"{name}=" not in experiment.label:
                    experiment.label += f", {name}={_get_fields(experiment)[f'data.{name}']}"
    # What remains equal differs in its code or its seeds, so the workdir's name tells it apart.
    for twins in _group_experiments(experiments, "label", "dataset").values():
        for experiment in twins if len(twins) > 1 else ():
            path = experiment.store.path
            experiment.label += f" ({path.parent if path.name == experiment.dataset else path})"


def _get_fields(experiment: Experiment) -> dict[str, Any]:
    """Returns the config's fields that change a result, by dotted name."""
    config = experiment.manifest["config"]
    return {
        f"{section}.{name}": value
        for section in ("data", "features", "model", "train")
        for name, value in config.get(section, {}).items()
        if name not in ("source", "normal_classes", *experiment.swept_names)
    }


def _list_differing_fields(experiments: Sequence[Experiment]) -> Iterator[str]:
    first, *others = map(_get_fields, experiments)
    for name, value in first.items():
        if any(fields.get(name, value) != value for fields in others):
            yield name


def _require_same_test_sets(dataset: str, experiments: Sequence[Experiment]) -> None:
    def describe_test_sets(experiment: Experiment) -> dict[str, Any]:
        data, classes = experiment.manifest["config"]["data"], experiment.rows.values()
        return {f"data.{name}": data[name] for name in TEST_SET_FIELDS if name in data} | {
            "normal classes": {row["normal_class"] for row in classes},
            **{f"data ({k})": x for k, x in experiment.manifest.get("checksums", {}).items()},
        }

    first, *others = experiments
    expected = describe_test_sets(first)
    for other in others:
        if other.store.path == first.store.path:
            raise InputError(f"{first.store.path}: is given twice")
        for name, value in describe_test_sets(other).items():
            if value != expected.get(name, value):
                raise InputError(
                    f"{first.store.path} and {other.store.path} were tested on different splits of "
                    f"{dataset}: they differ in their {name}"
                )


def _group_experiments(
    experiments: Sequence[Experiment], *attributes: str
) -> dict[tuple[str, ...], list[Experiment]]:
    groups = collections.defaultdict(list)
    for experiment in experiments:
        groups[tuple(getattr(experiment, name) for name in attributes)].append(experiment)
    return groups
