"""Trains and resumes an experiment."""

import collections
from contextlib import closing
from pathlib import Path

import jax
from ml_collections import ConfigDict

from fsjax import backend
from fsjax import config as configs
from fsjax.evaluation.tables import Row
from fsjax.experiment.checkpointer import WorkdirCheckpointer
from fsjax.experiment.evaluator import Evaluator
from fsjax.experiment.lease import WorkdirLease
from fsjax.experiment.trial import Trial
from fsjax.experiment.workdir import Workdir
from fsjax.pipeline.fitting import fit_models
from fsjax.threads import SerialExecutor


def train(config: ConfigDict, workdir: str | Path) -> list[Row]:
    """Trains and tests the runs that `workdir` lacks, and returns a row of results for each run.

    Among several hosts, each does its share. One that finishes while others work returns no rows.
    """
    backend.configure()
    store = Workdir(workdir)
    with WorkdirLease(store, configs.resolve_config(config)) as lease:
        trials, host, hosts = lease.plan.trials, jax.process_index(), jax.process_count()
        _train_share(lease, trials[len(trials) * host // hosts : len(trials) * (host + 1) // hosts])
        results = store.read_results()
        if any(trial.number not in results for trial in trials):
            return []
        # As the config spells them, whichever version of fsjax trained the run.
        rows = [results[trial.number] | {"method": config.method} for trial in trials]
        lease.renew()
        store.write_table(rows)
    return rows


def _train_share(lease: WorkdirLease, share: list[Trial]) -> None:
    plan, store, numbers = lease.plan, lease.workdir, {trial.number for trial in share}
    evaluator = Evaluator(plan)
    for first in numbers & set(store.list_stored_chunks(untested=True)):
        lease.renew()
        store.save_results(evaluator.evaluate_stored(store.load_models(first)))
    done = numbers & store.read_results().keys()
    groups = [group for group in plan.group_trials(share) if {t.number for t in group} - done]
    for group in groups[1:]:  # A mistake at a later point of the sweep should not wait its turn.
        plan.check(group)
    with closing(SerialExecutor()) as writer:
        for group in groups:
            checkpointer = WorkdirCheckpointer(lease, evaluator, writer, group, done)
            collections.deque(fit_models(plan.build_runs(group), checkpointer), maxlen=0)
