"""Frozen groups of hyper-parameters that are also pytrees."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from fsjax.errors import InputError
from fsjax.trees import STATIC, Tree


def static(default: Any, *, convert: Callable[[Any], Any] | None = None, **limits: Any) -> Any:
    """Declares a field that shapes the compiled program, and is the same for a population.

    Args:
        default: The default value, whose type is the field's type.
        convert: Turns a config's value into the field's value.
        **limits: The `choices`, `minimum` or `maximum` of `validate_field`.
    """
    metadata = {"limits": limits, "convert": convert} | STATIC
    return dataclasses.field(default=default, metadata=metadata)


def traced(default: Any, **limits: Any) -> Any:
    """Declares a field that each run of a population may set differently.

    Args:
        default: The default value, whose type is the field's type.
        **limits: The `minimum` or `maximum` of `validate_field`.
    """
    return dataclasses.field(default=default, metadata={"limits": limits})


class Hyperparameters(Tree):
    """A section of a config, whose fields are stored by name.

    A field may hold other `Hyperparameters`, or a tuple of them. Their fields join the section.
    """

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Builds an instance from the entries that name its fields, and ignores the rest."""
        return cls().configure(values)

    def configure(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with the fields that `values` names, and ignores its other entries."""
        changes: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            if isinstance(part := getattr(self, field.name), Hyperparameters):
                changes[field.name] = part.configure(values)
            elif field.name in values:
                value, convert = values[field.name], field.metadata.get("convert")
                value = tuple(value) if type(value) is list else value  # JSON has no tuples.
                changes[field.name] = convert(value) if convert else value
        return self.replace(**changes)

    def to_mapping(self) -> dict[str, Any]:
        """Returns the fields by name, as a config or a model file holds them."""
        mapping: dict[str, Any] = {}
        for name, value in vars(self).items():
            parts = _list_parts(value)
            mapping |= {} if parts else {name: value}
            for part in parts:
                mapping |= part.to_mapping()
        return mapping

    def to_arrays(self) -> Self:
        """Gives each traced field its declared type, so that 1 and 1.0 share a program."""
        dtypes = {int: np.int32, float: np.float32}
        changes: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Hyperparameters):
                changes[field.name] = value.to_arrays()
            elif "static" not in field.metadata and isinstance(value, tuple):
                changes[field.name] = tuple(part.to_arrays() for part in value)
            elif "static" not in field.metadata:
                changes[field.name] = np.asarray(value, dtypes.get(type(field.default)))
        return self.replace(**changes)

    def validate(self) -> None:
        """Raises an `InputError` that names the first field with an invalid value."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            validate_field(
                field.name, value, type(field.default), **field.metadata.get("limits", {})
            )
            for part in _list_parts(value):
                part.validate()


def _list_parts(value: Any) -> list[Hyperparameters]:
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, Hyperparameters)]


def validate_field(
    name: str,
    value: Any,
    kind: type,
    *,
    choices: tuple[str, ...] = (),
    minimum: float = 0,
    maximum: float = math.inf,
) -> None:
    """Raises an error naming the field unless `value` is among its choices or in its range."""
    if choices and value not in choices:
        raise InputError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    if kind in (int, float):
        is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        if not (is_number and math.isfinite(value) and minimum <= value <= maximum):
            number = "a whole number" if kind is int else "a number"
            limits = f"from {minimum:g} to {maximum:g}"
            limits = f"of at least {minimum:g}" if maximum == math.inf else limits
            raise InputError(f"{name} is {value!r}; it must be {number} {limits}")
