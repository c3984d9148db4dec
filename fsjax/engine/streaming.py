"""Applies a function to any number of examples, in fixed-size blocks across all devices."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from fsjax import backend, threads
from fsjax.engine.devices import Devices, get_program, release_programs_near_limit, replicate, shard
from fsjax.engine.footprint import limit_batch_size
from fsjax.kernels import sizing

Examples = Shaped[np.ndarray, "n *example"]


class Preparable(Protocol):
    """A pytree of parameters, with a field for what it can derive once for all batches."""

    def count_positions(self, example_shape: tuple[int, ...]) -> int: ...

    def prepare(self, *inputs: Any) -> Any: ...

    def replace(self, *, prepared: Any) -> Self: ...


class StreamStage(NamedTuple):
    """`function(params, batch, *results)` takes the results of the stages before it."""

    function: Callable[..., Any]
    params: Preparable


class BlockLayout(NamedTuple):
    """Of a block. Batches go to the devices round-robin, so that a short block is shared too."""

    batch_count: int
    device_count: int
    batch_size: int


class ExampleBlock(NamedTuple):
    examples: Shaped[Any, "devices batches batch *example"]
    example_count: int  # The rest is padding.
    is_last: bool


class Stream:
    """Runs stages over examples, and returns the last stage's pytree of arrays on the host.

    There are two block shapes, whatever the size of the input. Each stage is its own program, so
    the stages compile in parallel, and models with the same first stage share its compilation.

    Args:
        *stages: In order. The first decides the batch sizes.
        pass_count: How many times the stages send an example through a network at once.
        devices: By default, all local ones.
    """

    def __init__(
        self, *stages: StreamStage, pass_count: int = 1, devices: Devices | None = None
    ) -> None:
        self.stages, self.pass_count = stages, pass_count
        self.devices = devices or backend.get_local_devices()
        self._device_params: dict[int, list[Any]] = {}
        self._layouts: dict[tuple[int, ...], tuple[BlockLayout, BlockLayout]] = {}
        self._calls: dict[tuple[int, ...], list[tuple[Any, ...]]] = {}

    def __call__(self, x: Examples) -> Any:
        return concatenate_results(self.map([x]))

    def map(self, parts: Iterable[Examples]) -> Iterator[Any]:
        """Yields the result for each part, whatever their sizes."""
        backend.require_unforked_process()
        sizes: collections.deque[int] = collections.deque()
        results, ready_count = [], 0

        def record_sizes() -> Iterator[Examples]:
            for part in parts:
                sizes.append(len(part))
                yield part

        for result, count in self._run_blocks(self._gather_blocks(record_sizes())):
            results.append(result)
            ready_count += count
            while sizes and sizes[0] <= ready_count:
                ready, size = concatenate_results(results), sizes.popleft()
                ready_count -= size
                results = [jax.tree.map(lambda x, n=size: x[n:], ready)] if ready_count else []
                yield jax.tree.map(lambda x, n=size: x[:n], ready) if ready_count else ready

    def get_layouts(self, example_shape: tuple[int, ...]) -> tuple[BlockLayout, BlockLayout]:
        """Returns the layout for a short input, and that for a long one."""
        if example_shape not in self._layouts:
            sizes = sizing.get_batch_sizes(self.stages[0].params.count_positions(example_shape))
            small, large = (max(1, size // self.pass_count) for size in sizes)
            functions, params = zip(*self.stages, strict=True)
            large = limit_batch_size(large, _Chain(functions), params, example_shape)
            batch_count = sizing.get_block_batch_count(large * math.prod(example_shape))
            self._layouts[example_shape] = (
                BlockLayout(1, 1, min(small, large)),
                BlockLayout(batch_count, len(self.devices), large),
            )
        return self._layouts[example_shape]

    def list_example_counts(self, example_shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the lengths of two inputs that between them compile every program."""
        small, large = self.get_layouts(example_shape)
        return 1, min(small.batch_size * sizing.get_max_small_batch_count() + 1, math.prod(large))

    def _gather_blocks(self, parts: Iterator[Examples]) -> Iterator[ExampleBlock]:
        """Regroups parts into blocks, of which only the last has padding."""
        buffered: list[Examples] = []
        count, is_long = 0, False
        for part in parts:
            small, large = self.get_layouts(part.shape[1:])
            while len(part) >= (free_count := math.prod(large) - count):
                yield _build_block([*buffered, part[:free_count]], large, is_last=False)
                buffered, count, part, is_long = [], 0, part[free_count:], True
            if len(part):
                buffered.append(part)
                count += len(part)
        if not count:
            return
        # The remainder of a long input is not worth another compilation.
        if is_long or count > small.batch_size * sizing.get_max_small_batch_count():
            yield _build_block(buffered, large, is_last=True)
            return
        remainder = concatenate_results(buffered)
        for start in range(0, count, small.batch_size):
            stop = start + small.batch_size
            yield _build_block([remainder[start:stop]], small, is_last=stop >= count)

    def _run_blocks(self, blocks: Iterator[ExampleBlock]) -> Iterator[tuple[Any, int]]:
        """While the devices compute one block, one thread decodes and another uploads the next."""
        if not (first := next(blocks, None)):
            return
        # One block should not wait for threads to start.
        others = (
            () if first.is_last else threads.prefetch(map(self._upload, threads.prefetch(blocks)))
        )
        in_flight: collections.deque[tuple[Any, int]] = collections.deque()
        for block in itertools.chain([self._upload(first)], others):
            in_flight.append((self._launch(block), block.example_count))
            if len(in_flight) > 1:
                yield _fetch_results(*in_flight.popleft())
        yield _fetch_results(*in_flight.pop())

    def _upload(self, block: ExampleBlock) -> ExampleBlock:
        if len(block.examples) == 1 and block.is_last:  # The call itself uploads it faster.
            return block
        return block._replace(examples=shard(block.examples, self.devices[: len(block.examples)]))

    def _launch(self, block: ExampleBlock) -> Any:
        device_count, _, batch_size = block.examples.shape[:3]
        batch_count = math.ceil(block.example_count / batch_size)
        counts = np.array(
            [len(range(index, batch_count, device_count)) for index in range(device_count)], "i4"
        )
        if (shape := block.examples.shape) not in self._calls:
            self._calls[shape] = self._compile(block.examples, counts)
        inputs = [block.examples]
        for program, prepared, params in self._calls[shape]:
            inputs.append(program(tuple(inputs), counts, prepared, params))
        return inputs[-1]

    def _compile(self, examples: Any, counts: np.ndarray) -> list[tuple[Any, ...]]:
        """Returns each stage's program, prepared variables and parameters, on the devices."""
        devices = self.devices[: len(examples)]
        if len(devices) not in self._device_params:
            release_programs_near_limit()
            all_params = [stage.params for stage in self.stages]
            self._device_params[len(devices)] = replicate(all_params, devices)
        inputs, compiling = [examples], []
        for stage, params in zip(self.stages, self._device_params[len(devices)], strict=True):
            batch_shapes = tuple(jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for x in inputs)
            prepare = get_program(_Preparation(batch_shapes), devices, 1)
            program = get_program(BlockLoop(stage.function), devices, 3)
            prepared = prepare.precompile(counts, params)
            inputs.append(program.precompile(tuple(inputs), counts, prepared, params))
            compiling.append((program, prepare, prepared, params))
        return [
            (program, prepare(counts, params) if jax.tree.leaves(prepared) else prepared, params)
            for program, prepare, prepared, params in compiling
        ]


