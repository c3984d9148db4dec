"""Runs the experiments that studies ask for, each once, however many studies ask."""

import copy
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fsjax import config as configs
from fsjax import experiment
from fsjax.evaluation.tables import Row
from fsjax.experiment.workdir import Workdir
from studies import contenders
from studies.contenders import BASELINES, INDUSTRIAL


class Lab:
    """`sources` are by data set, and `guests` are configs to run beside the paper's methods."""

    def __init__(
        self,
        budget: ConfigDict,
        sources: dict[str, str],
        directory: Path,
        guests: dict[str, ConfigDict],
    ) -> None:
        self.budget, self.sources, self.directory = budget, sources, directory
        self.guests = list(guests)
        self.contenders = contenders.list_standard_contenders(budget.whole_baselines) | {
            name: lambda _, config=config: copy.deepcopy(config) for name, config in guests.items()
        }

    def datasets(self, *expected: str) -> list[str]:
        """Those that have a source."""
        return [name for name in expected if self.sources.get(name)]

    def config(self, contender: str, dataset: str, changes: dict[str, Any]) -> ConfigDict:
        config, budget = self.contenders[contender](dataset), self.budget
        cheap = contender in ("FewSOME", "Untrained") and dataset != INDUSTRIAL
        config.seeds = tuple(range(budget.seeds if cheap else budget.costly_seeds))
        config.data.source = self.sources[dataset]
        full = contender in BASELINES and budget.whole_baselines
        config.data.shots = 0 if full else contenders.shots(dataset)
        if dataset != INDUSTRIAL:
            config.data.test_limit, config.data.normal_classes = budget.test_limit, budget.classes
        elif contender in self.guests:
            config.data.image_size = config.data.image_size or 128
        if contender.endswith("FewSOME") and budget.max_epochs:
            config.train.epochs = min(config.train.epochs, budget.max_epochs)
        config.engine.keep_models = False  # Thousands of them would fill a disk.
        config.update_from_flattened_dict(changes)
        return config

    def run(self, contender: str, dataset: str, changes: dict[str, Any] | None = None) -> list[Row]:
        """The rows of `results.csv`, with each run's shots and any history of its training."""
        config = self.config(contender, dataset, changes or {})
        if dataset != INDUSTRIAL or not config.data.shots:
            return self._rows(config, contender, dataset)
        parts = contenders.select_affordable(config.data.source, config.data.shots)
        each = (self.config(contender, dataset, (changes or {}) | part) for part in parts)
        return [row for one in each for row in self._rows(one, contender, dataset)]

    def write_report(self, dataset: str, baseline: str) -> None:
        """Writes `fsjax report` of every contender's finished runs on a ten-class data set."""
        workdirs = {
            name: self._get_workdir(self.config(name, dataset, {}), name, dataset)
            for name in (baseline, *self.contenders)
        }
        experiment.report(workdirs, output_directory=self.directory / "reports" / dataset)

    def _get_workdir(self, config: ConfigDict, contender: str, dataset: str) -> Path:
        checksum = zlib.crc32(json.dumps(configs.resolve_config(config), sort_keys=True).encode())
        name = re.sub(r"\W+", "_", f"{contender} {dataset} {checksum:08x}".lower())
        return self.directory / "experiments" / name

    def _rows(self, config: ConfigDict, contender: str, dataset: str) -> list[Row]:
        workdir = self._get_workdir(config, contender, dataset)
        print(f"{contender} on {dataset}: {workdir.name}", flush=True)
        rows = experiment.train(config, workdir)
        history = Workdir(workdir).read_histories()
        labels = {"method": contender, "dataset": dataset}
        return [
            {"shots": config.data.shots or "all"}
            | row
            | labels
            | history.get(index, {"seconds": math.nan})
            for index, row in enumerate(rows)
        ]
