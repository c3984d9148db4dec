"""Three options for NeuTraL AD that are not in its paper: magnitude, descriptors and exposure."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from fsjax import losses
from fsjax.batches import Batch
from fsjax.errors import InputError
from fsjax.hyperparameters import static, traced
from fsjax.methods.base import Report, Variables
from fsjax.methods.neutral import RANKS, Latents, NeuTraLADMethod, measure_spread
from fsjax.networks import series_features

# The fraction of training examples whose largest standardised value counts as within range.
RANGE_QUANTILE = 0.99
# Exposure starts after these epochs, since an untrained network cannot tell what fits worst.
EXPOSURE_WARM_UP_EPOCHS = 2


class ExtendedNeuTraLAD(NeuTraLADMethod):
    """The method named "neutral". With the defaults of these fields, it is the paper's.

    Attributes:
        network: One of the paper's, or "described", which is the table network on a fixed
            descriptor of each series.
        magnitude: As published, `x` and `100 x` score alike. If True, a table gains a constant
            column, so that size shows as direction, and the score grows by how far a value lies
            beyond the normal range.
        exposure: Latent outlier exposure (Qiu et al., 2022). In each batch, the examples that fit
            worst are trained as anomalies ("hard") or as half anomalous ("soft").
        anomaly_share: The fraction of each batch that `exposure` applies to.
    """

    SHARES_BATCHES: ClassVar = True

    network: str = static("table", choices=(*RANKS, "described"))
    magnitude: bool = static(False)
    exposure: str = static("none", choices=("none", "hard", "soft"))
    anomaly_share: float = traced(0.1)

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        if self.exposure == "none":
            return super().loss(variables, batch, key, epoch)
        latents, batch_statistics = self.embed_views(variables, batch.examples, batch)
        normal_losses = self.compute_losses(latents)
        gains = normal_losses - self._compute_anomaly_losses(latents)
        anomaly_count = jnp.round(self.anomaly_share * batch.sum(jnp.ones(batch.width)))
        ranks = batch.compute_ranks(jax.lax.stop_gradient(gains))
        is_exposed = (ranks < anomaly_count.astype(jnp.int32)) & (epoch >= EXPOSURE_WARM_UP_EPOCHS)
        weight = 1.0 if self.exposure == "hard" else 0.5
        loss = batch.mean(normal_losses - jnp.where(is_exposed, weight * gains, 0))
        return loss, Report(measure_spread(latents, batch), batch_statistics)

    def _compute_anomaly_losses(self, latents: Latents) -> Float[Array, " batch"]:
        """Returns the contrastive loss with one minus each of its fractions."""
        logits, k = (
            losses.compute_contrastive_logits(latents, self.temperature),
            self.transformations,
        )
        terms = jax.nn.logsumexp(logits, 1) - jax.nn.logsumexp(logits[:, 1:], 1)
        return terms.sum(0) / (k * math.log(k))

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        if not self.magnitude:
            return variables
        magnitudes = self._compute_magnitudes(variables, training_set.examples)
        limit = jnp.nanquantile(jnp.where(training_set.mask, magnitudes, jnp.nan), RANGE_QUANTILE)
        return variables | {"range": {"reach": jnp.maximum(limit, 1.0)}}

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        scores = super().score(model, x)
        if self.magnitude:
            scores += jax.nn.relu(self._compute_magnitudes(model, x) / model["range"]["reach"] - 1)
        return scores

    def _compute_magnitudes(
        self, variables: Variables, x: Shaped[Array, "n *example"]
    ) -> Float[Array, " n"]:
        sizes = jnp.abs(super().preprocess(variables, x)).reshape(len(x), -1)
        # The gradient of `max` is infinite if XLA recomputes its operand and rounds otherwise.
        return jnp.take_along_axis(sizes, sizes.argmax(1)[:, None], 1)[:, 0]

    def fit_preprocessing(self, training_set: Batch) -> Variables:
        variables: dict[str, Any] = super().fit_preprocessing(training_set)
        if self.network == "described":
            x = super().preprocess(variables, training_set.examples)
            weights = series_features.compute_block_weights(x, training_set.mean)
            center = training_set.mean(series_features.compute_descriptor(x, weights))
            variables["description"] = {"balance": weights, "centre": center}
        return variables

    def preprocess(
        self, variables: Variables, x: Shaped[Array, "batch *example"]
    ) -> Float[Array, "batch ..."]:
        x = super().preprocess(variables, x)
        if self.network == "described":  # The descriptor gets a mean variance of one.
            weights, center = (
                variables["description"]["balance"],
                variables["description"]["centre"],
            )
            x = series_features.compute_descriptor(x, weights) - center[None]
            x *= math.sqrt(x.shape[1] / len(weights))
        if self.magnitude and x.ndim == 2:
            x = jnp.pad(x, [(0, 0), (0, 1)], constant_values=2 * math.sqrt(x.shape[1]))
        return x

    def check(self, example_shape: tuple[int, ...], count: int) -> None:
        if self.network != "described":
            super().check(example_shape, count)
        elif len(example_shape) != 2 or example_shape[0] < 2:
            raise InputError(
                f"NeuTraL AD's described network cannot take examples of shape {example_shape}"
            )
