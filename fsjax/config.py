"""The defaults of an experiment. A config file changes only what differs."""

import json
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from fsjax import methods
from fsjax.datasets import labeled_files, sources
from fsjax.errors import InputError
from fsjax.hyperparameters import validate_field
from fsjax.methods.base import Method
from fsjax.networks.checkpoints import import_backbones
from fsjax.pipeline.recipe import Recipe

PlainConfig = dict[str, Any]

# These say which examples there are, and so are the same for all runs.
UNSWEPT_DATA_FIELDS = ("source", "label", "ignore", "reverse", "normal_classes", "validation")


def defaults(method: str | type[Method]) -> ConfigDict:
    """Returns a locked config, in which setting an unknown field is an error.

    Args:
        method: A built-in name, your own class, or its module as "my_package.my_method".
    """
    return _build_defaults(methods.import_method(method))


def _build_defaults(method: str) -> ConfigDict:
    config: PlainConfig = {
        "method": method,
        "seeds": (0, 1, 2, 3, 4),
        "oracle": False,  # Also report the best test AUC of any epoch, as `oracle_auc`.
        "data": {
            "source": "",  # "tfds:NAME", "sample" or a path.
            "label": "",  # For your own data: the column of labels, or a .npy file of them.
            "ignore": (),  # For your own table: columns to leave out.
            "normal_classes": (),  # Each is the normal class of some runs; () for all.
            "normal_count": 1,  # n against the rest: the class and those after it are normal.
            "shots": 0,  # The size of the training set; 0 for all there is.
            "contamination": 0.0,  # The share of it that anomalies replace, rounded up.
            "test_limit": 0,  # Test on a fixed random subsample of this size; 0 for all.
            "validation": False,  # Test on a fifth of the training set, for tuning.
            "shuffle": True,  # Unsplit data: a random half of the normals, or the first.
            "image_size": 0,  # Resize images to this square; 0 keeps their usual size.
            "length": 0,  # Stretch series to this length; 0 for the longest.
            "reverse": False,  # KDD: ordinary traffic is normal, and not the attacks.
        },
        **Recipe.from_sections(method, {}).to_sections(),
        "engine": {  # How the work is done. These do not change results.
            "memory_mb": 0,  # For the runs on one device; 0 chooses from the device.
            "checkpoint_seconds": 60.0,  # Between saves of unfinished runs.
            "keep_models": True,  # Without them a workdir is tiny, and of no use to eval.py.
            "stream": "auto",  # Images from their source: "always", "never", or if they are many.
            "tensorboard": True,  # Write losses and results as event files.
        },
    }
    # Every combination of the values given is run.
    return ConfigDict(config | {"sweep": dict.fromkeys(_get_sweepable_fields(config), ())}).lock()


def resolve_config(config: ConfigDict) -> PlainConfig:
    """The config as plain JSON values, checked, with its paths independent of the directory."""
    plain = _to_plain(config)
    known = _flatten(defaults(plain["method"]).to_dict())
    if unknown := sorted(_flatten(plain).keys() - known.keys()):
        raise InputError(f"the config of {plain['method']} has no field {unknown[0]}")
    import_backbones(_flatten(plain))
    for name, field in _get_sweepable_fields(plain).items():
        for value in plain["sweep"][name]:
            import_backbones({field: value})
    validate_field(
        "engine.stream", plain["engine"]["stream"], str, choices=("auto", "always", "never")
    )
    data = plain["data"]
    data["source"] = sources.canonicalize_source(data["source"])
    if labeled_files.is_file(data["label"]):
        data["label"] = sources.canonicalize_source(data["label"])
    if not plain["seeds"]:
        raise InputError("seeds is empty")
    for seed in plain["seeds"]:
        validate_field("seeds", seed, int, most=2**32 - 1)
    return plain


def apply_sweep_point(config: PlainConfig, swept: dict[str, Any]) -> PlainConfig:
    """Returns the config at one point of its sweep, with its `data` section checked."""
    positions, flat = _get_sweepable_fields(config), _flatten(config)
    for name, value in swept.items():
        kind = type(flat[positions[name]])
        if kind in (bool, str) and not isinstance(value, kind):
            raise InputError(f"sweep.{name} has {value!r}, where a {kind.__name__} is due")
        flat[positions[name]] = value
    for name in ("shots", "test_limit", "image_size", "length"):
        validate_field(f"data.{name}", flat[f"data.{name}"], int)
    validate_field("data.normal_count", flat["data.normal_count"], int, least=1)
    validate_field("data.contamination", flat["data.contamination"], float, most=1)
    return traverse_util.unflatten_dict(flat, sep=".")


def fill_defaults(stored: PlainConfig) -> PlainConfig:
    """A stored config, with the defaults of any fields that have been added since."""
    known = _to_plain(_build_defaults(stored["method"]))
    return traverse_util.unflatten_dict(_flatten(known) | _flatten(stored), sep=".")


def _is_axis(name: str) -> bool:
    """Returns whether the field lists values, each of which gets runs of its own."""
    return name in ("seeds", "data.normal_classes") or name.startswith("sweep.")


def list_differences(stored: PlainConfig, given: PlainConfig) -> list[str]:
    """Returns the fields that would make a run's result differ, each with both values."""
    before, now = _flatten(stored), _flatten(given)

    def differs(name: str) -> bool:
        if name.startswith("sweep."):
            return bool(now.get(name)) != bool(before.get(name))
        return now.get(name) != before.get(name) and not (_is_axis(name) or "engine." in name)

    names = ["method"] if stored["method"] != given["method"] else now | before
    return [f"{n} is {now.get(n)!r} but was {before.get(n)!r}" for n in names if differs(n)]


def _get_sweepable_fields(config: PlainConfig) -> dict[str, str]:
    """Returns the field that each name in `sweep` stands for."""
    positions = {name: f"data.{name}" for name in config["data"] if name not in UNSWEPT_DATA_FIELDS}
    positions |= {f"features_{name}": f"features.{name}" for name in config["features"]}
    return positions | {name: f"{s}.{name}" for s in ("train", "model") for name in config[s]}


def _to_plain(config: ConfigDict) -> PlainConfig:
    return json.loads(json.dumps(config.to_dict()))


def _flatten(config: PlainConfig) -> PlainConfig:
    return traverse_util.flatten_dict(config, sep=".")
