"""Raises a row's score to that of the relation between columns that it breaks most."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from fsjax.neighbors.references import ReferenceMask
from fsjax.scoring.base import Features, HeldOut, PostProcessor, ScoreOutputs, State

# These two levels count as these quantiles of the normal rows' distances, whose ratio is limited to
# this range. They are deviations of about 2 and 3, chosen so that ADBench loses nothing.
LEVELS, LEVEL_QUANTILES, STEP_RANGE = (2.0, 2.5), (0.85, 0.99), (1.5, 10.0)
# With many relations, levels are lowered until this fraction of rows has none above 1.
UNBROKEN_FRACTION = 0.94


class BrokenRelations(PostProcessor):
    """Scores `Features.relation_levels` on the scale of the held-out distances."""

    FITS_AFTER_SCREENING: ClassVar = False

    def build(self, state: State, features: Features) -> State:
        return state | {"relation_scale": jnp.array([0.0, 0.0, 1.0])}  # This scale scores 0.

    def fit(self, state: State, held_out: HeldOut, features: Features) -> tuple[State, HeldOut]:
        scores = held_out.outputs.scores
        if features.relation_levels is None or not np.isfinite(scores).any():
            return state, held_out
        levels = features.relation_levels.max(1)
        low, high = np.nanquantile(scores, LEVEL_QUANTILES) + 1e-6
        log_step = np.log(np.clip(high / low, *STEP_RANGE)) / (LEVELS[1] - LEVELS[0])
        first_level = LEVELS[0] + max(np.quantile(levels, UNBROKEN_FRACTION) - 1, 0)
        scale = np.array([low, log_step, first_level], np.float32)
        outputs = held_out.outputs.replace(scores=np.maximum(scores, _score_levels(levels, scale)))
        return state | {"relation_scale": scale}, held_out._replace(outputs=outputs)

    def apply(
        self, state: State, outputs: ScoreOutputs, features: Features, reference_mask: ReferenceMask
    ) -> ScoreOutputs:
        """What the relations add to the squared score is divided among those that add any."""
        if features.relation_levels is None:
            return outputs
        relation_scores = _score_levels(features.relation_levels, state["relation_scale"])
        excesses = jnp.maximum(relation_scores**2 - outputs.scores[:, None] ** 2, 0)
        factors = excesses.max(1) / jnp.maximum(excesses.sum(1), 1e-30)
        return outputs.replace(
            scores=jnp.maximum(outputs.scores, relation_scores.max(1)),
            attributions=jnp.hstack([outputs.attributions, excesses * factors[:, None]]),
        )


def _score_levels(levels: Float[Any, " *shape"], scale: Float[Any, " 3"]) -> Float[Any, " *shape"]:
    """Returns about `low * step ** (level - first)`, fading to 0 over the level before `first`."""
    xp, excess = levels.__array_namespace__(), levels - scale[2]
    # The rise slows down, which keeps the scores of exact relations in a readable range.
    return scale[0] * xp.exp(scale[1] * xp.tanh(excess / 2) * 2) * xp.clip(1 + excess, 0, 1) ** 2
