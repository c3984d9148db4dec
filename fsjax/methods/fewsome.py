"""FewSOME: a Siamese network that pulls a few normal references together.

Belton, Hagos, Lawlor and Curran, "FewSOME: One-Class Few Shot Anomaly Detection with Siamese
Networks", CVPR Workshops 2023. Equation numbers are the paper's.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from fsjax.errors import InputError
from fsjax.hyperparameters import static, traced, validate_field
from fsjax.kernels import precision
from fsjax.kernels.preparation import prepare_variables
from fsjax.methods.base import (
    PATH_STEPS,
    Batch,
    Explained,
    Method,
    OptionalMask,
    Report,
    Variables,
    append_references,
)
from fsjax.neighbors import ridge, search
from fsjax.networks import weights
from fsjax.networks.backbones.registry import (
    BACKBONES,
    build_network,
    insert_pretrained,
    prefix_paths,
)
from fsjax.networks.checkpoints import describe_backbone
from fsjax.networks.layers import Linear


def compute_distance(a: Float[Array, " dim"], b: Float[Array, " dim"]) -> Float[Array, ""]:
    """`|a - b| / sqrt(dim)`, with a gradient of zero where the root's would be infinite."""
    squared = jnp.mean((a - b) ** 2)
    return jnp.where(squared == 0, 0.0, jnp.sqrt(jnp.where(squared == 0, 1.0, squared)))


compute_distances = jax.vmap(compute_distance, in_axes=(None, 0))
compute_pairwise_distances = jax.vmap(compute_distances, in_axes=(0, None))


def compute_stop_loss(
    embedding: Float[Array, " dim"], anchor: Float[Array, " dim"]
) -> Float[Array, ""]:
    """Distance to the frozen anchor (eq. 1), which makes a constant network a bad solution."""
    return compute_distance(embedding, jax.lax.stop_gradient(anchor))


class Embedder(nn.Module):
    """A backbone if there is one, a linear head if `size` is not 0, and a sigmoid."""

    backbone: nn.Module | None
    size: int

    @nn.compact
    def __call__(self, x: Shaped[Array, "batch *example"]) -> Float[Array, "batch dim"]:
        features = self.backbone(x) if self.backbone else x.reshape(len(x), -1).astype(jnp.float32)
        if self.size:
            features = Linear(self.size, name="head")(features)
        return nn.sigmoid(features.astype(jnp.float32))


