"""Scores and ranks the test examples of a whole stack of models in one program."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from fsjax.engine.devices import Devices, get_program, shard
from fsjax.engine.footprint import limit_batch_size
from fsjax.kernels import sizing
from fsjax.methods.base import Method, Variables

PADDING_INDEX = -1


class Ranking(NamedTuple):
    scores: Float[np.ndarray, " n"]  # Descending, with any NaN last.
    indices: Int[np.ndarray, " n"]  # Of each score, among the run's test examples.


class PopulationTester:
    """Starts compiling as it is constructed, so the models need not have been trained yet.

    Args:
        methods: Stacked with the leading axes `(devices, width)`.
        model_shapes: Of the variables, stacked alike.
        examples: The test examples of all the runs, replicated on the devices.
        run_indices: For each run, its test examples. Runs repeat to fill the leading axes.
        devices: Where the models are.
    """

    def __init__(
        self,
        methods: Method,
        model_shapes: Variables,
        examples: Shaped[Array, "pool *example"],
        run_indices: Sequence[Int[np.ndarray, " _"]],
        devices: Devices,
    ) -> None:
        self._counts, example_shape = list(map(len, run_indices)), examples.shape[1:]
        one_run = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), (methods, model_shapes)
        )
        _, batch_size = sizing.get_batch_sizes(methods.count_positions(example_shape))
        batch_size = min(batch_size, 1 << (max(self._counts) - 1).bit_length())
        batch_size = limit_batch_size(batch_size, _score_batch, one_run, example_shape)
        length = batch_size * math.ceil(max(self._counts) / batch_size)
        indices = np.full((len(run_indices), length), PADDING_INDEX, np.int32)
        for row, test_indices in zip(indices, run_indices, strict=True):
            row[: len(test_indices)] = test_indices
        indices = np.resize(indices, (*jax.tree.leaves(model_shapes)[0].shape[:2], length))
        self._arguments = (*shard((methods, indices), devices), examples)
        self._program = get_program(_RankRuns(batch_size), devices, 3)
        self._program.precompile(model_shapes, *self._arguments)

    def rank(self, models: Variables) -> list[Ranking]:
        """Returns each run's ranking, in the order of `run_indices`."""
        ranked = jax.device_get(self._program(models, *self._arguments))
        scores, indices = (x.reshape(-1, x.shape[-1]) for x in ranked)
        return [Ranking(scores[i, :n], indices[i, :n]) for i, n in enumerate(self._counts)]


@dataclasses.dataclass(frozen=True)
class _RankRuns:
    batch_size: int
    __name__ = "rank_test_scores"

    def __call__(
        self, models: Variables, methods: Method, indices: Int[Array, "width n"], examples: Array
    ) -> tuple[Float[Array, "width n"], Int[Array, "width n"]]:
        def score_run(run: tuple[Method, Variables, Array]) -> Float[Array, " n"]:
            method, model, batches = *run[:2], run[2].reshape(-1, self.batch_size)
            model = model | method.prepare(model, examples[batches[0]])
            return jax.lax.map(lambda batch: method.score(model, examples[batch]), batches).ravel()

        # A batch of one model fills the device, and `vmap` would make its convolutions grouped.
        scores = jax.lax.map(score_run, (methods, models, indices))
        negated = jnp.where((indices == PADDING_INDEX) | jnp.isnan(scores), jnp.nan, -scores)
        negated, order = jax.lax.sort_key_val(
            negated, jax.lax.broadcasted_iota("i4", scores.shape, 1)
        )
        return -negated, order


def _score_batch(run: tuple[Any, Variables], batch: Array) -> Array:
    return run[0].score(run[1], batch)
