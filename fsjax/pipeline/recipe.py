"""All that decides a model, but for its data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from fsjax import methods
from fsjax.engine.loop import Schedule
from fsjax.methods.base import Method
from fsjax.pipeline.features import Features


@dataclasses.dataclass(frozen=True)
class Recipe:
    description: str
    method: Method
    schedule: Schedule
    features: Features = dataclasses.field(default_factory=Features)
    seed: int = 0
    folds: int = 0  # For calibration. With none, the examples are not reviewed either.
    false_alarm_rate: float = 0.05  # The calibration keeps enough scores for it, if it can.
    references: int = 2**31  # The most examples to fit on. Any others only calibrate.
    trim_fraction: float = 0.0  # The share of examples, the most isolated, that only calibrate.
    # For a method that trains: what its examples are reviewed on first.
    screening_features: Features = dataclasses.field(default_factory=Features)

    @classmethod
    def from_sections(cls, method: str, sections: Mapping[str, Mapping[str, Any]]) -> Self:
        """Builds a recipe from a config's `model`, `train` and `features`, with any defaults."""
        kind = methods.get_method_class(method)
        (selected := kind.from_mapping(sections.get("model", {})).resolve_backbones()).validate()
        features = {
            **kind.FEATURES,
            **sections.get("features", {}),
            **selected.get_frozen_features(),
        }
        recipe = cls(
            method,
            selected,
            Schedule.from_mapping({**kind.SCHEDULE, **sections.get("train", {})}),
            Features.from_mapping(features).resolve_backbones(),
        )
        for part in (recipe.schedule, recipe.features):
            part.validate()
        return recipe

    def to_sections(self) -> dict[str, dict[str, Any]]:
        parts = {"model": self.method, "train": self.schedule, "features": self.features}
        return {name: dataclasses.asdict(part) for name, part in parts.items()}
