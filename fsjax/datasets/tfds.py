"""Labelled sets of images, rows or series from TensorFlow Datasets."""

import dataclasses
import importlib.util
import os
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError, report_read_errors
from fsjax.io import decoding
from fsjax.io.images import ImageSource, LazySequence, convert_channels
from fsjax.io.series import SeriesSource
from fsjax.io.source import compute_checksum


class ImageRecords(ImageSource):
    """One split. Labels are needed for every record, and pixels only for those that a run draws."""

    def __init__(self, builder: Any, split: str, name: str) -> None:
        image_key, label_key = _find_feature_keys(builder.info, name)
        feature = builder.info.features[image_key]
        channels = 1 if feature.shape[2:] in ((), (1,)) else 3
        is_encoded = isinstance(feature, tfds.features.Image)
        records = _open_split(builder, split, {image_key: tfds.decode.SkipDecoding()})
        each = (records[index] for index in range(len(records)))
        seen = [(record[label_key], compute_checksum([record[image_key]])) for record in each]
        self.labels, self._checksums = np.array(seen, int).T
        decoded_records = records if is_encoded else _open_split(builder, split)

        def load(row: int) -> np.ndarray:
            stored = decoded_records[int(row)][image_key]
            if not is_encoded:
                return convert_channels(np.atleast_3d(stored)[..., :3], channels)
            # TFDS's own decoder misreads palette and CMYK images unless OpenCV is installed.
            with decoding.open_image(bytes(stored), f"tfds:{name}, number {row + 1}") as pixels:
                return convert_channels(np.array(np.atleast_3d(pixels)), channels)

        super().__init__(LazySequence(len(records), load), f"tfds:{name}")

    def compute_checksum(self) -> int:
        return compute_checksum([self._checksums])


def read(name: str) -> Dataset:
    """Reads `name` from `$TFDS_DATA_DIR`, downloading and preparing it first if need be."""
    with report_read_errors(f"tfds:{name}"):
        builder = _prepare_builder(name)
        # Some sets withhold their test labels (as -1), and some have no second split at all.
        for split in filter(builder.info.splits.__contains__, ("test", "validation")):
            test = _read_split(builder, split, name)
            if test[1].min() >= 0:
                train = _read_split(builder, "train", name)
                break
        else:
            train, test = (_read_split(builder, x, name) for x in ("train[:80%]", "train[80%:]"))
        dataset = Dataset.from_classes(name, *train, *test)
        _, label_key = _find_feature_keys(builder.info, name)
        class_names = getattr(builder.info.features[label_key], "names", [])
    aliases = {alias: str(label) for label, alias in enumerate(class_names)}
    return dataclasses.replace(dataset, aliases=aliases)


def _read_split(builder: Any, split: str, name: str) -> tuple[Any, np.ndarray]:
    """Returns the examples and their labels. Rows and series are read into memory."""
    example_key, label_key = _find_feature_keys(builder.info, name)
    feature = builder.info.features[example_key]
    rank = 1 if isinstance(feature, tfds.features.FeaturesDict) else len(feature.shape)
    if rank == 3 or (rank == 2 and feature.np_dtype in (np.uint8, np.uint16)):
        images = ImageRecords(builder, split, name)
        return images, images.labels
    opened = _open_split(builder, split)
    records = [opened[index] for index in range(len(opened))]
    examples = [_to_array(record[example_key]) for record in records]
    labels = np.array([record[label_key] for record in records])
    if rank == 2 or len({len(example) for example in examples}) > 1:
        return SeriesSource(examples, f"tfds:{name}"), labels
    return np.stack(examples), labels


def _to_array(example: Any) -> np.ndarray:
    """A dictionary of features becomes a row, with its values in the order of their names."""
    if isinstance(example, dict):
        return np.concatenate([_to_array(example[name]).ravel() for name in sorted(example)])
    return np.atleast_1d(np.asarray(example, np.float32))


def _open_split(builder: Any, split: str, decoders: Any = None) -> Any:
    """Returns the records by index. TFDS offers that for every format but its default, TFRecord."""
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        return builder.as_data_source(split, decoders=decoders)
    locations = [
        (one.filename, *extent)
        for one in builder.info.splits[split].file_instructions
        for extent in _index_tfrecord(one.filename)[one.skip :][: one.take]
    ]

    def load(index: int) -> Any:
        filename, offset, length = locations[index]
        with epath.Path(filename).open("rb") as file:
            file.seek(offset)
            return builder.info.features.deserialize_example_np(
                file.read(length), decoders=decoders
            )

    return LazySequence(len(locations), load)


def _index_tfrecord(filename: str) -> list[tuple[int, int]]:
    """Returns each record's offset and length. It has 12 bytes before it, and 4 after."""
    extents, offset = [], 0
    with epath.Path(filename).open("rb") as file:
        while header := file.read(12):
            extents.append((offset + 12, length := int.from_bytes(header[:8], "little")))
            file.seek(offset := offset + 16 + length)
    return extents


def _prepare_builder(name: str) -> Any:
    try:
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"tfds:{name}: TensorFlow Datasets has no set of that name") from None
    if builder.is_prepared():
        return builder
    features = builder.info.features.values()
    needs_tensorflow = any(isinstance(feature, tfds.features.Image) for feature in features)
    if needs_tensorflow and not importlib.util.find_spec("tensorflow"):
        raise InputError(
            f"tfds:{name} is not prepared in {builder.data_dir}, and preparing it needs "
            'TensorFlow: run pip install ".[tensorflow]", or set data.source to a local copy'
        )
    if importlib.util.find_spec("tensorflow"):  # It would take nearly all of a GPU's memory.
        importlib.import_module("tensorflow").config.set_visible_devices([], "GPU")
    builder.download_and_prepare(file_format="array_record")
    return builder


def _find_feature_keys(info: Any, name: str) -> tuple[str, str]:
    keys = info.supervised_keys or ("image", "label")
    if not all(isinstance(key, str) and key in info.features for key in keys):
        raise InputError(f"tfds:{name}: is not a set of labelled examples")
    return keys[0], keys[1]
