"""ViT (Dosovitskiy et al., 2021), which is DINOv2's network without its layer scales."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsjax.networks.backbones.dinov2 import DINOv2, Tensors

RENAMED = {
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


class ViT(DINOv2):
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @staticmethod
    def accepts(config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "vit"

    @staticmethod
    def convert(tensors: Tensors) -> dict[str, Any]:
        """Converts the names and layouts of the transformers library."""
        renamed = {}
        for name, tensor in tensors.items():
            parts = re.sub(r"^layers\.", "encoder.layer.", name.removeprefix("vit.")).split(".")
            block, layer = ".".join(parts[:3]), ".".join(parts[3:-1])
            renamed[
                f"{block}.{RENAMED[layer]}.{parts[-1]}" if layer in RENAMED else ".".join(parts)
            ] = tensor
            if layer == "layernorm_before":
                renamed |= {f"{block}.layer_scale{i}.lambda1": np.ones_like(tensor) for i in (1, 2)}
        return DINOv2.convert(renamed)
