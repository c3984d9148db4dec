"""ResNets (He et al., 2016) and Wide ResNets, with batch norms folded into frozen constants."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.pooling import max_pool_3x3
from fsjax.networks import layers
from fsjax.networks.grids import STRIDE
from fsjax.networks.layers import Conv, kaiming_init

# With no batch norm, random branches at full scale would double the variance at every block.
RANDOM_BRANCH_SCALE = 0.25

Tensors = Mapping[str, np.ndarray]


class ResNet(nn.Module):
    """Images to the pooled features, or to the 1,000 logits. The defaults are ResNet-18's.

    Its layers are the stem and then each block. From a later `first` one it takes the map that
    `extract_feature_map` gives for those before.
    """

    ACTIVATION = "relu"

    dtype: str = "float32"
    offsets: bool = True
    first: int = 0
    logits: bool = False
    depths: tuple[int, ...] = (2, 2, 2, 2)  # The blocks of each stage.
    stem_width: int = 64
    widths: tuple[int, ...] = (64, 64)  # Of a block's convolutions in the first stage.
    mean: tuple[float, ...] = layers.IMAGENET_MEAN
    std: tuple[float, ...] = layers.IMAGENET_STD
    stride: int = STRIDE  # Of `extract_patches`.

    def __call__(self, x: layers.Images) -> Float[Array, "batch features"]:
        return self.extract_feature_maps(x, sum(self.depths) + 2)[-1]

    def extract_feature_map(
        self, x: layers.Images, count: int
    ) -> Float[Array, "batch rows columns dim"]:
        return self.extract_feature_maps(x, count)[-1]

    def extract_patches(self, x: layers.Images) -> Float[Array, "batch rows columns dim"]:
        """Returns the second stage, averaged to the third's grid, beside the third."""
        maps = self.extract_feature_maps(x, 1 + sum(self.depths[:3]))
        second, third = maps[sum(self.depths[:2])], maps[-1]
        second = second.reshape(len(x), third.shape[1], 2, third.shape[2], 2, -1).mean((2, 4))
        return jnp.concatenate([second, third], -1).astype(jnp.float32)

    @nn.compact
    def extract_feature_maps(self, x: layers.Images, count: int) -> list[FeatureMap]:
        """The map after each layer up to `count`. One past the last is the network's result."""
        x = (x if self.first else layers.normalize_pixels(x, self.mean, self.std)).astype(
            self.dtype
        )
        if not self.first:
            x = max_pool_3x3(nn.relu(self._convolve("conv1", x, self.stem_width, size=7, stride=2)))
        maps = [x]
        blocks = [(stage, i) for stage, depth in enumerate(self.depths) for i in range(depth)]
        for stage, index in blocks[max(self.first - 1, 0) : count - 1]:
            maps.append(x := self._apply_block(x, stage, index))
        if count <= 1 + len(blocks):
            return maps
        x = x.mean((1, 2))
        return [
            *maps,
            self._add_offset("fc", layers.Linear(1000, name="fc")(x)) if self.logits else x,
        ]

    def _apply_block(self, x: FeatureMap, stage: int, index: int) -> FeatureMap:
        """A basic block has two 3x3 convolutions, and a bottleneck has one between two 1x1."""
        name, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        windows = [(3, stride), (3, 1)] if len(self.widths) == 2 else [(1, 1), (3, stride), (1, 1)]
        branch = x
        for number, (width, window) in enumerate(zip(self.widths, windows, strict=True), 1):
            is_last = number == len(windows)
            scale = RANDOM_BRANCH_SCALE if is_last else 1.0
            branch = self._convolve(f"{name}.conv{number}", branch, width << stage, *window, scale)
            branch = branch if is_last else nn.relu(branch)
        if stride > 1 or x.shape[-1] != branch.shape[-1]:
            x = self._convolve(f"{name}.downsample.0", x, branch.shape[-1], size=1, stride=stride)
        return nn.relu(x + branch)

    def _convolve(
        self, name: str, x: FeatureMap, width: int, size: int, stride: int, scale: float = 1.0
    ) -> FeatureMap:
        scales = layers.get_frozen_vector(self, f"{name}.scale", width, scale)
        convolution = Conv(width, size, stride, kernel_init=kaiming_init, name=name)
        return self._add_offset(name, convolution(x, scales))

    def _add_offset(self, name: str, x: FeatureMap) -> FeatureMap:
        return layers.add_frozen_offset(self, f"{name}.offset", x) if self.offsets else x

    @staticmethod
    def accepts(config: Mapping[str, Any]) -> bool:
        if config.get("model_type") == "resnet":
            return not (
                config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck")
            )
        return bool(re.fullmatch(r"resnet\d+|wide_resnet\d+_2", config.get("architecture", "")))

    @classmethod
    def infer_options(cls, config: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
        """Returns the module's fields, from the shapes of a checkpoint."""
        variables = cls.convert(tensors)

        def list_widths(pattern: str) -> list[int]:
            paths = sorted(
                path for path in variables if re.fullmatch(f"params/{pattern}/kernel", path)
            )
            return [variables[path].shape[-1] for path in paths]

        return {
            "depths": [len(list_widths(rf"layer{stage}\.\d+\.conv1")) for stage in range(1, 5)],
            "stem_width": list_widths("conv1")[0],
            "widths": list_widths(r"layer1\.0\.conv\d"),
        }

    @staticmethod
    def convert(tensors: Tensors) -> dict[str, Any]:
        """Converts the names and layouts of torchvision, timm or the transformers library."""
        tensors, variables = {_rename_tensor(name): one for name, one in tensors.items()}, {}
        convolutions = [
            name.removesuffix(".weight") for name, one in tensors.items() if one.ndim == 4
        ]
        for name in dict.fromkeys(["conv1", *convolutions]):
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            offset = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
            variables[f"params/{name}/kernel"] = tensors[f"{name}.weight"].transpose(2, 3, 1, 0)
            variables[f"frozen/{name}.scale"], variables[f"frozen/{name}.offset"] = scale, offset
        return variables


class ResNet18(ResNet):
    logits: bool = True

    DEPTH = 9
    REPOSITORY = "timm/resnet18.tv_in1k"
    REVISION = "bbd144b3e5565108aad885f145491d11bc6ce807"
    SHA256 = "68d5403d92caa9ba377aefcefedaab2de1c53c7361ee81dcf7e36e57a9285f99"
    TENSORS = ("conv1.", "bn1.", "layer", "fc.")

    @staticmethod
    def convert(tensors: Tensors) -> dict[str, Any]:
        head = {"params/fc/kernel": tensors["fc.weight"].T, "frozen/fc.offset": tensors["fc.bias"]}
        return head | ResNet.convert(tensors)


def _rename_tensor(name: str) -> str:
    """Translates a name of the transformers library to torchvision's."""
    in_stage = r"encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)"
    pattern = rf"(?:resnet\.)?(?:embedder\.embedder|{in_stage})"
    if not (match := re.fullmatch(pattern + r"\.(convolution|normalization)\.(.*)", name)):
        return name
    stage, block, number, kind, tensor = match.groups()
    prefix, is_norm = f"layer{int(stage) + 1}.{block}." if stage else "", kind == "normalization"
    if stage and not number:
        return f"{prefix}downsample.{int(is_norm)}.{tensor}"
    return f"{prefix}{'bn' if is_norm else 'conv'}{int(number or 0) + 1}.{tensor}"