@dataclasses.dataclass(frozen=True)
class BlockLoop:
    """The loop over one device's share of a block. Equal loops share their compilation."""

    function: Callable[..., Any]
    __name__ = "apply"

    def __call__(
        self, inputs: tuple[Array, ...], batch_count: Int[Array, ""], prepared: Any, params: Any
    ) -> Any:
        @jax.jit  # So that `eval_shape` and the call share one trace.
        def apply_batch(index: Array | int) -> Any:
            return self.function(params.replace(prepared=prepared), *(x[index] for x in inputs))

        if len(inputs[0]) == 1:  # A device without a batch scores padding, in the same time.
            result = self.function(params.replace(prepared=prepared), *(x[0] for x in inputs))
            return jax.tree.map(lambda x: x[None], result)

        def store_batch(index: Array, results: Any) -> Any:
            return jax.tree.map(lambda x, one: x.at[index].set(one), results, apply_batch(index))

        shapes = apply_batch.eval_shape(batch_count)
        empty = jax.tree.map(lambda x: jnp.zeros((len(inputs[0]), *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(jnp.int32(0), batch_count, store_batch, empty)


@dataclasses.dataclass(frozen=True)
class _Preparation:
    """Derives a stage's prepared variables, which depend on the shapes of its inputs alone."""

    input_shapes: tuple[jax.ShapeDtypeStruct, ...]
    __name__ = "prepare"

    def __call__(self, _: Array, params: Preparable) -> Any:
        return params.prepare(*(jnp.zeros(x.shape, x.dtype) for x in self.input_shapes))


@dataclasses.dataclass(frozen=True)
class _Chain:
    functions: tuple[Callable[..., Any], ...]

    def __call__(self, all_params: tuple[Any, ...], batch: Array) -> Any:
        inputs = [batch]
        for function, params in zip(self.functions, all_params, strict=True):
            inputs.append(function(params, *inputs))
        return inputs[-1]


def concatenate_results(results: Iterable[Any]) -> Any:
    first, *rest = results
    return jax.tree.map(lambda *each: np.concatenate(each), first, *rest) if rest else first


def _build_block(parts: list[Examples], layout: BlockLayout, *, is_last: bool) -> ExampleBlock:
    count, example_shape = sum(map(len, parts)), parts[0].shape[1:]
    if len(parts) > 1 or count < math.prod(layout):
        examples = np.zeros((math.prod(layout), *example_shape), np.result_type(*parts))
        np.concatenate(parts, out=examples[:count])
    else:
        (examples,) = parts
    return ExampleBlock(examples.reshape(*layout, *example_shape).swapaxes(0, 1), count, is_last)


def _fetch_results(results: Any, count: int) -> tuple[Any, int]:
    def restore_order(x: np.ndarray) -> np.ndarray:
        return x.swapaxes(0, 1).reshape(-1, *x.shape[3:])[:count]

    return jax.tree.map(restore_order, jax.device_get(results)), count
