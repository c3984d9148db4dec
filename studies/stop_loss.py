"""Figure 3: with and without Stop Loss, at the default rate and at one high enough to collapse."""

import itertools

import numpy as np

from fsjax.evaluation import tables
from fsjax.evaluation.tables import group_rows
from studies import findings
from studies.contenders import INDUSTRIAL
from studies.findings import TOLERANCE, Claim, Findings, format_list, mean, select
from studies.lab import Lab

ALPHAS, RATES = (0.0, 0.1), (1e-5, 1e-3)
# References that end with less than this share of their first distance apart have collapsed.
COLLAPSED = 0.01


def run(lab: Lab) -> Findings:
    sweep = {"sweep.alpha": ALPHAS, "sweep.learning_rate": RATES, "train.patience": 0}
    rows = [row for name in lab.datasets(INDUSTRIAL) for row in lab.run("FewSOME", name, sweep)]
    control = [row for name in lab.datasets(INDUSTRIAL) for row in lab.run("Untrained", name)]
    for row in rows:
        row["first_loss"], row["last_loss"] = row["loss"][0], row["loss"][-1]
        row["last_spread"] = row["spread"][-1]
    # The scale of the references' distances: their first epoch at the gentlest rate.
    gentle = group_rows(select(rows, learning_rate=RATES[0]), ["normal_class"])
    for row in rows:
        start = np.mean([run["spread"][0] for run in gentle[row["normal_class"],]])
        row["spread_left"] = row["last_spread"] / start

    categories, points = [name for (name,) in gentle], list(itertools.product(RATES, ALPHAS))

    def line(label: str, **category: str) -> list[str]:
        runs = [select(rows, learning_rate=rate, alpha=alpha) for rate, alpha in points]
        groups = (select(each, **category) for each in (control, *runs))
        return [label, *(tables.format_mean_and_deviation(group, "auc") for group in groups)]

    text = (
        "AUC. With alpha 0 there is no Stop Loss, in the loss or in the score. The paper's figure "
        "shows gains of up to 60%.\n\n"
    ) + tables.format_markdown(
        ["Category", "Untrained", *(f"Rate {rate:g}, alpha {alpha:g}" for rate, alpha in points)],
        [*(line(name, normal_class=name) for name in categories), line("Mean")],
    )
    figure, ((bars, losses, spreads),) = findings.create_panels(1, 3)
    claims = []
    for index, rate in enumerate(RATES):
        without, with_it = (select(rows, learning_rate=rate, alpha=alpha) for alpha in ALPHAS)
        gains = [
            100 * (mean(with_it, normal_class=name) / mean(without, normal_class=name) - 1)
            for name in categories
        ]
        bars.bar(np.arange(len(gains)) + 0.4 * index - 0.2, gains, 0.4, label=f"rate {rate:g}")
        for runs, style, label in ((without, "--", "without"), (with_it, "-", "with")):
            for axes, key in ((losses, "loss"), (spreads, "spread")):
                curve = np.mean([run[key] for run in runs if run["auc"] is not None] or [[]], 0)
                epochs = 1 + np.arange(len(curve))
                axes.semilogy(epochs, curve, f"C{index}{style}", label=f"{label}, rate {rate:g}")
        left = [mean(runs, "spread_left") for runs in (without, with_it)]
        ends = [mean(runs, "last_loss") / 100 for runs in (without, with_it)]
        claims += [
            Claim(
                f"Stop Loss raises the mean AUC, at a rate of {rate:g}",
                f"{format_list([mean(with_it)])} against {format_list([mean(without)])}; "
                f"higher on {sum(gain > 0 for gain in gains)} of {len(gains)} sets",
                mean(with_it) > mean(without) + TOLERANCE if rows else None,
            ),
            Claim(
                f"At that rate, the loss without it ends under {COLLAPSED:.0%} of the loss with it",
                f"{ends[0]:.2g} against {ends[1]:.2g}",
                ends[0] < COLLAPSED * ends[1] if rows else None,
            ),
            Claim(
                f"At that rate, embeddings collapse to under {COLLAPSED:.0%} of their spread "
                "without it, and not with it",
                f"{format_list(left[:1], 2)}% left without, {format_list(left[1:], 2)}% with",
                left[0] < 100 * COLLAPSED <= left[1] if rows else None,
            ),
        ]
    bars.set(ylabel="gain in AUC from Stop Loss, %")
    bars.set_xticks(range(len(categories)), categories, rotation=45, ha="right")
    losses.set(xlabel="epoch", ylabel="training loss")
    spreads.set(xlabel="epoch", ylabel="distance between partners")
    bars.legend(fontsize="small")
    losses.legend(fontsize="small")
    claims.append(Claim("Trained biases would let it collapse", "no bias is ever trained", None))
    return Findings("Figure 3: Stop Loss", rows, text, figure, claims)
