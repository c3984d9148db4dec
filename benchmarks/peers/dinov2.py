"""DINOv2-S in PyTorch, with one product for query, key and value, and fused attention."""

import torch
import torch.nn.functional as F

from benchmarks.peers.tuned import IS_CUDA, flatten_tree, normalize_images, to_tensor

WIDTH, HEADS, PATCH = 384, 6, 14


def convert_weights(backbones, size, dtype):
    """From fsjax's variables, for square images of this size."""
    w = {
        path.split("/", 2)[2]: to_tensor(x.T if path.endswith("kernel") else x).contiguous()
        for path, x in flatten_tree(backbones).items()
        if "/dinov2/" in path
    }
    blocks = [
        {name.split("/", 1)[1]: w.pop(name) for name in list(w) if name.startswith(f"{index}/")}
        for index in range(12)
    ]
    for block in (blocks := list(filter(None, blocks))):
        for suffix in ("/kernel", ".bias"):
            names = (f"attention.attention.{name}{suffix}" for name in ("query", "key", "value"))
            block[f"qkv{suffix}"] = torch.cat([block.pop(name) for name in names])
    grid = F.interpolate(w["positions"].permute(2, 0, 1)[None], size // PATCH, mode="bicubic")
    w["positions"] = grid.flatten(2).mT.contiguous()
    w, *blocks = ({name: x.to(dtype) for name, x in part.items()} for part in (w, *blocks))
    return w | {"blocks": blocks, "size": size}


def apply_linear(w, name, x):
    kernel, bias = w[f"{name}/kernel"], w[f"{name}.bias"]
    if IS_CUDA:
        return F.linear(x, kernel, bias)
    # As a convolution, which goes to oneDNN: MKL is slow on AMD.
    return F.conv2d(x[:, :, None].permute(0, 3, 1, 2), kernel[..., None, None], bias)[..., 0].mT


def apply_norm(w, name, x):
    return F.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)


def apply_block(w, x):
    qkv = apply_linear(w, "qkv", apply_norm(w, "norm1", x)).unflatten(2, (3, HEADS, -1))
    attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)
    attended = apply_linear(w, "attention.output.dense", attended.flatten(2))
    x = x.addcmul(attended, w["layer_scale1.lambda1"])
    hidden = F.gelu(apply_linear(w, "mlp.fc1", apply_norm(w, "norm2", x)))
    return x.addcmul(apply_linear(w, "mlp.fc2", hidden), w["layer_scale2.lambda1"])


def encode(w, images, summed_blocks=()):
    """Returns the tokens after the last block, and the normalised patches after these blocks."""
    x = normalize_images(images, torch.float32)
    if x.shape[-1] != w["size"]:
        x = F.interpolate(x, w["size"], mode="bicubic", antialias=True)
    x = x.to(w["positions"].dtype).unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH)
    x = apply_linear(w, "projection", x.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2))
    x, patches = torch.cat([w["class_token"].expand(len(x), 1, -1), x + w["positions"]], 1), 0
    for index, block in enumerate(w["blocks"]):
        x = apply_block(block, x)
        if index in summed_blocks:
            patches = patches + F.layer_norm(x[:, 1:], (WIDTH,), eps=1e-6)
    return x, F.normalize(patches, dim=2) if summed_blocks else None


def find_best_products(patches, bank, image_count=0):
    """Returns each patch's highest product with the bank, as `(images, patches)`.

    With an `image_count`, the bank holds these same images in order, and each leaves itself out.
    """
    if IS_CUDA:
        products = patches @ bank.T
        if image_count:
            products = products.unflatten(2, (image_count, -1)).amax(3)
            products.diagonal(0, 0, 2).fill_(-torch.inf)
        return products.amax(2).float()
    results = []
    for index, image in enumerate(patches):
        parts = list(bank.chunk(image_count) if image_count else bank.split(1024))
        parts = parts[:index] + parts[index + 1 :] if image_count else parts
        # As a convolution, which goes to oneDNN, and in blocks that stay in cache.
        pixels = image.T[None, :, :, None].contiguous(memory_format=torch.channels_last)
        best = [F.conv2d(pixels, part[..., None, None]).amax(1) for part in parts]
        results.append(torch.stack(best).amax(0).flatten())
    return torch.stack(results).float()
