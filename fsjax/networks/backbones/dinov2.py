"""DINOv2 (Oquab et al., 2023) in any size, with or without registers (Darcet et al., 2024)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsjax.networks.backbones.transformer import VisionTransformer

Tensors = Mapping[str, np.ndarray]
# Parts of the tensors' names, and what replaces them. Those with "_proj" are from transformers 5.
RENAMED_PARTS = {
    "weights_in": "fc1",
    "weights_out": "fc2",
    "down_proj": "fc2",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
}


class DINOv2(VisionTransformer):
    """Its constants name the checkpoint of the defaults."""

    ACTIVATION = "gelu"
    REPOSITORY = "facebook/dinov2-small"
    REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    SHA256 = "3a697b872089933d345fd71087af86e85ff31886cf1e2654763dc1884ef2af27"
    TENSORS = ("embeddings.", "encoder.", "layernorm.")

    @staticmethod
    def accepts(config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in ("dinov2", "dinov2_with_registers")

    @classmethod
    def infer_options(cls, config: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
        """Returns the module's fields for a checkpoint of the transformers library."""
        variables = cls.convert(tensors)
        return {
            "width": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "head_count": config["num_attention_heads"],
            "hidden_size": len(variables["params/0/mlp.fc2/kernel"]),
            "is_gated": config.get("use_swiglu_ffn", False),
            "stride": config["patch_size"],
            "trained_grid": len(variables["frozen/positions"]),
            "register_count": len(variables.get("frozen/registers", ())),
            "epsilon": config["layer_norm_eps"],
        }

    @staticmethod
    def convert(tensors: Tensors) -> dict[str, Any]:
        """Converts the names and layouts of the transformers library."""
        tensors = _normalize_tensors(tensors)
        positions = tensors["embeddings.position_embeddings"][0]
        projection, (count, width) = "embeddings.patch_embeddings.projection", positions.shape
        kernel = tensors[f"{projection}.weight"].transpose(2, 3, 1, 0)
        variables = {
            "frozen/class_token": tensors["embeddings.cls_token"].ravel() + positions[0],
            "frozen/positions": positions[1:].reshape(math.isqrt(count), -1, width),
            "params/projection/kernel": kernel.reshape(-1, width),
            "frozen/projection.bias": tensors[f"{projection}.bias"],
            "frozen/layernorm.weight": tensors["layernorm.weight"],
            "frozen/layernorm.bias": tensors["layernorm.bias"],
        }
        if "embeddings.register_tokens" in tensors:
            variables["frozen/registers"] = tensors["embeddings.register_tokens"][0]
        for name, tensor in tensors.items():
            if name.startswith("encoder.layer."):
                block, rest = name.removeprefix("encoder.layer.").split(".", 1)
                if tensor.ndim == 2:
                    variables[f"params/{block}/{rest.removesuffix('.weight')}/kernel"] = tensor.T
                else:
                    variables[f"frozen/{block}/{rest}"] = tensor
        return variables


def _normalize_tensors(tensors: Tensors) -> dict[str, np.ndarray]:
    """Gives the tensors one naming, joins SwiGLU's two inputs, and adds absent biases as zeros."""
    renamed = {}
    for name, tensor in tensors.items():
        parts = name.removeprefix("dinov2_with_registers.").removeprefix("dinov2.").split(".")
        renamed[".".join(RENAMED_PARTS.get(part, part) for part in parts)] = tensor
    for name in list(renamed):
        if "gate_proj" in name:
            halves = renamed.pop(name), renamed.pop(name.replace("gate_proj", "up_proj"))
            renamed[name.replace("gate_proj", "fc1")] = np.concatenate(halves)
        elif ".attention.attention." in name and name.endswith("weight"):  # For `qkv_bias=False`.
            zeros = np.zeros(len(renamed[name]), np.float32)
            renamed.setdefault(name.removesuffix("weight") + "bias", zeros)
    return renamed
