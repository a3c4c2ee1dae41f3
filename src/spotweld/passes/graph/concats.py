"""Rewrites concats, so that what they join is computed only once, and stored where it belongs."""

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Concat, Constant, Graph, Map, Node, Reindex, Store, at, positions
from spotweld.ir.index import maximum
from spotweld.ir.ops import PRIMITIVES
from spotweld.ir.rewriter import rewrite

_CHEAP = 6  # instructions, which parts that alternate would each repeat


def _signed_view(part: Node) -> tuple[Reindex, bool] | None:
    negated = isinstance(part, Map) and part.op == "neg"
    view = part.inputs[0] if negated else part
    is_plain = isinstance(view, Reindex) and not view.mask and not view.lookups
    return (view, negated) if isinstance(view, Reindex) and is_plain else None


def _rule(builder: GraphBuilder, node: Node, parts: tuple[Node, ...]) -> Node | None:
    if not isinstance(node, Concat) or len(parts) != 2:
        return None
    first, second = map(_signed_view, parts)
    length = parts[0].shape[node.dim]
    if not (first and second and first[0].inputs == second[0].inputs):
        return None
    longer = maximum(length, parts[1].shape[node.dim])
    own = positions(node.shape)
    later = tuple(i - length if dim == node.dim else i for dim, i in enumerate(own))
    starts = [at(entry, own) for entry in first[0].index]
    jumps = [at(entry, later) - start for entry, start in zip(second[0].index, starts, strict=True)]
    if any(jump.axes for jump in jumps):
        return None
    part = (own[node.dim] + longer - length) // longer  # 0 or 1
    index = [start + jump * part for start, jump in zip(starts, jumps, strict=True)]
    view = builder.reindex(first[0].inputs[0], node.shape, index)
    signed = [builder.map("neg", view) if negated else view for _, negated in (first, second)]
    if signed[0] is signed[1]:
        return signed[0]
    number = builder.iota(part, node.device, node.shape)
    return builder.map("where", builder.map("eq", number, builder.full_like(number, 0)), *signed)


def concats_as_views(graph: Graph) -> Graph:
    """Those of two slices of one tensor."""
    return rewrite(graph, _rule)


def map_before_concats(graph: Graph) -> Graph:
    """A concat that is narrowed or scaled, and then stored, can be written part by part."""
    users = graph.users()

    def is_movable(node: Node) -> bool:
        if not isinstance(node, Map) or PRIMITIVES[node.op].cost > _CHEAP:
            return False
        varying = {x for x in node.inputs if not isinstance(x, Constant)}
        if len(varying) != 1 or any(set(users[x]) != {node} for x in varying):
            return False
        return any(isinstance(user, Store) or user in movable for user in users[node])

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        whole = next((x for x in inputs if isinstance(x, Concat)), None)
        if not (whole and isinstance(node, Map) and node in movable):
            return None

        def mapped(part: Node) -> Node:
            own = (
                builder.full_like(part, x.value, x.dtype) if isinstance(x, Constant) else part
                for x in inputs
            )
            return builder.map(node.op, *own, dtype=node.dtype)

        return builder.concat(list(map(mapped, whole.inputs)), whole.dim, whole.shape)

    if not any(isinstance(x, Concat) for x in graph.nodes):
        return graph
    movable: set[Node] = set()
    for node in filter(is_movable, reversed(graph.nodes)):
        movable.add(node)
    return rewrite(graph, rule)
