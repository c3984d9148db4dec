"""The defaults of an experiment. A config file changes only what differs."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict, config_dict

from fsjax import methods
from fsjax.datasets import labeled_files, sources
from fsjax.errors import InputError
from fsjax.hyperparameters import Hyperparameters, static, validate_field
from fsjax.methods.base import Method
from fsjax.networks.checkpoints import BACKBONE_FIELDS, import_backbones, is_hub_name
from fsjax.pipeline.recipe import Recipe

PlainConfig = dict[str, Any]

# The name under which a config runs `Detector`, which is a recipe and not a single method.
DETECTOR = "detector"
# The parameters of `Detector` in its `model` section. A type stands for a default of None.
DETECTOR_FIELDS: dict[str, type | None] = {
    **dict.fromkeys(("task", "effort", "flips", "weights", "dtype", "folds", "false_alarm_rate")),
    **{"resolution": int, "turns": bool, "region": str, "backbone": str},
}
# These say which examples there are, and so are the same for all runs.
UNSWEPT_DATA_FIELDS = ("source", "label", "ignore", "reverse", "normal_classes", "validation")


class DataConfig(Hyperparameters):
    """The config's `data` section.

    Attributes:
        source: "sample", "tfds:NAME", a path, or the result of `fsjax.datasets.from_arrays`.
        label: For your own data, the column of labels or a `.npy` file of them.
        ignore: For your own table, the columns to leave out.
        normal_classes: Each of these classes is the normal one of some runs. Empty means all.
        normal_count: This many classes are normal together: the named one and those after it.
        shots: The size of the training set, or 0 for all normal training examples.
        contamination: The fraction of the training set that anomalies replace, rounded up.
        test_limit: Tests on a fixed random subsample of this size, or with 0 on all examples.
        validation: If True, runs are tested on a validation split, and never on the test set.
        shuffle: For data without a split, True trains on a random half of the normal examples,
            and False on the first half.
        image_size: Resizes images to a square of this side. With 0 they keep their usual size.
        length: Stretches series to this length, or with 0 to that of the longest.
        reverse: For KDD Cup 1999, True makes ordinary traffic the normal class instead of attacks.
    """

    source: str = static("")
    label: str = static("")
    ignore: tuple[str, ...] = static(())
    normal_classes: tuple[int | str, ...] = static(())
    normal_count: int = static(1, minimum=1)
    shots: int = static(0)
    contamination: float = static(0.0, maximum=1)
    test_limit: int = static(0)
    validation: bool = static(False)
    shuffle: bool = static(True)
    image_size: int = static(0)
    length: int = static(0)
    reverse: bool = static(False)


class EngineConfig(Hyperparameters):
    """The config's `engine` section, which says how the work is done and changes no result.

    Attributes:
        memory_mb: The megabytes for the runs on one device. With 0, it is half of the device.
        checkpoint_seconds: The time between two saves of unfinished runs.
        keep_models: If False, the workdir holds no weights, so `eval.py` cannot use it.
        stream: Whether images are read from their source in every epoch: "always", "never", or
            with "auto" if they do not fit on the device.
        tensorboard: If True, losses and results are also written as TensorBoard event files.
    """

    memory_mb: int = static(0)
    checkpoint_seconds: float = static(60.0)
    keep_models: bool = static(True)
    stream: str = static("auto", choices=("auto", "always", "never"))
    tensorboard: bool = static(True)


def defaults(method: str | type[Method]) -> ConfigDict:
    """Returns a locked config, in which setting an unknown field is an error.

    Args:
        method: A built-in name, "detector" for the recipe of `Detector`, your own class, or its
            module as "my_package.my_method".

    Returns:
        A config with the sections `data`, `features`, `model`, `train`, `engine` and `sweep`. Its
        `seeds` lists the seeds of the runs. With `oracle`, the test AUC is measured after every
        epoch and the best is reported as `oracle_auc`, which therefore uses test labels.
    """
    return _build_defaults(method if method == DETECTOR else methods.import_method(method))


def switch_method(config: ConfigDict, method: str) -> ConfigDict:
    """Returns the defaults of `method`, with the changes that `config` makes to its own."""
    before, switched = _flatten(_to_plain(defaults(config.method))), defaults(method)
    known = _flatten(switched.to_dict())
    for name, value in _flatten(_to_plain(config)).items():
        if name != "method" and value != before.get(name):
            if name not in known:
                raise InputError(f"the config sets {name}, and {method} has no such field")
            switched.update_from_flattened_dict({name: _to_tuples(value)})
    return switched


def resolve_config(config: ConfigDict) -> PlainConfig:
    """Returns the config as plain JSON values, checked, with absolute paths."""
    plain = fill_defaults(_drop_unused_fields(_to_plain(config)))
    sweepable = _get_sweepable_fields(plain)
    for swept_name, values in plain["sweep"].items():
        for value in values:
            import_backbones({sweepable[swept_name]: value})
    _validate_section("engine", EngineConfig, plain)
    data = plain["data"]
    data["source"] = sources.canonicalize_source(data["source"])
    if labeled_files.is_file(data["label"]):
        data["label"] = sources.canonicalize_source(data["label"])
    if not plain["seeds"]:
        raise InputError("seeds is empty")
    for seed in plain["seeds"]:
        validate_field("seeds", seed, int, maximum=2**32 - 1)
    return plain


def list_hub_names(config: PlainConfig) -> list[str]:
    """Returns the backbones on the Hugging Face hub that any point of the sweep uses."""
    flat = _flatten(config)
    return [
        backbone
        for swept_name, field in _get_sweepable_fields(config).items()
        if field in BACKBONE_FIELDS
        for backbone in config["sweep"].get(swept_name) or [flat[field]]
        if is_hub_name(backbone)
    ]


def apply_sweep_point(
    config: PlainConfig, swept: dict[str, Any], pinned_backbones: Mapping[str, str]
) -> PlainConfig:
    """Returns the config at one point of its sweep, with its `data` section checked.

    Args:
        config: The result of `resolve_config`.
        swept: The value of each swept field.
        pinned_backbones: For each hub name, the "NAME@COMMIT" that replaces it.
    """
    fields, flat = _get_sweepable_fields(config), _flatten(config)
    for name, value in swept.items():
        expected_type = type(flat[fields[name]])
        if expected_type in (bool, str) and not isinstance(value, expected_type):
            raise InputError(f"sweep.{name} has {value!r}; expected a {expected_type.__name__}")
        flat[fields[name]] = value
    for field in flat.keys() & BACKBONE_FIELDS:
        flat[field] = pinned_backbones.get(flat[field], flat[field])
    point = traverse_util.unflatten_dict(flat, sep=".")
    _validate_section("data", DataConfig, point)
    return point


def fill_defaults(stored: PlainConfig) -> PlainConfig:
    """Returns a config with the defaults of any fields that it lacks."""
    known = _to_plain(_build_defaults(stored["method"]))
    return traverse_util.unflatten_dict(_flatten(known) | _flatten(stored), sep=".")


def list_differences(stored: PlainConfig, given: PlainConfig) -> list[str]:
    """Returns the fields that would make a run's result differ, each with both values."""
    before, now = _flatten(stored), _flatten(given)

    def differs(name: str) -> bool:
        if name.startswith("sweep."):
            return bool(now.get(name)) != bool(before.get(name))
        may_change = name in ("seeds", "data.normal_classes") or name.startswith("engine.")
        return now.get(name) != before.get(name) and not may_change

    names = ["method"] if stored["method"] != given["method"] else now | before
    return [f"{n} is {now.get(n)!r} but was {before.get(n)!r}" for n in names if differs(n)]


