"""One row of an experiment's results, before it has any."""

import dataclasses
from typing import Any

from fsjax.datasets.splits import Split
from fsjax.pipeline.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Trial:
    number: int  # By which the workdir knows its run.
    normal_class: str
    swept: dict[str, Any]
    data: dict[str, Any]  # The config's section, at this point of the sweep.
    recipe: Recipe
    split: Split
