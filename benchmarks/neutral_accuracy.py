"""NeuTraL AD's configs under the paper's protocols, at the last epoch."""

from benchmarks import common
from fsjax.evaluation.tables import format_mean_and_deviation

FILES = {
    "thyroid": "odds/thyroid.mat",
    "arrhythmia": "odds/arrhythmia.mat",
    "natops": "uea/NATOPS",
    "racket_sports": "uea/RacketSports",
    "epilepsy": "uea/Epilepsy",
    "kdd": "kddcup99",
    "kddrev": "kddcup99",
}
# All classes but one are normal. Fewer seeds, since the training sets are that much larger.
N_AGAINST_REST = {"natops": 5, "racket_sports": 3}
# What two CPU cores can afford of the image configs.
SMALL_BUDGET = {"seeds": (0,), "data.test_limit": 1000}
IMAGES = {
    "fashion_mnist": {"data.shots": 128, "train.batch_size": 16, "train.epochs": 6},
}


def main() -> None:
    parser = common.build_parser(__doc__, (*FILES, "n_against_rest", "images"))
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    options = parser.parse_args()
    jobs = {
        name: (
            name,
            {"data.source": str(options.data / path), "seeds": tuple(range(options.seeds))},
        )
        for name, path in FILES.items()
        if name in options.only
    }
    for name, count in N_AGAINST_REST.items() if "n_against_rest" in options.only else ():
        changes = {"data.source": str(options.data / FILES[name]), "data.normal_count": count}
        jobs[f"{name}, {count} against the rest"] = name, changes | {"seeds": (0,)}
    for name, changes in IMAGES.items() if "images" in options.only else ():
        source = common.list_small_image_sources(options.data)[name]
        jobs[name] = name, changes | SMALL_BUDGET | {"data.source": source}

    common.print_header("Config", "Seeds", "AUC", "F1")
    for label, (name, changes) in jobs.items():
        rows = common.run(f"neutral_{name}", changes | {"engine.keep_models": False})
        figures = (format_mean_and_deviation(rows, metric) for metric in ("auc", "f1"))
        common.show(label, len(changes["seeds"]), *figures)


if __name__ == "__main__":
    main()
