"""Labelled image sets from TensorFlow Datasets."""

import dataclasses
import importlib.util
import os
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError, report_read_errors
from fsjax.io.images import ImageSource, LazySequence, convert_channels
from fsjax.io.source import compute_checksum


class Records(ImageSource):
    """One split. Labels are needed for every record, and pixels only for those that a run draws."""

    def __init__(self, builder: Any, split: str, name: str) -> None:
        image_key, label_key = _find_feature_keys(builder.info, name)
        channels = 1 if builder.info.features[image_key].shape[2:] in ((), (1,)) else 3
        undecoded = _open_split(builder, split, {image_key: tfds.decode.SkipDecoding()})
        each = (undecoded[index] for index in range(len(undecoded)))
        seen = [(record[label_key], compute_checksum([record[image_key]])) for record in each]
        self.labels, self._checksums = np.array(seen, int).T
        records = _open_split(builder, split)

        def load(row: int) -> np.ndarray:
            return convert_channels(np.atleast_3d(records[int(row)][image_key])[..., :3], channels)

        super().__init__(LazySequence(len(records), load), f"tfds:{name}")

    def compute_checksum(self) -> int:
        return compute_checksum([self._checksums])


def read(name: str) -> Dataset:
    """Reads `name` from `$TFDS_DATA_DIR`, downloading and preparing it first if need be."""
    with report_read_errors(f"tfds:{name}"):
        builder = _prepare_builder(name)
        # Some sets withhold their test labels (as -1), and some have no second split at all.
        for split in ("test", "validation"):
            if (
                split in builder.info.splits
                and (test := Records(builder, split, name)).labels.min() >= 0
            ):
                train = Records(builder, "train", name)
                break
        else:
            train, test = (Records(builder, part, name) for part in ("train[:80%]", "train[80%:]"))
        dataset = Dataset.from_classes(name, train, train.labels, test, test.labels)
        names = getattr(
            builder.info.features[_find_feature_keys(builder.info, name)[1]], "names", []
        )
    aliases = {alias: str(label) for label, alias in enumerate(names)}
    return dataclasses.replace(dataset, aliases=aliases)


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
        raise InputError(f"tfds:{name}: is not a set of labelled images")
    return keys[0], keys[1]
