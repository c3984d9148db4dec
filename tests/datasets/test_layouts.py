"""The directory layouts of industrial sets."""

import numpy as np
import pytest
from PIL import Image

from fsjax.datasets import industrial, sources
from fsjax.io.dispatch import open_source

# The normal training directory, the normal and the anomalous test directories, and a mask.
LAYOUTS = {
    "mvtec": ("train/good", "test/good", "test/dent", "ground_truth/dent/0_mask.png"),
    "loco": ("train/good", "test/good", "test/dent", "ground_truth/dent/0/000.png"),
    "btad": ("train/ok", "test/ok", "test/ko", "ground_truth/ko/0.bmp"),
    "ad2": (
        "train/good",
        "test_public/good",
        "test_public/bad",
        "test_public/ground_truth/bad/0_mask.png",
    ),
}


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("name", LAYOUTS)
def test_train_finds_labels_and_masks_and_fit_only_the_training_images(tmp_path, name):
    *directories, mask_path = LAYOUTS[name]
    for directory, count in zip(directories, (4, 2, 1), strict=True):
        for index in range(count):
            write_image(tmp_path / directory / f"{index}.png", np.full((8, 8), index, np.uint8))
    write_image(tmp_path / mask_path, np.repeat(np.uint8([255, 0, 0, 0]), 16).reshape(8, 8))
    dataset = sources.load(str(tmp_path))
    assert (len(dataset.classes), len(dataset.x_train), dataset.anomalous.sum()) == (1, 4, 1)
    areas = [industrial.load_mask(paths).mean() for paths in dataset.masks]
    assert areas == pytest.approx(list(0.28 * dataset.anomalous), abs=0.02) and len(areas) == 3
    assert len(open_source(tmp_path, fitting=True)) == 4
