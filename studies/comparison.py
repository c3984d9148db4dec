"""Tables 1 and 2: every method on every data set."""

import dataclasses

import numpy as np

from fsjax.evaluation import tables
from studies import findings
from studies.contenders import BASELINES, CIFAR, DROCC, FASHION, INDUSTRIAL, MNIST, SVDD
from studies.findings import TOLERANCE, Claim, Findings, format_list, is_at_least, mean, select
from studies.lab import Lab

TEN_CLASS = MNIST, CIFAR, FASHION
DATASETS = *TEN_CLASS, INDUSTRIAL
MVTEC_CATEGORIES = 15
METRICS = {"auc": "AUC", "f1": "F1", "balanced_accuracy": "balanced accuracy"}
PRINTED = {
    "auc": {
        SVDD: (92.4, 64.8, 90.7, 72.2),
        DROCC: (87.8, 76.9, 90.5, 74.5),
        "FewSOME": (98.0, 76.6, 93.1, 84.7),
        "S-FewSOME": (98.1, 76.9, 93.1, 82.3),
    },
    "f1": {
        SVDD: (96.6, 91.0, 95.4, 83.1),
        DROCC: (95.0, 92.1, 95.3, 83.7),
        "FewSOME": (98.2, 92.1, 96.0, 85.7),
        "S-FewSOME": (98.2, 92.9, 96.0, 84.9),
    },
    "balanced_accuracy": {
        SVDD: (82.7, 55.1, 76.8, 57.1),
        DROCC: (73.7, 58.0, 76.2, 58.0),
        "FewSOME": (90.9, 60.6, 80.2, 63.2),
        "S-FewSOME": (91.0, 64.5, 80.2, 61.6),
    },
}
PAPER = {
    metric: {method: dict(zip(DATASETS, values, strict=True)) for method, values in table.items()}
    for metric, table in PRINTED.items()
}
# On MVTec the paper reports the best epoch on the test set.
ORACLE = {"oracle": True}


def run(lab: Lab) -> Findings:
    rows = []
    for dataset in (datasets := lab.datasets(*DATASETS)):
        for method in lab.contenders:
            oracle = dataset == INDUSTRIAL and method.endswith("FewSOME")
            rows += lab.run(method, dataset, ORACLE if oracle else {})
        if dataset in TEN_CLASS:
            lab.write_report(dataset, baseline="Untrained")
    parts = ["At the last epoch. The paper's figures for the industrial column are for MVTec AD."]
    for metric, name in METRICS.items():
        parts += [
            f"## Mean {name}",
            findings.compare_with_paper(rows, "dataset", PAPER[metric], metric),
        ]
    if oracles := [row for row in rows if "oracle_auc" in row]:
        printed = {name: PAPER["auc"][name] for name in ("FewSOME", "S-FewSOME")}
        table = findings.compare_with_paper(oracles, "dataset", printed, "oracle_auc")
        parts += ["## AUC of the best epoch on the test set: an oracle, as in the paper", table]

    figure, (axes,) = findings.create_panels(1, len(datasets))
    for one, dataset in zip(axes, datasets, strict=False):
        methods = list(lab.contenders)
        one.barh(methods, [mean(rows, method=m, dataset=dataset) for m in methods], label="ours")
        one.plot(
            [v[dataset] for v in PAPER["auc"].values()], list(PAPER["auc"]), "kd", label="paper"
        )
        one.set(title=dataset, xlabel="AUC, %", xlim=(50, 100))
    findings.add_legend(figure)
    return Findings(
        "Tables 1 and 2: the methods", rows, "\n\n".join(parts), figure, claims(lab, rows)
    )


def claims(lab: Lab, rows: list[tables.Row]) -> list[Claim]:
    def ours(method: str, metric: str = "auc") -> list[float]:
        return [mean(rows, metric, method=method, dataset=dataset) for dataset in TEN_CLASS]

    found = [
        is_at_least(
            f"{method}'s {name} on MNIST, CIFAR-10 and Fashion-MNIST",
            ours(method, metric),
            PRINTED[metric][method][:3],
            TOLERANCE,
        )
        for method in ("FewSOME", "S-FewSOME")
        for metric, name in METRICS.items()
    ]
    industrial = select(rows, dataset=INDUSTRIAL)
    is_mvtec = len({row["normal_class"] for row in industrial}) == MVTEC_CATEGORIES
    for method in ("FewSOME", "S-FewSOME"):
        measured = [mean(industrial, m, method=method) for m in ("oracle_auc", *list(METRICS)[1:])]
        text = f"{method}'s oracle AUC, F1 and balanced accuracy on MVTec AD's 15 categories"
        printed = [PAPER[metric][method][INDUSTRIAL] for metric in METRICS]
        claim = is_at_least(text, measured, printed, TOLERANCE)
        found.append(claim if is_mvtec else _stand_in(claim, "on other industrial sets"))
    for metric, name in METRICS.items():
        best = np.max([ours(method, metric) for method in BASELINES], 0).tolist()
        text = f"From 30 images, its {name} matches Deep SVDD's and DROCC's from all of a class"
        claim = is_at_least(text, ours("FewSOME", metric), best, TOLERANCE)
        found.append(claim if lab.budget.whole_baselines else _stand_in(claim, "from 30 images"))
    gains = np.subtract(ours("S-FewSOME"), ours("FewSOME")).tolist()
    marginal = None if np.isnan(gains).any() else max(gains) < 1
    return [
        *found,
        Claim(
            "S-FewSOME gains only marginally: under 1 point of AUC", format_list(gains), marginal
        ),
        Claim("It beats Table 1's other, quoted methods", format_list(ours("FewSOME")), None),
    ]


def _stand_in(claim: Claim, how: str) -> Claim:
    return dataclasses.replace(claim, ours=f"{claim.ours} ({how})", holds=None)
