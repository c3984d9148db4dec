"""All that decides a model, but for its data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from fsjax import methods
from fsjax.engine.schedule import Schedule
from fsjax.errors import InputError
from fsjax.methods.base import Method
from fsjax.methods.ensemble import build_ensemble, get_member
from fsjax.methods.memory import is_memory
from fsjax.pipeline.extractor import Extractor


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to fit and calibrate one model.

    Attributes:
        description: What the user is told of the recipe.
        method: The config's `model` section.
        schedule: The config's `train` section.
        features: The config's `features` section.
        seed: Fixes every random choice.
        folds: The calibration folds. With 0, the examples are not screened for outliers either.
        false_alarm_rate: The calibration keeps enough scores for this rate, if it can.
        references: The most examples to fit on. Any others only calibrate.
        trim_fraction: The fraction of the examples, the most isolated, that only calibrate.
        screening_features: For a method that trains, the features that outliers are sought in.
    """

    description: str
    method: Method
    schedule: Schedule
    features: Extractor = dataclasses.field(default_factory=Extractor)
    seed: int = 0
    folds: int = 0
    false_alarm_rate: float = 0.05
    references: int = 2**31
    trim_fraction: float = 0.0
    screening_features: Extractor = dataclasses.field(default_factory=Extractor)

    @classmethod
    def from_sections(cls, name: str, sections: Mapping[str, Mapping[str, Any]]) -> Self:
        """Builds a recipe from a config's `model`, `train` and `features`, with any defaults."""
        method = methods.get_method_class(name).from_mapping(sections.get("model", {}))
        method.validate()
        schedule = Schedule.from_mapping({**method.SCHEDULE, **sections.get("train", {})})
        schedule.validate()
        features = {
            **method.FEATURES,
            **sections.get("features", {}),
            **get_frozen_features(method),
        }
        extractor = Extractor.from_mapping(features).resolve_backbones()
        extractor.validate()
        if is_memory(method) and schedule.ensemble_size > 1:
            raise InputError(f"ensemble_size must be 1 for {name}, which trains no network")
        return cls(name, build_ensemble(method, schedule.ensemble_size), schedule, extractor)

    def adapt(self, example_shape: tuple[int, ...]) -> Self:
        """Returns the recipe with its method adapted to encoded examples of this shape."""
        return dataclasses.replace(
            self, method=self.method.adapt(example_shape, self.features.size)
        )

    def to_sections(self) -> dict[str, dict[str, Any]]:
        parts = {
            "model": get_member(self.method),
            "train": self.schedule,
            "features": self.features,
        }
        return {name: part.to_mapping() for name, part in parts.items()}


def get_frozen_features(method: Method) -> dict[str, Any]:
    """Returns the `features` fields that run the method's own first layers, if it freezes any."""
    return getattr(get_member(method), "get_frozen_features", dict)()
