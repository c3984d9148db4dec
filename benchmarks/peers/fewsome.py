"""FewSOME in PyTorch: batched, pooling before activating, and B + K images per step."""

import torch
import torch.nn.functional as F

from benchmarks.peers.tuned import (
    IS_CUDA,
    TunedPeer,
    convert_convolution,
    flatten_tree,
    normalize_images,
    to_tensor,
    upload,
)


def apply_vgg3(w, x):
    for index in (0, 2, 5, 7, 10, 12, 14):
        x = F.conv2d(x, w[f"conv{index}/kernel"], w.get(f"offset{index}"), padding=1)
        x = F.leaky_relu_(F.max_pool2d(x, 2) if index in (2, 7, 14) else x)
    return x.permute(0, 2, 3, 1).flatten(1) @ w["head/kernel"]


def apply_resnet_stages(w, x, count=4):
    def convolve(name, x, stride=1):
        kernel = w[f"{name}/kernel"]
        return F.conv2d(x, kernel, w.get(f"{name}.offset"), stride, kernel.shape[-1] // 2)

    x, outputs = F.max_pool2d(convolve("conv1", x, 2), 3, 2, 1).relu_(), []
    for stage in range(1, count + 1):
        for block in (0, 1):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            branch = convolve(f"{name}.conv2", convolve(f"{name}.conv1", x, stride).relu_())
            x = branch.add_(convolve(f"{name}.downsample.0", x, 2) if stride > 1 else x).relu_()
        outputs.append(x)
    return outputs


def fold_scales(w):
    """Multiplies ResNet's frozen batch-norm scales into its kernels."""
    names = [name.removesuffix(".scale") for name in w if name.endswith(".scale")]
    return w | {f"{n}/kernel": w[f"{n}/kernel"] * w[f"{n}.scale"].view(-1, 1, 1, 1) for n in names}


def embed(w, images):
    if "fc/kernel" not in w:
        return apply_vgg3(w, normalize_images(images, w["head/kernel"].dtype)).float().sigmoid()
    x = apply_resnet_stages(w, normalize_images(images, w["fc/kernel"].dtype))[-1]
    return (x.mean((2, 3)) @ w["fc/kernel"] + w.get("fc.offset", 0)).float().sigmoid()


def embed_for_scoring(w, images):
    return embed({name[8:]: x for name, x in w.items() if name.startswith("scoring/")}, images)


def compute_distance(a, b):
    return (a - b).norm(dim=-1) / a.shape[-1] ** 0.5


def compute_loss(w, images):
    f = embed(fold_scales({name: x for name, x in w.items() if "scoring/" not in name}), images)
    total = compute_distance(f[:-1], f[1:]) + w["alpha"] * compute_distance(f[:-1], w["anchor"])
    return (total**2 / 2).sum()


class FewSOME(TunedPeer):
    def __init__(self, spec, compile=False):
        super().__init__(spec, compile)
        self.batch_size = (64 if self.method["backbone"] == "vgg3" else 16) * (32 if IS_CUDA else 1)
        variables = {
            path.split("/", 1)[1].removeprefix("backbone/"): (
                convert_convolution(array) if array.ndim == 4 else to_tensor(array)
            )
            for path, array in flatten_tree(spec["variables"]).items()
        }
        self.params = {name: x for name, x in variables.items() if name.endswith("/kernel")}
        self.network_names = variables.keys() - {"anchor", "references", "valid"}
        self.update_state(variables | {"alpha": to_tensor(self.method["alpha"])})
        self.initial_scoring_weights = self.get_scoring_weights()
        self.update_state(self.initial_scoring_weights)

    def fit(self, references):
        x = upload(references)
        self.update_state(self.initial_scoring_weights)
        self.update_state({"anchor": self.map_batches(embed_for_scoring, x[:1])[0]})
        self.train(compute_loss, self.params, x, extra_count=1)
        self.update_state(self.get_scoring_weights())
        self.update_state({"references": self.map_batches(embed_for_scoring, x)})
        return self.synchronize()

    @torch.no_grad()
    def get_scoring_weights(self):
        """Folded and cast once, for all batches."""
        weights = fold_scales({name: self.state[name] for name in self.network_names})
        return {f"scoring/{name}": x.to(self.dtype, copy=True) for name, x in weights.items()}

    @staticmethod
    def score(w, images):
        f = (
            embed_for_scoring(w, images) - w["anchor"]
        )  # Centred, so that `cdist` may use a product.
        nearest = torch.cdist(f, w["references"] - w["anchor"]).amin(1)
        return (nearest + w["alpha"] * f.norm(dim=1)) / f.shape[1] ** 0.5
