"""Brings what format 1 stored to the current format. Nothing else knows of an earlier one."""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

Tree = dict[str, Any]

_UNUSED = {"running id or time": "running", "id or free text": "text"}
_MEMORIES = {"vectors": "memory", "series": "series_memory", "tokens": "patch_memory"}


def migrate_model(tree: Tree) -> Tree:
    tree = tree if tree["format_version"] > 1 else _migrate_model_from_format_1(tree)
    method = tree["method"]
    return tree | {"method": method | {"variables": migrate_variables(method["variables"])}}


def _migrate_model_from_format_1(tree: Tree) -> Tree:
    old = tree["model"]
    (features, backbones), held_out = old["extractor"], old["held_out"]
    name, settings = _migrate_method(*old["method"])
    settings.pop("capacity", None)
    return {
        "format_version": 2,
        "estimator": tree["estimator"],
        "parameters": tree["params"],
        "description": old["description"],
        "input": _migrate_modality(*old["encoder"]),
        "features": {"name": features.pop("name"), "settings": features, "variables": backbones},
        "method": {"name": name, "settings": settings, "variables": old["variables"]},
        "losses": old["losses"],
        # Where its examples came from was not recorded.
        "input_count": 0,
        "reference_origins": np.arange(0),
        "held_out_scores": held_out[:0],
        "held_out_origins": np.arange(0),
        "calibration_scores": held_out,
        "heat_scale": old["heat_scale"] or None,
        "suspects": np.arange(0),
        "fitted": None,
        "fixed_threshold": None,
    }


def migrate_manifest(manifest: Tree) -> Tree:
    if manifest["format_version"] > 1:
        return manifest
    config, facts = manifest["config"], manifest["data"]
    config["method"], config["model"] = _migrate_method(config["method"], config["model"])
    # A value that differs from the constant stays, so that training cannot resume without it.
    for section, name, constant in (
        ("model", "capacity", 16384),
        ("train", "min_improvement", 0.005),
    ):
        if config[section].get(name) == constant:
            del config[section][name]
    config["sweep"] = dict(sorted(config["sweep"].items()))
    sweep = {name: values for name, values in config["sweep"].items() if values}
    grid = itertools.product(
        itertools.product(*sweep.values()), facts["normal_classes"], config["seeds"]
    )
    return {
        "format_version": 2,
        "config": config,
        "runs": [
            {"normal_class": name, "seed": seed, "swept": dict(zip(sweep, point, strict=True))}
            for point, name, seed in grid
        ],
        "checksums": None,
        "format_1": {"checksums": facts["checksums"]},
        "example_shape": facts["example_shape"],
    }


def migrate_variables(variables: Tree) -> Tree:
    """A patch bank of format 1 does not say which image each patch is from."""
    memory = variables.get("memory", {})
    if "patches" not in memory or "owners" in memory:
        return variables
    owners = np.zeros_like(memory["patches"][..., 0, :], np.int32)
    return variables | {"memory": memory | {"owners": owners}}


def keep_stored_dtypes(stored: Tree, given: Tree) -> Tree:
    """An experiment that began when "float32" was a section's default continues in it."""
    return given | {
        section: given[section] | {"dtype": "float32"}
        for section in ("model", "features")
        if (given[section]["dtype"], stored[section]["dtype"]) == ("auto", "float32")
    }


def get_fixed_pixel_range(manifest: Tree | None, x_train: Any) -> tuple[float, float] | None:
    """Returns black and white as a workdir of format 1 took them, or None for any other."""
    if "format_1" not in (manifest or {}):
        return None
    return 0.0, 1.0 if isinstance(x_train, np.ndarray) and x_train.max() <= 1 else 255.0


def list_changed_data(manifest: Tree, dataset: Any, encode_sample: Callable[[], Any]) -> list[str]:
    """Returns the parts of a data set whose checksums differ from a workdir's.

    Format 1 has those of the labels, and of `encode_sample()`: the first run's first 32 examples.
    """
    if stored := manifest["checksums"]:
        return [name for name, value in dataset.checksums.items() if value != stored[name]]
    (*label_sums, sample_sum), sample = manifest["format_1"]["checksums"], encode_sample()
    sample_sums = [zlib.crc32(x.tobytes()) for x in (sample, sample.astype(np.float32))]
    has_same_labels = label_sums == [
        zlib.crc32(y.tobytes()) for y in (dataset.y_train, dataset.y_test)
    ]
    return [] if has_same_labels and sample_sum in sample_sums else ["x_train"]


def _migrate_method(name: str, settings: Tree) -> tuple[str, Tree]:
    if name == "memory" and (name := _MEMORIES[settings.pop("examples")]) != "patch_memory":
        del settings["patch_capacity"], settings["patch_weight"]
    return name, settings


def _migrate_modality(kind: str, old: Tree) -> Tree:
    if kind == "images":
        return {name: old[name] for name in ("height", "width", "grey", "thumbnails")} | {
            "modality": "images",
            "channels": 3,
            "uint16_range": [0, 65535],
            "float_range": old["float_range"] or None,
        }
    # The method saw to changes in constant columns, and its stored settings still have it do so.
    standardizer = old["standardiser"] | {"change": 0.0, "softness": 0.0}
    none = np.zeros(len(standardizer["centre"]))
    standardizer |= {"logarithm": np.stack([none] * 3), "unsigned": none.astype(bool)}
    if kind == "series":
        return {
            "modality": "series",
            "length": old["length"],
            "channels": len(standardizer["centre"]),
            "stretches": not old["equal_lengths"],
            "standardiser": standardizer,
        }
    table = {name: old[name] for name in ("named", "gapped", "normal_range")}
    table |= {"modality": "table", "standardiser": standardizer, "dialect": {}}
    table["columns"] = [{"name": one["name"]} | _migrate_column(**one) for one in old["columns"]]
    if not (window := old["window"]):
        return table
    log = {"modality": "log", "window": window, "steps": window, "axis": None, "by": None}
    return table | log | {"standardiser": None, "baselines": {"": {"standardiser": standardizer}}}


def _migrate_column(name: str, kind: str, categories: list[str]) -> Tree:
    if kind == "category":
        codes, counts = np.eye(len(categories) + 1, dtype=np.float32), [0] * len(categories)
        fields = {"categories": categories, "counts": counts, "codes": codes, "standardised": True}
        return {"role": "category"} | fields
    if kind == "time of day":
        unused = {"zone": "", "day_first": None, "weekdays": np.zeros((7, 0)), "span": None}
        return {"role": "time", "time_of_day": True} | unused
    if kind in ("number", "boolean"):
        return {"role": kind}
    return {"role": "unused", "why": _UNUSED.get(kind, kind)}
