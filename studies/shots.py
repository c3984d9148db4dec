"""Table 3 and Figure 2: accuracy and training time, from 2 to 50 examples."""

import math

import numpy as np

from fsjax.evaluation import tables
from studies import findings
from studies.contenders import BASELINES, CIFAR, DROCC, MNIST, SVDD
from studies.findings import TOLERANCE, Claim, Findings, format_list, is_at_least, mean, select
from studies.lab import Lab

SHOTS = 2, 5, 10, 20, 30, 40, 50
PRINTED: dict[str, dict[str, tuple[float, ...]]] = {  # 0 where it has no figure.
    MNIST: {
        SVDD: (75.9, 78.8, 80.0, 80.9, 81.1, 81.4, 81.6),
        DROCC: (64.3, 70.3, 66.1, 74.2, 72.1, 69.7, 70.9),
        "FewSOME": (90.1, 95.5, 97.0, 97.8, 98.1, 98.2, 98.2),
        "IGD": (80.1, 83.4, 88.5, 90.2, 92.8, 93.9, 94.7),
        "HTDG": (0, 85.9, 87.2),
    },
    CIFAR: {
        SVDD: (57.4, 58.6, 59.7, 60.0, 59.4, 59.2, 59.8),
        DROCC: (54.2, 55.3, 55.6, 55.5, 56.2, 55.1, 55.5),
        "FewSOME": (64.4, 69.6, 72.5, 75.1, 76.6, 76.2, 75.8),
        "IGD": (54.2, 58.2, 65.4, 73.3, 74.6, 75.8, 74.6),
        "HTDG": (0, 67.5, 70.2),
    },
}
PAPER = {
    dataset: {
        method: {shots: auc for shots, auc in zip(SHOTS, aucs, strict=False) if auc}
        for method, aucs in table.items()
    }
    for dataset, table in PRINTED.items()
}


def run(lab: Lab) -> Findings:
    datasets, rows, parts, found = lab.datasets(MNIST, CIFAR), [], [], []
    figure, axes = findings.create_panels(2, len(datasets))
    for (above, below), dataset in zip(axes.T, datasets, strict=False):
        # Not a sweep, in which every run would take as long as the one with the most shots.
        own = [
            row
            for method in (*BASELINES, "FewSOME", *lab.guests)
            for shots in (lab.budget.baseline_shots if method in BASELINES else lab.budget.shots)
            for row in lab.run(method, dataset, {"data.shots": shots})
        ]
        findings.plot_curves(above, own, "shots", PAPER[dataset])
        times = []
        for (method,), runs in tables.group_rows(own, ["method"]).items():
            taken = [seconds(runs, shots=shots) for shots in lab.budget.shots]
            below.plot(*np.array([lab.budget.shots, taken])[:, np.isfinite(taken)], "o-")
            times.append([method, *(format_list([value], 2) for value in taken)])
        above.set(title=dataset)
        below.set(xlabel="shots", ylabel="seconds of training a model")
        parts += [f"## {dataset}", findings.compare_with_paper(own, "shots", PAPER[dataset])]
        parts.append(
            tables.format_markdown(["Seconds a model", *map(str, lab.budget.shots)], times)
        )
        rows += own
        found += claims(lab, own, dataset)
    findings.add_legend(figure)
    return Findings("Table 3 and Figure 2: few shots", rows, "\n\n".join(parts), figure, found)


def seconds(rows: list[tables.Row], **expected: object) -> float:
    taken = [row["seconds"] for row in select(rows, **expected)]
    return float(np.median(taken)) if taken else math.nan


def claims(lab: Lab, rows: list[tables.Row], dataset: str) -> list[Claim]:
    ours = {shots: mean(rows, method="FewSOME", shots=shots) for shots in SHOTS}
    printed, peak, both = (
        PRINTED[dataset]["FewSOME"],
        np.nanmax([*ours.values()]),
        [shots for shots in lab.budget.baseline_shots if shots in SHOTS],
    )
    best = [max(mean(rows, method=method, shots=shots) for method in BASELINES) for shots in both]
    if lab.budget.whole_baselines:
        rivals = [seconds(lab.run(method, dataset)) for method in BASELINES]
    else:
        rivals = [seconds(rows, method=method, shots=30) for method in BASELINES]
    taken = seconds(rows, method="FewSOME", shots=30)
    cut = "" if lab.budget.whole_baselines else " (on 30 images, with shortened schedules)"
    on = f"{dataset}: "
    return [
        is_at_least(f"{on}AUC from 2 to 50 shots", [*ours.values()], printed, TOLERANCE),
        is_at_least(
            f"{on}2 shots are almost optimal, reaching the paper's % of the peak",
            [100 * ours[2] / peak],
            [100 * printed[0] / max(printed)],
            TOLERANCE,
        ),
        is_at_least(f"{on}AUC is at its peak by 30 shots", [ours[30]], [peak], TOLERANCE),
        is_at_least(
            f"{on}it beats Deep SVDD and DROCC at {format_list(both, 0)} shots",
            [ours[shots] for shots in both],
            best,
        ),
        Claim(
            f"{on}it beats IGD and HTDG",
            f"{ours[10]:.1f} at 10 shots, against their printed "
            + format_list([PAPER[dataset][method][10] for method in ("IGD", "HTDG")]),
            None,
        ),
        Claim(
            f"{on}it trains in less time than Deep SVDD and DROCC do on all of a class",
            f"{format_list([taken], 2)} s against {format_list(rivals, 2)}{cut}",
            None if cut or math.isnan(taken) else taken < min(rivals),
        ),
    ]
