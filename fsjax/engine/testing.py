"""Scores the test examples of a whole stack of models in one program."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from fsjax.engine.devices import Devices, get_program, shard
from fsjax.engine.footprint import limit_batch_size
from fsjax.kernels import sizing
from fsjax.methods.base import Method, Variables


class PopulationTester:
    """Starts compiling as it is constructed, so the models need not have been trained yet.

    Args:
        methods: The method of each run.
        model_shapes: The shapes of the variables, stacked with the leading axes `(devices, width)`.
            Runs repeat to fill those axes.
        examples: The test examples of all the runs, replicated on `devices`.
        run_indices: For each run, the indices of its test examples.
        devices: The models are on these, or on the first of them.
        part_count: The devices that divide each run's test examples among them.
    """

    def __init__(
        self,
        methods: Sequence[Method],
        model_shapes: Variables,
        examples: Shaped[Array, "pool *example"],
        run_indices: Sequence[Int[np.ndarray, " _"]],
        devices: Devices,
        part_count: int = 1,
    ) -> None:
        self._counts, self._devices = list(map(len, run_indices)), devices
        model_device_count, width = jax.tree.leaves(model_shapes)[0].shape[:2]
        self._slots = np.resize(np.arange(len(methods)), (len(devices), width))
        self._must_move = model_device_count != len(devices)
        one_run = methods[0].to_arrays(), _set_leading_axes(model_shapes, ())
        self._part_count = part_count
        part_length = math.ceil(max(self._counts) / self._part_count)
        batch_size = _select_batch_size(one_run, examples.shape[1:], part_length)
        self._part_length = batch_size * math.ceil(part_length / batch_size)
        indices = np.zeros((len(methods), self._part_count * self._part_length), np.int32)
        for row, test_indices in zip(indices, run_indices, strict=True):
            row[: len(test_indices)] = test_indices
        parts = indices.reshape(len(methods), self._part_count, -1).swapaxes(0, 1)
        indices = np.resize(parts, (*self._slots.shape, self._part_length))
        stacked = jax.tree.map(
            lambda *x: np.stack(x)[self._slots], *(m.to_arrays() for m in methods)
        )
        self._arguments = (*shard((stacked, indices), devices), examples)
        self._program = get_program(_ScoreRuns(batch_size), devices, 3)
        if self._must_move:
            model_shapes = _set_leading_axes(model_shapes, self._slots.shape)
        self._program.precompile(model_shapes, *self._arguments)

    def score(self, models: Variables) -> list[Float[np.ndarray, " n"]]:
        """Returns each run's scores, in the order of its `run_indices`."""
        if self._must_move:
            on_host = jax.device_get(models)
            selected = np.divmod(self._slots, self._slots.shape[1])
            models = shard(jax.tree.map(lambda x: x[selected], on_host), self._devices)
        scores = jax.device_get(self._program(models, *self._arguments))
        parts = scores.reshape(-1, self._part_length)[: self._part_count * len(self._counts)]
        rows = np.hstack(np.split(parts, self._part_count))
        return [row[:count] for row, count in zip(rows, self._counts, strict=True)]


@dataclasses.dataclass(frozen=True)
class _ScoreRuns:
    batch_size: int
    __name__ = "score_test_set"

    def __call__(
        self, models: Variables, methods: Method, indices: Int[Array, "width n"], examples: Array
    ) -> Float[Array, "width n"]:
        def score_run(run: tuple[Method, Variables, Array]) -> Float[Array, " n"]:
            method, model, run_indices = run
            batches = run_indices.reshape(-1, self.batch_size)
            model = model | method.prepare(model, examples[batches[0]])
            return jax.lax.map(lambda batch: method.score(model, examples[batch]), batches).ravel()

        # A batch of one model fills the device, and `vmap` would make its convolutions grouped.
        return jax.lax.map(score_run, (methods, models, indices))


def _select_batch_size(
    run: tuple[Method, Variables], example_shape: tuple[int, ...], count: int
) -> int:
    _, batch_size = sizing.get_batch_sizes(run[0].count_positions(example_shape))
    batch_size = min(batch_size, 1 << (count - 1).bit_length())
    return limit_batch_size(batch_size, _score_batch, run, example_shape)


def _set_leading_axes(stacked: Variables, axes: tuple[int, ...]) -> Variables:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*axes, *x.shape[2:]), x.dtype), stacked)


def _score_batch(run: tuple[Any, Variables], batch: Array) -> Array:
    method, model = run
    return method.score(model, batch)
