"""`fsjax fit`."""

from pathlib import Path
from typing import Any

from fsjax.cli import options, output
from fsjax.pipeline import storage, updating
from fsjax.recipes import base


def run(
    data: list[Path],
    out: Path,
    groups: str | None,
    threshold: float | None,
    anomalies: list[Path] | None,
    **given: Any,
) -> None:
    storage.require_replaceable(out)  # Before the work, not after it.
    preset = options.build_preset(**given)
    source = base.open_training_source(preset, options.unwrap_single(data))
    options.start_backend(source.kind, source.get_known_length())
    known = options.unwrap_single(anomalies) if anomalies else None
    model, source = base.fit_preset(preset, source, groups, anomalies=known)
    fitted, rate = model, preset.false_alarm_rate
    if threshold is not None:
        model = updating.recalibrate(model, rate, threshold=threshold)
    base.save_preset_model(preset, model, out)
    output.print_decisions(model, source)
    output.print_threshold(fitted, model, rate)
    output.print_message(f"Saved {out}")
