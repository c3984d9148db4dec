"""FewSOME beside its untrained control: three seeds, every class, the whole test set."""

from benchmarks import common
from fsjax.evaluation.tables import format_mean_and_deviation, group_rows
from studies.contenders import select_affordable

PARTS = ("mnist", "fashion_mnist", "cifar10", "industrial")
SEEDS = {"seeds": (0, 1, 2)}
UNTRAINED = {"train.epochs": 0, "oracle": False}
# The same untrained model, but with the test set sent through the backbone once for all runs.
FROZEN = {"features.name": "vgg3", "model.backbone": "none"}


def main() -> None:
    options = common.build_parser(__doc__, PARTS).parse_args()
    common.print_header("Data", "AUC", "Untrained AUC", "F1", "Balanced accuracy")
    for name, source in common.list_small_image_sources(options.data).items():
        if name in options.only:
            changes = SEEDS | {"data.source": source}
            rows = common.run(f"fewsome_{name}", changes)
            control = common.run(f"fewsome_{name}", changes | UNTRAINED | FROZEN)
            others = (
                format_mean_and_deviation(rows, "f1"),
                format_mean_and_deviation(rows, "balanced_accuracy"),
            )
            common.show(
                name,
                format_mean_and_deviation(rows, "auc"),
                format_mean_and_deviation(control, "auc"),
                *others,
            )
    if "industrial" in options.only:
        measure_industrial(str(options.data / "industrial"))


def measure_industrial(source):
    parts = [SEEDS | {"data.source": source} | part for part in select_affordable(source, 60)]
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
