"""The paper's tuning: each class takes a grid's best on a validation split, and is tested once.

It uses labelled anomalies, from a fifth of the training set. No test label chooses anything.
"""

import itertools

import numpy as np

from fsjax.evaluation import tables
from fsjax.evaluation.tables import Row, group_rows
from studies import comparison, findings
from studies.findings import TOLERANCE, Findings, is_at_least, mean
from studies.lab import Lab

# Each axis of the grid, and its field in a config.
FIELDS = {
    "partners": "model.partners",
    "embedding_size": "model.embedding_size",
    "batch_size": "train.batch_size",
    "alpha": "model.alpha",
    "learning_rate": "train.learning_rate",
}


def validated(lab: Lab, dataset: str) -> list[Row]:
    budget, rows = lab.budget, []
    sweep = {f"sweep.{name}": values for name, values in budget.grid.items()}
    sweep |= {"data.validation": True, "seeds": tuple(range(budget.tuning_seeds))}
    for shape in itertools.product(budget.partners, budget.embedding_sizes, budget.batch_sizes):
        point = dict(zip(FIELDS, shape, strict=False))
        changes = sweep | {FIELDS[name]: value for name, value in point.items()}
        rows += [
            row | point | {"method": "Validation"} for row in lab.run("FewSOME", dataset, changes)
        ]
    return rows


def best(rows: list[Row]) -> dict[str, float]:
    """The point with the highest mean AUC. A run that diverged counts as 0."""
    points = group_rows(rows, list(FIELDS))
    top = max(points, key=lambda point: np.mean([row["auc"] or 0 for row in points[point]]))
    return dict(zip(FIELDS, top, strict=True))


def run(lab: Lab) -> Findings:
    datasets, searched, tested, lines = lab.datasets(*comparison.TEN_CLASS), [], [], []
    figure, (axes,) = findings.create_panels(1, len(datasets))
    for one, dataset in zip(axes, datasets, strict=False):
        searched += (grid := validated(lab, dataset))
        tested += [row | {"method": "One setting"} for row in lab.run("FewSOME", dataset)]
        winners = [
            best(runs) | {"class": name}
            for (name,), runs in group_rows(grid, ["normal_class"]).items()
        ]
        for values, won in group_rows(winners, list(FIELDS)).items():
            classes = tuple(winner["class"] for winner in won)
            changes = dict(zip(FIELDS.values(), values, strict=True))
            rows = lab.run("FewSOME", dataset, changes | {"data.normal_classes": classes})
            point = dict(zip(FIELDS, values, strict=True))
            tested += [row | point | {"method": "Tuned"} for row in rows]
            lines.append([dataset, ", ".join(classes), *values])
        rates = lab.budget.grid.learning_rate
        for alpha in lab.budget.grid.alpha:
            aucs = [mean(grid, alpha=alpha, learning_rate=rate) for rate in rates]
            one.semilogx(rates, aucs, "o-", label=f"alpha {alpha:g}")
        one.set(title=dataset, xlabel="learning rate", ylabel="validation AUC, %")
    findings.add_legend(figure)
    printed = comparison.PAPER["auc"]["FewSOME"]
    text = "\n\n".join(
        [
            "Each class takes the point of the grid with the best AUC on a fifth of the training "
            "set, whose labelled anomalies it therefore uses. That point alone is tested.",
            findings.compare_with_paper(tested, "dataset", {"Tuned": printed}),
            tables.format_markdown(["Data", "Classes", *FIELDS], lines),
        ]
    )
    claim = is_at_least(
        "Tuned for each class, it reaches Table 1 on MNIST, CIFAR-10 and Fashion-MNIST",
        [mean(tested, method="Tuned", dataset=name) for name in comparison.TEN_CLASS],
        [printed[name] for name in comparison.TEN_CLASS],
        TOLERANCE,
    )
    return Findings("Tuning on a validation split", tested + searched, text, figure, [claim])
