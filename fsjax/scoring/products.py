"""Puts the scores of several products, and of photos in varying pose and light, on one scale."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from fsjax.hyperparameters import static
from fsjax.neighbors.references import ReferenceMask
from fsjax.scoring.base import Features, HeldOut, PostProcessor, ScoreOutputs, State
from fsjax.scoring.maps import compute_chromas

# This fraction of the rise in score that goes with a map's level is discounted, up to the level of
# the highest quarter of the training photos.
LEVEL_DISCOUNT = 0.5
# A product's spread of scores is shrunk towards that of all, as if by this many more photos.
PRIOR_PHOTO_COUNT = 10
# With fewer photos, a product has no level discount and no fixed pose.
MIN_PHOTO_COUNT = 5


class ProductCalibration(PostProcessor):
    """Gives all products the same median and spread of log scores, whatever the map's level.

    A change of pose or light raises the whole map, so the score is first discounted by that level.
    It adds the diagnostic "product".

    Attributes:
        level_fraction: A map's level is the value that this fraction of its cells exceeds.
        product_color_weight: The weight of the colours in recognising a product. The image's
            descriptor hardly sees colour.
        color_offset: The `offset` of `compute_chromas`.
    """

    level_fraction: float = static(0.2, minimum=1e-6, maximum=1)
    product_color_weight: float = static(8.0)
    color_offset: float = static(0.1)

    def fit(self, state: State, held_out: HeldOut, features: Features) -> tuple[State, HeldOut]:
        if not (masks := list_product_masks(held_out)):
            return state, held_out
        scores = np.where(held_out.outlier_mask, np.nan, held_out.outputs.scores)
        maps = held_out.outputs.attributions
        levels = np.sort(maps.reshape(len(maps), -1))[:, -self._count_level_cells(maps)]
        descriptors = self._compute_product_descriptors(features)
        views = descriptors.reshape(len(scores), -1, descriptors.shape[1])
        entries = [
            {"center": views[mask].mean((0, 1))} | _fit_discount(scores[mask], levels[mask])
            for mask in masks
        ]
        products = jax.tree.map(lambda *values: np.stack(values), *entries)
        log_scores = np.log(scores * _compute_discounts(products, held_out.products, levels))
        products |= _fit_product_scales([log_scores[mask] for mask in masks])
        indices = _identify_products(products, views[:, 0])
        factors = np.nan_to_num(_compute_factors(products, indices, scores, levels), nan=1)
        outputs = scale_outputs(held_out.outputs, factors)
        return state | {"products": products}, held_out._replace(outputs=outputs)

    def apply(
        self, state: State, outputs: ScoreOutputs, features: Features, reference_mask: ReferenceMask
    ) -> ScoreOutputs:
        if "products" not in state:
            return outputs
        products, maps = jax.tree.map(jnp.asarray, state["products"]), outputs.attributions
        levels = jax.lax.top_k(maps.reshape(len(maps), -1), self._count_level_cells(maps))[0].min(1)
        indices = _identify_products(products, self._compute_product_descriptors(features))
        outputs = scale_outputs(
            outputs, _compute_factors(products, indices, outputs.scores, levels)
        )
        return outputs.replace(diagnostics=outputs.diagnostics | {"product": indices})

    def _count_level_cells(self, maps: Float[Any, "n rows columns"]) -> int:
        return math.ceil(self.level_fraction * maps.shape[1] * maps.shape[2])

    def _compute_product_descriptors(self, features: Features) -> Float[Any, "n dim"]:
        chromas = compute_chromas(features.pixel_statistics, self.color_offset)
        chromas = self.product_color_weight * chromas.reshape(len(chromas), -1, 3)
        parts = [features.vectors[:, 0].astype(np.float32), chromas.mean(1), chromas.std(1)]
        return chromas.__array_namespace__().concatenate(parts, 1)


def list_product_masks(held_out: HeldOut) -> list[Bool[np.ndarray, " n"]]:
    """Returns each product's inliers that have a score, or no masks if a product has none."""
    masks = held_out.products == np.unique(held_out.products)[:, None]
    masks &= np.isfinite(held_out.outputs.scores) & np.logical_not(held_out.outlier_mask)
    return list(masks) if masks.any(1).all() else []


def scale_outputs(outputs: ScoreOutputs, factors: Float[Any, " n"]) -> ScoreOutputs:
    """Multiplies each photo's score and map by its factor."""
    maps = factors[:, None, None] * outputs.attributions
    return outputs.replace(scores=factors * outputs.scores, attributions=maps)


def _identify_products(products: State, descriptors: Float[Any, "n dim"]) -> Int[Any, " n"]:
    return ((descriptors[:, None] - products["center"][None]) ** 2).sum(2).argmin(1)


def _fit_discount(scores: Float[np.ndarray, " n"], levels: Float[np.ndarray, " n"]) -> State:
    """Returns the discounted range of log levels, and the slope of the log score over it."""
    scores, levels = np.log(scores), np.log(levels)
    is_high = levels > np.quantile(levels, 0.75)
    if len(scores) < MIN_PHOTO_COUNT or not is_high.any():
        return {"level_range": np.zeros(2, np.float32), "level_slope": np.float32(0)}
    low, high = np.median(levels[~is_high]), levels[is_high].mean()
    slope = (np.median(scores[is_high]) - np.median(scores[~is_high])) / max(high - low, 0.02)
    return {
        "level_range": np.array([low, high], np.float32),
        "level_slope": np.float32(LEVEL_DISCOUNT * np.clip(slope, 0, 3)),
    }


def _fit_product_scales(log_scores: list[np.ndarray]) -> State:
    medians, counts = np.array([(np.median(x), len(x)) for x in log_scores]).T
    squares = np.array([np.square(x - np.median(x)).sum() for x in log_scores]) + 1e-8
    pooled = squares.sum() / counts.sum()
    exponents = np.sqrt(
        pooled * (counts + PRIOR_PHOTO_COUNT) / (squares + PRIOR_PHOTO_COUNT * pooled)
    )
    scales = np.exp(medians.mean() - exponents * medians)
    return {"exponent": exponents.astype(np.float32), "scale": scales.astype(np.float32)}


def _compute_discounts(
    products: State, indices: Int[Any, " n"], levels: Float[Any, " n"]
) -> Float[Any, " n"]:
    xp, (low, high) = levels.__array_namespace__(), products["level_range"][indices].T
    return xp.exp(products["level_slope"][indices] * (low - xp.log(levels).clip(low, high)))


def _compute_factors(
    products: State, indices: Int[Any, " n"], scores: Float[Any, " n"], levels: Float[Any, " n"]
) -> Float[Any, " n"]:
    """Returns each calibrated score over the raw one, for NumPy or JAX arrays."""
    discounted = scores * _compute_discounts(products, indices, levels)
    return products["scale"][indices] * discounted ** products["exponent"][indices] / scores
