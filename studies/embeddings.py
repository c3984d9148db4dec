"""Figure 1: the embeddings before and after training. The paper's is a sketch; this is measured."""

from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA

from fsjax import config as configs
from fsjax.engine.streaming import Stream, StreamStage
from fsjax.evaluation import tables
from fsjax.experiment.plan import Plan
from fsjax.pipeline.apply import Params
from studies import findings
from studies.contenders import FASHION
from studies.findings import Claim, Findings
from studies.lab import Lab

SHOWN = {"data.normal_classes": (5,), "seeds": (0,), "data.test_limit": 300}


def _compute_embeddings(params: Any, batch: jax.Array) -> jax.Array:
    return params.method.embed(params.variables | params.prepared, batch)


def run(lab: Lab) -> Findings:
    stages, source = {}, {"data.source": lab.sources[FASHION] or "sample"}
    for stage, contender in (("before", "Untrained"), ("after", "FewSOME")):
        plan = Plan(configs.resolve_config(lab.config(contender, FASHION, SHOWN | source)))
        (trial,), model = plan.trials, next(plan.build_population(plan.trials).train()).model
        embed = Stream(StreamStage(_compute_embeddings, Params(trial.recipe.method, model)))
        test_source = plan.encodings.open_test_source(trial).take(trial.split.test)
        tests = np.concatenate(list(embed.map(plan.encodings[trial].examples(test_source))))
        references, anomalous = model["memory"]["references"], trial.split.anomalous
        stages[stage] = {
            "anomalies": tests[anomalous],
            "normal": tests[~anomalous],
            "references": references,
            "anchor": model["memory"]["anchor"][None],
        }
    projection = PCA(2, svd_solver="full").fit(np.vstack([*stages["before"].values()]))
    figure, (axes,) = findings.create_panels(1, 2)
    rows, distances, ratios = [], [], []
    for panel, (stage, groups) in zip(axes, stages.items(), strict=True):
        for (name, embedded), marker in zip(groups.items(), "^.o*", strict=True):
            points = projection.transform(embedded)
            panel.scatter(*points.T, 120 if name == "anchor" else 14, marker=marker, label=name)
            rows += [{"stage": stage, "kind": name, "x": x, "y": y} for x, y in points.tolist()]
        panel.set(title=f"{stage} training", xlabel="first principal component")
        references = groups["references"]
        away = np.linalg.norm(groups["anomalies"][:, None] - references, axis=-1).mean()
        distances.append(pdist(references).mean() / np.sqrt(references.shape[1]))
        ratios.append(away / pdist(references).mean())
    axes[1].set(xlim=axes[0].get_xlim(), ylim=axes[0].get_ylim())
    axes[0].legend(fontsize="small")

    lines = [[s, f"{a:.4f}", f"{r:.2f}"] for s, a, r in zip(stages, distances, ratios, strict=True)]
    header = ["Training", "Distance between references", "To anomalies, as a multiple of that"]
    table = tables.format_markdown(header, lines)
    text = f"{FASHION} with sandals as normal, for one seed.\n\n{table}"
    millions = sum(leaf.size for leaf in jax.tree.leaves(model["params"])) / 1e6
    claims = [
        Claim(
            "Training draws the references together, and leaves anomalies relatively farther off",
            f"{distances[0]:.4f} to {distances[1]:.4f}; "
            f"anomalies {ratios[0]:.2f} to {ratios[1]:.2f} times",
            distances[1] < distances[0] and ratios[1] > ratios[0],
        ),
        Claim(
            "It has 4 to 11 million parameters", f"{millions:.1f} with VGG-3", 4 <= millions <= 11
        ),
    ]
    return Findings("Figure 1: embeddings", rows, text, figure, claims)