class FewSOMEMethod(Method):
    SCHEDULE: ClassVar = {
        "learning_rate": 1e-5,
        "weight_decay": 0.1,
        "batch_size": 8,
        "epochs": 6,
        "patience": 2,
    }

    dtype: str = static("auto", choices=precision.BACKBONE_DTYPES)
    # Or "resnet18", "dinov2", a hub name, a directory, or a module. "none" suits frozen features.
    backbone: str = static("vgg3")
    weights: str = static("pretrained")  # Or "kaiming", or the path of a .safetensors file.
    offsets: bool = static(True)  # Keep the pretrained biases, frozen.
    # Not in the paper: so many of the backbone's first layers are not trained, and so run once for
    # all runs. VGG-3 has 7, and ResNet-18 has 9: its stem and its blocks.
    frozen_layers: int = static(0)
    embedding_size: int = static(2048)  # The paper's l. With 0 there is no head.
    partners: int = static(1, least=1)  # The paper's K.
    smart: bool = static(False)  # S-FewSOME: the farthest partners, not random ones.
    scorer: str = static("nearest", choices=("nearest", "ridge"))  # The paper's is "nearest".
    alpha: float = traced(0.1)  # The weight of Stop Loss.
    anchor: int = traced(0)  # Which of the references, which come in random order.

    @property
    def resolved_dtype(self) -> str:
        """Of the backbones, only VGG-3 was measured to train as accurately in 16 bits."""
        tolerated = ("float16", "bfloat16") if self.backbone == "vgg3" else ()
        return (
            "float32" if self.backbone == "none" else precision.resolve_dtype(self.dtype, tolerated)
        )

    @property
    def network(self) -> Embedder:
        if self.backbone == "none":
            return Embedder(None, self.embedding_size)
        offsets = self.offsets and self.weights != "kaiming"
        later = {"first": self.frozen_layers} if self.frozen_layers else {}
        backbone = build_network(self.backbone, self.resolved_dtype, offsets, **later)
        return Embedder(backbone, self.embedding_size)

    def resolve_backbones(self) -> Method:
        return self.replace(backbone=describe_backbone(self.backbone))

    def load_pretrained(self) -> Variables:
        return weights.load(self.backbone, self.weights)

    def get_frozen_features(self) -> dict[str, Any]:
        if not self.frozen_layers:
            return {}
        if self.backbone not in ("vgg3", "resnet18") or not self.offsets:
            raise InputError("frozen_layers needs the backbone vgg3 or resnet18, with its offsets")
        most = BACKBONES[self.backbone].DEPTH - (
            self.backbone == "vgg3" and not self.embedding_size
        )
        validate_field("frozen_layers", self.frozen_layers, int, most=most)
        options = {"weights": self.weights, "dtype": self.dtype}
        return options | {"name": self.backbone, "layers": self.frozen_layers}

    def merge_frozen_layers(self, model: Variables) -> Variables:
        flat = prefix_paths(self.load_pretrained(), "backbone")
        return traverse_util.unflatten_dict(
            flat | traverse_util.flatten_dict(model, sep="/"), sep="/"
        )

    def check(self, example_shape: tuple[int, ...], count: int) -> None:
        if (
            self.backbone != "none"
            and not self.frozen_layers
            and example_shape[2:] not in ((1,), (3,))
        ):
            raise InputError(f"FewSOME needs images, but an example has shape {example_shape}")
        if self.partners >= count:
            raise InputError(
                f"partners (K = {self.partners}) must be fewer than the references (N = {count}): "
                f"FewSOME cannot learn from {count} sample{'s' if count > 1 else ''}"
            )

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        selected = training_set.replace(start=self.anchor).take(1)
        variables = insert_pretrained(
            self.network.init(key, selected), prefix_paths(pretrained, "backbone")
        )
        return variables | {"memory": {"anchor": self.embed(variables, selected)[0]}}

    def embed(
        self, variables: Variables, x: Shaped[Array, "batch *example"]
    ) -> Float[Array, "batch dim"]:
        dtype = "float32" if self.backbone == "none" else self.dtype
        with precision.allow_tensor_cores(dtype):
            return precision.apply_with_gradient_scaling(
                self.network.apply, self.resolved_dtype, variables, x
            )

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        """Eq. 2, summed over the batch. The optimiser adds the weight decay."""
        choose = self._embed_farthest_partners if self.smart else self._embed_random_partners
        embeddings, selected = choose(variables, batch)
        references = embeddings[: batch.width]
        branches = jax.vmap(compute_distances)(references, embeddings[selected])
        anchored = jax.vmap(compute_stop_loss, (0, None))(references, variables["memory"]["anchor"])
        total = branches.sum(1) + self.alpha * anchored  # D of eq. 1.
        return jnp.sum(total**2 / 2, where=batch.mask), Report(batch.mean(branches.mean(1)), {})

    def _embed_random_partners(
        self, variables: Variables, batch: Batch
    ) -> tuple[Float[Array, "embedded dim"], Int[Array, "width partners"]]:
        """A reference's partners are the K that follow it in the epoch's random order.

        That is a uniform draw from the others, for which a step embeds B + K images, each once,
        in place of B (K + 1).
        """
        embeddings = self.embed(variables, batch.take(batch.width + self.partners))
        following = jnp.arange(batch.width)[:, None] + jnp.arange(1, self.partners + 1)[None]
        return embeddings, following

    def _embed_farthest_partners(
        self, variables: Variables, batch: Batch
    ) -> tuple[Float[Array, "embedded dim"], Int[Array, "width partners"]]:
        embeddings = self.embed(variables, batch.take(len(batch.order)))
        distances = jax.lax.stop_gradient(
            compute_pairwise_distances(embeddings[: batch.width], embeddings)
        )
        slots = jnp.arange(len(embeddings))[None]
        others = (slots < batch.count) & (slots != jnp.arange(batch.width)[:, None])
        return embeddings, jax.lax.top_k(jnp.where(others, distances, -1.0), self.partners)[1]

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        # Padding repeats real references, which leaves the nearest one unchanged.
        references = training_set.map(lambda x: self.embed(variables, x))
        memory = {"references": references, "valid": training_set.mask}
        return variables | {"memory": variables["memory"] | memory}

    def extended(self, model: Variables, x: Shaped[Array, "n *example"]) -> Variables:
        embeddings = Batch.from_examples(x).map(lambda x: self.embed(model, x))
        return append_references(model["memory"], embeddings)

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        """A convolutional backbone's last layers need a larger batch than its input suggests."""
        pixels = super().count_positions(example_shape)
        if self.frozen_layers:  # A position of that map stands for many pixels.
            return pixels if self.frozen_layers < BACKBONES[self.backbone].DEPTH else 1
        return max(1, pixels // 16) if self.backbone in ("vgg3", "resnet18") else pixels

    def prepare(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Variables:
        return prepare_variables(self.network, model, x)

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        return self.score_with_mask(model, x, None)

    def score_with_mask(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Float[Array, " batch"]:
        """Eq. 3: the distance to the nearest reference, plus `alpha` times that to the anchor."""
        embeddings, memory = self.embed(model, x), model["memory"]
        if self.scorer == "ridge":
            nearest = jnp.sqrt(
                _compute_ridge_attributions(memory, embeddings, reference_mask).mean(1)
            )
        else:
            mask = search.mask_invalid_references(memory, reference_mask, len(x))
            distances = compute_pairwise_distances(embeddings, memory["references"])
            nearest = jnp.where(mask.T, distances, jnp.inf).min(1)
        return nearest + self.alpha * compute_distances(memory["anchor"], embeddings)

    def explain_with_mask(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Explained:
        attributions = self.compute_integrated_gradients(model, x, PATH_STEPS, reference_mask)
        return self.score_with_mask(model, x, reference_mask), attributions


def _compute_ridge_attributions(
    memory: Variables, x: Float[Array, "batch dim"], reference_mask: OptionalMask
) -> Float[Array, "batch dim"]:
    references = memory["references"]
    if len(references) <= ridge.NEIGHBOR_COUNT and reference_mask is None:  # One system serves all.
        return ridge.compute_ridge_attributions(x, references, memory["valid"], ridge.SHRINKAGE)
    mask = search.mask_invalid_references(memory, reference_mask, len(x))
    similarities = search.compute_similarities(x, references, mask)
    indices, valid = search.find_neighbors(x, references, similarities, ridge.NEIGHBOR_COUNT)
    return ridge.compute_local_ridge_attributions(x, references[indices], valid, ridge.SHRINKAGE)


METHOD = FewSOMEMethod
