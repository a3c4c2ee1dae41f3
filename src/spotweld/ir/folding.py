"""Constant folding and common subexpression elimination in a Kernel, by the ranges of integers."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.index import Axis, Expr, nonnegative
from spotweld.ir.kernel import Bind, Index, Indexed, Kernel, Literal, Load, Op, Test, Value, Write

_LIMIT = 2**30  # so that no narrowed value comes near the end of an int32
_COMPARISONS = ("eq", "ne", "lt", "le")


def folded(kernel: Kernel) -> Kernel:
    """Without the tests that its domain settles, and what they switch off."""
    shared: dict[tuple[Any, ...], Value] = {}
    lookups: dict[tuple[tuple[Value, ...], Expr], Bind] = {}
    positions: dict[Axis, Expr] = {}

    def rule(value: Value) -> Value:
        if isinstance(value, Bind):
            first = lookups.setdefault((value.args, value.axis.extent), value)
            positions[value.axis] = first.axis.expr
            return first
        if isinstance(value, Indexed) and not value.index.axes.isdisjoint(positions):
            value = replace(value, index=value.index.substitute(positions))
        value = _fold(value)
        fields = (x.hex() if isinstance(x, float) else x for x in vars(value).values())
        return (
            value if isinstance(value, Write) else shared.setdefault((type(value), *fields), value)
        )

    return _pruned(kernel.rewritten(rule))


def _pruned(kernel: Kernel) -> Kernel:
    return kernel.only(kernel.writes)


def _constant(value: Value) -> float | None:
    return value.value if isinstance(value, Literal) else None


def _fold(value: Value) -> Value:
    if isinstance(value, Test) and (nonnegative(value.index) or nonnegative(-1 - value.index)):
        return value if value.args else Literal(value=nonnegative(value.index), dtype=DType.BOOL)
    if type(value) is Load and value.masked and (wanted := _constant(value.args[0])) is not None:
        unread = Literal(value=value.dtype.convert(0), dtype=value.dtype)
        return replace(value, masked=False, args=value.args[1:]) if wanted else unread
    if not isinstance(value, Op):
        return value
    known = list(map(_constant, value.args))
    if value.op == "where" and known[0] is not None:
        return value.args[1 if known[0] else 2]
    if value.op == "where" and value.args[1] is value.args[2]:
        return value.args[1]
    if value.op == "bit_not" and value.dtype is DType.BOOL and known[0] is not None:
        return Literal(value=not known[0], dtype=DType.BOOL)
    if value.op in ("bit_and", "bit_or") and value.dtype is DType.BOOL:
        for own, other in (value.args, value.args[::-1]):
            if isinstance(own, Literal):
                return other if bool(own.value) == (value.op == "bit_and") else own
    return value


def _is_narrow(position: Index) -> bool:
    return nonnegative(_LIMIT - position.index) and nonnegative(_LIMIT + position.index)


def with_narrow_positions(kernel: Kernel) -> Kernel:
    """A position that is cast to 32 bits or fewer is made in 32 bits, if it fits."""

    def rule(value: Value) -> Value:
        if isinstance(value, Op) and value.op == "cast" and value.dtype.size <= 4:
            (source,) = value.args
            if isinstance(source, Index) and _is_narrow(source):
                return replace(value, args=(replace(source, dtype=DType.I32),))
        return value

    result = kernel.rewritten(rule)
    return kernel if result.body == kernel.body else _pruned(result)


def with_narrow_comparisons(kernel: Kernel) -> Kernel:
    """Compares int64 values in 32 bits where they fit, as positions and pooling's argmaxes do."""
    narrow: dict[Value, Value | None] = {}

    def narrowed(value: Value) -> Value | None:
        if value not in narrow:
            narrow[value] = found(value)
        return narrow[value]

    def found(value: Value) -> Value | None:
        if isinstance(value, Literal):
            return replace(value, dtype=DType.I32) if abs(value.value) < _LIMIT else None
        if isinstance(value, Index):
            return Op(op="cast", args=(value,), dtype=DType.I32) if _is_narrow(value) else None
        if not isinstance(value, Op):
            return None
        first, *others = value.args
        if value.op == "cast" and first.dtype.is_integer and first.dtype.size < 4:
            return replace(value, dtype=DType.I32)
        if value.op == "cast" and first.dtype is DType.I32:
            return first
        if value.op == "where" and all(map(narrowed, others)):
            return replace(value, args=(first, *map(narrow.get, others)), dtype=DType.I32)  # type: ignore[arg-type]
        return None

    def is_shared(value: Value) -> bool:
        axes = kernel.varies_with.get(value)
        return axes is not None and axes.isdisjoint(kernel.columns[-1:])

    @cache
    def clamped(bound: Value) -> Value:
        """An int32 that compares with every narrow position as `bound` does."""
        for op, end in (("min", _LIMIT + 1), ("max", -_LIMIT - 1)):
            bound = Op(op=op, args=(bound, Literal(value=end, dtype=DType.I64)), dtype=DType.I64)
        return Op(op="cast", args=(bound,), dtype=DType.I32)

    def rule(value: Value) -> Value:
        if not isinstance(value, Op) or value.op not in _COMPARISONS:
            return value
        if value.args[0].dtype is not DType.I64:
            return value
        args = [narrowed(arg) for arg in value.args]
        for side, (bound, position) in enumerate((value.args, value.args[::-1])):
            # A length or an edge that a whole row shares is clamped once for all its positions.
            if isinstance(position, Index) and is_shared(bound) and not is_shared(position):
                args[side] = args[side] or clamped(bound)
        return replace(value, args=tuple(filter(None, args))) if all(args) else value

    result = kernel.rewritten(rule)
    return kernel if result.body == kernel.body else _pruned(result)
