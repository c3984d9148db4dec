"""AUC on faint faults that are planted in the good test photos of fabric, paper and tile."""

import numpy as np
from PIL import Image, ImageDraw

import fsjax
from benchmarks import common
from benchmarks.detector_industrial import select_shots
from fsjax.evaluation.metrics import compute_auc
from fsjax.io import images

SETS, MAX_TEST_COUNT = ("aitex_fabric02", "paper_brg02", "magnetic_tile"), 10


def plant_thread(photo, random):
    """A thread across the photo is out of phase, and a little lighter."""
    left, photo = random.integers(photo.shape[1] // 5, 4 * photo.shape[1] // 5), photo.copy()
    photo[:, left : left + 3] = np.roll(photo[:, left : left + 3], 3, 0) + 8
    return photo


def plant_weave(photo, random):
    """A band of a fifth of the photo is woven 15% more loosely."""
    width, photo = photo.shape[1] // 5, photo.copy()
    left = random.integers(width // 2, 3 * width)
    band = Image.fromarray(photo[:, left : left + width])
    stretched = band.resize(band.size, Image.BICUBIC, (0, 0, width / 1.15, band.height))
    photo[:, left : left + width] = stretched
    return photo


def plant_scratch(photo, random):
    """A line of 2 pixels and 20 grey levels, half as long as the photo's shorter side."""
    line, size = Image.new("F", photo.shape[::-1]), np.array(photo.shape[::-1])
    angle, center = random.uniform(0, np.pi), size * random.uniform(0.3, 0.7, 2)
    half = size.min() / 4 * np.array([np.cos(angle), np.sin(angle)])
    ImageDraw.Draw(line).line([*(center - half), *(center + half)], 20, 2)
    return photo + np.asarray(line)


FAULTS = {"thread": plant_thread, "weave": plant_weave, "scratch": plant_scratch}


def build_test_photos(category):
    """Returns the good photos, and then a copy of them for each fault."""
    random, paths = np.random.default_rng(0), images.find(category / "test/good")[:MAX_TEST_COUNT]
    good = [np.asarray(Image.open(path).convert("F")) for path in paths]
    planted = [plant(photo, random) for plant in FAULTS.values() for photo in good]
    return [photo.clip(0, 255).round().astype(np.uint8) for photo in good + planted]


def main() -> None:
    parser = common.build_parser(__doc__, SETS)
    parser.add_argument("--draws", type=int, default=3, help="of the 8 training photos")
    options = parser.parse_args()
    common.print_header("Set", *FAULTS)
    for name in options.only:
        photos, aucs = build_test_photos(category := options.data / "industrial" / name), []
        for seed in range(options.draws):
            detector = fsjax.Detector(task="defects").fit(select_shots(category, seed))
            good, *planted = np.split(detector.decision_function(photos), 1 + len(FAULTS))
            labels = np.arange(2 * len(good)) >= len(good)
            aucs.append([compute_auc(np.r_[good, bad], labels) for bad in planted])
        common.show(name, *(f"{100 * auc:.1f}" for auc in np.mean(aucs, 0)))


if __name__ == "__main__":
    main()
