"""Two options for FewSOME that are not in the paper: frozen layers, and the ridge distance."""

from typing import Any

import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, Shaped

from fsjax import losses
from fsjax.errors import InputError
from fsjax.hyperparameters import static, validate_field
from fsjax.methods.base import Variables
from fsjax.methods.fewsome import Embedder, FewSOMEMethod
from fsjax.neighbors import ridge, search
from fsjax.neighbors.references import get_reference_mask
from fsjax.networks.backbones.registry import BACKBONES, prefix_paths


class ExtendedFewSOME(FewSOMEMethod):
    """The method named "fewsome". With the defaults of these fields, it is the paper's.

    Attributes:
        frozen_layers: The number of the backbone's first layers that are not trained, and
            therefore run once for all runs. VGG-3 has 7 layers, and ResNet-18 has 9.
        scorer: "nearest" for the distance to the nearest reference, or "ridge" for the distance
            from the span of the nearest ones.
        neighbours: The number of references in the ridge distance.
        shrinkage: The penalty of the ridge distance.
    """

    frozen_layers: int = static(0)
    scorer: str = static("nearest", choices=("nearest", "ridge"))
    neighbours: int = static(32, minimum=1)
    shrinkage: float = static(0.3, minimum=1e-3)

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        if self.scorer == "nearest":
            return super().score(model, x)
        embeddings = self.embed(model, x)
        to_references = jnp.sqrt(self._compute_ridge_attributions(model, embeddings).mean(1))
        to_anchor = losses.compute_distances(embeddings, model["memory"]["anchor"])
        return to_references + self.alpha * to_anchor

    def _compute_ridge_attributions(
        self, model: Variables, x: Float[Array, "batch dim"]
    ) -> Float[Array, "batch dim"]:
        references, valid = model["memory"]["references"], model["memory"]["valid"]
        if len(references) <= self.neighbours and "holdout" not in model:  # One system serves all.
            return ridge.compute_ridge_attributions(x, references, valid, self.shrinkage)
        similarities = search.compute_similarities(x, references, get_reference_mask(model, len(x)))
        indices, valid = search.find_neighbors(x, references, similarities, self.neighbours)
        return ridge.compute_local_ridge_attributions(x, references[indices], valid, self.shrinkage)

    def build_network(self, **backbone_options: int) -> Embedder:
        if self.frozen_layers:
            backbone_options["first"] = self.frozen_layers
        return super().build_network(**backbone_options)

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        """A position of a frozen layer's feature map stands for many pixels."""
        if not self.frozen_layers:
            return super().count_positions(example_shape)
        has_convolutions = self.frozen_layers < BACKBONES[self.backbone].DEPTH
        return example_shape[0] * example_shape[1] if has_convolutions else 1

    def get_frozen_features(self) -> dict[str, Any]:
        """Returns the fields of the config's `features` section that run the frozen layers."""
        if not self.frozen_layers:
            return {}
        if self.backbone not in ("vgg3", "resnet18") or not self.offsets:
            raise InputError("frozen_layers needs the backbone vgg3 or resnet18, with its offsets")
        needs_last_layer = self.backbone == "vgg3" and not self.embedding_size
        maximum = BACKBONES[self.backbone].DEPTH - needs_last_layer
        validate_field("frozen_layers", self.frozen_layers, int, maximum=maximum)
        options = {"weights": self.weights, "dtype": self.dtype}
        return options | {"name": self.backbone, "layers": self.frozen_layers}

    def merge_frozen_layers(self, model: Variables) -> Variables:
        """Returns the variables of the whole network, with the frozen layers back in it."""
        frozen = prefix_paths(self.load_pretrained(), "backbone")
        trained = traverse_util.flatten_dict(model, sep="/")
        return traverse_util.unflatten_dict(frozen | trained, sep="/")
