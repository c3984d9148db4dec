"""The UEA archive: a directory with a `.ts` file to train on and one to test on."""

from pathlib import Path

from fsjax.datasets.dataset import Dataset
from fsjax.errors import InputError
from fsjax.io.series import SeriesSource, parse_ts_file


def find_files(directory: Path, ending: str = ".ts") -> list[Path]:
    return [path for path in sorted(directory.glob("[!.]*")) if path.name.lower().endswith(ending)]


def is_archive_set(directory: Path) -> bool:
    return bool(find_files(directory, "train.ts"))


def read(directory: Path) -> Dataset:
    (train, y_train), (test, y_test) = (
        parse_ts_file(_get_only_file(directory, s)) for s in ("TRAIN", "TEST")
    )
    if train[0].shape[1] != test[0].shape[1]:
        raise InputError(f"{directory}: the two files differ in their number of channels")
    x_train, x_test = (SeriesSource(part, str(directory)) for part in (train, test))
    return Dataset.from_classes(directory.name, x_train, y_train, x_test, y_test)


def _get_only_file(directory: Path, split: str) -> Path:
    paths = find_files(directory, f"{split.lower()}.ts")
    if len(paths) != 1:
        raise InputError(f"{directory}: needs one file ending in {split}.ts, and has {len(paths)}")
    return paths[0]