def _drop_unused_fields(config: PlainConfig) -> PlainConfig:
    """Removes the fields that `config.method` lacks, or raises an error if one has an effect."""
    name, flat = config["method"], _flatten(config)
    known = set(_flatten(defaults(name).to_dict()))
    import_backbones(flat)
    harmless = {
        field for field, values in flat.items() if field.startswith("sweep.") and not values
    }
    if name != DETECTOR:
        method_class = methods.get_method_class(name)
        for field in method_class.from_mapping(config["model"]).to_mapping():
            known |= {f"model.{field}", f"sweep.{field}"}
        unused = methods.list_unused_fields(method_class, config["model"])
        harmless |= {f"model.{field}" for field in config["model"] if field not in unused}
    if unknown := sorted(flat.keys() - known - harmless):
        raise InputError(f"the config of {name} has no field {unknown[0]}")
    return traverse_util.unflatten_dict({x: flat[x] for x in flat if x in known}, sep=".")


def _build_defaults(method: str) -> ConfigDict:
    if method == DETECTOR:
        sections = {"model": _build_detector_section()}
    else:
        sections = Recipe.from_sections(method, {}).to_sections()
    config: PlainConfig = {
        "method": method,
        "seeds": (0, 1, 2, 3, 4),
        "oracle": False,
        "data": DataConfig().to_mapping(),
        **sections,
        "engine": EngineConfig().to_mapping(),
    }
    # Every combination of the values that are given in `sweep` is run.
    return ConfigDict(config | {"sweep": dict.fromkeys(_get_sweepable_fields(config), ())}).lock()


def _build_detector_section() -> dict[str, Any]:
    from fsjax.recipes.detector import DetectorPreset  # Other methods need not wait for this.

    return {
        name: config_dict.placeholder(field_type) if field_type else getattr(DetectorPreset, name)
        for name, field_type in DETECTOR_FIELDS.items()
    }


def _validate_section(name: str, section: type[Hyperparameters], config: PlainConfig) -> None:
    try:
        section.from_mapping(config[name]).validate()
    except InputError as error:
        raise InputError(f"{name}.{error}") from None


def _get_sweepable_fields(config: PlainConfig) -> dict[str, str]:
    """Returns the field that each name in `sweep` stands for."""
    fields = {name: f"data.{name}" for name in config["data"] if name not in UNSWEPT_DATA_FIELDS}
    fields |= {f"features_{name}": f"features.{name}" for name in config.get("features", ())}
    return fields | {name: f"{s}.{name}" for s in ("train", "model") for name in config.get(s, ())}


def _to_plain(config: ConfigDict) -> PlainConfig:
    return _to_json(config.to_dict())


def _to_json(values: Mapping[str, Any]) -> PlainConfig:
    def convert(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise InputError(f"the config holds a {type(value).__name__}, which cannot be stored")

    return json.loads(json.dumps(values, default=convert))


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def _flatten(config: PlainConfig) -> PlainConfig:
    return traverse_util.flatten_dict(config, sep=".")
