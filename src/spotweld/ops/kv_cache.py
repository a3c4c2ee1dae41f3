"""Finds where the keys and values of attention lie, behind repeated heads and writes to a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    External,
    Node,
    Reindex,
    Scatter,
    Shape,
    Store,
    Strided,
    dense_strides,
    positions,
)
from spotweld.ir.index import ZERO
from spotweld.ir.structured import Attention, Placed
from spotweld.ops import operands
from spotweld.ops.context import Context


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
