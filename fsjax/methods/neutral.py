"""NeuTraL AD: learned transformations that stay like their original and unlike each other.

Qiu, Pfrommer, Kloft, Mandt and Rudolph, "Neural Transformation Learning for Deep Anomaly
Detection Beyond Images", ICML 2021.
"""

import math
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from fsjax.errors import InputError
from fsjax.hyperparameters import static, traced
from fsjax.kernels.layout import FeatureMap
from fsjax.kernels.module_mapping import map_copies
from fsjax.kernels.normalization import BatchMean, l2_normalize
from fsjax.kernels.preparation import prepare_variables
from fsjax.kernels.products import apply_linear
from fsjax.methods.base import Batch, Method, Report, Variables
from fsjax.networks import scaling, series_features
from fsjax.networks import transformations as nets

FORMS = {
    "feed_forward": lambda mask, x: mask,
    "residual": lambda mask, x: mask + x,
    "multiplicative": lambda mask, x: nn.sigmoid(mask) * x,
}
# The number of axes that an example has, for each network. "described" is not in the paper: it is
# the table's network, on a fixed description of a series.
RANKS = {"table": 1, "features": 1, "series": 2, "described": 2, "image": 3}
# The share of training examples whose largest standardised value counts as within range.
RANGE_QUANTILE = 0.99
# Before outlier exposure begins, since an untrained network cannot tell which examples fit worst.
EXPOSURE_WARMUP_EPOCHS = 2


def compute_cosines(
    latents: Float[Array, "views batch latent"],
) -> Float[Array, "views-1 views batch"]:
    """Returns the cosine of each transformed view with every view. View 0 is the example."""
    directions = l2_normalize(latents)
    return jnp.einsum("kbd,lbd->klb", directions[1:], directions)


def compute_contrastive_loss(
    cosines: Float[Array, "k views batch"],
    temperature: Float[Array, ""] | float,
    anomalous: bool = False,
) -> Float[Array, " batch"]:
    """`-sum_k log(h(x_k, x) / (h(x_k, x) + sum_{l != k} h(x_k, x_l)))`, over `K log K`.

    With `h = exp(cos / temperature)` kept in logarithms, it is finite at any temperature. The loss
    of an `anomalous` example has one minus that fraction.
    """
    k = len(cosines)
    logits = cosines / temperature
    itself = jnp.eye(k, k + 1, 1, dtype=bool)[..., None]
    logits = jnp.where(itself, -jnp.inf, logits)
    losses = nn.logsumexp(logits, 1) - (
        nn.logsumexp(logits[:, 1:], 1) if anomalous else logits[:, 0]
    )
    return losses.sum(0) / (k * math.log(k))


class Views(nn.Module):
    """Embeds an example and its K transformations with one encoder."""

    mask: nn.Module
    encoder: nn.Module
    transformations: int
    form: str
    fold: bool = False

    def transform(self, x: FeatureMap, batch_mean: BatchMean | None, **folded: Array) -> FeatureMap:
        """`x` and its K views, from one `vmap` over the masks' stacked variables."""
        base = apply_linear(x, folded["next_kernel"]) if folded else x

        def view(mask: nn.Module) -> FeatureMap:
            view = FORMS[self.form](mask(x, batch_mean, **folded), base)
            return jnp.tanh(view) if x.ndim == 4 and self.form == "feed_forward" else view

        views = map_copies(self.mask, view, self.transformations, x)
        return jnp.concatenate([base[None], views])

    def __call__(
        self, x: FeatureMap, batch_mean: BatchMean | None
    ) -> Float[Array, "views batch latent"]:
        encoder: Any = self.encoder
        if self.fold and not self.is_initializing():
            # (x + h W) E = x E + h (W E): the encoder's first layer folds into the masks' last,
            # and the views of a wide table never have to be formed.
            first = self.encoder.variables["params"]["Linear_0"]["kernel"]
            views, encoder = (
                self.transform(x, batch_mean, next_kernel=first),
                partial(encoder, skip_first=True),
            )
        else:
            views = self.transform(x, batch_mean)
        count, batch = views.shape[:2]
        over_views = batch_mean and (
            lambda values: batch_mean(values.reshape(count, batch, -1).mean(0))
        )
        latents = encoder(jax.lax.collapse(views, 0, 2), over_views)
        return latents.reshape(count, batch, -1).astype(jnp.float32)


