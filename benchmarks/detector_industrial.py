"""`Detector` beside anomalib's PatchCore and AnomalyDINO at their defaults, on the same 8 shots.

Accuracy and speed come from the same fitted model, and the clock runs from files to scores.
"""

import numpy as np

import fsjax
from benchmarks import common
from benchmarks.peers.libraries import Anomalib
from fsjax.datasets import industrial
from fsjax.evaluation import pixels
from fsjax.evaluation.metrics import compute_auc
from fsjax.io import categories, images

# The recipes were chosen on these sets alone.
TUNED = (
    "aws_circuitboard",
    "aws_cookie",
    "bottle",
    "kolektor_sdd",
    "loco_juice_bottle",
    "magnetic_tile",
    "screw",
)
SHOTS, SEED, WARM_UP = 8, 1, 12
MODELS = {
    "default": lambda: fsjax.Detector(),
    "fast": lambda: fsjax.Detector(effort="fast"),
    "thorough": lambda: fsjax.Detector(effort="thorough"),
    "DINOv2-B": lambda: fsjax.Detector(backbone=["facebook/dinov2-base", "resnet18"]),
    "WideResNet-50": lambda: fsjax.Detector(backbone=["dinov2", "timm/wide_resnet50_2.tv_in1k"]),
    "PatchCore": lambda: Anomalib("Patchcore"),
    "AnomalyDINO": lambda: Anomalib("AnomalyDINO"),
}


def select_shots(category, seed=SEED):
    good = images.find(category / "train")
    return [good[index] for index in np.random.default_rng(seed).permutation(len(good))[:SHOTS]]


def measure_model(model, category, seed, mapped, limit=None):
    tests = images.find(category / "test")
    tests = [tests[i] for i in np.sort(np.random.default_rng(0).permutation(len(tests))[:limit])]
    model.fit(select_shots(category, seed))
    model.decision_function(tests[:WARM_UP])  # Compiles.
    seconds, scores = common.time_call(model.decision_function, tests)
    anomalous = np.array([path.parent.name != "good" for path in tests])
    found = {"auc": compute_auc(scores, anomalous), "images": len(tests), "seconds": seconds}
    if mapped and (category / "ground_truth").exists():
        (listed,) = categories.find_categories(category)
        mask_paths = {image.path: image.masks for image in listed.test_images}
        masks = (industrial.load_mask(mask_paths[path]) for path in tests)
        found |= pixels.compute_pixel_metrics(
            list(map(pixels.resize_plane, model.explain(tests))), masks
        )
    return found


def summarize_results(rows):
    means = (np.mean([row[key] for row in rows if key in row] or [np.nan]) for key in FIGURES)
    rate = sum(row["images"] for row in rows) / sum(row["seconds"] for row in rows)
    return [*(f"{100 * mean:.1f}".replace("nan", "") for mean in means), f"{rate:.1f}"]


FIGURES = {"auc": "Image AUC", "pixel_auc": "Pixel AUC", "aupro": "AUPRO"}


def main() -> None:
    parser = common.build_parser(__doc__, list(MODELS))
    parser.add_argument("--seed", type=int, default=SEED, help="of the draw of the shots")
    parser.add_argument("--no-maps", action="store_true", help="leave out the pixels' figures")
    parser.add_argument("--test-limit", type=int, help="a random subsample of each test set")
    options = parser.parse_args()
    categories = sorted(options.data.glob("industrial/*/"))
    common.print_header("Model", "Sets", *FIGURES.values(), "Images/s")
    for name in options.only:
        rows = {}
        for category in categories:
            rows[category.name] = measure_model(
                MODELS[name](), category, options.seed, not options.no_maps, options.test_limit
            )
            common.show(name, category.name, *summarize_results([rows[category.name]]))
        tuned, untuned = rows.keys() & set(TUNED), rows.keys() - set(TUNED)
        for title, sets in (("tuned on", tuned), ("not tuned on", untuned), ("all", rows)):
            if sets:
                common.show(name, title, *summarize_results([rows[one] for one in sets]))


if __name__ == "__main__":
    main()
