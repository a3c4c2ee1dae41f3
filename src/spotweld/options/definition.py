"""How an option is defined, and how its value is checked."""

from __future__ import annotations

import functools
import numbers
import os
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, cast

from spotweld.errors import OptionError


def option(default: Any, doc: str, **facts: Any) -> Any:
    """A field of a group. `doc` is its row in docs/options.md, and `facts` are its Definition's."""
    return field(default=default, metadata={"doc": doc, **facts})


@dataclass(frozen=True)
class Definition:
    name: str  # dotted
    kind: Any  # the field's annotation
    default: Any
    doc: str
    low: float | None = None  # its least value
    affects_code: bool = True  # if not, it stays out of cache keys

    def checked(self, value: Any) -> Any:
        """The value as it is stored: paths as text, lists as tuples."""
        try:
            stored = _converted(value, self.kind)
        except TypeError:
            raise self.refusal(value, describe(self.kind)) from None
        if isinstance(stored, str) and "\0" in stored:
            raise self.refusal(value, "text without a null character")
        if self.low is not None and isinstance(stored, int | float) and not stored >= self.low:
            raise self.refusal(value, f"at least {self.low}")
        return stored

    def refusal(self, value: Any, expected: str) -> OptionError:
        return OptionError(f"option {self.name} must be {expected}, not {value!r}")


def alternatives(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def describe(kind: Any) -> str:
    words: list[str] = []
    for choice in alternatives(kind):
        origin, arguments = typing.get_origin(choice), typing.get_args(choice)
        if origin is Literal:
            words += map(repr, arguments)
        elif origin is tuple:
            words.append(f"a list, each item {describe(arguments[0])}")
        else:
            words.append("a function" if origin is Callable else choice.__name__)
    return " or ".join(word.removesuffix("Type") for word in words)


def _converted(value: Any, kind: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's, say
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    for choice in alternatives(kind):
        origin, arguments = typing.get_origin(choice), typing.get_args(choice)
        if origin is Literal:
            if any(type(value) is type(known) and value == known for known in arguments):
                return value
        elif origin is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            if value is not None:
                return tuple(_converted(item, arguments[0]) for item in items)
        elif callable(value) if origin is Callable else type(value) is choice:
            return value
        elif choice is float and type(value) is int:
            return float(value)
    raise TypeError


class Group:
    """The base of each frozen dataclass `NameOptions`, whose fields are the options `name.*`.

    A field may be a bool, int, float, str, Literal, Callable or `tuple[X, ...]`, or a union.
    """

    affects_code: ClassVar[bool] = True  # for the options that do not say

    def __post_init__(self) -> None:
        for name, definition in definitions_of(cast(Any, type(self))).items():
            object.__setattr__(self, name, definition.checked(getattr(self, name)))


@functools.cache
def definitions_of(group: Any) -> dict[str, Definition]:
    prefix = group.__name__.removesuffix("Options").lower()
    kinds, usual = typing.get_type_hints(group), {"affects_code": group.affects_code}
    return {
        f.name: Definition(
            f"{prefix}.{f.name}", kinds[f.name], f.default, **usual | dict(f.metadata)
        )
        for f in fields(group)
    }
