"""Stands in for pretrained weights on a machine that cannot get them."""

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from fsjax.errors import InputError
from fsjax.networks import weights
from fsjax.networks.backbones import dinov2, resnet, transformer


def resolve_weights(directory):
    """The `weights` to give each estimator."""
    try:
        for backbone in ("dinov2", "vgg3", "resnet18"):
            weights.load(backbone, "pretrained")
    except InputError:
        print("Pretrained weights are not at hand, so these are random.")
        write_random_weights(directory)
        return {"FewSOME": "kaiming", "Detector": str(directory)}
    return {"FewSOME": "pretrained", "Detector": "pretrained"}


def write_random_weights(directory):
    safetensors.numpy.save_file(generate_dinov2_weights(), directory / "dinov2.safetensors")
    safetensors.numpy.save_file(generate_resnet18_weights(), directory / "resnet18.safetensors")


def generate_dinov2_weights():
    """With the names and shapes that transformers gives its tensors."""
    width, patch = (network := dinov2.DINOv2()).width, network.stride
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 1 + network.trained_grid**2, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, patch, patch),
        "embeddings.patch_embeddings.projection.bias": (width,),
        "layernorm.weight": (width,),
        "layernorm.bias": (width,),
    }
    block = jax.eval_shape(
        transformer.Block().init, jax.random.key(0), np.zeros((1, 1, width), "f")
    )
    for (_, name, *kernel), value in traverse_util.flatten_dict(block).items():
        for index in range(network.depth):
            shapes[f"encoder.layer.{index}.{name}" + ".weight" * len(kernel)] = value.shape[::-1]
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) / 20 for name, shape in shapes.items()}


def generate_resnet18_weights():
    """With the names and shapes that torchvision gives its tensors."""
    random, x = np.random.default_rng(0), np.zeros((1, 32, 32, 3), "f")
    tensors = {"fc.bias": np.zeros(1000, "f")}
    for name, layer in jax.eval_shape(resnet.ResNet18().init, jax.random.key(0), x)[
        "params"
    ].items():
        *taps, inputs, outputs = layer["kernel"].shape
        kernel = random.standard_normal((outputs, inputs, *taps), np.float32)
        tensors[f"{name}.weight"] = kernel / kernel[0].size ** 0.5
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        for part, value in {"weight": 1, "running_var": 1, "bias": 0, "running_mean": 0}.items():
            tensors.setdefault(f"{norm}.{part}", np.full(outputs, value, "f"))
    return tensors
