"""Scores the bodies of concurrent requests together, on one thread."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsjax import monitoring
from fsjax.errors import InputError
from fsjax.io.dialect import Dialect
from fsjax.methods.memory import has_builtin_attributions
from fsjax.modalities.log.sequential import SequentialModality
from fsjax.pipeline.model import Model
from fsjax.reporting.score_table import concatenate_tables, iterate_score_tables
from fsjax.serving.bodies import Body, open_bodies

MAX_STORED_EVENTS = 1000

Rows = list[dict[str, Any]]


class Service:
    """A model, and for a log its monitor, whose state is saved before any answer is given.

    Args:
        model: What scores.
        rate: The false-alarm rate.
        dialect: Of CSV bodies, where it is not to be inferred.
        monitor: For a model whose rows depend on earlier ones.
        state: Where the monitor is saved.
    """

    def __init__(
        self,
        model: Model,
        rate: float,
        dialect: Dialect,
        monitor: monitoring.Monitor | None = None,
        state: Path | None = None,
    ) -> None:
        self.model, self.rate, self.dialect = model, rate, dialect
        self.monitor, self.state, self.threshold = monitor, state, model.find_threshold(rate)

    @staticmethod
    def needs_monitor(model: Model) -> bool:
        return isinstance(model.modality, SequentialModality)

    def describe(self) -> dict[str, Any]:
        modality = self.model.modality
        return {
            "kind": "log" if self.monitor else modality.kind,
            "recipe": self.model.description,
            "columns": modality.describe_columns(),
            "false_alarm_rate": self.rate,
            "threshold": self.threshold,
        }

    def list_events(self) -> Rows:
        """Returns the latest events, each as it last changed."""
        return self.monitor.state.served_events if self.monitor else []

    def score(self, bodies: Sequence[Body]) -> list[Rows | InputError]:
        """Returns each body's rows, or its error. A bad body does not affect the others."""
        keys = [
            index if body.merge_key is None else body.merge_key for index, body in enumerate(bodies)
        ]
        results: list[Any] = []
        for _, group in itertools.groupby(zip(keys, bodies, strict=True), lambda pair: pair[0]):
            results += self._score_group([body for _, body in group])
        self._save_state()
        return results

    def report_silence(self) -> None:
        if self.monitor:
            self.monitor.report_silence()
            if self.monitor.has_events:
                self._store_events()
                self._save_state()

    def _score_group(self, bodies: list[Body]) -> list[Rows | InputError]:
        counts = [len(body.items) for body in bodies]
        try:
            with open_bodies(bodies, self.model.modality, self.dialect) as source:
                if len(bodies) > 1 and len(source) != sum(counts):
                    raise InputError("some lines are not rows")
                rows = self._score_source(source)
        except InputError as error:
            if len(bodies) == 1:
                return [error]
            return [
                *self._score_group(bodies[: len(bodies) // 2]),
                *self._score_group(bodies[len(bodies) // 2 :]),
            ]
        starts = [0, *itertools.accumulate(counts[:-1]), len(rows)]
        split = [rows[start:stop] for start, stop in itertools.pairwise(starts)]
        if self.monitor:
            return [*split]
        return [
            [row | {"id": number} for number, row in enumerate(request_rows, 1)]
            for request_rows in split
        ]

    def _score_source(self, source: Any) -> Rows:
        if not self.monitor:
            return concatenate_tables(
                iterate_score_tables(self.model, source, self.threshold)
            ).to_pylist()
        rows = self.monitor.score_source(source).to_pylist()
        if self.monitor.has_events:
            self._store_events()
        return rows

    def _store_events(self) -> None:
        assert self.monitor is not None
        changes = json.loads(self.monitor.events.to_json(orient="records", date_format="iso"))
        events = {event["event"]: event for event in [*self.list_events(), *changes]}
        self.monitor.state.served_events = list(events.values())[-MAX_STORED_EVENTS:]

    def _save_state(self) -> None:
        if self.monitor and self.state:
            self.monitor.save(self.state)

    def warm_up(self) -> None:
        """Compiles both batch shapes, for each type that an encoded example may have."""
        model, shape = self.model, self.model.modality.example_shape
        streams = [model.get_stream(has_builtin_attributions(model.method))]
        if model.method.EXPLAINS_BY_GRADIENT and not model.modality.has_heatmaps:
            streams.append(model.one_gradient_explainer)
        dtypes = ("uint8", "float32") if model.modality.has_heatmaps else ("float32",)
        for stream, dtype in itertools.product(streams, dtypes):
            for count in stream.list_example_counts(shape):
                stream(np.zeros((count, *shape), dtype))
