"""Figure 4: how much the draw of the references matters, and the choice of anchor among them."""

import numpy as np

from fsjax.evaluation import tables
from studies import findings
from studies.contenders import CIFAR, MNIST, shots
from studies.findings import Claim, Findings, format_list, mean, select
from studies.lab import Lab

SHOTS = 2, 5, 10, 20, 30
# Points of AUC within which a choice counts as not mattering.
LITTLE = 1.0


def run(lab: Lab) -> Findings:
    datasets, rows, claims, lines = lab.datasets(MNIST, CIFAR), [], [], []
    figure, (axes,) = findings.create_panels(1, len(datasets))
    first, draws = {"data.normal_classes": (0,)}, tuple(range(lab.budget.draws))
    for one, dataset in zip(axes, datasets, strict=False):
        drawn = [
            row
            for count in SHOTS
            for row in lab.run("FewSOME", dataset, first | {"data.shots": count, "seeds": draws})
        ]
        anchored = lab.run("FewSOME", dataset, first | {"seeds": (0,), "sweep.anchor": draws})
        groups = [[100 * row["auc"] for row in select(drawn, shots=count)] for count in SHOTS]
        groups.append([100 * row["auc"] for row in anchored])
        one.boxplot(groups, tick_labels=[*map(str, SHOTS), f"{shots(dataset)},\nanchors"])
        one.set(title=f"{dataset}, class 0", xlabel="references", ylabel="AUC, %")
        *by_draw, by_anchor = deviations = [float(np.std(aucs, ddof=1)) for aucs in groups]
        cells = (f"{np.mean(g):.1f} ± {d:.1f}" for g, d in zip(groups, deviations, strict=True))
        lines.append([dataset, *cells])
        rows += drawn + anchored
        few, most = mean(drawn, shots=5), mean(drawn, shots=SHOTS[-1])
        claims += [
            Claim(
                f"{dataset}: AUC levels off at 5 references, within {LITTLE:g} point of 30",
                f"{few:.1f} against {most:.1f}",
                few > most - LITTLE,
            ),
            Claim(
                f"{dataset}: with 10, 20 and 30, the draw moves it by under {LITTLE:g} point",
                f"deviations of {format_list(by_draw[2:])}",
                max(by_draw[2:]) < LITTLE,
            ),
            Claim(
                f"{dataset}: the anchor moves it by under {LITTLE:g} point",
                f"a deviation of {by_anchor:.1f}",
                by_anchor < LITTLE,
            ),
        ]
    text = (
        f"AUC with class 0 as normal, over {len(draws)} draws of the references. The last column "
        "keeps one draw, and changes only the anchor. The paper has a plot and no figures.\n\n"
    ) + tables.format_markdown(["References", *map(str, SHOTS), "30, by anchor"], lines)
    return Findings("Figure 4: references and anchor", rows, text, figure, claims)
