"""The report's plots of a log."""

from typing import Any

import numpy as np
from jaxtyping import Float

from fsjax.modalities import plots, reasons
from fsjax.modalities.base import Illustration, ScoredInputs
from fsjax.modalities.log import events
from fsjax.modalities.log.ordering import MachineRows
from fsjax.modalities.log.time_axis import to_wall_datetimes

MAX_PLOTTED_MACHINES = 4


def illustrate_log(
    modality: Any,
    runs: list[MachineRows],
    cases: list[int],
    blames: Float[np.ndarray, "cases columns"],
    scored_inputs: ScoredInputs,
) -> tuple[list[Illustration], list[str]]:
    """Plots each case's event, and all scores of the machines that scored highest."""
    threshold = np.inf if scored_inputs.threshold is None else scored_inputs.threshold
    result, radius = [], modality.get_event_radius()
    for case, attribution in zip(cases, blames, strict=True):
        run = next(run for run in runs if case in run.members)
        position = int(run.member_positions[(run.members == case).argmax()])
        flagged = events.find_flagged_intervals(
            scored_inputs.scores[run.rows] > threshold, events.get_max_gap(modality.window)
        )
        first, last = next(
            ((one[0], one[-1]) for one in flagged if one[0] <= position <= one[-1]),
            (position, position),
        )
        around = np.arange(max(first - radius, 0), min(last + radius + 1, len(run.rows)))
        around = np.union1d(around[:: len(around) // plots.MAX_LINE_POINTS + 1], [position])
        lines = _build_lines(modality, run, around, reasons.get_top_attributions(attribution))
        marked = _get_x_values(run, [first, last])
        when = to_wall_datetimes(run.wall[[position]])[0]
        facts = {
            modality.by: run.machine if modality.by else "",
            "time": str(when).replace("NaT", ""),
        }
        plot = plots.plot_channels(_get_x_values(run, around), lines, tuple(marked))
        result.append({"plot": plot, "facts": {name: fact for name, fact in facts.items() if fact}})
    timelines = []
    for run in sorted(runs, key=lambda run: -np.nanmax(scored_inputs.scores[run.rows]))[
        :MAX_PLOTTED_MACHINES
    ]:
        spaced = np.unique(np.linspace(0, len(run.rows) - 1, plots.MAX_LINE_POINTS).astype(int))
        is_in_run = np.isin(cases, run.rows)
        lines = _build_lines(
            modality,
            run,
            spaced,
            reasons.get_top_attributions(blames[is_in_run | ~is_in_run.any()].sum(0), minimum=0),
        )
        # The highest score between two drawn rows, so that no short alarm falls between them.
        peaks = np.fmax.reduceat(scored_inputs.scores[run.rows], spaced)
        title = f"score of {modality.by} {run.machine}" if modality.by else "score"
        timelines.append(
            plots.plot_timeline(
                _get_x_values(run, spaced), {title: (peaks, None)} | lines, scored_inputs.threshold
            )
        )
    return result, timelines


def _get_x_values(run: MachineRows, positions: Any) -> np.ndarray:
    """Dates, or else row numbers."""
    return (
        to_wall_datetimes(run.wall[positions]).to_numpy()
        if np.isfinite(run.wall).any()
        else run.rows[positions] + 1
    )


def _build_lines(
    modality: Any, run: MachineRows, positions: np.ndarray, top_columns: list[tuple[int, float]]
) -> plots.Lines:
    baseline, lines = modality.select_baseline(run), {}
    bands = (
        modality.normal_range
        if baseline.band is None
        else baseline.get_normal_band(run.wall[positions])
    )
    for index, _ in top_columns:
        column, channels = modality.columns[index], np.flatnonzero(modality.owners == index)
        if column.width == 1:
            title = column.name + (", its increments" if channels[0] in modality.counters else "")
            lines[title] = run.values[positions, channels[0]], bands[..., channels[0]]
        else:  # A level for each category.
            lines[column.name] = (
                np.unique(
                    run.values[positions][:, channels[: column.width]], axis=0, return_inverse=True
                )[1],
                None,
            )
    return lines
