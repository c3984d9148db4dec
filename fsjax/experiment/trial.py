"""One run of an experiment, and its result."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from fsjax.datasets.splits import Split
from fsjax.engine.population import MemberSpec
from fsjax.evaluation import metrics
from fsjax.evaluation.tables import Row
from fsjax.pipeline.recipe import Recipe


class TestOutputs(NamedTuple):
    """A run's scores in the order of `Split.test`, and the metrics of its maps if it has masks."""

    scores: Float[np.ndarray, " n"]
    pixel_metrics: Row


@dataclasses.dataclass(frozen=True)
class Trial:
    """One row of an experiment's results, before it has any.

    Attributes:
        number: The number by which the workdir knows the run.
        swept: The value of each swept field.
        config: The whole config at this point of the sweep.
        recipe: What is trained. It is None under `Detector`, which chooses its own.
    """

    number: int
    normal_class: str
    seed: int
    swept: dict[str, Any]
    config: dict[str, Any]
    recipe: Recipe
    split: Split

    @property
    def data(self) -> dict[str, Any]:
        return self.config["data"]

    def describe_member(self) -> MemberSpec:
        """Returns the run with as many rows as it has in a population."""
        rows = self.recipe.features.get_view_indices(self.split.train).ravel()
        return MemberSpec(self.recipe.method, self.recipe.schedule, self.seed, rows)

    def build_row(self, dataset_name: str, outputs: TestOutputs, status: str = "ok") -> Row:
        """Returns the run's row of `results.csv`. `status` is that of its training."""
        measured: dict[str, Any] = dict.fromkeys(metrics.NAMES)
        if status == "diverged" or not np.isfinite(outputs.scores).all():
            status = "diverged"
        else:
            measured = metrics.compute_metrics(outputs.scores, self.split.anomalous)
            status = status if np.ptp(outputs.scores) else "collapsed"
        return {
            "method": self.config["method"],
            "dataset": dataset_name,
            "normal_class": self.normal_class,
            "seed": self.seed,
            **measured,
            **outputs.pixel_metrics,
            **self.swept,
            "status": status,
        }
