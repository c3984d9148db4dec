"""Measures how alike the normal photos are, and whether their part lies at any angle."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fsjax.io import images
from fsjax.modalities.image.modality import ImageModality
from fsjax.pipeline.extractor import Extractor
from fsjax.pipeline.model import extract_all_features

SAMPLE_IMAGE_COUNT, SAMPLE_IMAGE_SIZE = 10, 112
# Photos of one part have descriptors with at least this cosine to the nearest fifth of the rest.
MIN_SAME_PART_SIMILARITY = 0.68
# Parts lie at any angle if on average the others are no more than this much farther when rotated.
MAX_ROTATED_DISTANCE_RATIO = 1.05
# Nothing is turned in a frame that is more oblong.
MAX_ROTATION_ASPECT = 1.8
# Photos that are less similar than this, such as pictures of animals, get no rotated copies.
MIN_ROTATED_SIMILARITY = 0.55
# Similarities of the normal photos, and `WholeImage.whole_margin` at each. Pictures of a kind of
# animal are near the first, and photos of one part are above the last.
WHOLE_MARGINS = (0.45, 0.55, 0.7), (-0.5, 1.0, 3.0)


class TaskEvidence(NamedTuple):
    """The measurements of the normal photos, and what follows from them for the recipe."""

    cosine_similarity: float = 1.0
    rotated_distance_ratio: float = np.inf

    @property
    def turns(self) -> bool:
        return self.rotated_distance_ratio <= MAX_ROTATED_DISTANCE_RATIO

    @property
    def shows_one_part(self) -> bool:
        return self.cosine_similarity >= MIN_SAME_PART_SIMILARITY

    @property
    def is_too_varied_to_rotate(self) -> bool:
        return self.cosine_similarity < MIN_ROTATED_SIMILARITY

    @property
    def whole_margin(self) -> float:
        return float(np.interp(self.cosine_similarity, *WHOLE_MARGINS))


def infer_task(modality: ImageModality, weights: str, dtype: str) -> TaskEvidence:
    """Compares the central squares of some distinct thumbnails."""
    assert modality.original is not None
    distinct = list({one.tobytes(): one for one in modality.thumbnails}.values())
    if (
        len(
            thumbnails := distinct[:: len(distinct) // SAMPLE_IMAGE_COUNT or 1][:SAMPLE_IMAGE_COUNT]
        )
        < 2
    ):
        return TaskEvidence()
    aspect_ratio = max(modality.original) / min(modality.original)
    shares = np.maximum(
        min(modality.original) / np.array(modality.original), 1 / MAX_ROTATION_ASPECT
    )
    top, left = (len(thumbnails[0]) * (1 - shares) / 2).astype(int)
    squares = [
        images.resize(
            x[top : len(x) - top, left : len(x) - left], SAMPLE_IMAGE_SIZE, SAMPLE_IMAGE_SIZE
        )
        for x in thumbnails
    ]
    features = Extractor("dinov2", SAMPLE_IMAGE_SIZE, patches=True, weights=weights, dtype=dtype)
    views = np.stack([np.rot90(square, turns) for square in squares for turns in (0, 1, 3)])
    tokens = extract_all_features(features, features.load(), [views])
    tokens = tokens.astype(np.float32).reshape(len(squares), 3, *tokens.shape[1:])
    similarity = float(
        np.median(np.quantile(_compute_pairwise_cosines(tokens[:, :, :1])[..., 0], 0.8, axis=1))
    )
    upright, quarter, three_quarters = np.sqrt(
        2.001 - 2 * _compute_pairwise_cosines(tokens[:, :, 1:])
    ).mean((0, 1))
    ratio = float((quarter + three_quarters) / 2 / upright)
    return TaskEvidence(similarity, ratio if aspect_ratio <= MAX_ROTATION_ASPECT else np.inf)


def _compute_pairwise_cosines(
    tokens: Float[np.ndarray, "n views cells dim"],
) -> Float[np.ndarray, "n n-1 views"]:
    """Returns the mean cosine by cell of each upright photo with each view of the others."""
    count, flat = len(tokens), tokens.reshape(*tokens.shape[:2], -1)
    cosines = np.einsum("id,jrd->ijr", flat[:, 0], flat) / tokens.shape[2]
    return cosines[~np.eye(count, dtype=bool)].reshape(count, count - 1, -1).clip(max=1)
