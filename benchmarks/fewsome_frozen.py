"""FewSOME with frozen layers, beside the paper's method in tuned PyTorch.

Our time is a whole table of ten classes by three seeds, with its compilation and its reading.
PyTorch's models are independent and take turns, so its time is ten times that of three of them.
"""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.throughput.__main__ import run_in_subprocess
from fsjax.evaluation.tables import format_mean_and_deviation

MODELS, TIMED = 30, 3
PLOTTED = (7, 6, 5, 0)


def build_peer_spec(source):
    import fsjax

    papers = fsjax.FewSOME(frozen_layers=0, folds=0, dtype="float32")
    model = papers.fit(common.load_arrays(source).x_train[:30]).model_
    return {
        "method": dataclasses.asdict(model.method),
        "schedule": model.method.SCHEDULE,
        "features": dataclasses.asdict(model.features),
        "variables": {name: model.variables[name] for name in ("params", "frozen")},
    }


def time_pytorch(spec, x_train, x_test):
    from benchmarks.peers.fewsome import FewSOME

    def models(count, tests):
        for shots in np.split(x_train[: 30 * count], count):
            FewSOME(spec).fit(shots).decision_function(tests)

    models(1, x_test[:64])
    return common.time_call(models, TIMED, x_test)[0] * MODELS / TIMED


def time_table(source, changes):
    changes = {"data.source": source, "engine.keep_models": False} | changes
    return common.time_call(common.run, "fewsome_frozen", changes)


def plot(source, path):
    from matplotlib.figure import Figure

    axes = (figure := Figure((5, 3.2), dpi=110, layout="constrained")).subplots()
    common.print_header("Frozen layers", "Scorer", "AUC", "Seconds")
    for layers, scorer in [(PLOTTED[0], "ridge"), *((layers, "nearest") for layers in PLOTTED)]:
        seconds, rows = time_table(
            source, {"seeds": (0,), "model.frozen_layers": layers, "model.scorer": scorer}
        )
        auc = 100 * np.mean([row["auc"] for row in rows])
        common.show(layers, scorer, auc, seconds)
        axes.plot(seconds, auc, "o", color="C1" if scorer == "ridge" else "C0")
        axes.annotate(f"  {layers} frozen, {scorer}", (seconds, auc), fontsize=8, va="center")
    axes.set(xlabel="seconds for ten models", ylabel="AUC on CIFAR-10")
    axes.set_xlim(0, 1.35 * axes.get_xlim()[1])
    figure.savefig(path)


def main() -> None:
    parser = common.build_parser(__doc__, ("mnist", "fashion_mnist", "cifar10", "nearest", "plot"))
    options = parser.parse_args()
    sources = common.list_small_image_sources(options.data)
    common.print_header("Data", "AUC", "Seconds", "PyTorch's", "Ratio")
    for name in (name for name in sources if name in options.only):
        seconds, rows = run_in_subprocess(time_table, sources[name], {})
        images = common.load_arrays(sources[name])
        theirs = run_in_subprocess(
            time_pytorch,
            run_in_subprocess(build_peer_spec, sources[name]),
            images.x_train[:90],
            images.x_test,
        )
        common.show(name, format_mean_and_deviation(rows, "auc"), seconds, theirs, theirs / seconds)
    if "nearest" in options.only:
        common.print_header("Data", "AUC with the paper's scorer")
        for name, source in sources.items():
            common.show(
                name,
                format_mean_and_deviation(
                    time_table(source, {"model.scorer": "nearest"})[1], "auc"
                ),
            )
    if "plot" in options.only:
        plot(sources["cifar10"], Path(__file__).parents[1] / "benchmarks/results/frozen_layers.png")


if __name__ == "__main__":
    main()
