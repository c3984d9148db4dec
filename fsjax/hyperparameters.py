"""Frozen groups of hyper-parameters that are also pytrees."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fsjax.errors import InputError
from fsjax.trees import STATIC, Tree

DTYPES = ("float32", "bfloat16")


def static(default: Any, *, choices: tuple[str, ...] = (), least: float = 0) -> Any:
    """Declares a field that shapes the compiled program, and is the same for a population."""
    limits = {"choices": choices, "least": least}
    return dataclasses.field(default=default, metadata=limits | STATIC)


def traced(default: Any, *, least: float = 0) -> Any:
    """Declares a field that each run of a population may set differently."""
    return dataclasses.field(default=default, metadata={"least": least})


class Hyperparameters(Tree):
    @classmethod
    def list_traced_fields(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if "static" not in field.metadata]

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Builds an instance from the entries that name its fields, and ignores the rest."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: values[name] for name in names if name in values})

    def to_arrays(self) -> Self:
        """Gives each traced field its declared type, so that 1 and 1.0 share a program."""
        types = {int: np.int32, float: np.float32}
        declared = {
            field.name: types.get(type(field.default)) for field in dataclasses.fields(self)
        }
        return self.replace(
            **{
                name: np.asarray(getattr(self, name), declared[name])
                for name in self.list_traced_fields()
            }
        )

    def validate(self) -> None:
        for field in dataclasses.fields(self):
            limits = {key: value for key, value in field.metadata.items() if key != "static"}
            validate_field(field.name, getattr(self, field.name), type(field.default), **limits)


def validate_field(
    name: str,
    value: Any,
    kind: type,
    *,
    choices: tuple[str, ...] = (),
    least: float = 0,
    most: float = math.inf,
) -> None:
    """Raises an error naming the field unless `value` is among its choices or in its range."""
    if choices and value not in choices:
        raise InputError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    if kind in (int, float):
        typed = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        if not (typed and math.isfinite(value) and least <= value <= most):
            number = "a whole number" if kind is int else "a number"
            span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise InputError(f"{name} is {value!r}; it must be {number} {span}")
