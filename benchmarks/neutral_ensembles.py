"""What an ensemble of 8 adds to NeuTraL AD's configs, paired with the single model by seed."""

import numpy as np

from benchmarks import common
from benchmarks.neutral_accuracy import FILES
from fsjax.evaluation.tables import compute_seed_means, format_mean_and_deviation, group_rows

ENSEMBLE_SIZES = (1, 8)
# The paper's metric and figure. They are quoted from memory, and were not checked against it.
PUBLISHED = {
    "thyroid": "F1 76.8",
    "arrhythmia": "F1 60.3",
    "natops": "AUC 94.5",
    "racket_sports": "AUC 86.5",
    "epilepsy": "AUC 92.6",
}


def main() -> None:
    parser = common.build_parser(__doc__, list(FILES))
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--shots", type=int, default=0, help="training examples; 0 for all")
    options = parser.parse_args()
    columns = "AUC of one", "AUC of 8", "Gain by seed", "F1 of one", "F1 of 8", "Paper, unverified"
    common.print_header("Config", *columns)
    for name in options.only:
        changes = {
            "data.source": str(options.data / FILES[name]),
            "data.shots": options.shots,
            "seeds": tuple(range(options.seeds)),
            "sweep.ensemble_size": ENSEMBLE_SIZES,
            "engine.keep_models": False,
        }
        sizes = group_rows(common.run(f"neutral_{name}", changes), ["ensemble_size"]).values()
        single, ensemble = (list(compute_seed_means(rows, "auc").values()) for rows in sizes)
        gains = ", ".join(f"{gain:+.1f}" for gain in np.subtract(ensemble, single))
        aucs, f1s = ([format_mean_and_deviation(x, m) for x in sizes] for m in ("auc", "f1"))
        common.show(name, *aucs, gains, *f1s, PUBLISHED.get(name, ""))


if __name__ == "__main__":
    main()
