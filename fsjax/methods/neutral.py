"""NeuTraL AD: learned transformations that stay like their original and unlike each other.

Qiu, Pfrommer, Kloft, Mandt and Rudolph, "Neural Transformation Learning for Deep Anomaly
Detection Beyond Images", ICML 2021. The equation is in `fsjax.losses`.
"""

import math
from typing import ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from fsjax import losses
from fsjax.batches import Batch
from fsjax.errors import InputError
from fsjax.hyperparameters import static, traced
from fsjax.kernels import precision
from fsjax.kernels.normalization import l2_normalize
from fsjax.kernels.preparation import prepare_variables
from fsjax.methods.base import Method, Report, Variables
from fsjax.networks import scaling
from fsjax.networks import transformations as nets

# The number of axes that an example has, for each network.
RANKS = {"table": 1, "features": 1, "series": 2, "image": 3}

Latents = Float[Array, "batch views latent"]


class NeuTraLADMethod(Method):
    """NeuTraL AD as published.

    Attributes:
        dtype: The type of the activations. On an accelerator, "auto" is 16 bits for unscaled
            images, and otherwise float32 on tensor cores. "float32" is exact.
        network: The masks and the encoder: "table", "features", "series" or "image".
        form: How a mask makes a view: "feed_forward", "residual" or "multiplicative".
        transformations: The paper's K, the number of masks.
        mask_width: The hidden width of a table's masks.
        encoder_width: The hidden width of a table's encoder.
        encoder_depth: The layers of a table's encoder, or the blocks of a series' encoder.
        batch_norm: If True, a table's encoder has batch normalisation.
        latent: The size of an embedding.
        scaling: "none", "all" to standardise every column, "numbers" to standardise those that
            are not 0/1 indicators, or "unit" to give each row unit length.
        temperature: The paper's tau.
    """

    SCHEDULE: ClassVar = {"weight_decay": 1e-5}
    SHARES_BATCHES: ClassVar = True

    dtype: str = static("auto", choices=precision.DTYPES)
    network: str = static("table", choices=tuple(RANKS))
    form: str = static("residual", choices=tuple(nets.FORMS))
    transformations: int = static(11, minimum=2)
    mask_width: int = static(100, minimum=1)
    encoder_width: int = static(64, minimum=1)
    encoder_depth: int = static(5, minimum=2)
    batch_norm: bool = static(False)
    latent: int = static(32, minimum=1)
    scaling: str = static("none", choices=("none", "numbers", "all", "unit"))
    temperature: float = traced(0.1, minimum=1e-6)

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        variables = self.fit_preprocessing(training_set)
        x = self.preprocess(variables, training_set.take(1))
        initial = dict(self.build_network(x.shape[-1]).init(key, x, None))
        return variables | initial | {"params": nets.draw_kernels(initial["params"], key)}

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        latents, batch_statistics = self.embed_views(variables, batch.examples, batch)
        loss = batch.mean(self.compute_losses(latents))
        return loss, Report(measure_spread(latents, batch), batch_statistics)

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        """Returns the loss itself, which depends on no other example and on no randomness."""
        latents, _ = self.embed_views(model, x)
        return self.compute_losses(latents)

    def compute_losses(self, latents: Latents) -> Float[Array, " batch"]:
        """Returns each example's contrastive loss, over `K log K` as in the authors' program."""
        k = self.transformations
        return losses.deterministic_contrastive_loss(latents, self.temperature) / (k * math.log(k))

    def embed_views(
        self, variables: Variables, x: Shaped[Array, "batch *example"], batch: Batch | None = None
    ) -> tuple[Latents, Variables]:
        """Embeds each example and its K views.

        Args:
            variables: The model.
            x: The examples.
            batch: In training, the batch that `x` is from. Batch normalisation averages over it.

        Returns:
            The embeddings, where view 0 is the example, and any new batch statistics.
        """
        x = self.preprocess(variables, x)
        network = self.build_network(x.shape[-1])

        def apply(variables: Variables, x: Array, batch: Batch | None) -> tuple[Array, Variables]:
            x = x.astype(self._activation_dtype)
            if batch is None:
                return jnp.asarray(network.apply(variables, x, None)), {}
            latents, updates = network.apply(variables, x, batch.mean, mutable=["batch_stats"])
            return latents, dict(updates)

        batch = batch and batch.replace(pool=None)
        latents, updates = precision.apply_network(
            apply, self.dtype, self._activation_dtype, variables, x, batch
        )
        return latents.swapaxes(0, 1), updates

    def build_network(self, column_count: int) -> nets.Views:
        mask: nn.Module
        encoder: nn.Module
        if self.network == "series":
            mask, encoder = nets.SeriesMask(), nets.SeriesEncoder(self.encoder_depth, self.latent)
        elif self.network == "image":
            mask, encoder = nets.ImageMask(), nets.ImageEncoder(self.latent)
        elif self.network == "features":
            mask = nets.Perceptron((column_count,) * 3, normalised=True)
            encoder = nets.Perceptron((max(1, column_count // 2), self.latent))
        else:
            mask = nets.Perceptron((self.mask_width, column_count))
            hidden_widths = (self.encoder_width,) * (self.encoder_depth - 1)
            encoder = nets.Perceptron((*hidden_widths, self.latent), self.batch_norm)
        return nets.Views(mask, encoder, self.transformations, self.form)

    def fit_preprocessing(self, training_set: Batch) -> Variables:
        """Returns the collections that `preprocess` needs."""
        if self.scaling not in ("numbers", "all"):
            return {}
        x = training_set.examples.astype(jnp.float32)
        statistics = scaling.fit_scaling(x, training_set.mask)
        if self.scaling == "numbers":
            statistics = scaling.skip_indicator_columns(statistics, x)
        return {"memory": statistics}

    def preprocess(
        self, variables: Variables, x: Shaped[Array, "batch *example"]
    ) -> Float[Array, "batch ..."]:
        """Applies `scaling`. Pixels that it leaves as they are go to the range from -1 to 1."""
        x = x.astype(jnp.float32)
        if self.scaling == "unit":
            return l2_normalize(x)
        if self.scaling != "none":
            return scaling.standardize(x, variables["memory"])
        return x / 127.5 - 1 if self.network == "image" else x

    @property
    def _activation_dtype(self) -> str:
        """Only pixels were measured to train as accurately in 16 bits. They cannot overflow."""
        is_bounded = (self.network, self.scaling) == ("image", "none")
        return precision.resolve_dtype(self.dtype, ("float16", "bfloat16") if is_bounded else ())

    def check(self, example_shape: tuple[int, ...], count: int) -> None:
        if len(example_shape) != RANKS[self.network]:
            raise InputError(
                f"NeuTraL AD's {self.network} network cannot take examples of shape {example_shape}"
            )

    def prepare(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Variables:
        x = self.preprocess(model, x).astype(self._activation_dtype)
        return prepare_variables(self.build_network(x.shape[-1]), model, x, None)


def measure_spread(latents: Latents, batch: Batch) -> Float[Array, ""]:
    """Returns the mean range of the views' cosines. It is 0 if all views are equal or zero."""
    cosines = losses.compute_cosines(latents)
    return batch.mean(jnp.ptp(cosines, axis=(0, 1)))
