"""Rewrites concats, so that what they join is computed only once, and stored where it belongs."""

from dataclasses import replace

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Concat,
    Constant,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    Result,
    Store,
    Strided,
    at,
    positions,
)
from spotweld.ir.index import maximum, nonnegative
from spotweld.ir.ops import FOLDS, PRIMITIVES
from spotweld.ir.rewriter import rewrite
from spotweld.passes.graph.called_kernels import KernelCall

_CHEAP = 6  # instructions, which parts that alternate would each repeat
_LARGE, _WIDE_PART, _MOST_PARTS = 1 << 20, 64, 6  # of a concat whose parts gain by working apart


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


def _is_view_or_cast(x: Node) -> bool:
    return (isinstance(x, Reindex) and not x.lookups) or (isinstance(x, Map) and x.op == "cast")


def _has_wide_parts(x: Node) -> bool:
    """On a GPU, and of whole vectors, without which a walk down their columns is slow."""
    if not isinstance(x, Concat) or x.device == "cpu" or x.numel.hint < _LARGE:
        return False
    *widths, last = (part.shape[x.dim].hint for part in x.inputs)
    is_whole = not any(n % 8 for n in widths) and (last < _WIDE_PART or last % 8 == 0)
    return is_whole and len(x.inputs) <= _MOST_PARTS and max(*widths, last) >= _WIDE_PART


def _through_views(builder: GraphBuilder, x: Node) -> Concat | None:
    """A cast or a view of a concat as a concat, if it keeps the joined dimension whole."""
    if isinstance(x, Concat):
        return x
    if not _is_view_or_cast(x) or not (whole := _through_views(builder, x.inputs[0])):
        return None
    if not isinstance(x, Reindex):
        parts, dim = [builder.cast(part, x.dtype) for part in whole.inputs], whole.dim
    elif (along := x.index[whole.dim]) in (own := positions(x.shape)) and along != 0:
        dim, length = own.index(along), whole.shape[whole.dim]
        padding = x.shape[dim] - length
        is_apart = sum(along.atom in entry.axes for entry in x.index) == 1
        is_padded = x.mask == (length - 1 - along,) and nonnegative(padding)
        if not is_apart or not (is_padded or (padding == 0 and not x.mask)):
            return None
        lengths = [*(part.shape[whole.dim] for part in whole.inputs), padding]
        *shapes, rest = ((*x.shape[:dim], n, *x.shape[dim + 1 :]) for n in lengths)
        parts = [
            builder.reindex(part, shape, [at(entry, positions(shape)) for entry in x.index])
            for part, shape in zip(whole.inputs, shapes, strict=True)
        ]
        parts.append(builder.constant(x.fill, x.dtype, x.device, rest))
    else:
        return None
    made = builder.concat(parts, dim, x.shape)
    return made if isinstance(made, Concat) else None


def _may_land_in_place(part: Node) -> bool:
    """A generated GEMM or attention writes into the concat, unless the part has another reader."""
    while _is_view_or_cast(part) or isinstance(part, Strided):
        part = part.inputs[0]
    return isinstance(part, Result) and isinstance(part.call.target, KernelCall)


def reduce_and_pad_before_concats(graph: Graph) -> Graph:
    """As for the gradient of a split linear layer: each part's kernel then sums its own columns."""

    if not (suited := set(filter(_has_wide_parts, graph.nodes))):
        return graph
    users = graph.users()

    def is_stored_or_folded(node: Node) -> bool:
        """Any other reader would share its pass with the sum."""
        if _is_view_or_cast(node) or node in suited:
            return all(map(is_stored_or_folded, users[node]))
        return isinstance(node, Store) or (isinstance(node, Reduce) and node.op in FOLDS)

    reached = set(filter(is_stored_or_folded, suited))
    for node in graph.nodes:
        if _is_view_or_cast(node) and node.inputs[0] in reached:
            reached.add(node)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        pads = isinstance(node, Store) and isinstance(inputs[0], Reindex) and inputs[0].mask
        if not (isinstance(node, Reduce) or pads) or node.inputs[0] not in reached:
            return None
        whole = _through_views(builder, inputs[0])
        if not whole or whole.dim != len(whole.shape) - 1:
            return None
        if not isinstance(node, Reduce):
            return builder.add(replace(node, inputs=(whole,)))
        if whole.dim in node.dims or any(map(_may_land_in_place, whole.inputs)):
            return None
        totals = [builder.reduce(node.op, part, node.dims) for part in whole.inputs]
        return builder.concat(totals, whole.dim, node.shape)

    return rewrite(graph, rule)
