"""One self-contained HTML page: the scores, the worst cases, and the reason for each."""

import functools
import importlib.resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Bool, Float

from fsjax.evaluation import metrics
from fsjax.io.source import Source
from fsjax.modalities import plots
from fsjax.modalities.base import Judged
from fsjax.pipeline.model import Model

SIGNATURE = "<!doctype html><!-- fsjax report -->"
WORST, MISTAKES, EVENTS = 12, 6, 50


def render(
    model: Model,
    source: Source,
    scores: Float[np.ndarray, " n"],
    p_values: Float[np.ndarray, " n"],
    threshold: float | None,
    expectation: str,
    anomalous: Bool[np.ndarray, " n"] | None,
    keep: list[str],
    events: Any = None,
) -> str:
    """`scores` are NaN for the inputs that could not be read."""
    peak_rows = events.attrs["peaks"] if events is not None and len(events) else None
    scored, near = ~np.isnan(scores), model.modality.neighbourhood()
    peaks = (
        scores
        if peak_rows is None
        else np.where(np.isin(np.arange(len(scores)), peak_rows), scores, np.nan)
    )
    sections = {"Highest scores": _worst(peaks, near if peak_rows is None else 0, WORST)}
    if anomalous is not None and threshold is not None:
        for title, wrong, sign in (
            ("Misses", anomalous & (scores <= threshold), -1),
            ("False alarms", ~anomalous & (scores > threshold), 1),
        ):
            worst = _worst(np.where(wrong, sign * scores, np.nan), near, MISTAKES)
            sections[f"{title}: the {len(worst)} worst of {wrong.sum():,}"] = worst
    shown, judged = (
        sorted(set().union(*sections.values())),
        Judged(scores, threshold, functools.partial(model.explained_at, source)),
    )
    illustrations, timelines = (
        model.modality.illustrate(source, shown, judged) if shown else ([], [])
    )
    keys = source.take(shown).cells(keep) if keep and shown else [{}] * len(shown)
    cases = {
        index: {
            "name": source.title(index),
            "kept": kept,
            "score": scores[index],
            "p_value": None if np.isnan(p_values[index]) else p_values[index],
            "flagged": threshold is not None and scores[index] > threshold,
            "label": None if anomalous is None else anomalous[index],
            **illustration,
        }
        for index, illustration, kept in zip(shown, illustrations, keys, strict=True)
    }
    held_out, failures = model.calibration_scores, sorted((source.failures or {}).items())
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return SIGNATURE + jinja2.Template(template, autoescape=True).render(
        title=Path(source.name).name,
        recipe=model.description,
        expectation=expectation,
        count=int(scored.sum()),
        held_out=len(held_out),
        flagged=None if threshold is None else int((scores > threshold).sum()),
        distribution=plots.distribution(scores[scored], held_out, threshold) if shown else "",
        timelines=timelines,
        events=None if events is None else events.nlargest(EVENTS, "peak").sort_index(),
        event_count=0 if events is None else len(events),
        labelled=anomalous is not None and _labelled(scores[scored], anomalous[scored], threshold),
        kinds=_recall_by_kind(source, scores, threshold) if anomalous is not None else {},
        sections={title: [cases[i] for i in some] for title, some in sections.items() if some},
        failures=[(source.title(index), reason) for index, reason in failures],
    )


def _worst(scores: Float[np.ndarray, " n"], neighbourhood: int, most: int) -> list[int]:
    """The highest scores first, and in a log only the peak of each stretch."""
    remaining = np.nan_to_num(scores, nan=-np.inf)
    found: list[int] = []
    while len(found) < most and remaining[index := int(remaining.argmax())] > -np.inf:
        found.append(index)
        remaining[max(0, index - neighbourhood) : index + neighbourhood + 1] = -np.inf
    return found


def _recall_by_kind(
    source: Source, scores: Float[np.ndarray, " n"], threshold: float | None
) -> dict[str, tuple[int, int]]:
    """For each subfolder of anomalies, how many were flagged and how many were scored."""
    if threshold is None or (kinds := source.classes()) is None:
        return {}
    chosen = source.anomalous() & ~np.isnan(scores)
    each = {str(kind): scores[chosen & (kinds == kind)] for kind in np.unique(kinds[chosen])}
    return {kind: (int((own > threshold).sum()), len(own)) for kind, own in each.items()}


def _labelled(scores: np.ndarray, anomalous: np.ndarray, threshold: float | None) -> dict[str, Any]:
    result: dict[str, Any] = {}
    if 0 < anomalous.sum() < len(anomalous):
        result |= metrics.metrics(scores, anomalous)
        result["curves"] = plots.curves(*metrics.curve(scores, anomalous))
    if threshold is not None:
        flagged = scores > threshold
        result["confusion"] = {
            name: [int((truth & flagged).sum()), int((truth & ~flagged).sum())]
            for name, truth in (("Anomalous", anomalous), ("Normal", ~anomalous))
        }
    return result
