"""Turns a hub name, a directory or a user's module into a description and its weights."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util
from flax.errors import FlaxError

from fsjax.errors import InputError, report_read_errors
from fsjax.networks.backbones import registry
from fsjax.networks.backbones.custom import Backbone, get_inference_arguments
from fsjax.networks.backbones.registry import CUSTOM, FAMILIES, Description, Pretrained
from fsjax.plugins import find_plugin, import_plugin

BACKBONE_FIELDS = ("model.backbone", "features.backbone", "features.fine_backbone")
WEIGHTS_FILE = "model.safetensors"
# Whole images are resized to at most this, although DINOv2's checkpoints name 518.
MAX_IMAGE_SIZE = 224


def import_backbone(backbone: Any) -> Any:
    """Imports the module that a user has named as a backbone, and makes it known."""
    if isinstance(backbone, str) and _is_module_name(backbone):
        import_plugin(backbone, "backbone")
    return describe_backbone(backbone)


def import_backbones(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `import_backbone` to those of a config's fields, by dotted name, that hold one."""
    return {
        name: import_backbone(x) if x and name in BACKBONE_FIELDS else x
        for name, x in fields.items()
    }


def describe_backbone(backbone: str | Path | Backbone) -> str:
    """Returns a built-in name as it is, and anything else as JSON. It imports nothing."""
    if isinstance(backbone, str) and _is_described(backbone):
        return backbone
    if isinstance(backbone, str) and _is_module_name(backbone):
        if not isinstance(found := find_plugin(backbone, "BACKBONE"), Backbone):
            raise InputError(
                f"backbone is {backbone!r}; expected {', '.join(registry.BACKBONES)}, a hub name, "
                "a directory, or an imported module with a BACKBONE (--backbone MODULE)"
            )
        backbone = found
    if isinstance(backbone, Backbone):
        return json.dumps(registry.register_backbone(backbone)._asdict())
    if not isinstance(backbone, str | Path):
        raise InputError(
            f"backbone is a {type(backbone).__name__}; wrap a module in fsjax.Backbone"
        )
    path = Path(backbone).expanduser()
    source = str(path.resolve()) if path.exists() else pin_revision(str(backbone))
    return json.dumps(_describe_checkpoint(source)._asdict())


def is_hub_name(backbone: Any) -> bool:
    if not isinstance(backbone, str) or _is_described(backbone) or _is_module_name(backbone):
        return False
    return not Path(backbone).expanduser().exists()


def pin_revision(hub_name: str) -> str:
    """Returns "NAME" or "NAME@REVISION" as "NAME@COMMIT", which always gives the same files."""
    # The hub's cache keeps each file in a directory that is named after its commit.
    commit = _find_file(hub_name, "config.json").parent.name
    return f"{hub_name.partition('@')[0]}@{commit}"


def load_variables(description: Description) -> Pretrained:
    """Returns a described backbone's variables by path, and checks that none is missing."""
    network = registry.build_network(json.dumps(description._asdict()), "float32")
    pixels = np.zeros((1, description.image_size, description.image_size, 3), np.float32)
    try:
        shapes = jax.eval_shape(lambda x: _initialize_for_inference(network, x), pixels)
    except (FlaxError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"the backbone {description.source} must run in inference mode on pixels of shape "
            f"{pixels.shape}, but fails: {reason}"
        ) from error
    if description.family == CUSTOM:
        variables = _load_custom_variables(registry.get_custom_backbone(description), pixels)
    else:
        variables = FAMILIES[description.family].convert(_read_tensors(description.source))
    for path, expected in traverse_util.flatten_dict(shapes, sep="/").items():
        if path not in variables or np.shape(variables[path]) != expected.shape:
            raise InputError(
                f"the checkpoint of the backbone {description.source} has no "
                f"{path.replace('/module/', '/', 1)} of shape {expected.shape}"
            )
    return variables


def _initialize_for_inference(network: Any, pixels: Any) -> Any:
    """Also applies the network, which fails if it needs random keys or updates its statistics."""
    variables = network.init(jax.random.key(0), pixels)
    network.apply(variables, pixels)
    return variables


