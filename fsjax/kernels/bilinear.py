"""A JAX primitive for bilinear functions, such as products and convolutions, with chosen gradients.

`jax.custom_vjp` would also choose the gradients, but it rules out forward-mode differentiation, and
under `vmap` it batches each gradient separately. XLA does not recognise a convolution's gradient
that was batched in that way, and so does not use cuDNN's kernels for it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

BinaryFunction = Callable[[Array, Array], Array]
# The positions of the three arrays in `z = forward(x, y)`.
X, Y, Z = range(3)


@dataclasses.dataclass(frozen=True)
class Bilinear:
    """A function `z = forward(x, y)` that is linear in each argument.

    Attributes:
        forward: Computes `z` from `(x, y)`.
        x_gradient: Computes the cotangent of `x` from `y` and the cotangent of `z`.
        y_gradient: Computes the cotangent of `y` from `x` and the cotangent of `z`. A gradient that
            is None is the transpose of `forward`, which is taken after any `vmap`.
    """

    forward: BinaryFunction
    x_gradient: BinaryFunction | None = None
    y_gradient: BinaryFunction | None = None

    def __call__(self, x: Array, y: Array, z_shape: tuple[int, ...], z_dtype: Any = None) -> Array:
        """Computes `z`, which has the shape `z_shape` and by default the type of `x`."""
        shapes = (
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            jax.ShapeDtypeStruct(y.shape, y.dtype),
            jax.ShapeDtypeStruct(z_shape, z_dtype or x.dtype),
        )
        # The functions are traced during lowering, which is outside the caller's precision context.
        precision = jax.config.values["jax_default_matmul_precision"]
        return _PRIMITIVE.bind(x, y, function=self, shapes=shapes, output=Z, precision=precision)


def _evaluate(
    a: Array, b: Array, *, function: Bilinear, shapes: tuple, output: int, precision: Any
) -> Array:
    """Computes the array at position `output` from `a` and `b`, which are the other two."""

    def apply_linear(operand: Array) -> Array:
        return function.forward(operand, a) if output == X else function.forward(a, operand)

    with jax.default_matmul_precision(precision):
        if explicit := (function.x_gradient, function.y_gradient, function.forward)[output]:
            return explicit(a, b)
        return jax.linear_transpose(apply_linear, shapes[output])(b)[0]


def _infer_output(a: Any, b: Any, *, shapes: tuple, output: int, **_: Any) -> Any:
    sharding = a.sharding.update(spec=jax.sharding.PartitionSpec())
    shape = shapes[output]
    return a.update(shape=shape.shape, dtype=shape.dtype, weak_type=False, sharding=sharding)


def _transpose(cotangent: Any, a: Any, b: Any, *, output: int, **params: Any) -> list[Any]:
    """The cotangent of an operand is the same primitive, with that operand as its output."""
    arrays = [a, b]
    arrays.insert(output, ad.instantiate_zeros(cotangent))
    linear = next(i for i, array in enumerate(arrays) if ad.is_undefined_primal(array))
    del arrays[linear]
    result = _PRIMITIVE.bind(*arrays, output=linear, **params)
    return [result, None] if ad.is_undefined_primal(a) else [None, result]


def _batch(
    operands: tuple, dims: tuple, *, function: Bilinear, shapes: tuple, output: int, precision: Any
) -> tuple[Array, int]:
    """Binds the primitive again, with functions that map over a new leading axis."""
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    arrays = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)
    ]
    axes = [None if dim is None else 0 for dim in dims]
    axes.insert(output, 0)
    if axes[Z] is None:  # `z` has the new axis whenever `x` or `y` has it.
        arrays[1], axes[Z] = jnp.broadcast_to(arrays[1], (size, *arrays[1].shape)), 0

    def map_function(binary: BinaryFunction | None, position: int) -> Any:
        if binary is None:
            return None
        mapped = jax.vmap(binary, tuple(axis for i, axis in enumerate(axes) if i != position))
        return mapped if axes[position] == 0 else lambda a, b: mapped(a, b).sum(0)

    batched = Bilinear(
        map_function(function.forward, Z),
        map_function(function.x_gradient, X),
        map_function(function.y_gradient, Y),
    )
    shapes = tuple(
        shape if axis is None else jax.ShapeDtypeStruct((size, *shape.shape), shape.dtype)
        for shape, axis in zip(shapes, axes, strict=True)
    )
    params = {"shapes": shapes, "output": output, "precision": precision}
    return _PRIMITIVE.bind(*arrays, function=batched, **params), 0


_PRIMITIVE = Primitive("bilinear")
_PRIMITIVE.def_impl(_evaluate)
_PRIMITIVE.def_abstract_eval(_infer_output)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(
    _PRIMITIVE,
    lambda tangent, a, b, **params: _PRIMITIVE.bind(tangent, b, **params),
    lambda tangent, a, b, **params: _PRIMITIVE.bind(a, tangent, **params),
)
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
