"""Takes the small column sums that only leave a GPU's graph, such as biases' gradients, in bands.

Blocks that share such a sum need a second launch to merge their totals, which takes a third of its
time. Merged by a kernel of its own, those of many sums can wait, and share one launch.
"""

from __future__ import annotations

import math

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Graph, Map, Node, Reduce, Reindex, Store, Strided
from spotweld.ir.index import as_expr
from spotweld.ir.rewriter import rewrite
from spotweld.passes.layouts import grains

_BANDS, _USUAL_BANDS = range(192, 400), 264  # about two blocks for each multiprocessor
_ROWS, _MOST_ELEMENTS = 2048, 3 << 20
_COLUMNS = range(64, 513)  # with more, the bands' totals are too large for many to wait
_FEWEST_SUMS = 4


def _bands(node: Node) -> int | None:
    """A count that cuts the rows at or within one of their dimensions, so no index divides."""
    if not isinstance(node, Reduce) or node.op != "sum" or node.device == "cpu":
        return None
    (x,), count = node.inputs, node.dims[-1] + 1
    if x.numel.constant is None or any(size != 1 for size in node.shape[:count]):
        return None
    sizes, columns = [size.hint for size in x.shape[:count]], node.numel.hint
    if math.prod(sizes) < _ROWS or columns not in _COLUMNS or x.numel.hint > _MOST_ELEMENTS:
        return None
    cuts = ((math.prod(sizes[:dim]), size) for dim, size in enumerate(sizes))
    choices = (n for outer, size in cuts for n in _BANDS if n % outer == outer * size % n == 0)
    return min(choices, key=lambda n: abs(n - _USUAL_BANDS), default=None)


def sum_in_bands(graph: Graph) -> Graph:
    bands = {node: count for node in graph.nodes if (count := _bands(node))}
    if len(bands) < _FEWEST_SUMS:
        return graph
    users, found = graph.users(), grains(graph)

    def only_leaves(node: Node) -> bool:
        is_cast = isinstance(node, Map) and node.op == "cast"
        is_same = is_cast or isinstance(node, Reindex | Store | Strided)
        return is_same and all(map(only_leaves, users[node]))

    def is_in_order(x: Node) -> bool:
        order = [dim for dim in found[x].order(x) if x.shape[dim] != 1]
        return order == sorted(order)

    chosen = {x for x in bands if all(map(only_leaves, users[x])) and is_in_order(x.inputs[0])}

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in chosen:
            return None
        count, rows = as_expr(bands[node]), inputs[0].numel // node.numel
        banded = builder.reshape(inputs[0], (count, rows // count, node.numel))
        total = builder.reduce("sum", builder.reduce("sum", banded, [1]), [0])
        return builder.reshape(total, node.shape)

    return rewrite(graph, rule) if len(chosen) >= _FEWEST_SUMS else graph
