"""Index set splitting: finds the stretches of a row in which no mask or clamp changes its side.

Inside a padding's borders, or within one part of a concat, a vector then takes plain loads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ZERO, Axis, Expr, nonnegative
from spotweld.ir.kernel import Access, Bind, Guard, Indexed, Op, Test, Value, stride_along
from spotweld.targets.cpu.vectorization import Vectorization

_FEWEST_VECTORS, _MOST_STRETCHES = 4, 3
_MOST_VALUES = 400  # of all stretches together, which bounds the time to build


@dataclass(frozen=True)
class Stretch:
    """What is known at the positions from `low` up to `high`."""

    low: Expr
    high: Expr
    settled: dict[Value, bool]
    indices: dict[Value, Expr]  # of the accesses that move evenly here

    def simplifies(self, value: Value) -> bool:
        is_moved = isinstance(value, Access) and self.indices.get(value, value.index) != value.index
        return is_moved or value in self.settled


def find_stretches(nest: Vectorization) -> list[Stretch]:
    """The long ones along the last axis."""
    last, body = nest.last, list(filter(nest.is_vector, nest.kernel.body))
    if last is None:
        return []
    # Each of these changes its sign at an edge.
    signs = {value.index for value in body if isinstance(value, Test)}
    for value in _by_position(body):
        clamps = (x for x in value.index.applications() if x.op in ("min", "max"))
        signs.update(clamp.left - clamp.right for clamp in clamps)
    shortest = max(_FEWEST_VECTORS * nest.lanes, last.extent.hint // (_MOST_STRETCHES + 1) + 1)
    spans = [x for x in _spans(signs, last, ZERO, last.extent, shortest) if x != (0, last.extent)]
    if len(spans) * len(body) > _MOST_VALUES:
        return []
    return [_stretch(body, last, low, high) for low, high in spans]


def _spans(
    signs: set[Expr], last: Axis, low: Expr, high: Expr, shortest: int
) -> Iterator[tuple[Expr, Expr]]:
    """An edge of a nested clamp shows only once the inner one is settled."""
    place, edges = Axis(high - low), set()
    for sign in (sign.substitute({last: low + place.expr}) for sign in signs):
        step, first = (stride_along(sign, place) or ZERO).constant, sign.substitute({place: ZERO})
        if step and not first.axes:
            edges.add(low + ((step - 1 - first) // step if step > 0 else first // -step + 1))
    inner = sorted(
        (x for x in edges if low.hint < x.hint < high.hint), key=lambda x: (x.hint, str(x))
    )
    if not inner:
        yield low, high
        return
    for start, end in itertools.pairwise([low, *inner, high]):
        if end.hint - start.hint >= shortest:
            yield from _spans(signs, last, start, end, shortest)


def _stretch(body: list[Value], last: Axis, low: Expr, high: Expr) -> Stretch:
    place, found = Axis(high - low), Stretch(low, high, {}, {})
    for value in _by_position(body):
        index = value.index.substitute({last: low + place.expr})
        if isinstance(value, Access) and stride_along(index, place) is not None:
            found.indices[value] = index.substitute({place: last.expr - low})
        elif isinstance(value, Test) and (nonnegative(index) or nonnegative(-1 - index)):
            found.settled[value] = nonnegative(index)
    for flag in (value for value in body if value.dtype is DType.BOOL):
        if (holds := _combined(flag, list(map(found.settled.get, flag.args)))) is not None:
            found.settled[flag] = holds
    return found


def _by_position(body: list[Value]) -> Iterator[Indexed]:
    """The tests and accesses whose indices depend on no data."""
    for value in body:
        if isinstance(value, Test | Access) and not any(isinstance(x, Bind) for x in value.args):
            yield value


def _combined(flag: Value, known: list[bool | None]) -> bool | None:
    if isinstance(flag, Guard):
        return known[0]
    op = flag.op if isinstance(flag, Op) else None
    if op == "bit_not":
        return None if known[0] is None else not known[0]
    if op not in ("bit_and", "bit_or"):
        return None
    decisive = op == "bit_or"
    return decisive if decisive in known else None if None in known else not decisive