def _load_custom_variables(backbone: Backbone, pixels: np.ndarray) -> Pretrained:
    variables: Any = backbone.checkpoint
    if variables is None:
        arguments = get_inference_arguments(backbone.module.__call__)
        variables = backbone.module.init(jax.random.key(0), jnp.asarray(pixels), **arguments)
    elif not isinstance(variables, Mapping):
        tensors = _read_tensors(str(variables))
        variables = backbone.convert_weights(tensors) if backbone.convert_weights else tensors
    flat = traverse_util.flatten_dict(dict(variables), sep="/")
    return registry.prefix_paths({path: np.asarray(x) for path, x in flat.items()}, "module")


def _is_described(backbone: str) -> bool:
    return backbone in ("", "none", *registry.BACKBONES) or backbone.startswith("{")


def _is_module_name(backbone: str) -> bool:
    is_identifier = all(map(str.isidentifier, backbone.replace(":", ".").split(".")))
    return is_identifier and not (_is_described(backbone) or Path(backbone).exists())


def _describe_checkpoint(source: str) -> Description:
    if Path(source).is_file():
        raise InputError(
            f"{source}: is a file; expected the directory that holds config.json and "
            f"{WEIGHTS_FILE}. Weights for a built-in backbone go in `weights`."
        )
    config = _read_json(_find_file(source, "config.json"))
    family = next((name for name, network in FAMILIES.items() if network.accepts(config)), None)
    if not family:
        raise InputError(
            f"{source}: is a {config.get('model_type') or config.get('architecture')}; expected a "
            "ResNet or Wide ResNet of timm or transformers, or a ViT or DINOv2 of transformers"
        )
    activation = FAMILIES[family].ACTIVATION
    if config.get("hidden_act", activation) != activation and not config.get("use_swiglu_ffn"):
        raise InputError(f"{source}: hidden_act is {config['hidden_act']}; expected {activation}")
    tensors = _read_tensors(source)
    with report_read_errors(source):
        options = FAMILIES[family].infer_options(config, tensors)
    # timm keeps its preprocessing in the config, and transformers in a file of its own.
    preprocessing = config.get("pretrained_cfg") or _read_preprocessing(source)
    options |= _get_normalization(preprocessing)
    size = config.get("image_size") or preprocessing.get("input_size", [MAX_IMAGE_SIZE])[-1]
    checksum = registry.compute_checksum(tensors)
    return Description(source, family, options, min(size, MAX_IMAGE_SIZE), checksum)


def _get_normalization(preprocessing: Mapping[str, Any]) -> dict[str, list[float]]:
    """Returns the "mean" and the "std" that a checkpoint states, for pixels from 0 to 1."""
    stated = {x: preprocessing.get(x, preprocessing.get(f"image_{x}")) for x in ("mean", "std")}
    if not preprocessing.get("do_normalize", True):
        stated = {"mean": [0.0] * 3, "std": [1.0] * 3}
    scale = 1 if preprocessing.get("do_rescale", True) else 255
    return {name: [x / scale for x in values] for name, values in stated.items() if values}


def _read_preprocessing(source: str) -> dict[str, Any]:
    """A checkpoint may lack this file. A failure to fetch one that exists is an error."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        path = _find_file(source, "preprocessor_config.json")
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, EntryNotFoundError) and not isinstance(cause, LocalEntryNotFoundError):
            return {}
        raise
    return _read_json(path) if path.exists() else {}


def _read_json(path: Path) -> dict[str, Any]:
    with report_read_errors(path):
        return json.loads(path.read_bytes())


def _read_tensors(source: str) -> dict[str, np.ndarray]:
    path = _find_file(source, WEIGHTS_FILE)
    with report_read_errors(path):
        return _read_file(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)  # A fit describes a checkpoint, and then loads it.
def _read_file(path: Path, modified: int) -> dict[str, np.ndarray]:
    tensors = safetensors.numpy.load_file(path)
    return {name: np.asarray(x, np.float32) for name, x in tensors.items() if x.dtype.kind != "i"}


def _find_file(source: str, name: str) -> Path:
    if (path := Path(source).expanduser()).exists():
        return path / name if path.is_dir() else path
    import huggingface_hub as hub

    repository, _, revision = source.partition("@")
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{source}: is not a directory, and its {name} is not cached and could not be fetched "
            f"from the hub ({reason})"
        ) from error
