"""Recall and false alarms at the default threshold, from 20 photos, under a line's variation.

The camera sees a window of each photo. For a test photo that window is moved, turned and scaled
within the photo, so no border is invented, and the light changes.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

import fsjax
from benchmarks import common
from benchmarks.peers.libraries import Anomalib
from fsjax.calibration import conformal
from fsjax.evaluation.metrics import compute_auc
from fsjax.io import images

TRAINING_COUNT, MAX_POOL_COUNT, MAX_TEST_COUNT = 20, 30, 24
WINDOW_SHARE = 0.88
MAX_SHIFT, MAX_DEGREES, MAX_SCALE, MAX_GAIN = 0.05, 5.0, 0.05, 0.2
# A defect counts if this share of its mask stays in the window.
MIN_VISIBLE_SHARE = 0.5
# The peers have no threshold without anomalies, so they get one from this many folds.
PEER_FOLD_COUNT = 4
MODELS = {
    "default": fsjax.Detector,
    "fast": lambda **options: fsjax.Detector(effort="fast", **options),
    "AnomalyDINO": lambda: Anomalib("AnomalyDINO"),
    "PatchCore": lambda: Anomalib("Patchcore"),
}


class View(NamedTuple):
    matrix: np.ndarray  # From the window's pixels to the photo's, about their centres.
    offset: np.ndarray
    gain: float


def draw_view(size, random, is_varied):
    """A pose that would leave the photo is reduced until it fits."""
    half = np.array(size) * WINDOW_SHARE / 2
    corners = half * [[1, 1], [1, -1], [-1, 1], [-1, -1]]
    *pose, gain = random.uniform(-1, 1, 5) * is_varied
    phase = random.uniform(-0.5, 0.5, 2)  # Or only the varied photos would be resampled.
    for strength in 0.9 ** np.arange(100):
        x, y, angle, scale = strength * np.array(pose)
        cosine, sine = np.cos(angle := np.radians(MAX_DEGREES * angle)), np.sin(angle)
        matrix = (1 + MAX_SCALE * scale) * np.array([[cosine, -sine], [sine, cosine]])
        offset = 2 * MAX_SHIFT * half * [x, y] + phase
        if (abs(corners @ matrix.T + offset) <= np.array(size) / 2 - 1).all():
            break
    return View(matrix, offset, 1 + MAX_GAIN * gain)


def render_view(image, view):
    window = np.rint(np.array(image.size) * WINDOW_SHARE).astype(int)
    origin = np.array(image.size) / 2 + view.offset - view.matrix @ window / 2
    coefficients = np.c_[view.matrix, origin].ravel().tolist()
    seen = image.transform(window.tolist(), Image.AFFINE, coefficients, Image.BICUBIC)
    return seen.point(lambda value: min(255, round(value * view.gain)))


def load_views(paths, is_varied, seed):
    """Skips a photo whose mask shows that its defect has left the window."""
    random, photos = np.random.default_rng(seed), []
    for path in paths:
        image = Image.open(path)
        view = draw_view(image.size, random, is_varied)
        mask_path = path.parents[2] / "ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        if mask_path.exists():
            mask = Image.open(mask_path).convert("L").resize(image.size)
            visible = np.asarray(render_view(mask, view._replace(gain=1))).sum()
            if visible < MIN_VISIBLE_SHARE * np.asarray(mask).sum():
                continue
        photos.append(np.asarray(render_view(image, view).convert("RGB")))
    return photos


def list_photos(category):
    """Returns the pool to draw training photos from, and the good and the bad test photos."""
    random, tests = np.random.default_rng(0), images.find(category / "test")
    pool, good, bad = (
        [paths[index] for index in random.permutation(len(paths))]
        for paths in (
            images.find(category / "train"),
            [path for path in tests if path.parent.name == "good"],
            [path for path in tests if path.parent.name != "good"],
        )
    )
    return pool[:MAX_POOL_COUNT], good[:MAX_TEST_COUNT], bad[:MAX_TEST_COUNT]


def draw_training_indices(pool_count, seed):
    return np.random.default_rng(seed).permutation(pool_count)[:TRAINING_COUNT]


def fit_with_threshold(name, photos):
    """With fewer than 19 photos, the rate is the lowest that they allow."""
    rate = max(0.05, 1 / (len(photos) + 1))
    if name in ("default", "fast"):
        detector = MODELS[name](false_alarm_rate=rate).fit(photos)
        return detector, detector.threshold()
    folds, held_out = np.arange(len(photos)) % PEER_FOLD_COUNT, []
    for fold in range(PEER_FOLD_COUNT):
        kept, left_out = (
            [photos[i] for i in np.flatnonzero(m)] for m in (folds != fold, folds == fold)
        )
        held_out.append(MODELS[name]().fit(kept).decision_function(left_out))
    return MODELS[name]().fit(photos), conformal.compute_threshold(np.concatenate(held_out), rate)


def measure_category(name, category, draw_count, is_varied):
    """Returns the false alarms, the recall and the AUC, as means over the draws."""
    pool, good, bad = list_photos(category)
    pool, good, bad = (
        load_views(pool, False, 0),
        load_views(good, is_varied, 1),
        load_views(bad, is_varied, 2),
    )
    anomalous, figures = np.arange(len(good) + len(bad)) >= len(good), []
    for seed in range(draw_count):
        photos = [pool[index] for index in draw_training_indices(len(pool), seed)]
        model, threshold = fit_with_threshold(name, photos)
        flagged = (scores := model.decision_function(good + bad)) > threshold
        figures.append(
            [flagged[~anomalous].mean(), flagged[anomalous].mean(), compute_auc(scores, anomalous)]
        )
    return 100 * np.mean(figures, 0)


def main() -> None:
    parser = common.build_parser(__doc__, list(MODELS))
    parser.add_argument("--draws", type=int, default=3, help="of the training photos")
    parser.add_argument("--still", action="store_true", help="test without the variation")
    options = parser.parse_args()
    common.print_header("Model", "Set", "False alarms, %", "Recall, %", "AUC")
    for name in options.only:
        rows = []
        for category in sorted(options.data.glob("industrial/*/")):
            rows.append(measure_category(name, category, options.draws, not options.still))
            common.show(name, category.name, *(f"{value:.1f}" for value in rows[-1]))
        common.show(name, "Mean", *(f"{value:.1f}" for value in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
