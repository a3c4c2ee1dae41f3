"""Turns the lowering of an operation into the function that adds it to the active fusion."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy

from spotweld.fusion.container import IrContainer, active_fusion
from spotweld.fusion.datatypes import DataType
from spotweld.fusion.errors import WrongType
from spotweld.fusion.values import OPERATIONS, Equality, Operation, TensorView, Val
from spotweld.ir.graph import Origin, map_leaves

_OUR_FOLDER = str(Path(__file__).parent)


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def plain_number(value: Any) -> Any:
    """A number of exactly one of Python's own types, or None if it is no number."""
    if isinstance(value, bool | numpy.bool_):
        return bool(value)
    kinds: Any = ((numbers.Integral, int), (numbers.Real, float), (numbers.Complex, complex))
    return next((plain(value) for kind, plain in kinds if isinstance(value, kind)), None)


def _plain(value: Any, fusion: IrContainer, name: str) -> Any:
    """Only these few types are kept, so nothing of the user's can become code in a script."""
    if isinstance(value, Equality):
        value = value.recorded()
    if isinstance(value, Val):
        fusion._check_owned(value, name)
        return value
    if value is None or isinstance(value, DataType):
        return value
    if isinstance(value, list | tuple | range):
        return [_plain(item, fusion, name) for item in value]
    if (number := plain_number(value)) is None:
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise WrongType(
            f"{name} must be a value of this fusion, a number, a DataType or a list, not a {kind}"
        )
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise WrongType(f"{name} must fit 64 bits, not be {number}")
    return number


def recorded(
    lower: Callable[..., Any], name: str | None = None, keywords: Sequence[str] = ()
) -> Callable[..., Any]:
    """`lower` takes a Lowering and then the operation's arguments, with a Value for each Val.

    `keywords` names them for one that takes any.
    """
    name = name or lower.__name__.rstrip("_")
    label = name if name == "define_scalar" else f"ops.{name}"
    parameters = [
        inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in keywords
    ]
    parameters = parameters or list(inspect.signature(lower).parameters.values())[1:]
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])

    @functools.wraps(lower)
    def record(*args: Any, **kwargs: Any) -> Any:
        fusion = active_fusion(label)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{label}{signature}: {error}") from None
        bound.apply_defaults()
        arguments = {k: _plain(v, fusion, f"{label}: {k}") for k, v in bound.arguments.items()}
        operation = Operation(name, lower, arguments, Origin(label, _users_line()))
        fusion._draft.builder.origin = operation.origin
        drafts = lower(fusion._draft, **substituted(operation, lambda val: val._draft))
        operation.result = map_leaves(
            lambda draft: (
                draft and (TensorView if draft.is_tensor else Val)(fusion, draft, operation)
            ),
            drafts,
        )
        fusion._operations.append(operation)
        return map_leaves(lambda val: val, operation.result)  # a list of the caller's own

    record.__name__ = record.__qualname__ = name
    record.__signature__ = signature  # type: ignore[attr-defined]
    OPERATIONS[name] = record
    return record


def substituted(operation: Operation, find: Callable[[Val], Any]) -> dict[str, Any]:
    """An operation's arguments, with what `find` gives for each value."""
    return {
        name: map_leaves(lambda x: find(x) if isinstance(x, Val) else x, argument)
        for name, argument in operation.arguments.items()
    }
