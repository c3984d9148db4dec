"""Industrial image sets, in which each category is a problem of its own, and their masks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsjax.datasets.dataset import Dataset
from fsjax.datasets.splits import Split
from fsjax.errors import InputError
from fsjax.evaluation import pixels
from fsjax.io import images
from fsjax.io.categories import Category
from fsjax.io.decoding import ImageFile


def read(directory: Path, categories: list[Category]) -> Dataset:
    for category in categories:
        if not (category.training_images and category.test_images):
            empty = (
                category.test_directory if category.training_images else category.training_directory
            )
            raise InputError(f"{empty}: holds no images")
    tests = [image for category in categories for image in category.test_images]
    training_files = [
        ImageFile(path) for category in categories for path in category.training_images
    ]
    labels, masks = np.arange(len(categories)), [image.masks for image in tests]
    return Dataset(
        directory.name,
        tuple(category.directory.name for category in categories),
        images.ImageSource(training_files, str(directory)),
        labels.repeat([len(category.training_images) for category in categories]),
        images.ImageSource([ImageFile(image.path) for image in tests], str(directory)),
        labels.repeat([len(category.test_images) for category in categories]),
        np.array([image.is_anomalous for image in tests]),
        masks=masks if any(masks) else (),
    )


def load_mask(paths: Sequence[Path]) -> pixels.Mask:
    """Returns the pixels that any of these files marks as a defect."""
    mask = np.zeros((pixels.SIDE, pixels.SIDE), bool)
    for path in paths:
        mask |= pixels.binarize_mask(images.decode(path).max(2))
    return mask


def measure_maps(dataset: Dataset, split: Split, maps: np.ndarray) -> dict[str, float | None]:
    """Returns the pixel metrics of a run's explanations, or none if those are not finite maps."""
    if maps.ndim != 3 or not np.isfinite(maps).all():
        return {}
    masks = [dataset.masks[row] for row in split.test]
    # An anomaly without a mask says nothing of its pixels.
    kept = [index for index, paths in enumerate(masks) if paths or not split.anomalous[index]]
    return pixels.compute_pixel_metrics(list(maps[kept]), (load_mask(masks[i]) for i in kept))
