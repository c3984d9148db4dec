"""The layouts of the industrial image sets: MVTec AD, LOCO and AD 2, VisA and BTAD."""

import csv
from pathlib import Path
from typing import NamedTuple

from fsjax.errors import InputError, report_read_errors
from fsjax.io.images import NORMAL_DIRECTORIES, find

TEST_DIRECTORIES = ("test", "test_public")  # MVTec AD 2 has labels only for the second.
MASK_DIRECTORY = "ground_truth"
VISA_SPLIT_FILE = "split_csv/1cls.csv"


class TestImage(NamedTuple):
    path: Path
    is_anomalous: bool
    masks: tuple[Path, ...]  # The defects are the union of these.


class Category(NamedTuple):
    """One kind of part, with its normal training images and its labelled test images."""

    directory: Path
    training_directory: Path
    test_directory: Path
    training_images: list[Path]
    test_images: list[TestImage]


def find_categories(directory: Path) -> list[Category]:
    """Returns `directory` itself if it is a category, or else the categories directly inside it."""
    if category := _read_category(directory):
        return [category]
    children = sorted(path for path in directory.glob("[!.]*") if path.is_dir())
    return list(filter(None, map(_read_category, children)))


def find_single_category(directory: Path) -> Category | None:
    """Returns the category that `directory` is, or None if it has no such layout."""
    categories = find_categories(directory)
    if categories and categories[0].directory != directory:
        raise InputError(
            f"{directory}: holds several categories; give one, such as {categories[0].directory}"
        )
    return categories[0] if categories else None


def _read_category(directory: Path) -> Category | None:
    if (split_file := directory.parent / VISA_SPLIT_FILE).is_file():
        return _read_visa_category(directory, split_file)
    if not (train := _find_child(directory, "train")):
        return None
    test = _find_child(directory, *TEST_DIRECTORIES)
    normal = _find_child(train, *NORMAL_DIRECTORIES)
    if not normal and not (test and (images := find(train))):
        return None
    if not normal and any(image.parent != train for image in images):
        raise InputError(
            f"{directory}: has train and test directories, and {train} has no directory of normal "
            f"images ({', '.join(NORMAL_DIRECTORIES)}); give the directory of those images"
        )
    normal = normal or train
    masks = _index_masks(directory / MASK_DIRECTORY) | _index_masks(
        (test or train) / MASK_DIRECTORY
    )
    test_images = []
    for path in find(test) if test else ():
        *parents, _ = path.relative_to(test or train).parts
        if MASK_DIRECTORY not in parents:
            is_normal = bool(parents) and parents[0].lower() in NORMAL_DIRECTORIES
            test_images.append(TestImage(path, not is_normal, masks.get((*parents, path.stem), ())))
    return Category(directory, normal, test or directory / "test", find(normal), test_images)


def _find_child(directory: Path, *names: str) -> Path | None:
    """Returns the first subdirectory with one of these names, in any letter case."""
    children = {path.name.lower(): path for path in directory.glob("*") if path.is_dir()}
    return next((children[name] for name in names if name in children), None)


def _index_masks(directory: Path) -> dict[tuple[str, ...], tuple[Path, ...]]:
    """Returns the masks by their image's subdirectories and stem.

    A mask is named as its image, with or without "_mask", or lies in a directory of that name.
    """
    index: dict[tuple[str, ...], tuple[Path, ...]] = {}
    for path in find(directory) if directory.is_dir() else ():
        *parents, _ = path.relative_to(directory).parts
        for key in {(*parents, path.stem.removesuffix("_mask")), tuple(parents)}:
            index[key] = (*index.get(key, ()), path)
    return index


def _read_visa_category(directory: Path, split_file: Path) -> Category | None:
    """Reads VisA (Zou et al., 2022) as it is published, with its split in a CSV file."""
    root = directory.parent
    with report_read_errors(split_file), split_file.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["object"] == directory.name]
        training_images = [root / row["image"] for row in rows if row["split"] == "train"]
        test_images = [
            TestImage(
                root / row["image"],
                row["label"] != "normal",
                (root / row["mask"],) if row["mask"] else (),
            )
            for row in rows
            if row["split"] == "test"
        ]
    return Category(directory, directory, directory, training_images, test_images) if rows else None
