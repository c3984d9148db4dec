import gzip

import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from fsjax import modalities
from fsjax.datasets import sources, splits
from fsjax.datasets.dataset import Dataset
from fsjax.datasets.splits import Protocol
from fsjax.errors import InputError
from fsjax.modalities.base import Options

SAMPLE = sources.load("sample")


def write_idx(directory, dataset, zipped):
    for split, x, y in (
        ("train", dataset.x_train, dataset.y_train),
        ("t10k", dataset.x_test, dataset.y_test),
    ):
        for name, array in (("images", x[..., 0]), ("labels", y.astype(np.uint8))):
            raw = (
                bytes([0, 0, 8, array.ndim])
                + np.array(array.shape, ">u4").tobytes()
                + array.tobytes()
            )
            path = directory / f"{split}-{name}-idx{array.ndim}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(raw, 1) if zipped else raw)


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_whole_truncated_and_missing(tmp_path, zipped):
    write_idx(tmp_path, SAMPLE, zipped)
    dataset = sources.load(str(tmp_path))
    np.testing.assert_array_equal(dataset.x_test, SAMPLE.x_test)
    np.testing.assert_array_equal(dataset.y_train, SAMPLE.y_train)
    path = next(tmp_path.glob("t10k-images*"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"t10k-images.*(truncated|ended before)"):
        sources.load(str(tmp_path))
    path.unlink()
    with pytest.raises(InputError, match=r"t10k-images.*no such file"):
        sources.load(str(tmp_path))


class TinyFashion(tfds.core.GeneratorBasedBuilder):
    """A `Tensor` feature, since preparing an `Image` needs TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Tensor(shape=(28, 28, 1), dtype=np.uint8),
            "kind": tfds.features.ClassLabel(names=[*"abcdefg", "Sneaker", "Bag", "Boot"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "kind"),
        )

    def _split_generators(self, _):
        return {
            "train": self._generate_examples(SAMPLE.x_train[:60], SAMPLE.y_train[:60]),
            "test": self._generate_examples(SAMPLE.x_test[:40], SAMPLE.y_test[:40]),
        }

    def _generate_examples(self, x, y):
        yield from enumerate({"picture": a, "kind": int(b)} for a, b in zip(x, y, strict=True))


def convert_to_tfrecord(directory):
    """Rewrites a prepared set in TFDS's default format, with TensorBoard's writer of records."""
    for path in directory.glob("*.array_record*"):
        writer = RecordWriter(str(path).replace(".array_record", ".tfrecord"))
        for record in ArrayRecordReader(str(path)).read_all():
            writer.write(record)
        writer.close()
        path.unlink()
    info = directory / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_tfds_is_prepared_and_read(tmp_path, monkeypatch, file_format):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    dataset = sources.load("tfds:tiny_fashion")
    if file_format == "tfrecord":
        convert_to_tfrecord(tmp_path / "tiny_fashion/1.0.0")
        before = {path: path.read_bytes() for path in tmp_path.glob("*/*/*")}
        dataset = sources.load("tfds:tiny_fashion")
        assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*/*")}
    assert list(tmp_path.glob(f"tiny_fashion/1.0.0/*{file_format}*"))

    def pairs(x, y):
        return sorted((int(label), x[row].tobytes()) for row, label in enumerate(y))

    assert pairs(dataset.x_train, dataset.y_train) == pairs(
        SAMPLE.x_train[:60], SAMPLE.y_train[:60]
    )
    assert pairs(dataset.x_test, dataset.y_test) == pairs(SAMPLE.x_test[:40], SAMPLE.y_test[:40])
    assert splits.find_class_indices(dataset, ["bag", 7]) == [8, 7]
    with pytest.raises(InputError, match="no set of that name"):
        sources.load("tfds:no_such_set")


def test_mvtec_root_keeps_each_categorys_tests_apart(tmp_path):
    for category in ("bolt", "nut"):
        for directory, count in (("train/good", 3), ("test/good", 2), ("test/bent", 1)):
            (tmp_path / category / directory).mkdir(parents=True)
            for i in range(count):
                Image.new("L", (9 + i, 12), 50 * i).save(
                    tmp_path / category / directory / f"{i}.png"
                )
    dataset = sources.load(str(tmp_path))
    split = splits.draw_split(dataset, *splits.find_class_indices(dataset, ["Nut"]), 0, Protocol())
    assert (sorted(split.train), list(split.test)) == ([3, 4, 5], [3, 4, 5])
    assert split.anomalous.tolist() == [True, False, False]
    np.testing.assert_array_equal(dataset.x_train[2], np.full((12, 11, 1), 100))


def test_tables_from_mat_and_npz_and_no_pickles(tmp_path):
    arrays = {"X": np.arange(20.0).reshape(10, 2), "y": np.array([0] * 8 + [1] * 2)[:, None]}
    scipy.io.savemat(tmp_path / "t.mat", arrays)
    np.savez(tmp_path / "t.npz", **arrays)
    for name in ("t.mat", "t.npz"):
        split = splits.draw_split(sources.load(str(tmp_path / name)), 0, 0, Protocol(shuffle=False))
        assert (sorted(split.train), list(split.test)) == ([0, 1, 2, 3], [4, 5, 6, 7, 8, 9])
        assert split.anomalous.tolist() == [False] * 4 + [True] * 2
    np.savez(tmp_path / "t.npz", X=np.array([{}]), y=[0])
    with pytest.raises(InputError, match="allow_pickle"):
        sources.load(str(tmp_path / "t.npz"))


def test_ts_files_with_unequal_lengths_and_gaps(tmp_path):
    (tmp_path / "S_TRAIN.ts").write_text("#c\n@data\n0,?,2,3,4:5,5,5,5,5:10\n\n0,4:1,1:9\n")
    (tmp_path / "S_TEST.ts").write_text("@DATA\r\n0,2,4:1,1,1:9\r\n")
    dataset = sources.load(str(tmp_path))
    assert (dataset.classes, dataset.y_train.tolist()) == (("9", "10"), [1, 0])
    modality = modalities.fit_modality(dataset.x_train, Options(standardise=False))
    for series in np.vstack(
        [*modality.examples(dataset.x_train), *modality.examples(dataset.x_test)]
    ):
        np.testing.assert_allclose(series[:, 0], [0, 1, 2, 3, 4])
    (tmp_path / "S_TEST.ts").write_text("@data\n0,2,4:1,1,1:9\n0,2,4:1,1")
    with pytest.raises(InputError, match=r"S_TEST.ts, line 3"):
        sources.load(str(tmp_path))


def test_kdd_both_ways(tmp_path):
    def record(protocol, label):
        return ",".join(["1", protocol, "http", "SF", *["0"] * 37, label])

    path = tmp_path / "kddcup.data_10_percent"
    path.write_text("\n".join([record("tcp", "normal.")] * 8 + [record("udp", "smurf.")] * 12))
    forward, reverse = sources.load(str(tmp_path)), sources.load(str(path), reverse=True)
    assert (forward.x_train.shape, forward.anomalous.sum()) == ((20, 42), 8)
    assert (len(reverse.x_train), reverse.anomalous.sum()) == (10, 2)


@pytest.mark.parametrize(("rate", "intruders"), [(0, 0), (0.01, 1), (0.1, 3), (0.2, 6)])
def test_contamination_rounds_up(rate, intruders):
    split = splits.draw_split(SAMPLE, 4, 0, Protocol(shots=30, contamination=rate))
    assert (SAMPLE.y_train[split.train] != 4).sum() == intruders


@given(st.integers(0, 9), st.integers(0, 99), st.integers(1, 60), st.integers(1, 9), st.booleans())
def test_splits_draw_distinct_normals_and_label_the_rest(first, seed, shots, count, validation):
    protocol = Protocol(shots=shots, normal_count=count, test_limit=150, validation=validation)
    split = splits.draw_split(SAMPLE, first, seed, protocol)
    normal = (first + np.arange(count)) % 10
    labels = (SAMPLE.y_train if validation else SAMPLE.y_test)[split.test]
    assert len(set(split.train)) == shots
    assert np.isin(SAMPLE.y_train[split.train], normal).all()
    np.testing.assert_array_equal(split.anomalous, ~np.isin(labels, normal))
    np.testing.assert_array_equal(split.test, splits.draw_split(SAMPLE, 0, 0, protocol).test)
    assert not (validation and set(split.train) & set(split.test))


def test_numbered_classes_go_by_name_not_position():
    dataset = Dataset.from_classes(
        "d", np.zeros((2, 1)), np.array([1.0, 2.0]), np.zeros((1, 1)), np.array([2.0])
    )
    assert splits.find_class_indices(dataset, [2]) == [1]
    with pytest.raises(InputError, match="no class 0"):
        splits.find_class_indices(dataset, [0])


def test_a_table_is_contaminated_with_anomalies_that_are_then_not_tested():
    dataset = Dataset.from_anomaly_labels("d", np.zeros((120, 1)), np.arange(120) >= 100)
    split = splits.draw_split(dataset, 0, 0, Protocol(contamination=0.1))
    assert ((split.train >= 100).sum(), split.anomalous.sum()) == (5, 15)
    assert not set(split.train) & set(split.test)
    with pytest.raises(InputError, match=r"needs 20 anomalies .* can spare 19"):
        splits.draw_split(dataset, 0, 0, Protocol(contamination=0.4))
