"""Turns a hub name, a directory or a user's module into a description and its weights."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from fsjax.errors import InputError, report_read_errors
from fsjax.networks.backbones import registry
from fsjax.networks.backbones.custom import Backbone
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
        name: import_backbone(x) if name in BACKBONE_FIELDS else x for name, x in fields.items()
    }


def describe_backbone(backbone: str | Path | Backbone) -> str:
    """Returns a built-in name as it is, and anything else as JSON. It imports nothing."""
    if isinstance(backbone, str) and (
        backbone in ("", "none", *registry.BACKBONES) or backbone.startswith("{")
    ):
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
    source = str(path.resolve()) if path.exists() else str(backbone)
    return json.dumps(_describe_checkpoint(source)._asdict())


def load_variables(description: Description) -> Pretrained:
    """Returns a described backbone's variables by path."""
    if description.family != CUSTOM:
        return FAMILIES[description.family].convert(_read_tensors(description.source))
    backbone = registry.get_custom_backbone(description.source)
    variables: Any = backbone.checkpoint
    if variables is None:
        pixels = np.zeros((1, backbone.image_size, backbone.image_size, 3), np.float32)
        variables = backbone.module.init(jax.random.key(0), pixels)
    elif not isinstance(variables, Mapping):
        tensors = _read_tensors(str(variables))
        variables = backbone.convert_weights(tensors) if backbone.convert_weights else tensors
    flat = traverse_util.flatten_dict(dict(variables), sep="/")
    return registry.prefix_paths({path: np.asarray(x) for path, x in flat.items()}, "module")


def _is_module_name(backbone: str) -> bool:
    is_identifier = all(map(str.isidentifier, backbone.replace(":", ".").split(".")))
    is_known = backbone in ("none", *registry.BACKBONES) or Path(backbone).exists()
    return is_identifier and not is_known


def _describe_checkpoint(source: str) -> Description:
    config = _read_json(source, "config.json")
    family = next((name for name, network in FAMILIES.items() if network.accepts(config)), None)
    if not family:
        raise InputError(
            f"{source}: is a {config.get('model_type') or config.get('architecture')}; expected a "
            "ResNet or Wide ResNet of timm or transformers, or a ViT or DINOv2 of transformers"
        )
    with report_read_errors(source):
        options = FAMILIES[family].infer_options(config, _read_tensors(source))
    # timm keeps its preprocessing in the config, and transformers in a file of its own.
    pixels = config.get("pretrained_cfg") or _read_json(source, "preprocessor_config.json", False)
    for name in ("mean", "std"):
        if values := pixels.get(name, pixels.get(f"image_{name}")):
            options[name] = values
    size = config.get("image_size") or pixels.get("input_size", [MAX_IMAGE_SIZE])[-1]
    return Description(source, family, options, min(size, MAX_IMAGE_SIZE))


def _read_json(source: str, name: str, is_required: bool = True) -> dict[str, Any]:
    try:
        with report_read_errors(f"{source}/{name}"):
            return json.loads(_find_file(source, name).read_bytes())
    except InputError:
        if is_required:
            raise
        return {}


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

    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{source}: is not a directory, and its {name} is not cached and could not be fetched "
            f"from the hub ({reason})"
        ) from error
