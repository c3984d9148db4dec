"""Trains and resumes an experiment."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from fsjax import backend
from fsjax import config as configs
from fsjax.engine import checkpoints
from fsjax.engine.chunks import Chunk, StackedRuns, TrainedRun
from fsjax.engine.devices import Devices
from fsjax.engine.progress import Progress
from fsjax.engine.scheduling import Job, run_jobs
from fsjax.evaluation.tables import Row
from fsjax.experiment import stored
from fsjax.experiment.evaluator import Evaluator, TestFunction
from fsjax.experiment.lease import WorkdirLease
from fsjax.experiment.plan import Plan
from fsjax.experiment.summaries import write_summary
from fsjax.experiment.trial import TestOutputs, Trial
from fsjax.experiment.workdir import Workdir
from fsjax.threads import SerialExecutor


class Update(NamedTuple):
    """What a job yields: the runs that it has done since its last update, and files to write."""

    run_count: float = 0
    writes: Sequence[Callable[[], Any]] | None = None


def run_experiment(
    config: ConfigDict, store: Workdir, accept_code_changes: bool, log: Callable[[str], Any]
) -> list[Row]:
    """Does the work of `fsjax.experiment.train` for one data set."""
    backend.configure()
    with WorkdirLease(store, configs.resolve_config(config), accept_code_changes) as lease:
        trials, host, host_count = lease.plan.trials, jax.process_index(), jax.process_count()
        own_trials = trials[
            len(trials) * host // host_count : len(trials) * (host + 1) // host_count
        ]
        _test_untested_chunks(lease, own_trials)
        finished = store.read_results().keys()
        pending = [trial for trial in own_trials if trial.number not in finished]
        log(f"Runs: {len(own_trials) - len(pending)} reused, {len(pending)} to train")
        _run_trials(lease, own_trials, pending)
        results = store.read_results()
        if any(trial.number not in results for trial in trials):
            return []
        # The method is named as in this config, whichever version of fsjax trained the run.
        rows = [results[trial.number] | {"method": config.method} for trial in trials]
        lease.renew()
        store.write_table(rows)
    return rows


def _test_untested_chunks(lease: WorkdirLease, trials: Sequence[Trial]) -> None:
    """Completes the chunks whose process was stopped between saving and testing their models."""
    untested = lease.workdir.list_stored_chunks(untested=True)
    for first in {trial.number for trial in trials}.intersection(untested):
        lease.renew()
        lease.workdir.save_results(*stored.test_chunk(lease.workdir, Evaluator(lease.plan), first))


def _run_trials(lease: WorkdirLease, trials: Sequence[Trial], pending: Sequence[Trial]) -> None:
    """Runs the jobs, and writes their files in order on one thread while they go on."""
    plan, store, devices = lease.plan, lease.workdir, backend.get_local_devices()
    if plan.runs_detector:
        jobs = [Job(lambda _: _run_detectors(plan, store, pending), len(devices))]
    else:
        jobs = _plan_jobs(plan, store, trials, {trial.number for trial in pending}, len(devices))
    with (
        contextlib.closing(SerialExecutor()) as writer,
        contextlib.closing(run_jobs(jobs, devices)) as updates,
        Progress(len(trials), len(trials) - len(pending)) as progress,
    ):
        for update in updates:
            progress.update(min(update.run_count, len(trials) - progress.n))
            if update.writes is not None:
                writer.wait()
                lease.renew()
                for write in update.writes:
                    writer.submit(write)


def _plan_jobs(
    plan: Plan, store: Workdir, trials: Sequence[Trial], pending: set[int], device_count: int
) -> list[Job]:
    """Makes a job of each population. With more devices than runs, each run gets several."""
    groups = [x for x in plan.group_trials(trials) if pending & {trial.number for trial in x}]
    for group in groups[1:]:  # A mistake at a later point of the sweep should not wait its turn.
        plan.check(group)
    devices_per_run = max(1, device_count // max(1, sum(map(len, groups))))
    populations = []
    for group in groups:
        shape = plan.get_feature_shape(group[0]).shape[1:]
        can_share = group[0].describe_member().count_shards(shape, devices_per_run) > 1
        populations += [[x] for x in group if x.number in pending] if can_share else [group]
    evaluators = functools.cache(lambda devices: Evaluator(plan))

    def start(group: list[Trial], devices: Devices) -> Iterator[Update]:
        return _run_population(evaluators(devices), store, group, pending, devices)

    return [
        Job(functools.partial(start, group), min(device_count, len(group) * devices_per_run))
        for group in populations
    ]


def _run_population(
    evaluator: Evaluator, store: Workdir, group: list[Trial], pending: set[int], devices: Devices
) -> Iterator[Update]:
    plan, engine = evaluator.plan, evaluator.plan.config["engine"]
    population = plan.build_population(group, devices=devices, memory=engine["memory_mb"] << 20)
    indices = [index for index, trial in enumerate(group) if trial.number in pending]
    for chunk in population.iterate_chunks(indices):
        trials = [group[index] for index in chunk.indices]
        part_count = max(1, len(devices) // len(group))
        test = evaluator.prepare(trials, chunk.model_shapes, devices, part_count)
        # Nothing is written until the networks have been traced, which shows that the config works.
        yield Update(writes=[])
        if engine["keep_models"]:
            checkpoints.import_in_background()
        yield from _ChunkRunner(plan, store, trials, chunk, test).run()


class _ChunkRunner:
    """Resumes, trains and tests one chunk, and yields what there is to save."""

    def __init__(
        self, plan: Plan, store: Workdir, trials: list[Trial], chunk: Chunk, test: TestFunction
    ) -> None:
        self.plan, self.store, self.trials, self.chunk, self.test = plan, store, trials, chunk, test
        self.numbers = [trial.number for trial in trials]
        self.oracle_aucs: list[list[float]] = [[] for _ in trials]

    def run(self) -> Iterator[Update]:
        chunk, has_oracle = self.chunk, self.plan.config["oracle"]
        self.store.restore_progress(self.numbers, chunk)
        save_time, reported_count = time.monotonic(), 0.0
        for _ in chunk.train(segment_epochs=int(has_oracle)):
            yield Update(chunk.completed_run_count - reported_count)
            reported_count = chunk.completed_run_count
            is_due = time.monotonic() - save_time > self.plan.config["engine"]["checkpoint_seconds"]
            if has_oracle:  # Its record is not in the state, so the chunk is never saved half done.
                self._record_oracle_aucs()
            elif is_due and not chunk.is_done:
                yield Update(writes=self._list_progress_writes())
                save_time = time.monotonic()
        yield from self._finish(len(self.trials) - reported_count)

    def _finish(self, remaining_count: float) -> Iterator[Update]:
        finished = self.chunk.finish()
        self.chunk.release_state()
        runs = finished.without_models().unstack()
        histories = self._build_histories(runs)
        has_oracle = self.plan.config["oracle"]
        best_aucs = [max(aucs, default=0.0) for aucs in self.oracle_aucs] if has_oracle else []
        writes = [functools.partial(self.store.save_histories, histories)]
        if self.plan.config["engine"]["keep_models"]:
            writes.append(
                functools.partial(self.store.save_models, self.numbers, finished, best_aucs)
            )
        yield Update(remaining_count, writes)
        outputs, rows = self._test(finished, runs)
        stored.add_oracle_aucs(rows, best_aucs)
        save_results = functools.partial(self.store.save_results, self.trials, outputs, rows)
        yield Update(writes=[*self._list_summary_writes(runs, rows), save_results])

    def _test(
        self, stacked: StackedRuns, runs: list[TrainedRun]
    ) -> tuple[list[TestOutputs], list[Row]]:
        outputs = self.test(stacked.arrays["model"])
        return outputs, stored.build_rows(self.plan, self.trials, outputs, runs)

    def _record_oracle_aucs(self) -> None:
        _, rows = self._test(self.chunk.finish(), self.chunk.get_histories())
        for aucs, row in zip(self.oracle_aucs, rows, strict=True):
            aucs.append(row["auc"] or 0.0)

    def _build_histories(self, runs: list[TrainedRun]) -> dict[int, dict[str, Any]]:
        histories = {}
        for number, run, aucs in zip(self.numbers, runs, self.oracle_aucs, strict=True):
            metrics = {name: values.tolist() for name, values in run.history.items()}
            if self.plan.config["oracle"]:
                metrics["oracle_auc"] = aucs[: len(run.losses)]
            histories[number] = {"seconds": self.chunk.seconds_per_run, **metrics}
        return histories

    def _list_progress_writes(self) -> list[Callable[[], Any]]:
        # The state is copied now, because the next segment donates its buffers.
        save = self.store.prepare_progress(self.numbers, self.chunk)
        return [
            save,
            *self._list_summary_writes(self.chunk.get_histories(), [{}] * len(self.trials)),
        ]

    def _list_summary_writes(
        self, runs: list[TrainedRun], rows: list[Row]
    ) -> list[Callable[[], Any]]:
        if not self.plan.config["engine"]["tensorboard"]:
            return []
        return [
            functools.partial(write_summary, self.store.path, trial, run.history, row)
            for trial, run, row in zip(self.trials, runs, rows, strict=True)
        ]


def _run_detectors(plan: Plan, store: Workdir, trials: Sequence[Trial]) -> Iterator[Update]:
    from fsjax.experiment import detector_runs  # Other methods need not wait for this.

    engine = plan.config["engine"]
    for trial in trials:
        saved = detector_runs.fit_detector(plan, trial)
        outputs = detector_runs.score_test_set(plan, trial, saved.model)
        row = trial.build_row(plan.dataset.name, outputs)
        writes = [functools.partial(store.save_results, [trial], [outputs], [row])]
        if engine["keep_models"]:
            writes.insert(0, functools.partial(store.save_detector, trial.number, saved))
        if engine["tensorboard"]:
            writes.insert(0, functools.partial(write_summary, store.path, trial, {}, row))
        yield Update(1, writes)
