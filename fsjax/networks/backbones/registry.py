"""The backbones by name, and the descriptions by which a model file holds any other.

A built-in one takes `dtype` and `offsets`, and names its `REPOSITORY` and `REVISION` on the Hugging
Face hub, the prefixes of the `TENSORS` it needs, their `SHA256`, and how to `convert` them. A
family also says which checkpoints it `accepts`, and can `infer_options` from one.
"""

import json
import re
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from fsjax.errors import InputError
from fsjax.networks.backbones import custom
from fsjax.networks.backbones.custom import Backbone, CustomNetwork
from fsjax.networks.backbones.dinov2 import DINOv2
from fsjax.networks.backbones.resnet import ResNet, ResNet18
from fsjax.networks.backbones.vgg import VGG3
from fsjax.networks.backbones.vit import ViT

BACKBONES: dict[str, Any] = {"vgg3": VGG3, "resnet18": ResNet18, "dinov2": DINOv2}
FAMILIES: dict[str, Any] = {"resnet": ResNet, "vit": ViT, "dinov2": DINOv2}
CUSTOM = "custom"

# A backbone's variables by their slash-separated paths.
Pretrained = dict[str, Any]

# By source and checksum. Under an empty checksum is the last that was registered for a source.
_CUSTOM_BACKBONES: dict[tuple[str, str], Backbone] = {}


class Description(NamedTuple):
    """All that rebuilds a network without its checkpoint. A field holds it as JSON.

    `source` is "NAME@COMMIT" for a checkpoint on the hub. `checksum` tells two checkpoints of one
    network apart.
    """

    source: str
    family: str
    options: dict[str, Any]
    image_size: int
    checksum: str = ""


def parse_description(backbone: str) -> Description | None:
    return Description(**json.loads(backbone)) if backbone.startswith("{") else None


def register_backbone(backbone: Backbone) -> Description:
    """Makes a user's backbone known, under its architecture and its checkpoint."""
    module = custom.convert_to_linen(backbone.module)
    class_name, fields = custom.describe_architecture(module)
    source = f"{class_name}-{zlib.crc32(fields.encode()):08x}"
    own_weights = getattr(getattr(module, "split", None), "collections", None)
    conversion = getattr(backbone.convert_weights, "__qualname__", "")
    checksum = compute_checksum([backbone.checkpoint, own_weights, conversion])
    for key in ((source, checksum), (source, "")):
        _CUSTOM_BACKBONES[key] = backbone._replace(module=module)
    return Description(source, CUSTOM, {"stride": backbone.stride}, backbone.image_size, checksum)


def compute_checksum(tree: Any) -> str:
    """Returns the CRC-32 of the arrays and texts in a pytree."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        content = np.asarray(leaf if hasattr(leaf, "shape") else str(leaf)).tobytes()
        checksum = zlib.crc32(content, checksum)
    return f"{checksum:08x}"


def get_custom_backbone(description: Description) -> Backbone:
    """A stored model holds its weights, so it may be given the module with any checkpoint."""
    source = description.source
    if (source, "") not in _CUSTOM_BACKBONES:
        raise InputError(
            f"the backbone {source} is your own, and no code is loaded from a file: pass it as "
            "backbone=, or give --backbone MODULE"
        )
    return _CUSTOM_BACKBONES.get((source, description.checksum), _CUSTOM_BACKBONES[source, ""])


def build_network(backbone: str, dtype: str, offsets: bool = True, **options: Any) -> nn.Module:
    """Returns the module for a built-in name or a description."""
    if not (description := parse_description(backbone)):
        if backbone not in BACKBONES:
            raise InputError(f"backbone is {backbone!r}; expected one of {', '.join(BACKBONES)}")
        return BACKBONES[backbone](dtype, offsets, **options)
    fields: Any = {
        key: tuple(x) if isinstance(x, list) else x for key, x in description.options.items()
    }
    if description.family == CUSTOM:
        module = get_custom_backbone(description).module.clone(parent=None, name=None)
        return CustomNetwork(module, **fields, **options)
    return FAMILIES[description.family](dtype, offsets, **fields, **options)


def get_display_name(backbone: str) -> str:
    description = parse_description(backbone)
    return strip_commit(description.source if description else backbone)


def strip_commit(source: str) -> str:
    return re.sub("@[0-9a-f]{40}$", "", source)


def prefix_paths(pretrained: Pretrained, name: str) -> Pretrained:
    """Returns the paths as a network sees them that holds the backbone under `name`."""
    return {path.replace("/", f"/{name}/", 1): value for path, value in pretrained.items()}


def insert_pretrained(variables: Any, pretrained: Pretrained) -> dict[str, Any]:
    """Replaces each of the variables that `pretrained` has."""
    flat = traverse_util.flatten_dict(variables, sep="/")
    for path, value in pretrained.items():
        if path in flat:
            if flat[path].shape != value.shape:
                raise InputError(f"the weights for {path} have the wrong shape, {value.shape}")
            flat[path] = value
    return traverse_util.unflatten_dict(flat, sep="/")
