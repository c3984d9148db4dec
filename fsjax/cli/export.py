"""`fsjax export`."""

from pathlib import Path
from typing import Any

from fsjax import export
from fsjax.cli import options, output


def run(model: Path, out: Path, heat: bool, dtype: str, **given: Any) -> None:
    fitted, preset = options.load_model(model, **given)
    difference = export.export_model(fitted, preset.false_alarm_rate, out, heat, dtype)
    output.print_message(
        f"Under ONNX Runtime, its scores were within {difference:.0e} of Python's."
    )
    output.print_message(f"Saved {out}")
