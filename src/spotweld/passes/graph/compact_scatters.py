"""Adds a few rows into a large table of halves without a float32 copy of the table.

An embedding's gradient is such a table. Each row that occurs elects one of its occurrences, whose
place in a compact buffer gets the sum. One pass then writes the table.
"""

from __future__ import annotations

from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Constant,
    Graph,
    Lookup,
    Map,
    Node,
    Scatter,
    dense_strides,
    positions,
)
from spotweld.ir.index import ONE, DataAxis, dot, nonnegative, product
from spotweld.ir.rewriter import rewrite
from spotweld.ir.terms import Term, where
from spotweld.ops.operands import is_view

_LEAST_SPARSITY = 2  # rows of the table for each that is added
_LEAST_WIDTH, _LEAST_ELEMENTS = 32, 1 << 22  # below which the further launches cost more


def compact_scatters(graph: Graph) -> Graph:
    candidates = list(filter(_is_sparse, graph.nodes))
    users = graph.users() if candidates else {}
    sparse = {x for x in candidates if all(_is_cast(y) and y.dtype.is_narrow for y in users[x])}

    def rule(builder: GraphBuilder, node: Any, inputs: tuple[Node, ...]) -> Node | None:
        return _compacted(builder, node, *inputs[1:]) if node in sparse else None

    return rewrite(graph, rule) if sparse else graph


def _is_cast(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "cast"


def _is_sparse(node: Any) -> bool:
    if not (isinstance(node, Scatter) and node.combine == "sum" and len(node.lookups) == 1):
        return False
    base, _, picks = node.inputs
    while _is_cast(base):
        base = base.inputs[0]
    is_by_row = node.index[0] == node.lookups[0].axis.expr and len(node.shape) > 1
    if not (is_by_row and is_view(picks) and isinstance(base, Constant) and base.value == 0):
        return False
    rows, count = node.shape[0].hint, product(picks.shape[d] for d in _moving(picks))
    is_large = node.numel.hint >= max(_LEAST_ELEMENTS, _LEAST_WIDTH * rows)
    is_large &= not any(node.lookups[0].axis in entry.axes for entry in node.index[1:])
    is_sparse = nonnegative(count - 1) and count.hint * _LEAST_SPARSITY <= rows
    return is_large and is_sparse and node.device != "cpu"


def _moving(view: Any) -> list[int]:
    used = {axis for entry in view.index for axis in entry.axes}
    return [dim for dim, own in enumerate(positions(view.shape)) if own.atom in used]


def _compacted(builder: GraphBuilder, node: Scatter, values: Node, picks: Node) -> Node:
    (lookup,), device, moving = node.lookups, node.device, _moving(node.inputs[2])
    once = tuple(size if dim in moving else ONE for dim, size in enumerate(picks.shape))
    numbers = builder.iota(dot(positions(once), dense_strides(once)), device, once)
    nobody = builder.constant(-1, DType.I64, device, node.shape[:1])
    distinct = builder.reindex(picks, once, positions(once))
    elected = builder.scatter(nobody, numbers, node.index[:1], [(lookup, distinct)])

    place = Lookup(DataAxis(product(once)))
    places = builder.reindex(elected, once, node.index[:1], lookups=[(lookup, distinct)])
    zeros = builder.constant(0, node.dtype, device, (product(once), *node.shape[1:]))
    lookups = [(place, builder.broadcast(places, values.shape))]
    sums = builder.scatter(zeros, values, (place.axis.expr, *node.index[1:]), lookups, "sum")

    own = Term(builder, builder.spread(elected, node.shape, [0]))
    index = place.axis.expr, *positions(node.shape)[1:]
    found = builder.reindex(sums, node.shape, index, lookups=[(place, own.apply("max", 0).node)])
    return where(own >= 0, Term(builder, found), 0).node
