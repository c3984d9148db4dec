"""NeuTraL AD in PyTorch, with all K masks as one batched product or grouped convolution."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers.tuned import (
    IS_CUDA,
    TunedPeer,
    convert_convolution,
    flatten_tree,
    to_tensor,
    upload,
)


def embed_table(w, x, training):
    x = F.pad(x, (0, 1), value=2 * math.sqrt(x.shape[1]))
    masks = (x @ w["mask/Linear_0/kernel"]).relu_() @ w["mask/Linear_1/kernel"]
    x = torch.cat([x[None], masks + x])
    for layer in range(4):
        x = (x @ w[f"encoder/Linear_{layer}/kernel"]).relu_()
    return x @ w["encoder/Linear_4/kernel"]


def embed_series(w, x, training):
    k, x = w["k"], x.mT

    def convolve_masks(index, x, reflect=False):
        x, padding = (F.pad(x, (1, 1), "reflect"), 0) if reflect else (x, 1)
        return F.conv1d(x, w[f"mask/Conv_{index}/kernel"], None, 1, padding, 1, k if index else 1)

    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    def encode(index, x, stride=1):
        kernel = w[f"encoder/Conv_{index}/kernel"]
        return F.conv1d(x, kernel, None, stride, kernel.shape[-1] // 2)

    h = norm(convolve_masks(0, x, reflect=True)).relu()
    for first in (1, 3, 5):
        h = (h + norm(convolve_masks(first + 1, norm(convolve_masks(first, h)).relu()))).relu_()
    h = stack_views(x, convolve_masks(7, h, reflect=True), k)
    for first in range(0, sum(name.startswith("encoder/Conv") for name in w), 4):
        stride = 2 if first else 1
        branch = encode(first + 1, encode(first, h).relu_(), stride).relu_()
        h = encode(first + 2, branch).add_(encode(first + 3, h, stride)).relu_()
    kernel = w["encoder/Linear_0/kernel"]
    return torch.addmm(kernel[-1], h.mT.flatten(1), kernel[:-1]).view(k + 1, len(x), -1)


def embed_image(w, x, training):
    k, x = w["k"], x.permute(0, 3, 1, 2)

    def convolve(name, x, stride=1):
        kernel = w[f"{name}/kernel"]
        return F.conv2d(
            x, kernel, None, stride, kernel.shape[-1] // 2, 1, x.shape[1] // kernel.shape[1]
        )

    def convolve_and_normalize(name, norm, x):
        statistics = w[f"mask/{norm}/mean"], w[f"mask/{norm}/var"]
        return F.batch_norm(convolve(f"mask/{name}", x), *statistics, training=training)

    h = convolve_and_normalize(
        "Conv_1", "BatchNorm_1", convolve_and_normalize("Conv_0", "BatchNorm_0", x).relu_()
    )
    h = F.max_pool2d(h, 2).relu_()
    branch = convolve_and_normalize("ImageBlock_0/Conv_0", "ImageBlock_0/BatchNorm_0", h).relu_()
    h = (
        h + convolve_and_normalize("ImageBlock_0/Conv_1", "ImageBlock_0/BatchNorm_1", branch)
    ).relu_()
    h = convolve_and_normalize("Conv_3", "BatchNorm_2", F.interpolate(h, scale_factor=2)).relu_()
    h = stack_views(x, convolve("mask/Conv_2", h), k).contiguous(memory_format=torch.channels_last)
    h = convolve("encoder/Conv_0", h).relu_()
    for block in ("encoder/ImageBlock_0", "encoder/ImageBlock_1"):
        branch = convolve(f"{block}/Conv_2", convolve(f"{block}/Conv_0", h, 2).relu_())
        h = branch.add_(convolve(f"{block}/Conv_1", h, 2)).relu_()
    return (h.permute(0, 2, 3, 1).flatten(1) @ w["encoder/Linear_0/kernel"]).view(k + 1, len(x), -1)


def stack_views(x, masks, k):
    return torch.cat([x[None], masks.unflatten(1, (k, -1)).transpose(0, 1) + x]).flatten(0, 1)


def compute_losses(w, x, training):
    k, z = (
        w["k"],
        F.normalize(
            {2: embed_table, 3: embed_series, 4: embed_image}[x.ndim](w, x, training).float(), dim=2
        ),
    )
    z = z.transpose(0, 1)
    logits = z[:, 1:] @ z.mT / w["temperature"]
    return ((logits + w["itself"]).logsumexp(2) - logits[..., 0]).sum(1) / (k * math.log(k))


def compute_loss(w, x):
    return compute_losses(w, x, True).mean()


def scale_inputs(w, x):
    if x.ndim == 4:
        return x / 127.5 - 1
    x = (x.float() - w["centre"]) / w["deviation"]
    return 3 * torch.asinh(x / 3) if x.ndim == 2 else x


class NeuTraLAD(TunedPeer):
    def __init__(self, spec, compile=False):
        super().__init__(spec, compile)
        k, variables = self.method["transformations"], {}
        itself = torch.zeros(k, k + 1).masked_fill(torch.eye(k + 1)[1:].bool(), -math.inf)
        self.state = {"k": k, "temperature": self.method["temperature"], "itself": itself}
        for path, array in flatten_tree(spec["variables"]).items():
            collection, name = path.split("/", 1)
            if "Conv" in name:  # A stack of masks becomes the groups of one convolution.
                stacked = np.concatenate(array, -1) if "mask" in name else array
                variables[name] = convert_convolution(stacked)
            else:
                variables[name] = to_tensor(array.ravel() if collection == "batch_stats" else array)
        if spec["standardiser"]:
            variables["centre"], variables["deviation"] = map(to_tensor, spec["standardiser"])
        self.params = {name: x for name, x in variables.items() if name.endswith("/kernel")}
        self.update_state(variables)
        batch_size = {"table": 512, "series": 32, "image": 8}[self.method["network"]]
        self.batch_size = batch_size * (64 if IS_CUDA else 1)

    def fit(self, examples):
        x = upload(examples)
        if x.ndim < 4:
            deviation, center = torch.std_mean(x.flatten(0, -2), 0)
            self.update_state({"centre": center, "deviation": deviation})
            sizes = scale_inputs(self.state, x).abs().flatten(1).amax(1)
            self.update_state({"reach": sizes.quantile(0.99)})
        self.train(compute_loss, self.params, scale_inputs(self.state, x))
        return self.synchronize()

    @staticmethod
    def score(w, x):
        x = scale_inputs(w, x)
        beyond = (x.abs().flatten(1).amax(1) / w["reach"] - 1).relu() if "reach" in w else 0
        return compute_losses(w, x, False) + beyond
