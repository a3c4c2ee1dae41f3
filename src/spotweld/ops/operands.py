"""Puts values into memory for a library, with a copy only where no view will do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Concat,
    Constant,
    External,
    Iota,
    Lookup,
    Map,
    Node,
    Reindex,
    Scalar,
    Shape,
    Store,
    Strided,
    at,
    dense_strides,
    positions,
    slowest_first,
)
from spotweld.ir.index import ZERO, DataAxis, Expr, dot, nonnegative
from spotweld.ir.ops import PRIMITIVES
from spotweld.ir.structured import Placed, Structured

ALIGNMENT = 16  # bytes, at multiples of which tensor cores want their rows
_CHEAP, _MOST_INLINED = 24, 64  # instructions for each element, and nodes
_BROADCAST = 32  # elements, from which on a value serves many


def is_view(node: Node) -> bool:
    return isinstance(node, Reindex) and not (node.mask or node.lookups)


def is_cheap(value: Node) -> bool:
    """Whether a few instructions compute an element from what is in memory anyway.

    What is broadcast from much less is computed once for many elements, and counts little.
    """
    cost, pending, seen = 0.0, [value], set[Node]()
    while pending and cost <= _CHEAP and len(seen) <= _MOST_INLINED:
        if (node := pending.pop()) in seen or isinstance(node, Constant | Iota | Scalar):
            continue
        seen.add(node)
        own = _CHEAP // 3  # a load
        if isinstance(node, Map | Reindex | Concat):
            pending += node.inputs
            own = _CHEAP * (len(node.inputs) - 1) + len(getattr(node, "mask", ()))
        own = PRIMITIVES[node.op].cost if isinstance(node, Map) else own
        cost += own if _BROADCAST * node.numel.hint > value.numel.hint else own / _BROADCAST
    return not pending and cost <= _CHEAP


def readable(x: Placed) -> Node:
    """For a kernel that reads each element many times: cheap arithmetic is done in place."""
    return x.value if is_cheap(x.value) else x.memory


def through(view: Any, strides: Shape) -> tuple[Shape, Expr] | None:
    """The strides and the offset that a Reindex has, if any, when its source has these strides."""
    if not is_view(view):
        return None
    place, own = dot(view.index, strides), positions(view.shape)
    steps = {axis.expr: step for axis, step in place.strides().items()}
    # Libraries look at the strides of dimensions of size one too.
    usual = zip(own, dense_strides(view.shape), strict=True)
    found = tuple(step if i == 0 else steps.get(i, ZERO) for i, step in usual)
    start = at(place, (ZERO,) * len(own))
    is_affine = start + dot(own, found) == place and all(map(nonnegative, found))
    return (found, start) if is_affine else None


def same_strides(shape: Shape, first: Shape, second: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))


def order_of(strides: Shape) -> list[int]:
    return slowest_first([stride.hint for stride in strides])


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill their memory, in any order of the dimensions."""
    return same_strides(shape, strides, dense_strides(shape, order_of(strides)))


def channels_last(shape: Shape) -> Shape:
    return dense_strides(shape, [0, *range(2, len(shape)), 1])


def base_of(memory: Node) -> Node:
    while isinstance(memory, Strided):
        memory = memory.inputs[0]
    return memory


def offset_of(memory: Node) -> Expr:
    return memory.offset + offset_of(memory.inputs[0]) if isinstance(memory, Strided) else ZERO


def is_aligned(memory: Node, strides: Sequence[Expr] = ()) -> bool:
    """Whether it starts at an aligned distance from its base, and these strides keep that."""
    return all(n * memory.dtype.size % ALIGNMENT == 0 for n in (offset_of(memory), *strides))


def has_aligned_rows(memory: Any) -> bool:
    steps = zip(memory.shape, memory.strides, strict=True)
    return is_aligned(memory, [step for size, step in steps if size != 1 and step != 1])


def strided(
    builder: GraphBuilder, memory: Any, shape: Shape, strides: Shape, offset: Expr = ZERO
) -> Node:
    if (shape, strides, offset) == (memory.shape, memory.strides, ZERO):
        return memory
    return builder.derive(
        Strided, memory, inputs=(memory,), shape=shape, strides=strides, offset=offset
    )


def in_place(builder: GraphBuilder, value: Node) -> Any:
    """The value where it lies, or None if it is no view of what is in memory already."""
    source = value.inputs[0] if is_view(value) else value
    if not isinstance(source, External | Store | Strided) or source.strides is None:
        return None
    if source is value:
        return value
    found = through(value, source.strides)
    return found and strided(builder, source, value.shape, *found)


def stored(builder: GraphBuilder, value: Node, strides: Shape | None = None) -> Node:
    """The value in aligned memory with these strides, which by default are row-major."""
    strides, view = strides or dense_strides(value.shape), in_place(builder, value)
    if not (view and same_strides(value.shape, view.strides, strides) and is_aligned(view)):
        view = builder.derive(Store, value, inputs=(value,), strides=strides, fresh=False)
    return strided(builder, view, value.shape, strides)


def placed(builder: GraphBuilder, value: Node, memory: Node | None = None) -> Placed:
    """Without `memory`, it lies as in eager: a view stays a view, and the rest is row-major."""
    if memory is None and (memory := in_place(builder, value)) is None and is_view(value):
        (source,) = value.inputs
        strides = source.strides if isinstance(source, Structured) else dense_strides(source.shape)
        if found := through(value, strides):
            memory = strided(builder, stored(builder, source, strides), value.shape, *found)
    return builder.derive(Placed, value, inputs=(value, memory or stored(builder, value)))


def laid_out(builder: GraphBuilder, value: Node, strides: Shape) -> Placed:
    return placed(builder, value, stored(builder, value, strides))


def viewed(builder: GraphBuilder, x: Placed, view: Callable[[Node], Node]) -> Placed:
    """Takes a view of both of its forms. One that strides cannot express is copied, row-major."""
    value = view(x.value)
    return placed(builder, value, in_place(builder, view(x.memory)) or stored(builder, value))


def converted(builder: GraphBuilder, x: Placed, value: Node) -> Placed:
    """Another value of the same rank, in the order that this one has in memory."""
    return laid_out(builder, value, dense_strides(value.shape, order_of(x.memory.strides)))


def padded(builder: GraphBuilder, x: Node, extra: Sequence[int]) -> Node:
    """With so many zeros at the end of each dimension."""
    shape = tuple(size + more for size, more in zip(x.shape, extra, strict=True))
    own = positions(shape)
    mask = [size - 1 - i for size, i in zip(x.shape, own, strict=True)]
    index = [ZERO if size == 1 else i for size, i in zip(x.shape, own, strict=True)]
    return builder.reindex(x, shape, index, mask)


def checked(builder: GraphBuilder, picks: Node, count: Expr, wraps: bool = False) -> Node:
    """Positions as int32, for a kernel that cannot report one outside of `count` by itself."""
    lookup, shape = _shared_lookup(count, wraps), (count,)
    every = builder.cast(builder.iota(positions(shape)[0], picks.device, shape), DType.I32)
    lookups = [(lookup, builder.cast(picks, DType.I64))]
    return builder.reindex(every, picks.shape, [lookup.axis.expr], lookups=lookups)


@lru_cache(maxsize=16)
def _shared_lookup(count: Expr, wraps: bool) -> Lookup:
    """With it, one kernel checks a table for all that read it."""
    return Lookup(DataAxis(count), wraps)
