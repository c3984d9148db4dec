"""Works out what kind of data it has been given."""

import collections
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fsjax.errors import InputError, report_read_errors
from fsjax.io import arrays, categories, decoding, directories, series, table_files
from fsjax.io.dialect import Hints
from fsjax.io.images import ImageSource
from fsjax.io.series import SeriesSource
from fsjax.io.source import Source
from fsjax.io.tables import TableSource

KINDS = ("table", "series", "images")
ARRAY_FILES = (".ts", ".npy", *arrays.SUFFIXES)


def open_source(
    data: Any, kind: str | None = None, *, fitting: bool = False, hints: Hints | None = None
) -> Source:
    """An array, any frame, an image, a path, or a list of paths, arrays or images.

    A 2-D array is a table; 4-D, or 3-D of `uint8`, is images; 3-D of floats is series. `kind`
    settles it where an array could be another.
    """
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike | bytes | bytearray | Image.Image):
        data = [data]
    if isinstance(data, list | tuple) and data:
        if all(isinstance(item, str | os.PathLike) for item in data):
            return _open_paths(
                [Path(item).expanduser() for item in data], kind, fitting, hints or Hints()
            )
        if any(isinstance(item, bytes | bytearray | Image.Image) for item in data):
            return ImageSource(data)
        if kind == "table" and all(isinstance(item, pd.DataFrame) for item in data):
            frame_starts = np.cumsum([0, *map(len, data[:-1])]).tolist()
            return TableSource(pd.concat(data), "the tables", hints, frame_starts=frame_starts)
        if len({np.shape(item) for item in data}) > 1:
            kind = kind or _infer_kind(np.asarray(data[0])[None])
            if kind != "table":
                return (
                    ImageSource(data, "the list")
                    if kind == "images"
                    else SeriesSource(data, "the list")
                )
    elif (frame := _to_frame(data)) is not None:
        return (
            SeriesSource(frame.to_numpy()) if kind == "series" else TableSource(frame, hints=hints)
        )
    return _open_array(data, kind, "the array")


def _to_frame(data: Any) -> pd.DataFrame | None:
    if isinstance(data, np.ndarray):
        return pd.DataFrame(data) if data.dtype.names else None
    if isinstance(data, pd.DataFrame | pd.Series):
        return pd.DataFrame(data)
    import narwhals

    frame: Any = narwhals.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, narwhals.Series):
        frame = frame.to_frame()
    return frame.to_pandas() if isinstance(frame, narwhals.DataFrame) else None


def _infer_kind(array: np.ndarray) -> str:
    if array.ndim == 3:
        return "images" if array.dtype in (np.uint8, np.uint16) else "series"
    return "table" if array.ndim == 2 else "images"


def _open_array(data: Any, kind: str | None, name: str) -> Source:
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan) if np.ma.is_masked(data) else data.data
    array = data
    if not (type(data) is np.ndarray and data.dtype.kind in "fiu" and data.ndim > 1 and data.size):
        from sklearn.utils import check_array  # Slow to import, and to call on one row.

        try:
            array = check_array(data, allow_nd=True, ensure_all_finite=False)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
    kind = kind or _infer_kind(array)
    if array.ndim not in {"table": (2,), "series": (2, 3), "images": (2, 3, 4)}[kind]:
        raise InputError(f"{name}: has shape {array.shape}, which cannot be {kind}")
    if kind == "table":
        return TableSource(array, name)
    if kind == "series":
        return SeriesSource(array, name)
    # No image is four pixels wide, so those are the channels of a single one.
    return ImageSource(
        array[None] if array.ndim == 2 or array.shape[2:] in ((1,), (3,), (4,)) else array, name
    )


def _list_directory(path: Path, fitting: bool) -> tuple[Path, list[Path]]:
    """Returns the directory that is read and its files. A category gives one side of its split."""
    if not (category := categories.find_single_category(path)):
        return path, directories.list_files(path)
    if fitting:
        return category.training_directory, category.training_images
    return category.test_directory, [image.path for image in category.test_images]


def _open_paths(paths: list[Path], kind: str | None, fitting: bool, hints: Hints) -> Source:
    root, name = (paths[0], str(paths[0])) if len(paths) == 1 else (None, f"{paths[0]} and others")
    if root and root.is_file() and root.suffix.lower() in ARRAY_FILES:
        return _open_array_file(root, kind, fitting)
    contents = {path: _list_directory(path, fitting) for path in paths if path.is_dir()}
    searched = {path: directory for path, (directory, _) in contents.items()}
    named = [path for path in paths if path not in searched]
    listed = [
        file for path in paths for file in (contents[path][1] if path in contents else [path])
    ]
    pictures = [file for file in listed if file.suffix.lower() in decoding.SUFFIXES]
    tables = [file for file in listed if file.suffix.lower() in table_files.SUFFIXES]
    as_images = bool(pictures) and not (kind == "table" and tables)
    if not as_images and kind == "images" and named and not tables:
        as_images = True  # By their content, whatever they are called.
    expected = {*named, *(pictures if as_images else tables)}
    selected = [file for file in listed if file in expected]
    if missing := [path for path in named if not path.exists() and (root or not as_images)]:
        raise InputError(f"{missing[0]}: no such file or folder")
    if not selected:
        formats = ", ".join(decoding.FORMATS)
        raise InputError(f"{searched[paths[0]]}: holds no images ({formats}) and no tables")
    if others := collections.Counter(
        file.suffix.lower() or file.name for file in listed if file not in expected
    ):
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(5))
        warnings.warn(f"{name}: skipped {others.total():,} other files ({counts})", stacklevel=5)
    if not as_images:
        return TableSource(table_files.TableFiles(selected, hints), name, hints)
    if root and searched:
        return ImageSource(decoding.list_pages(selected), str(searched[root]), root)
    return ImageSource(decoding.list_pages(selected), name, root.parent if root else None)


def _open_array_file(path: Path, kind: str | None, fitting: bool) -> Source:
    if path.suffix.lower() == ".ts":
        values, labels = series.parse_ts_file(path)
        return SeriesSource(values, str(path), labels)
    if path.suffix.lower() == ".npy":
        with report_read_errors(path):
            array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    else:
        result = arrays.read_arrays(path, "x", "x_train" if fitting else "x_test")
        if len(result) != 1:
            raise InputError(f"{path}: needs one array, or one named X; it has {list(result)}")
        (array,) = result.values()
    return _open_array(array, kind, str(path))
