"""How the trials of an experiment turn their data into examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from fsjax import modalities
from fsjax.datasets import labeled_files
from fsjax.datasets.dataset import Dataset
from fsjax.experiment.trial import Trial
from fsjax.io.dispatch import open_source
from fsjax.io.source import Source
from fsjax.modalities.base import Modality, Options


def get_run_name(number: int) -> str:
    return f"run-{number}"


def get_shared_name(data: dict[str, Any]) -> str:
    return f"size-{data['image_size']}-length-{data['length']}"


def list_ignored_columns(data: dict[str, Any]) -> list[str]:
    """Returns `data.ignore`, and the column of labels if there is one."""
    is_column = data["label"] and not labeled_files.is_file(data["label"])
    return [*data["ignore"], *([data["label"]] if is_column else [])]


class Encodings:
    """The fitted modalities, by name. A workdir stores them, as they are part of its models."""

    def __init__(self, dataset: Dataset, pixel_range: tuple[float, float] | None = None) -> None:
        self.dataset, self.pixel_range = dataset, pixel_range
        self.source = open_source(dataset.x_train)
        self.fitted: dict[str, Modality] = {}

    def get_name(self, trial: Trial) -> str:
        """Scales and categories are learned for each run, so that no test example shapes them."""
        return get_run_name(trial.number) if self._is_learned else get_shared_name(trial.data)

    def open_test_source(self, trial: Trial) -> Source:
        """Returns the source that `trial.split.test` indexes."""
        dataset = self.dataset
        is_from_training = trial.data["validation"] and dataset.anomalous is None
        return open_source(dataset.x_train if is_from_training else dataset.x_test)

    def group_by_name(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        groups: dict[str, list[Trial]] = {}
        for trial in trials:
            groups.setdefault(self.get_name(trial), []).append(trial)
        return list(groups.values())

    def __getitem__(self, trial: Trial) -> Modality:
        if (name := self.get_name(trial)) not in self.fitted:
            self.fitted[name] = self.fit(trial)
        return self.fitted[name]

    def fit(self, trial: Trial) -> Modality:
        data, side = trial.data, trial.data["image_size"]
        options = Options(
            ignore=list_ignored_columns(data),
            standardise=self.dataset.is_user_file,
            length=data["length"],
            image_size=lambda *usual: (side, side) if side else usual,
            colour=False,
            thumbnails=False,
        )
        source = self.source.take(np.sort(trial.split.train)) if self._is_learned else self.source
        modality = modalities.fit_modality(source, options)
        if self.pixel_range and modality.has_heatmaps:
            return structs.replace(
                modality, float_range=self.pixel_range, uint16_range=self.pixel_range
            )
        return modality

    @property
    def has_images(self) -> bool:
        return modalities.BY_SOURCE[self.source.kind].has_heatmaps

    @property
    def _is_learned(self) -> bool:
        return self.dataset.is_user_file and not self.has_images