class NeuTraLADMethod(Method):
    SCHEDULE: ClassVar = {"weight_decay": 1e-5}
    SHARES_BATCHES: ClassVar = True

    network: str = static("table", choices=tuple(RANKS))
    form: str = static("residual", choices=tuple(FORMS))
    transformations: int = static(11, least=2)  # The paper's K.
    mask_width: int = static(100, least=1)  # For tables.
    encoder_width: int = static(64, least=1)  # For tables.
    encoder_depth: int = static(5, least=2)  # For tables and series.
    batch_norm: bool = static(False)  # In the encoder for tables.
    latent: int = static(32, least=1)
    # Standardise no columns, those that are not 0/1 indicators, or all. Or "unit" gives each row
    # unit length: that of pretrained features says little, and would sway the masks.
    scaling: str = static("none", choices=("none", "numbers", "all", "unit"))
    # As published, x and 100 x score alike. This adds a constant column to tables, so that size
    # shows as direction, and adds to the score how far a value lies beyond the normal range.
    magnitude: bool = static(False)
    # Latent outlier exposure (Qiu et al., 2022): in each batch, the `anomaly_share` that fit worst
    # are trained as anomalies ("hard"), or as half anomalous ("soft").
    exposure: str = static("none", choices=("none", "hard", "soft"))
    anomaly_share: float = traced(0.1)
    temperature: float = traced(0.1, least=1e-6)

    def build_network(self, columns: int) -> Views:
        mask: nn.Module
        encoder: nn.Module
        if self.network == "series":
            mask, encoder = nets.SeriesMask(), nets.SeriesEncoder(self.encoder_depth, self.latent)
        elif self.network == "image":
            mask, encoder = nets.ImageMask(), nets.ImageEncoder(self.latent)
        elif self.network == "features":
            mask = nets.Perceptron((columns,) * 3, normalised=True)
            encoder = nets.Perceptron((max(1, columns // 2), self.latent))
        else:
            mask = nets.Perceptron((self.mask_width, columns))
            hidden = (self.encoder_width,) * (self.encoder_depth - 1)
            encoder = nets.Perceptron((*hidden, self.latent), self.batch_norm)
        wide = self.network in ("table", "described") and columns > self.encoder_width // 4
        return Views(
            mask, encoder, self.transformations, self.form, wide and self.form != "multiplicative"
        )

    def check(self, example_shape: tuple[int, ...], count: int) -> None:
        too_short = self.network == "described" and example_shape[0] < 2
        if len(example_shape) != RANKS[self.network] or too_short:
            raise InputError(
                f"NeuTraL AD's {self.network} network cannot take examples of shape {example_shape}"
            )

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        memory = {}
        if self.scaling in ("numbers", "all"):
            x = training_set.examples.astype(jnp.float32)
            memory = scaling.fit_scaling(x, training_set.mask)
            if self.scaling == "numbers":
                memory = scaling.skip_indicator_columns(memory, x)
        variables: Variables = {"memory": memory} if memory else {}
        if self.network == "described":
            x = self._standardize(variables, training_set.examples)
            weights = series_features.compute_block_weights(x, training_set.mean)
            center = training_set.mean(series_features.compute_descriptor(x, weights))
            variables["description"] = {"balance": weights, "centre": center}
        x = self._prepare_input(variables, training_set.take(1))
        initial = dict(self.build_network(x.shape[-1]).init(key, x, None))
        return variables | initial | {"params": nets.draw_kernels(initial["params"], key)}

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        x = self._prepare_input(variables, batch.examples)
        views = self.build_network(x.shape[-1])
        latents, statistics = views.apply(variables, x, batch.mean, mutable=["batch_stats"])
        similar = compute_cosines(latents)
        # Collapsed views are all equally alike, be they equal or all zero.
        spread = batch.mean(jnp.ptp(similar, (0, 1)))
        losses = compute_contrastive_loss(similar, self.temperature)
        if self.exposure != "none":
            gain = losses - compute_contrastive_loss(similar, self.temperature, anomalous=True)
            size = jnp.minimum(batch.size, batch.count - batch.start)
            size = jax.lax.pmax(size, batch.shared) if batch.shared else size
            assumed = jnp.round(self.anomaly_share * size.astype(jnp.float32)).astype(jnp.int32)
            exposed = (batch.compute_ranks(jax.lax.stop_gradient(gain)) < assumed) & (
                epoch >= EXPOSURE_WARMUP_EPOCHS
            )
            losses -= jnp.where(exposed, gain if self.exposure == "hard" else gain / 2, 0)
        return batch.mean(losses), Report(spread, dict(statistics))

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        if not self.magnitude:
            return variables
        sizes = jnp.where(
            training_set.mask, self._compute_magnitude(variables, training_set.examples), jnp.nan
        )
        radius = jnp.maximum(jnp.nanquantile(sizes, RANGE_QUANTILE), 1.0)
        return variables | {"range": {"reach": radius}}

    def prepare(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Variables:
        inputs = self._prepare_input(model, x)
        return prepare_variables(self.build_network(inputs.shape[-1]), model, inputs, None)

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        """The loss itself, which has no randomness and no other examples in it."""
        inputs = self._prepare_input(model, x)
        latents = jnp.asarray(self.build_network(inputs.shape[-1]).apply(model, inputs, None))
        scores = compute_contrastive_loss(compute_cosines(latents), self.temperature)
        if self.magnitude:
            scores += nn.relu(self._compute_magnitude(model, x) / model["range"]["reach"] - 1)
        return scores

    def _standardize(self, variables: Variables, x: Shaped[Array, "batch *example"]) -> FeatureMap:
        x = x.astype(jnp.float32)
        if self.scaling == "unit":
            return l2_normalize(x)
        if self.scaling != "none":
            return scaling.standardize(x, variables["memory"])
        return x / 127.5 - 1 if self.network == "image" else x

    def _compute_magnitude(
        self, variables: Variables, x: Shaped[Array, "n *example"]
    ) -> Float[Array, " n"]:
        sizes = jnp.abs(self._standardize(variables, x)).reshape(len(x), -1)
        # The gradient of `max` is infinite if XLA recomputes its operand and rounds otherwise.
        return jnp.take_along_axis(sizes, sizes.argmax(1)[:, None], 1)[:, 0]

    def _prepare_input(
        self, variables: Variables, x: Shaped[Array, "batch *example"]
    ) -> FeatureMap:
        x = self._standardize(variables, x)
        if known := variables.get("description"):  # To a mean variance of one, as in a table.
            x = series_features.compute_descriptor(x, known["balance"]) - known["centre"][None]
            x *= math.sqrt(x.shape[1] / len(known["balance"]))
        if self.magnitude and x.ndim == 2:
            x = jnp.pad(x, [(0, 0), (0, 1)], constant_values=2 * math.sqrt(x.shape[1]))
        return x.astype(self.dtype)


METHOD = NeuTraLADMethod
