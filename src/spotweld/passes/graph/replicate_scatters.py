"""Spreads a scatter-add into a small table over replicas, so that atomics seldom collide."""

from __future__ import annotations

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Graph, Node, Reindex, Scatter, Shape, dense_strides, positions
from spotweld.ir.index import as_expr, dot
from spotweld.ir.rewriter import rewrite
from spotweld.ops.operands import is_view
from spotweld.passes.layouts import grains

_LARGEST_TABLE, _ALL_REPLICAS, _MOST_REPLICAS = 1 << 13, 1 << 19, 1024  # elements, and a count
_COLLISIONS = 1024  # additions into each element, from which they take longer than another launch
_MANY = 1 << 17  # additions in all, from which an eighth of that does


def replicate_scatters(graph: Graph) -> Graph:
    crowded = set(filter(_is_crowded, graph.nodes))
    if not crowded:
        return graph
    orders = grains(graph)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in crowded or not isinstance(node, Scatter):
            return None
        base, values, *picks = inputs
        own, order = positions(values.shape), orders[node.inputs[1]].order(node.inputs[1])
        moving = {axis for x in picks for entry in _index_of(x) for axis in entry.axes}
        dims = [dim for dim in order if own[dim].axes & moving]
        count = min(_ALL_REPLICAS // base.numel.hint, _MOST_REPLICAS)
        replicas = as_expr(1 << count.bit_length() - 1)
        replica = dot((own[d] for d in dims), dense_strides(tuple(values.shape[d] for d in dims)))
        # Neighbouring threads should add to neighbouring addresses.
        dim = len(base.shape) if order[-1] in dims else 0
        shape = (*base.shape[:dim], replicas, *base.shape[dim:])
        index = (*node.index[:dim], replica % replicas, *node.index[dim:])
        zeros = builder.constant(0, base.dtype, base.device, shape)
        spread = builder.scatter(
            zeros, values, index, list(zip(node.lookups, picks, strict=True)), "sum"
        )
        return builder.map(
            "add", base, builder.reshape(builder.reduce("sum", spread, [dim]), base.shape)
        )

    return rewrite(graph, rule)


def _index_of(x: Node) -> Shape:
    return x.index if isinstance(x, Reindex) and is_view(x) else positions(x.shape)


def _is_crowded(node: Node) -> bool:
    if not (isinstance(node, Scatter) and node.combine == "sum" and node.lookups):
        return False
    size = node.numel.constant or 0
    is_small = node.device != "cpu" and node.dtype.is_float and 0 < size <= _LARGEST_TABLE
    additions = node.inputs[1].numel.hint
    is_slow = additions >= max(_MANY, _COLLISIONS // 8 * size)
    return is_small and (is_slow or additions >= _COLLISIONS * size)
