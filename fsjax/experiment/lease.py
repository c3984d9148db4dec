"""Keeps two experiments out of one workdir."""

from types import TracebackType
from typing import Any, Self

import jax
import numpy as np

from fsjax import config as configs
from fsjax.errors import InputError
from fsjax.experiment import provenance
from fsjax.experiment.plan import Plan
from fsjax.experiment.workdir import FORMAT_VERSION, Workdir
from fsjax.networks.checkpoints import pin_revision
from fsjax.serialization import migration


class WorkdirLease:
    """A config's right to write in a workdir that is empty, or holds some of its runs.

    Nothing is written until `renew` is first called.
    """

    def __init__(
        self, workdir: Workdir, config: configs.PlainConfig, accept_code_changes: bool = False
    ) -> None:
        self.workdir, self._lock = workdir, workdir.lock(jax.process_index())
        self._found = stored = self._read_manifest()
        if stored:
            config = migration.keep_stored_dtypes(stored["config"], config)
            self._raise_conflict(configs.list_differences(stored["config"], config))
        elif (workdir.path / "results.csv").exists():
            raise InputError(f"{workdir.path}: has a results.csv of its own; use another workdir")
        earlier = (stored or {}).get("pinned_backbones", {})
        pinned = {x: earlier.get(x) or pin_revision(x) for x in configs.list_hub_names(config)}
        self.plan = plan = Plan(config, stored, pinned_backbones=pinned)
        plan.encodings.fitted |= workdir.load_encodings()
        records = provenance.extend_records(stored or {}, plan, accept_code_changes, workdir.path)
        self._manifest: dict[str, Any] = (stored or {}) | {
            "format_version": FORMAT_VERSION,
            "config": config,
            "provenance": records,
            "pinned_backbones": pinned,
            "checksums": plan.dataset.checksums,
            "runs": plan.runs,
            "order": [trial.number for trial in plan.trials],  # The rows of results.csv.
        }
        if not plan.runs_detector:
            shape = list(plan.encodings[plan.trials[0]].example_shape)
            self._manifest.setdefault("example_shape", shape)
        if stored:
            require_same_data(workdir, stored, plan)
            if missing := set(range(len(plan.runs))) - set(self._manifest["order"]):
                lacking = plan.runs[min(missing)]
                self._raise_conflict([f"it has a run that this config lacks, {lacking}"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._lock.release()

    def renew(self) -> None:
        """Called before each write: a bucket has no locks, and another job may have begun since."""
        self._lock.acquire()
        now = self._read_manifest()
        if now != self._manifest:
            if now != self._found:
                self._raise_conflict(["another train.py has just written to it"])
            self.workdir.write_manifest(self._manifest)
        self._found = self._manifest
        self.workdir.save_encodings(dict(self.plan.encodings.fitted))

    def _read_manifest(self) -> dict[str, Any] | None:
        return self.workdir.read_complete_manifest() if self.workdir.is_started else None

    def _raise_conflict(self, reasons: list[str]) -> None:
        if reasons:
            raise InputError(
                f"{self.workdir.path} holds another experiment: {'; '.join(reasons)}. "
                "Use a new workdir."
            )


def require_same_data(workdir: Workdir, manifest: dict[str, Any], plan: Plan) -> None:
    def encode_first_examples() -> np.ndarray:
        first = min(plan.trials, key=lambda trial: trial.number)
        taken = plan.encodings.source.take(first.split.train[:32])
        return np.concatenate(list(plan.encodings[first].examples(taken)))

    changed = migration.list_changed_data(manifest, plan.dataset, encode_first_examples)
    if changed:
        raise InputError(
            f"{workdir.path}: the data at data.source has changed ({', '.join(changed)}); "
            "use a new workdir"
        )
