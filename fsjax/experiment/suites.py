"""The public functions of an experiment, for one data set or for a directory of them.

A suite is a directory of ADBench tables or of UEA sets. Each set is an experiment of its own, in a
subdirectory of the workdir, and the workdir's `results.csv` joins their rows.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fsjax import methods
from fsjax.datasets import sources
from fsjax.engine import remote
from fsjax.errors import InputError, report_read_errors
from fsjax.evaluation.tables import Row
from fsjax.experiment import running, stored
from fsjax.experiment.workdir import Workdir
from fsjax.hyperparameters import validate_field
from fsjax.pipeline.model import Model

SUITE_FILE = "suite.json"


def train(
    config: ConfigDict,
    workdir: str | Path,
    accept_code_changes: bool = False,
    log: Callable[[str], Any] | None = None,
) -> list[Row]:
    """Trains and tests the runs that `workdir` lacks.

    Args:
        config: From `fsjax.config.defaults`, with your changes.
        workdir: A directory, or the address of one in a bucket.
        accept_code_changes: If True, earlier runs are kept although your method or backbone has
            been edited since. Otherwise that is an error.
        log: Receives a message that says how many runs were reused.

    Returns:
        A row of results for each run. Among several hosts, each trains its part of the runs, and
        one that finishes while others still work returns no rows.
    """
    sets = sources.list_collection(sources.canonicalize_source(config.data.source))
    store, log = Workdir(workdir), log or (lambda message: None)
    if store.is_started if sets else (store.path / SUITE_FILE).exists():
        raise InputError(f"{store.path} holds another experiment. Use a new workdir.")
    if not sets:
        return running.run_experiment(config, store, accept_code_changes, log)
    selected = [name for name in config.data.normal_classes if name in sets] or list(sets)
    rows, row_counts = [], {}
    for name in selected:
        single = copy.deepcopy(config)
        single.data.source = sets[name]
        single.data.normal_classes = tuple(x for x in config.data.normal_classes if x not in sets)
        set_rows = running.run_experiment(
            single,
            Workdir(store.path / name),
            accept_code_changes,
            lambda x, n=name: log(f"{x} ({n})"),  # type: ignore[misc]
        )
        rows += set_rows
        row_counts[name] = len(set_rows)
        remote.write_bytes(store.path / SUITE_FILE, json.dumps(row_counts).encode())
    if not all(row_counts.values()):  # Another host is still training.
        return []
    store.write_table(rows)
    return rows


def evaluate(workdir: str | Path, source: str = "", test_limit: int | None = None) -> list[Row]:
    """Tests the stored runs again, and rewrites `results.csv`.

    Args:
        workdir: As given to `train`.
        source: Other data with the same classes. By default, the runs' own.
        test_limit: Another value for `data.test_limit`.

    Returns:
        A row of results for each run.
    """
    store = Workdir(workdir)
    if not (row_counts := _read_suite(store)):
        return stored.evaluate_runs(store, source, test_limit)
    others = sources.list_collection(sources.canonicalize_source(source)) if source else {}
    if source and (missing := row_counts.keys() - others.keys()):
        raise InputError(f"{source}: has no set named {min(missing)}")
    rows = [
        row
        for name in row_counts
        for row in stored.evaluate_runs(
            Workdir(store.path / name), others.get(name, ""), test_limit
        )
    ]
    store.write_table(rows)
    return rows


def load_run(workdir: str | Path, index: int, method: Any = None) -> stored.StoredRun:
    """Reads one run, with its variables, test scores and history.

    Args:
        workdir: As given to `train`.
        index: The run's row in `results.csv`, counted from 0.
        method: If the run has your own method, its class or module, unless it has been imported.
    """
    if method:
        methods.import_method(method)
    return stored.read_run(*_locate_row(workdir, "index", index))


def save(workdir: str | Path, run: int, path: str | Path) -> Model:
    """Writes one run as a model file, which is calibrated on no test example.

    Args:
        workdir: As given to `train`.
        run: The run's row in `results.csv`, counted from 0.
        path: The file to write, which `fsjax.load` opens.
    """
    return stored.save_run(*_locate_row(workdir, "run", run), Path(path).expanduser())


def list_workdirs(workdir: str | Path) -> list[Workdir]:
    """Returns the workdir of each set of a suite, or else the workdir itself."""
    store = Workdir(workdir)
    return [Workdir(store.path / name) for name in _read_suite(store)] or [store]


def _read_suite(store: Workdir) -> dict[str, int]:
    """Returns each set's number of rows, or nothing if the workdir is not that of a suite."""
    path = store.path / SUITE_FILE
    with report_read_errors(path):
        return json.loads(path.read_bytes()) if path.exists() else {}


def _locate_row(workdir: str | Path, parameter: str, index: int) -> tuple[Workdir, int]:
    """Returns the workdir that holds a row of `results.csv`, and the row's index there."""
    store = Workdir(workdir)
    rows = [(name, row) for name, count in _read_suite(store).items() for row in range(count)]
    if not rows:
        return store, index
    validate_field(parameter, index, int, maximum=len(rows) - 1)
    name, row = rows[index]
    return Workdir(store.path / name), row
