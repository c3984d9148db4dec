"""What the engine asks of a method, and what it hands one."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from fsjax.errors import InputError
from fsjax.hyperparameters import DTYPES, Hyperparameters, static
from fsjax.trees import STATIC, Tree

# Flax collections by name. Only "params" is trained.
Variables = dict[str, Any]
# Scores, and the part of each column or channel in them, or else a grid over the image.
Explained = tuple[Float[Array, " batch"], Float[Array, "batch ..."]]
# Which references each example may use. None allows all.
OptionalMask = Bool[Array, "references batch"] | None

# Points at which `explain` takes the gradient.
PATH_STEPS = 8
HEAT_MAP_SIDE = 14
MAP_BATCH_SIZE = 32
# An exemplar is the example itself at this share of the squared distance to the next one.
SELF_MATCH_RATIO = 1e-4


class Batch(Tree):
    """A view of a run's training set, in this epoch's order, from the current step on.

    Shapes are the same for the whole population, so examples come padded, with a mask.
    """

    pool: Any  # The examples: an array, or what gives one when it is indexed.
    order: Int[Array, " capacity"]  # Rows of the pool. The first `count` are this run's.
    count: Int[Array, ""]
    start: Int[Array, ""]
    size: Int[Array, ""]  # Of the batch, which the end of the epoch may cut short.
    width: int = dataclasses.field(metadata=STATIC)  # What it is padded to.
    # The axis of devices that share the batch, if this is one share of it.
    shared: str | None = dataclasses.field(metadata=STATIC, default=None)

    @classmethod
    def from_examples(cls, x: Shaped[Array, "n *example"]) -> "Batch":
        count = jnp.int32(len(x))
        return cls(x, jnp.arange(len(x)), count, jnp.int32(0), count, len(x))

    @property
    def examples(self) -> Shaped[Array, "width *example"]:
        return self.take(self.width)

    @property
    def mask(self) -> Bool[Array, " width"]:
        return jnp.arange(self.width) < jnp.minimum(self.size, self.count - self.start)

    def take(self, n: int) -> Shaped[Array, "{n} *example"]:
        """Returns the batch and the examples after it, wrapping round at the end of the epoch."""
        return self.pool[self.order[(self.start + jnp.arange(n)) % self.count]]

    def mean(self, values: Float[Array, "width *rest"]) -> Float[Array, " *rest"]:
        """Over the examples that are not padding, in all shares of the batch."""
        total = jnp.sum(values, 0, where=self.mask.reshape(-1, *[1] * (values.ndim - 1)))
        count = self.mask.sum(dtype=values.dtype)
        return jnp.divide(
            *(jax.lax.psum((total, count), self.shared) if self.shared else (total, count))
        )

    def compute_ranks(self, values: Float[Array, " width"]) -> Int[Array, " width"]:
        """Counts, for each example, the higher values in all shards of the batch."""
        real = jnp.where(self.mask, values, -jnp.inf)
        gathered = jax.lax.all_gather(real, self.shared, tiled=True) if self.shared else real
        return (gathered[None] > values[:, None]).sum(1)

    def shard(self, axis: str) -> "Batch":
        """This device's part of the batch."""
        width = -(-self.width // jax.lax.axis_size(axis))
        before = jax.lax.axis_index(axis) * width
        return self.replace(
            start=self.start + before, size=self.size - before, width=width, shared=axis
        )

    def spread(self, embeddings: Float[Array, "width dim"]) -> Float[Array, ""]:
        """Returns the root-mean-square deviation of `embeddings` from their mean."""
        return jnp.sqrt(self.mean((embeddings - self.mean(embeddings)[None]) ** 2).mean())

    def map(self, function: Callable[[Array], Array]) -> Shaped[Array, "width ..."]:
        """`function(examples)`, a few at a time, so that a large set takes little memory."""
        rounds = -(-self.width // MAP_BATCH_SIZE)
        size = -(-self.width // rounds)
        starts = self.start + size * jnp.arange(rounds)
        results = jax.lax.map(lambda start: function(self.replace(start=start).take(size)), starts)
        return results.reshape(-1, *results.shape[2:])[: self.width]


class Report(NamedTuple):
    """What a step returns beside the loss."""

    spread: Float[Array, ""]  # How far apart the embeddings are. Near zero, they have collapsed.
    updates: Variables  # New values of collections other than "params".


class Method(Hyperparameters):
    """Pure functions of one run. Fields are the config's `model` section.

    A method is a pytree, so a population is a stack of methods: fields not declared `static`
    are traced, and a sweep over them compiles once.
    """

    # Where the method's usual training differs from the defaults of `Schedule`.
    SCHEDULE: ClassVar[dict[str, Any]] = {}
    # The frozen network that it usually follows, as changes to the defaults of `Features`.
    FEATURES: ClassVar[dict[str, Any]] = {}
    # Whether devices may share a batch: the loss combines examples through `Batch.mean` alone.
    SHARES_BATCHES: ClassVar[bool] = False
    # Whether `explain` follows gradients from normal examples, which the model must then hold.
    EXPLAINS_BY_GRADIENT: ClassVar[bool] = True
    # Whether it is a `LeaveOutScorer`, and whether that needs `fit_score_scale`.
    SUPPORTS_LEAVE_OUT: ClassVar[bool] = False
    NEEDS_SCORE_SCALE: ClassVar[bool] = False
    # For `Estimator`: changes to the encoding `Options`, and the side that images are resized to.
    ENCODING: ClassVar[dict[str, Any]] = {}
    IMAGE_SIZE: ClassVar[int] = 0

    dtype: str = static("float32", choices=DTYPES)  # Of activations. Weights stay in float32.

    def load_pretrained(self) -> Variables:
        """Loads the weights that `init` is to be given."""
        return {}

    def resolve_backbones(self) -> "Method":
        """Returns the method with any backbone's name replaced by its description."""
        return self

    def build_optimizer(self, schedule: Any) -> Any:
        """Returns any Optax transformation, or None for Adam as the config's `train` sets it.

        Args:
            schedule: That section. Its `learning_rate` and `weight_decay` are traced.
        """
        return None

    def adapt(self, example_shape: tuple[int, ...], feature_size: int) -> "Method":
        """Returns the method with the fields set that follow from the shape of its input.

        Args:
            example_shape: Of an encoded example, before any frozen features.
            feature_size: The `size` of those features.
        """
        return self

    def get_frozen_features(self) -> dict[str, Any]:
        """Returns changes to `Features`, for its own layers that run once for all runs."""
        return {}

    def merge_frozen_layers(self, model: Variables) -> Variables:
        """Returns the variables with the layers of `get_frozen_features` as its own again."""
        return model

    def check(self, example_shape: tuple[int, ...], count: int) -> None:
        """Raises an `InputError` if it cannot train on `count` examples of this shape."""

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        raise NotImplementedError

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        raise InputError(f"{type(self).__name__} has no loss to train on: train.epochs must be 0")

    def warm_up_epochs(self) -> int:
        """Returns the epochs after which the loss changes, and Adam and early stopping restart."""
        return 0

    def after_warm_up(self, variables: Variables, training_set: Batch) -> Variables:
        """New values for the variables that `init` made."""
        return variables

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        """Adds what scoring needs to know of the training set. The result is what is stored."""
        return variables

    def extended(self, model: Variables, x: Shaped[Array, "n *example"]) -> Variables:
        """The `memory` collection with these examples as references too, if it keeps any."""
        return model.get("memory", {})

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        """The pixels or time steps that it works on in an example, from which batches are sized."""
        return math.prod(example_shape[:-1])

    def prepare(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Variables:
        """Collections that scoring examples like `x` would otherwise derive for every batch."""
        return {}

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        """Higher is more anomalous. A score depends on its own example alone."""
        raise NotImplementedError

    def score_with_mask(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Float[Array, " batch"]:
        """As `score`, with only these references for each example, if the method keeps any."""
        return self.score(model, x)

    def diagnose(self, model: Variables, x: Shaped[Array, "batch *example"]) -> dict[str, Array]:
        """Returns findings about each whole example, for the modality to put in words."""
        return {}

    def calibrate_maps(
        self,
        model: Variables,
        x: np.ndarray,
        products: np.ndarray,
        scores: np.ndarray,
        maps: np.ndarray,
    ) -> tuple[Variables, np.ndarray]:
        """Learns from held-out anomaly maps how to rescale scores, if the method does that.

        Args:
            model: The variables so far.
            x: The training examples, each followed by any other views of it.
            products: The index of each example's product.
            scores: Their held-out scores, with NaN for any to ignore.
            maps: Their held-out anomaly maps.

        Returns:
            The new variables, and the factor by which they multiply each score and its map.
        """
        return model, np.ones(len(scores), np.float32)

    def has_builtin_attributions(self) -> bool:
        """Returns whether `explain` costs about as much as `score`."""
        return False

    def explain(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Explained:
        """Returns the score, and the attribution of it to each column, channel or pixel."""
        return self.score(model, x), self.compute_integrated_gradients(model, x, PATH_STEPS)

    def explain_with_mask(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Explained:
        """As `explain`, with only these references for each example, if the method keeps any."""
        return self.explain(model, x)

    def compute_integrated_gradients(
        self,
        model: Variables,
        x: Shaped[Array, "batch *example"],
        step_count: int,
        reference_mask: OptionalMask = None,
    ) -> Float[Array, "batch ..."]:
        """Computes the magnitudes of integrated gradients (Sundararajan et al., 2017).

        Args:
            model: `model["exemplars"]` holds normal examples. The nearest is the baseline.
            x: The examples to explain.
            step_count: Points on the path from the baseline at which the gradient is taken.
            reference_mask: For `score_with_mask`.

        Returns:
            A value for each column or channel, or a grid over each image.
        """
        x, exemplars = x.astype(jnp.float32), model["exemplars"]["examples"].astype(jnp.float32)
        flat = exemplars.reshape(len(exemplars), -1)
        similarities = 2 * x.reshape(len(x), -1) @ flat.T - jnp.sum(flat**2, 1)[None]
        others = jnp.where(similarities < similarities.max(1)[:, None], similarities, -jnp.inf)
        nearest, second = (x - exemplars[jnp.argmax(s, 1)] for s in (similarities, others))
        near, far = (jnp.sum(d**2, range(1, x.ndim), keepdims=True) for d in (nearest, second))
        # A training example may be an exemplar itself.
        displacement = jnp.where(near <= SELF_MATCH_RATIO * far, second, nearest)
        mask = None if reference_mask is None else jnp.tile(reference_mask, (1, step_count))
        compute_gradient = jax.grad(lambda x: self.score_with_mask(model, x, mask).sum())
        fractions = (jnp.arange(step_count, dtype=jnp.float32) + 0.5) / step_count
        path = jax.vmap(lambda fraction: x - fraction * displacement)(fractions)
        gradients = compute_gradient(path.reshape(-1, *x.shape[1:])).reshape(path.shape)
        attributions = jnp.abs(displacement * gradients.mean(0))
        if x.ndim == 4:  # Pixel gradients are noisy, so they are averaged locally.
            grid = (len(x), *(min(side, HEAT_MAP_SIDE) for side in x.shape[1:3]))
            return jax.image.resize(attributions.sum(3), grid, "linear")
        return attributions.sum(1) if x.ndim == 3 else attributions


class Neighbors(NamedTuple):
    """What reveals near-duplicates and outlying clusters among the normal examples."""

    references: Int[Array, "batch k"]  # The nearest.
    distances: Float[Array, "batch k"]
    isolation: Float[Array, " batch"]


class LeaveOutScorer(Method):
    """A method that trains nothing, so that masking an example's references holds it out."""

    SCHEDULE: ClassVar = {"epochs": 0}
    EXPLAINS_BY_GRADIENT: ClassVar = False
    SUPPORTS_LEAVE_OUT: ClassVar = True

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        return {"params": {}}

    def calibrate_scores(
        self, model: Variables, x: np.ndarray, scores: np.ndarray
    ) -> tuple[Variables, np.ndarray]:
        """Learns from held-out scores how to combine other evidence with them, if it has any.

        Args:
            model: The variables so far.
            x: The training examples.
            scores: Their held-out scores, with NaN where there is none.

        Returns:
            The new variables, and the held-out scores under them.
        """
        return model, scores

    def has_builtin_attributions(self) -> bool:
        return True

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        return self.score_with_mask(model, x, None)

    def score_with_mask(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> Float[Array, " batch"]:
        return self.explain_with_mask(model, x, reference_mask)[0]  # XLA drops the attributions.

    def explain(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Explained:
        return self.explain_with_mask(model, x, None)

    def explain_with_neighbors(
        self, model: Variables, x: Shaped[Array, "batch *example"], reference_mask: OptionalMask
    ) -> tuple[Explained, Neighbors]:
        raise NotImplementedError

    def fit_score_scale(self, model: Variables, distances: Float[Any, "n k"]) -> Variables:
        """Given `Neighbors.distances` of held-out normal examples, if `NEEDS_SCORE_SCALE`."""
        return model


def append_references(memory: Variables, added: Float[Array, "n dim"]) -> Variables:
    return memory | {
        "references": jnp.concatenate([memory["references"], added]),
        "valid": jnp.concatenate([memory["valid"], jnp.ones(len(added), bool)]),
    }


def count_references(variables: Variables) -> int:
    """Returns their number with the padding, or 0 for a method that keeps none."""
    return len(variables.get("memory", {}).get("valid", ()))
