"""`Detector`'s recipe for defects, and AnomalyDINO, in PyTorch, on square frames of one tile."""

import math

import torch
import torch.nn.functional as F

from benchmarks.peers import dinov2
from benchmarks.peers.fewsome import apply_resnet_stages, fold_scales
from benchmarks.peers.tuned import (
    IS_CUDA,
    TunedPeer,
    convert_convolution,
    flatten_tree,
    normalize_images,
    to_tensor,
)

# A constant 1 follows each patch, and then zeros up to a width that suits tensor cores.
PADDED_WIDTHS = {"coarse": 416, "fine": 392}


def build_terms(bank, radii, median_radius, width):
    """Returns rows whose product with `[patch, 1]` is minus the squared relative distance."""
    weights = 2 / (radii + median_radius)[:, None]
    terms = torch.cat([bank * weights, -weights * bank.square().sum(1, keepdim=True)], 1)
    return F.pad(terms, (0, width - terms.shape[1]))


def extract_grids(w, images):
    x = normalize_images(images, w["position_encodings"].dtype)
    _, second, third = apply_resnet_stages(w["resnet18"], x, 3)
    fine = F.avg_pool2d(torch.cat([F.avg_pool2d(second, 2), third], 1), 3, 1, 1)
    coarse = dinov2.encode(w["dinov2"], images, (5, 7))[1]
    coarse = torch.cat([coarse, w["position_encodings"].expand(len(images), -1, -1)], 2)
    colors = F.avg_pool2d(images.permute(0, 3, 1, 2) / 255, 16).flatten(2).mT
    grids = {"coarse": coarse, "fine": F.normalize(fine.flatten(2).mT, dim=2)}
    return grids, F.normalize(colors + 0.1, dim=2)


def score_grids(w, grids, chromas, terms, image_count=0):
    maps = {}
    for name, width in PADDED_WIDTHS.items():
        queries = F.pad(grids[name], (0, width - grids[name].shape[2]), value=1)
        squared = -dinov2.find_best_products(queries, terms[name], image_count)
        maps[name] = squared.clamp(1e-4).sqrt().unflatten(1, (round(squared.shape[1] ** 0.5), -1))
    coarse = F.interpolate(maps["coarse"][:, None], maps["fine"].shape[1:], mode="bilinear")[:, 0]
    combined = (coarse ** w["coarse_weight"] * maps["fine"] ** (1 - w["coarse_weight"])).flatten(1)
    squared_angles = (2 - 2 * (chromas @ w["colors"]).amax(2)).relu()
    combined = (
        combined * (1 + squared_angles**2 / w["color_scale"] ** 4) ** 0.25 * w["border_weights"]
    )
    highest = combined.topk(math.ceil(0.2 * combined.shape[1])).values
    low, high = w["level_range"]
    discounts = (w["level_slope"] * (low - highest[:, -1].log().clamp(low, high))).exp()
    return discounts * (highest[:, :2].mean(1) + highest[:, :6].mean(1)) / 2


def score_held_out(w, images):
    """Measures the radii, and scores each image against the others."""
    (grids, chromas), terms = extract_grids(w, images), {}
    for name, x in grids.items():
        cosines = dinov2.find_best_products(x, bank := x.flatten(0, 1), len(x)).flatten()
        radii = (2 * bank[0].float().square().sum() - 2 * cosines).relu().sqrt()
        median = radii.sort().values[len(radii) // 2]
        terms[name] = build_terms(bank.float(), radii, median, PADDED_WIDTHS[name]).to(x.dtype)
    return score_grids(w, grids, chromas, terms, len(images))


class Defects(TunedPeer):
    """It scores with fsjax's banks, so that the scores can be compared. `fit` builds its own.

    It leaves out the checks of the frame's light, sharpness and pose.
    """

    def __init__(self, spec, compile=False):
        super().__init__(spec, compile)
        self.batch_size, memory = 64 if IS_CUDA else 2, spec["variables"]["memory"]
        resnet = {
            path.split("/", 2)[2]: convert_convolution(x) if x.ndim == 4 else to_tensor(x)
            for path, x in flatten_tree(spec["backbones"]).items()
            if "/resnet18/" in path
        }
        positions = to_tensor(
            spec["position_encodings"] * (self.method["place_weight"] * memory["alignment"]) ** 0.5
        )
        self.state = self.method | {
            "dinov2": dinov2.convert_weights(
                spec["backbones"], spec["features"]["size"], self.dtype
            ),
            "resnet18": {name: x.to(self.dtype) for name, x in fold_scales(resnet).items()},
            "position_encodings": positions.to(self.dtype),
            "colors": to_tensor(memory["fine"]["colors"]).transpose(0, 1).flatten(1),
            "border_weights": to_tensor(spec["border_weights"]).flatten(),
            "level_range": memory["products"]["level_range"][0].tolist(),
            "level_slope": memory["products"]["level_slope"].item(),
        }
        for name, width in PADDED_WIDTHS.items():
            bank = memory[name]
            patches, radii = to_tensor(bank["patches"]).mT.flatten(0, 1), to_tensor(bank["radii"])
            if name == "coarse":
                patches = torch.cat([patches, positions[bank["cells"].ravel().tolist()]], 1)
            terms = build_terms(patches, radii.flatten(), bank["usual"].item(), width)
            self.state[name] = terms.to(self.dtype)

    @torch.no_grad()
    def fit(self, images):
        self.held_out = self.replay(self.optimize(score_held_out), torch.tensor(images)).cpu()
        return self

    @staticmethod
    def score(w, images):
        return score_grids(w, *extract_grids(w, images), w)


def extract_patches(w, images):
    tokens = dinov2.encode(w["dinov2"], images)[0][:, 1:]
    return F.normalize(dinov2.apply_norm(w["dinov2"], "layernorm", tokens), dim=2)


class AnomalyDINO(TunedPeer):
    """Damm et al., 2025: all 12 blocks at 448 px, and every normal patch. It does not calibrate."""

    def __init__(self, spec, compile=False):
        super().__init__(spec, compile)
        self.batch_size = 64 if IS_CUDA else 1
        self.state = {"dinov2": dinov2.convert_weights(spec["dinov2"], 448, self.dtype)}

    def fit(self, images):
        self.update_state({"bank": self.map_batches(extract_patches, images).flatten(0, 1)})
        return self.synchronize()

    @staticmethod
    def score(w, images):
        distances = 1 - dinov2.find_best_products(extract_patches(w, images), w["bank"])
        return distances.topk(distances.shape[1] // 100).values.mean(1)
