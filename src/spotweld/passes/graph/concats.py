"""Turns a concat of two slices of one tensor into a view, so that it is computed only once."""

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Concat, Graph, Map, Node, Reindex, at, positions
from spotweld.ir.index import maximum
from spotweld.ir.rewriter import rewrite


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
    return rewrite(graph, _rule)
