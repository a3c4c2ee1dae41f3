"""Decides where halves round.

Arithmetic on halves stays in float32, except where the difference could be seen as more than
noise: a cast rounds its operand, and everything that leads to a comparison, an extremum or a
`floor` rounds after every step, as in eager. The choice depends on the graph alone, so a value that
the backward pass recomputes equals the one that the forward pass compared or saved.
"""

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Concat, Graph, Map, Node, Reduce, Reindex
from spotweld.ir.ops import PRIMITIVES
from spotweld.ir.rewriter import rewrite


def _only_moves(node: Node) -> bool:
    return isinstance(node, Reindex | Concat) or (
        isinstance(node, Map)
        and PRIMITIVES[node.op].selects
        and all(x.dtype is node.dtype or not x.dtype.is_float for x in node.inputs)
    )


def round_where_observed(graph: Graph, every_op: bool = False) -> Graph:
    exact: set[Node] = set()  # these and all that they are computed from
    rounded: set[Node] = set(graph.nodes if every_op else ())
    for node in reversed(graph.nodes):
        is_map = isinstance(node, Map)
        if (
            (isinstance(node, Map) and PRIMITIVES[node.op].jumps)
            or (isinstance(node, Reduce) and node.op not in ("sum", "prod", "m2"))
            or (is_map and not node.dtype.is_float)
            or (node in exact and (is_map or _only_moves(node)))
        ):
            exact.update(node.inputs)
        elif (isinstance(node, Map) and node.op == "cast") or (
            node in rounded and _only_moves(node)
        ):
            rounded.update(node.inputs)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        computes = isinstance(node, Map) and node.op != "cast" and not _only_moves(node)
        if computes and node.dtype.is_narrow and (node in exact or node in rounded):
            return builder.map("cast", builder.rebuild(node, inputs))
        return None

    return rewrite(graph, rule)
