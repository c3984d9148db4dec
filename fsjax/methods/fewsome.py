"""FewSOME: a Siamese network that pulls a few normal references together.

Belton, Hagos, Lawlor and Curran, "FewSOME: One-Class Few Shot Anomaly Detection with Siamese
Networks", CVPR Workshops 2023. The equations are in `fsjax.losses`.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from fsjax import losses
from fsjax.batches import Batch
from fsjax.errors import InputError
from fsjax.hyperparameters import static, traced
from fsjax.kernels import precision
from fsjax.kernels.preparation import prepare_variables
from fsjax.methods.base import Method, Report, Variables
from fsjax.neighbors.references import append_references, get_reference_mask
from fsjax.networks import weights
from fsjax.networks.backbones.registry import build_network, insert_pretrained, prefix_paths
from fsjax.networks.checkpoints import describe_backbone
from fsjax.networks.layers import Linear

# The embeddings of a batch, and for each the indices of its partners' embeddings.
Pairing = tuple[Float[Array, "embedded dim"], Int[Array, "width partners"]]


class Embedder(nn.Module):
    """The paper's `f`: a backbone, a linear head if `size` is not 0, and a sigmoid."""

    backbone: nn.Module | None
    size: int

    @nn.compact
    def __call__(self, x: Shaped[Array, "batch *example"]) -> Float[Array, "batch dim"]:
        features = self.backbone(x) if self.backbone else x.reshape(len(x), -1).astype(jnp.float32)
        if self.size:
            features = Linear(self.size, name="head")(features)
        return nn.sigmoid(features.astype(jnp.float32))


class FewSOMEMethod(Method):
    """FewSOME as published.

    Attributes:
        dtype: The type of the activations. On an accelerator, "auto" is 16 bits for VGG-3, and
            otherwise float32 on tensor cores. "float32" is exact.
        backbone: "vgg3", "resnet18", "dinov2", a hub name, a directory or your own module. With
            "none", only the head is trained, which suits frozen features.
        weights: "pretrained", "kaiming" for random ones, or the path of a `.safetensors` file.
        offsets: If True, the pretrained biases are kept. They are never trained.
        embedding_size: The paper's l. With 0 there is no head.
        partners: The paper's K, the number of references that each one is compared with.
        smart: If True, the partners are the farthest references (S-FewSOME) instead of random ones.
        alpha: The weight of Stop Loss.
        anchor: The index of the reference whose initial embedding is the anchor.
    """

    SCHEDULE: ClassVar = {
        "learning_rate": 1e-5,
        "weight_decay": 0.1,
        "batch_size": 8,
        "epochs": 6,
        "patience": 2,
    }
    SHARES_BATCHES: ClassVar = True
    MIN_SHARD_SIZE: ClassVar = 8  # Each device repeats the update of millions of weights.

    dtype: str = static("auto", choices=precision.DTYPES)
    backbone: str = static("vgg3", convert=describe_backbone)
    weights: str = static("pretrained")
    offsets: bool = static(True)
    embedding_size: int = static(2048)
    partners: int = static(1, minimum=1)
    smart: bool = static(False)
    alpha: float = traced(0.1)
    anchor: int = traced(0)

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        """Initialises the network, and freezes one reference's embedding as the anchor."""
        reference = training_set.replace(start=self.anchor).take(1)
        variables = self.build_network().init(key, reference)
        variables = insert_pretrained(variables, prefix_paths(pretrained, "backbone"))
        return variables | {"memory": {"anchor": self.embed(variables, reference)[0]}}

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        """Sums the loss over the batch, as the authors' program does. Adam adds weight decay."""
        pair = self._pair_with_farthest if self.smart else self._pair_at_random
        embeddings, partner_indices = pair(variables, batch)
        references, partners = embeddings[: batch.width], embeddings[partner_indices]
        anchor = variables["memory"]["anchor"]
        loss = batch.sum(losses.fewsome_loss(references, partners, anchor, self.alpha))
        spread = batch.mean(losses.compute_distances(references[:, None], partners).mean(1))
        return loss, Report(spread, {})

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        """Stores the embeddings of the references."""
        references = training_set.map(lambda x: self.embed(variables, x))
        memory = {"references": references, "valid": training_set.mask}
        return variables | {"memory": variables["memory"] | memory}

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        memory, mask = model["memory"], get_reference_mask(model, len(x))
        return losses.fewsome_score(
            self.embed(model, x), memory["references"], memory["anchor"], self.alpha, mask.T
        )

    def embed(
        self, variables: Variables, x: Shaped[Array, "batch *example"]
    ) -> Float[Array, "batch dim"]:
        dtype = "float32" if self.backbone == "none" else self.dtype
        network = self.build_network()
        return precision.apply_network(network.apply, dtype, self._activation_dtype, variables, x)

    def _pair_at_random(self, variables: Variables, batch: Batch) -> Pairing:
        """Pairs each reference with the K that follow it in the epoch's random order.

        That is a uniform draw from the others, for which a step embeds B + K images, each once,
        instead of B (K + 1).
        """
        embeddings = self.embed(variables, batch.take(batch.width + self.partners))
        following = jnp.arange(batch.width)[:, None] + jnp.arange(1, self.partners + 1)[None]
        return embeddings, following

    def _pair_with_farthest(self, variables: Variables, batch: Batch) -> Pairing:
        embeddings = self.embed(variables, batch.take(len(batch.order)))
        distances = losses.compute_distances(embeddings[: batch.width, None], embeddings)
        indices = jnp.arange(len(embeddings))[None]
        is_candidate = (indices < batch.count) & (indices != jnp.arange(batch.width)[:, None])
        distances = jnp.where(is_candidate, jax.lax.stop_gradient(distances), -1.0)
        return embeddings, jax.lax.top_k(distances, self.partners)[1]

    def build_network(self, **backbone_options: int) -> Embedder:
        if self.backbone == "none":
            return Embedder(None, self.embedding_size)
        use_bias = self.offsets and self.weights != "kaiming"
        backbone = build_network(
            self.backbone, self._activation_dtype, use_bias, **backbone_options
        )
        return Embedder(backbone, self.embedding_size)

    @property
    def _activation_dtype(self) -> str:
        """Only VGG-3 was measured to train as accurately in 16 bits."""
        if self.backbone == "none":
            return "float32"
        tolerated = ("float16", "bfloat16") if self.backbone == "vgg3" else ()
        return precision.resolve_dtype(self.dtype, tolerated)

    def load_pretrained(self) -> Variables:
        return weights.load(self.backbone, self.weights)

    def check(self, example_shape: tuple[int, ...], count: int) -> None:
        if self.backbone != "none" and len(example_shape) != 3:
            raise InputError(f"FewSOME needs images, but an example has shape {example_shape}")
        if self.partners >= count:
            raise InputError(
                f"partners (K = {self.partners}) must be fewer than the references (N = {count}): "
                f"FewSOME cannot learn from {count} sample{'s' if count > 1 else ''}"
            )

    def add_references(self, model: Variables, x: Shaped[Array, "n *example"]) -> Variables:
        embeddings = Batch.from_examples(x).map(lambda x: self.embed(model, x))
        return append_references(model["memory"], embeddings)

    def prepare(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Variables:
        return prepare_variables(self.build_network(), model, x)

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        """A convolutional backbone's last layers need a larger batch than its input suggests."""
        pixel_count = super().count_positions(example_shape)
        return max(1, pixel_count // 16) if self.backbone in ("vgg3", "resnet18") else pixel_count
