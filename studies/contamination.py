"""Table 4: anomalies among the training examples."""

import dataclasses

from studies import findings
from studies.contenders import BASELINES, CIFAR, DROCC, MNIST, SVDD
from studies.findings import TOLERANCE, Findings, is_at_least, mean
from studies.lab import Lab

RATES = 0.01, 0.05, 0.1, 0.2
PRINTED = {
    MNIST: {
        SVDD: (92.9, 90.4, 87.4, 82.9),
        DROCC: (82.8, 82.7, 77.9, 76.9),
        "FewSOME": (97.2, 96.7, 95.8, 93.7),
    },
    CIFAR: {
        SVDD: (63.1, 62.3, 61.5, 60.3),
        DROCC: (70.1, 69.6, 68.9, 68.4),
        "FewSOME": (76.0, 75.1, 74.8, 73.7),
    },
}
SHARE_KEPT = 96.0  # Of the clean AUC, at the highest rate.


def run(lab: Lab) -> Findings:
    datasets, rows, claims = lab.datasets(MNIST, CIFAR), [], []
    parts = ["Anomalies replace that share of the training set, rounded up."]
    figure, (axes,) = findings.create_panels(1, len(datasets))
    for one, dataset in zip(axes, datasets, strict=False):
        own = []
        for method in (*BASELINES, "FewSOME", *lab.guests):
            own += [row | {"contamination": 0.0} for row in lab.run(method, dataset)]
            own += lab.run(method, dataset, {"sweep.contamination": RATES})
        paper = {m: dict(zip(RATES, aucs, strict=True)) for m, aucs in PRINTED[dataset].items()}
        findings.plot_curves(one, own, "contamination", paper)
        one.set(title=dataset)
        rows += own
        parts += [f"## {dataset}", findings.compare_with_paper(own, "contamination", paper)]

        clean, *ours = (mean(own, method="FewSOME", contamination=rate) for rate in (0, *RATES))
        best = [max(mean(own, method=m, contamination=rate) for m in BASELINES) for rate in RATES]
        ahead = is_at_least(f"{dataset}: it beats both baselines at every rate", ours, best)
        if not lab.budget.whole_baselines:
            ahead = dataclasses.replace(ahead, ours=f"{ahead.ours} (from 30 images)", holds=None)
        printed, kept = PRINTED[dataset]["FewSOME"], 100 * ours[-1] / clean
        claims += [
            is_at_least(f"{dataset}: AUC at 1, 5, 10 and 20%", ours, printed, TOLERANCE),
            is_at_least(f"{dataset}: % of its AUC kept at 20%", [kept], [SHARE_KEPT], TOLERANCE),
            ahead,
        ]
    findings.add_legend(figure)
    return Findings("Table 4: contamination", rows, "\n\n".join(parts), figure, claims)
