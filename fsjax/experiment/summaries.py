"""A run's losses and results as a TensorBoard event file."""

import re
import tempfile
from pathlib import Path

from etils import epath

from fsjax.engine import remote
from fsjax.engine.population import TrainedRun
from fsjax.evaluation.tables import METRIC_COLUMNS, Row
from fsjax.experiment.trial import Trial

# One name, so that a resumed run replaces its file and shows no epoch twice.
EVENT_FILE = "events.out.tfevents.0.fsjax"


def write_summary(workdir: epath.Path, trial: Trial, history: TrainedRun, row: Row) -> None:
    """Writes `train/loss` and `train/spread` by epoch, and any metrics of `row` under `test/`."""
    from tensorboardX import SummaryWriter  # Slow to import.

    swept = "".join(f",{name}={value}" for name, value in trial.swept.items())
    name = f"{trial.number},class={trial.normal_class},seed={trial.recipe.seed}{swept}"
    with tempfile.TemporaryDirectory() as temporary:
        with SummaryWriter(temporary) as writer:
            for epoch, (loss, spread) in enumerate(
                zip(history.losses, history.spreads, strict=True), 1
            ):
                writer.add_scalar("train/loss", float(loss), epoch)
                writer.add_scalar("train/spread", float(spread), epoch)
            for metric in (one for one in METRIC_COLUMNS if row.get(one) is not None):
                writer.add_scalar(f"test/{metric}", row[metric], len(history.losses))
        (written,) = Path(temporary).iterdir()
        directory = workdir / "tensorboard" / re.sub(r"[^\w=,.-]", "_", name)[:200]
        remote.write_bytes(directory / EVENT_FILE, written.read_bytes())
