"""Writes out a small operand that repeats along a short fastest dimension.

A group's statistics in a channels-last group norm are one. Once they are there for each channel,
vectors run along all channels, and no longer stop at the end of each group.
"""

from __future__ import annotations

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Graph, Map, Node, Reindex, dense_strides, positions
from spotweld.ir.index import ONE
from spotweld.ir.rewriter import rewrite
from spotweld.ops.operands import is_view, stored
from spotweld.passes.layouts import grains

_SHORT = 32  # elements
_LARGE, _LEAST_REUSE = 1 << 18, 64  # elements of the result, and those for each that is written


def widen_short_broadcasts(graph: Graph) -> Graph:
    found = grains(graph)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Map) or node.numel.hint < _LARGE:
            return None
        order = [dim for dim in found[node].order(node) if node.shape[dim] != 1]
        run = (node.shape[order[-1]].constant if len(order) > 2 else None) or _SHORT
        if run >= _SHORT or run % (16 if node.device == "cpu" else 4) == 0:
            return None
        return builder.rebuild(node, tuple(_widened(builder, x, order) for x in inputs))

    return rewrite(graph, rule)


def _widened(builder: GraphBuilder, x: Node, order: list[int]) -> Node:
    if not (isinstance(x, Reindex) and is_view(x)):
        return x
    axes, (*_, before, last) = {axis for entry in x.index for axis in entry.axes}, order
    moving = [dim for dim, position in enumerate(positions(x.shape)) if position.atom in axes]
    shape = tuple(size if dim in (*moving, last) else ONE for dim, size in enumerate(x.shape))
    if last in moving or before not in moving:
        return x
    small = builder.reindex(x, shape, positions(shape))
    if _LEAST_REUSE * small.numel.hint > x.numel.hint:
        return x
    slowest_first = [*(dim for dim in range(len(shape)) if dim not in order), *order]
    return builder.broadcast(stored(builder, small, dense_strides(shape, slowest_first)), x.shape)
