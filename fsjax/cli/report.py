"""`fsjax report`."""

from pathlib import Path

from fsjax import experiment


def run(workdirs: list[str], format: str, metric: str, out: Path | None) -> None:
    print(experiment.report(workdirs, format, metric, out), end="")
