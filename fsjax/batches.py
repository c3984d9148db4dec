"""A batch of training examples with a fixed shape, so that runs of any size share one program."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from fsjax.trees import STATIC, Tree


class Batch(Tree):
    """A view of a run's training set, in this epoch's order, from the current step on.

    `examples` always has `width` entries. Those after the end of the batch are padding, which
    `mask`, `sum` and `mean` leave out.

    Attributes:
        pool: All examples, as an array or an object that returns one when it is indexed.
        order: Indices into `pool`. The first `count` are the run's training set.
        count: The size of the training set.
        start: The position in `order` of the batch's first example.
        size: The batch size. The end of the epoch may cut the batch short.
        width: The length that the batch is padded to.
        device_axis: The name of the axis of devices, if this is one device's shard of a batch.
    """

    pool: Any
    order: Int[Array, " capacity"]
    count: Int[Array, ""]
    start: Int[Array, ""]
    size: Int[Array, ""]
    width: int = dataclasses.field(metadata=STATIC)
    device_axis: str | None = dataclasses.field(metadata=STATIC, default=None)

    @classmethod
    def from_examples(cls, x: Shaped[ArrayLike, "n *example"]) -> "Batch":
        """Returns a batch of exactly these examples."""
        pool = jnp.asarray(x)
        count = jnp.int32(len(pool))
        return cls(pool, jnp.arange(len(pool)), count, jnp.int32(0), count, len(pool))

    @property
    def examples(self) -> Shaped[Array, "width *example"]:
        return self.take(self.width)

    @property
    def mask(self) -> Bool[Array, " width"]:
        """True for the examples that are not padding."""
        return jnp.arange(self.width) < jnp.minimum(self.size, self.count - self.start)

    def take(self, n: int) -> Shaped[Array, "{n} *example"]:
        """Returns the batch and the examples after it, wrapping round at the end of the epoch."""
        return self.pool[self.order[(self.start + jnp.arange(n)) % self.count]]

    def sum(self, values: Float[Array, "width *rest"]) -> Float[Array, " *rest"]:
        """Sums a value of each example over all shards of the batch, without the padding."""
        total = jnp.sum(values, 0, where=self.mask.reshape(-1, *[1] * (values.ndim - 1)))
        return jax.lax.psum(total, self.device_axis) if self.device_axis else total

    def mean(self, values: Float[Array, "width *rest"]) -> Float[Array, " *rest"]:
        """Averages a value of each example over all shards of the batch, without the padding."""
        return self.sum(values) / self.sum(jnp.ones(self.width, values.dtype))

    def spread(self, embeddings: Float[Array, "width dim"]) -> Float[Array, ""]:
        """Returns the root-mean-square deviation of `embeddings` from their mean."""
        return jnp.sqrt(self.mean((embeddings - self.mean(embeddings)[None]) ** 2).mean())

    def compute_ranks(self, values: Float[Array, " width"]) -> Int[Array, " width"]:
        """Counts, for each example, the higher values in all shards of the batch."""
        others = jnp.where(self.mask, values, -jnp.inf)
        if self.device_axis:
            others = jax.lax.all_gather(others, self.device_axis, tiled=True)
        return (others[None] > values[:, None]).sum(1)

    def shard(self, device_axis: str) -> "Batch":
        """Returns this device's shard of the batch."""
        width = math.ceil(self.width / jax.lax.axis_size(device_axis))
        offset = jax.lax.axis_index(device_axis) * width
        return self.replace(
            start=self.start + offset, size=self.size - offset, width=width, device_axis=device_axis
        )

    def map(
        self, function: Callable[[Array], Array], max_size: int = 32
    ) -> Shaped[Array, "width ..."]:
        """Computes `function(examples)` in slices of at most `max_size`, to bound the memory."""
        slice_count = math.ceil(self.width / max_size)
        size = math.ceil(self.width / slice_count)
        starts = self.start + size * jnp.arange(slice_count)
        results = jax.lax.map(lambda start: function(self.replace(start=start).take(size)), starts)
        return results.reshape(-1, *results.shape[2:])[: self.width]
