"""A run's losses and results as TensorBoard event files."""

import re
import struct
import time
from typing import Any

from etils import epath

from fsjax.engine import remote
from fsjax.evaluation.tables import METRIC_COLUMNS, Row
from fsjax.experiment.trial import Trial

PREFIX = "events.out.tfevents."


def write_summary(workdir: epath.Path, trial: Trial, history: dict[str, Any], row: Row) -> None:
    """Writes the new epochs of `history` under `train/`, and any metrics of `row` under `test/`.

    Each call adds a file that is named for its last epoch. A running TensorBoard would not notice
    a file that is replaced, and a bucket cannot append to one.
    """
    from tensorboardX.proto import event_pb2, summary_pb2  # It is slow to import.

    swept = "".join(f",{name}={value}" for name, value in trial.swept.items())
    name = f"{trial.number},class={trial.normal_class},seed={trial.seed}{swept}"
    directory = workdir / "tensorboard" / re.sub(r"[^\w=,.-]", "_", name)[:200]
    written = (int(path.name.split(".")[3]) for path in remote.find_paths(directory, f"{PREFIX}*"))
    first_epoch, last_epoch = max(written, default=0) + 1, len(history.get("loss", ()))
    scalars = [
        (epoch, f"train/{metric}", values[epoch - 1])
        for epoch in range(first_epoch, last_epoch + 1)
        for metric, values in history.items()
    ]
    scalars += [(last_epoch, f"test/{x}", row[x]) for x in METRIC_COLUMNS if row.get(x) is not None]
    events = [event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")]
    for step, tag, value in scalars:
        summary = summary_pb2.Summary(value=[{"tag": tag, "simple_value": float(value)}])
        events.append(event_pb2.Event(wall_time=time.time(), step=step, summary=summary))
    if scalars:
        content = b"".join(_frame_record(event.SerializeToString()) for event in events)
        remote.write_bytes(
            directory / f"{PREFIX}{last_epoch:08d}.{'test' if row else 'fsjax'}", content
        )


def _frame_record(data: bytes) -> bytes:
    """Returns a TFRecord: the length and the data, each followed by its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
