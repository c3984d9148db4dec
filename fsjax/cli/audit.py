"""`fsjax audit`."""

from pathlib import Path
from typing import Any

from fsjax.cli import options, output
from fsjax.cli.results import Results
from fsjax.recipes import base


def run(data: list[Path], groups: str | None, ignore: list[str], **given: Any) -> bool:
    (results := Results.from_mapping(given)).require_replaceable(data)
    preset = options.build_preset(
        ignore=[*ignore, results.label] if results.label else ignore, **given
    )
    source = base.open_training_source(preset, options.unwrap_single(data), auditing=True)
    options.start_backend(source.kind, source.get_known_length())
    model, source = base.fit_preset(preset, source, groups, auditing=True)
    output.print_decisions(model, source)
    return results.write(model, source, preset.false_alarm_rate, audit=True)
