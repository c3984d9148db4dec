"""FewSOME beside its untrained control: every class, the whole test set."""

from benchmarks import common
from fsjax.evaluation.tables import format_mean_and_deviation, group_rows
from studies.comparison import PAPER
from studies.contenders import CONFIG_NAMES, from_file, select_affordable

PARTS = ("mnist", "fashion_mnist", "cifar10", "industrial")
TITLES = {name: title for title, name in CONFIG_NAMES.items()}
UNTRAINED = {"train.epochs": 0, "oracle": False}
# The same untrained model, but with the test set sent through the backbone once for all runs.
FROZEN = {"features.name": "vgg3", "model.backbone": "none"}


def main() -> None:
    parser = common.build_parser(__doc__, PARTS)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    options = parser.parse_args()
    shared = {"seeds": tuple(range(options.seeds)), "engine.keep_models": False}
    columns = "Data", "Epochs", "AUC", "Untrained AUC", "Paper's AUC", "F1", "Balanced accuracy"
    common.print_header(*columns)
    for name, source in common.list_small_image_sources(options.data).items():
        if name in options.only:
            changes = shared | {"data.source": source}
            config = from_file(f"fewsome_{name}", changes)
            rows = common.train_config(config, {})
            control = common.run(f"fewsome_{name}", changes | UNTRAINED | FROZEN)
            aucs = (format_mean_and_deviation(x, "auc") for x in (rows, control))
            others = (format_mean_and_deviation(rows, x) for x in ("f1", "balanced_accuracy"))
            published = f"{PAPER['auc']['FewSOME'][TITLES[name]]:.1f}"
            common.show(TITLES[name], config.train.epochs, *aucs, published, *others)
    if "industrial" in options.only:
        measure_industrial(str(options.data / "industrial"), shared)


def measure_industrial(source, shared):
    parts = [shared | {"data.source": source} | part for part in select_affordable(source, 60)]
    trained, control = (
        [row for part in parts for row in common.run("fewsome_mvtec", part | changes)]
        for changes in ({}, UNTRAINED)
    )
    common.print_header("Category", "AUC", "Untrained AUC", "Oracle AUC")
    by_category = (group_rows(rows, ["normal_class"]) for rows in (trained, control))
    own, untrained = (dict(sorted(rows.items())) for rows in by_category)
    for name, rows in (own | {("Mean",): trained}).items():
        cells = (rows, "auc"), (untrained.get(name, control), "auc"), (rows, "oracle_auc")
        common.show(*name, *(format_mean_and_deviation(*cell) for cell in cells))


if __name__ == "__main__":
    main()
