"""`fsjax evaluate`."""

from pathlib import Path
from typing import Any

import numpy as np

from fsjax import files
from fsjax.cli import options, output, results
from fsjax.evaluation import intervals
from fsjax.pipeline import updating
from fsjax.recipes import base


def run(
    model: Path,
    good: list[Path],
    bad: list[Path],
    report: Path | None,
    threshold: float | None,
    **given: Any,
) -> None:
    if report:
        results.require_replaceable_report(report)
    fitted, preset = options.load_model(model, **given)
    rate = preset.false_alarm_rate
    if threshold is not None:
        fitted = updating.recalibrate(fitted, rate, threshold=threshold)
    threshold, dialect = fitted.get_threshold(rate), base.get_dialect(preset)
    sources = [fitted.modality.open(options.unwrap_single(paths), dialect) for paths in (good, bad)]
    options.start_backend(fitted.modality.kind)
    good_scores, bad_scores = (np.asarray(fitted.apply(source).score) for source in sources)
    evaluation = intervals.evaluate_scores(good_scores, bad_scores, threshold)
    for line in (f"At the threshold of {threshold:.6g}:", *intervals.format_evaluation(evaluation)):
        output.print_message(line)
    if report:
        from fsjax.reporting.report import render_evaluation  # Matplotlib is slow to import.

        files.write_text(
            report, render_evaluation(fitted, model.name, good_scores, bad_scores, threshold)
        )
        output.print_message(f"Wrote {report}")
