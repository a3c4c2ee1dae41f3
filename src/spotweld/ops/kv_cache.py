"""Finds where the keys and values of attention lie, behind repeated heads and page tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    External,
    Map,
    Node,
    Reindex,
    Scatter,
    Shape,
    Store,
    Strided,
    at,
    dense_strides,
    positions,
)
from spotweld.ir.index import ZERO, Expr, dot
from spotweld.ir.structured import Attention, Placed
from spotweld.ir.tiled import Paged
from spotweld.ops import operands
from spotweld.ops.context import Context

_SWIZZLED_LINES = 8  # TMA fills a tile in multiples of these


def unrepeated(builder: GraphBuilder, x: Node) -> Node | None:
    """The keys or values before each head was repeated for its group of queries."""
    head = positions(x.shape)[1]
    divisions = (
        (a for entry in x.index for a in entry.applications()) if isinstance(x, Reindex) else ()
    )
    for group in {a.right for a in divisions if a.op == "floordiv" and a.left == head}:
        shared = builder.slice(x, 1, ZERO, x.shape[1] // group, group)
        if shared.shape[1] * group == x.shape[1] and repeated(builder, shared, x.shape) is x:
            return shared
    return None


def repeated(builder: GraphBuilder, x: Node, queries: Sequence[Any]) -> Node:
    shape = (*queries[:2], *x.shape[2:])
    batch, head, *rest = positions(shape)
    return builder.reindex(x, shape, (batch % x.shape[0], head // (shape[1] // x.shape[1]), *rest))


def _source_of(x: Node) -> Node:
    return x.inputs[0] if operands.is_view(x) else x


def _own_strides(x: Node) -> Shape | None:
    """Of a tensor in memory, or of one that the graph has just written to."""
    base = x
    while isinstance(base, Scatter):
        base = base.inputs[0]
    if not isinstance(base, External | Store | Strided) or base.strides is None:
        return None
    return base.strides if base is x or operands.is_dense(base.shape, base.strides) else None


def kept_strides(c: Context, old: Placed) -> Shape | None:
    """Of what an operand is a view of, if that is in memory anyway, as a cache is."""
    source = _source_of(old.value)
    stores = (x.strides for x in c.users[source] if isinstance(x, Store) and x.fresh)
    return _own_strides(source) or next(stores, None)


def shared_heads(c: Context, node: Attention) -> list[Placed]:
    """The keys and the values with each head once, if both were repeated alike."""
    keys, values = (unrepeated(c.builder, c[x.value]) for x in node.inputs[1:3])
    if not (keys and values and keys.shape[:2] == values.shape[:2]):
        return []
    return [
        _where_it_lies(c, node, x, own)
        for x, own in zip((keys, values), node.inputs[1:3], strict=True)
    ]


def _where_it_lies(c: Context, node: Attention, x: Node, old: Placed) -> Placed:
    """Or else laid out as the queries are. `x` is a view of the old operand."""
    builder, source, kept = c.builder, _source_of(x), kept_strides(c, old)
    view = operands.in_place(builder, x)
    if not view and kept and source is c[_source_of(old.value)]:
        whole = operands.stored(builder, source, kept)
        view = whole if source is x else operands.in_place(builder, builder.rebuild(x, (whole,)))
    if view and view.strides[-1] == 1 and operands.has_aligned_rows(view):
        return operands.placed(builder, x, view)
    order = [dim for dim in operands.order_of(node.inputs[0].memory.strides) if dim != 3]
    return operands.laid_out(builder, x, dense_strides(x.shape, [*order, 3]))


def in_pages(c: Context, node: Attention) -> list[Paged]:
    """The keys and the values with each head once, if both are gathered page by page."""
    builder, given = c.builder, (c[x.value] for x in node.inputs[1:3])
    keys, values = (_paged(builder, unrepeated(builder, x) or x) for x in given)
    return [keys, values] if keys and values and keys.shape[:2] == values.shape[:2] else []


def _paged(builder: GraphBuilder, x: Node) -> Paged | None:
    gather = _source_of(x)
    if not (isinstance(gather, Reindex) and len(gather.lookups) == 1 and not gather.mask):
        return None
    (source, picks), (lookup,) = gather.inputs, gather.lookups
    if isinstance(picks, Map) and picks.op == "cast" and picks.inputs[0].dtype is DType.I32:
        (picks,) = picks.inputs  # it was widened after its broadcast
    view = x.index if isinstance(x, Reindex) and x is not gather else positions(x.shape)
    batch, _, key, _ = positions(x.shape)
    index = [at(entry, view) for entry in gather.index]
    remainders = (a for entry in index for a in entry.applications() if a.op == "mod")
    size = next((a.right for a in remainders if a.left == key), x.shape[2])
    strides = _own_strides(source)
    if not (strides and size.constant and size % _SWIZZLED_LINES == 0 and x.shape[2] % size == 0):
        return None
    picks, shape = builder.reindex(picks, x.shape, view), (x.shape[0], x.shape[2] // size)
    row, entry = positions(shape)
    table = builder.reindex(picks, shape, (row, ZERO, entry * size, ZERO))
    layout = _pool_layout(dot(index, strides), lookup.axis.expr, x.shape, size)
    if not layout or builder.reindex(table, x.shape, (batch, key // size)) is not picks:
        return None
    pages = (lookup.axis.extent,)
    whole = operands.in_place(builder, source) or operands.stored(builder, source, strides)
    pool = operands.strided(builder, whole, (*pages, x.shape[1], size, x.shape[3]), *layout)
    numbers = operands.checked(builder, table, *pages, lookup.wraps)
    return builder.derive(Paged, x, inputs=(pool, operands.stored(builder, numbers)))


def _pool_layout(place: Expr, page: Expr, shape: Shape, size: Expr) -> tuple[Shape, Expr] | None:
    """The strides and the offset of (pages, heads, lines, width), given an element's place."""
    _, head, key, column = positions(shape)
    digits, steps = (page, head, key % size, column), place.by_axes()
    strides = tuple(steps.get((x.atom,), ZERO) if x.atom else ZERO for x in digits)
    offset = steps.get((), ZERO)
    is_plain = strides[3] == 1 and all(
        x.hint > 0 or i == 0 for x, i in zip(strides, digits, strict=True)
    )
    return (strides, offset) if is_plain and dot(digits, strides) + offset == place else None
