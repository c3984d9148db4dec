"""`Detector`'s recipes for tables and small images in PyTorch."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers import dinov2
from benchmarks.peers.tuned import IS_CUDA, TunedPeer, upload

ISOLATION_REFERENCES = 48 * 16


def compute_similarities(queries, references):
    return torch.addmm(-references.square().sum(1), queries, references.T, alpha=2)


def compute_ridge_distance(w, queries, similarities, neighbor_count):
    near = w["references"][similarities.topk(neighbor_count, sorted=False).indices]
    center = near.mean(1, keepdim=True)
    near, z = near - center, queries[:, None] - center
    gram = near @ near.mT
    penalty = w["shrinkage"] * gram.diagonal(0, 1, 2).mean(1) + 1e-12
    system = gram + penalty[:, None, None] * torch.eye(neighbor_count)
    weights = torch.linalg.solve_ex(system, near @ z.mT).result  # It does not synchronise.
    residual = (z - weights.mT @ near).square().sum((1, 2))
    return (residual + penalty * weights.square().sum((1, 2))).sqrt()


def score_rows(w, x, similarities):
    """The ridge distance times the isolation, whose samples are the first references."""
    best = similarities[:, :ISOLATION_REFERENCES].unflatten(1, (-1, 16)).amax(2)
    isolation = (x.square().sum(1, keepdim=True) - best).relu().sqrt().mean(1)
    ridge = compute_ridge_distance(w, x, similarities, w["neighbours"])
    return (ridge.square() + 1e-4).sqrt() * isolation


def score_held_out_rows(w, indices):
    similarities = compute_similarities(x := w["references"][indices], w["references"])
    return score_rows(w, x, similarities.scatter_(1, indices[:, None], -math.inf))


class Tables(TunedPeer):
    """It calibrates by leaving each row out, and does not look for duplicates or outliers."""

    def __init__(self, spec, compile=False):
        super().__init__(spec, compile)
        self.state, self.batch_size = dict(self.method), 16384 if IS_CUDA else 256

    def fit(self, rows):
        x = upload(rows[np.random.default_rng(0).permutation(len(rows))])  # As fsjax orders them.
        deviation, center = torch.std_mean(x, 0, correction=0)
        references = 3 * torch.asinh((x - center) / deviation / 3)
        self.update_state({"center": center, "deviation": deviation, "references": references})
        self.held_out = self.map_batches(score_held_out_rows, torch.arange(len(x))).cpu()
        return self

    @staticmethod
    def score(w, x):
        x = 3 * torch.asinh((x - w["center"]) / w["deviation"] / 3)
        return score_rows(w, x, compute_similarities(x, w["references"]))


def extract_tokens(w, images):
    """The unit-length class token, and then the patches."""
    tokens, patches = dinov2.encode(w["dinov2"], images, (7, 9))
    class_token = dinov2.apply_norm(w["dinov2"], "layernorm", tokens[:, :1])
    return torch.cat([F.normalize(class_token, dim=2), patches], 1)


def score_held_out_images(w, tokens):
    """The scores, and then each patch's best product, from which heat maps get their scale."""
    count, patches = len(tokens), tokens[:, 1:]
    similarities = compute_similarities(w["references"], w["references"]).fill_diagonal_(-math.inf)
    neighbor_count = min(w["neighbours"], count - 1)
    scores = compute_ridge_distance(w, w["references"], similarities, neighbor_count)
    return torch.column_stack(
        [scores, dinov2.find_best_products(patches, patches.flatten(0, 1), count)]
    )


class Images(TunedPeer):
    def __init__(self, spec, compile=False):
        super().__init__(spec, compile)
        weights = dinov2.convert_weights(spec["backbones"], spec["features"]["size"], self.dtype)
        self.state, self.batch_size = self.method | {"dinov2": weights}, 128 if IS_CUDA else 4

    @torch.no_grad()
    def fit(self, images):
        """Calibrates as `Detector` does, by leaving each image out."""
        tokens = self.map_batches(extract_tokens, images)
        self.update_state({"references": tokens[:, 0].float()})
        self.held_out = self.replay(score_held_out_images, tokens).cpu()
        return self

    @staticmethod
    def score(w, images):
        x = extract_tokens(w, images)[:, 0].float()
        neighbor_count = min(w["neighbours"], len(w["references"]))
        similarities = compute_similarities(x, w["references"])
        return w["whole_weight"] * compute_ridge_distance(w, x, similarities, neighbor_count)
