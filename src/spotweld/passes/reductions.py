"""Rewrites reductions into forms that schedule better."""

import itertools
import math

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Constant, Graph, Iota, Map, Node, Reduce, Reindex, positions
from spotweld.ir.index import ZERO, as_expr
from spotweld.ir.ops import FOLDS
from spotweld.options import FusionOptions
from spotweld.passes.layouts import grains
from spotweld.passes.rewriting import rewrite

# Contiguous runs shorter than this waste most of what a memory access brings in.
_SHORT_RUN = 128
_WORTH_TWO_STEPS = 1 << 15


def simplify_reductions(graph: Graph, options: FusionOptions) -> Graph:
    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Reduce) or node.op not in FOLDS:
            return None
        (x,) = inputs
        count = math.prod(x.shape[dim].constant or math.inf for dim in node.dims)
        if count <= options.unroll_reductions:
            return _unrolled(builder, node, x)
        return _sum_of_one_hot(builder, node, x)

    return rewrite(graph, rule)


def _unrolled(builder: GraphBuilder, node: Reduce, x: Node) -> Node:
    result, index = None, list(positions(node.shape))
    for point in itertools.product(*(range(x.shape[dim].hint) for dim in node.dims)):
        for dim, position in zip(node.dims, point, strict=True):
            index[dim] = as_expr(position)
        element = builder.reindex(x, node.shape, index)
        result = builder.map(FOLDS[node.op], result, element) if result else element
    assert result is not None
    return result


def _sum_of_one_hot(builder: GraphBuilder, node: Reduce, x: Node) -> Node | None:
    """`sum(where(position == label, value, 0))` is `value`, if the label is a position at all."""
    if node.op != "sum" or len(node.dims) != 1 or not (isinstance(x, Map) and x.op == "where"):
        return None
    (dim,), (test, value, otherwise) = node.dims, x.inputs
    along = positions(x.shape)[dim]

    def is_fixed(operand: Node) -> bool:
        if isinstance(operand, Reindex) and not operand.lookups:
            return not any(along.atom in entry.axes for entry in operand.index + operand.mask)
        return isinstance(operand, Constant)

    if not (isinstance(test, Map) and test.op == "eq" and is_fixed(value)):
        return None
    ramp, label = sorted(test.inputs, key=is_fixed)
    is_zero = isinstance(otherwise, Constant) and otherwise.value == 0
    if not (is_zero and isinstance(ramp, Iota) and ramp.value == along and is_fixed(label)):
        return None
    label, value = (builder.slice(y, dim, ZERO, as_expr(1)) for y in (label, value))
    above = builder.map("le", builder.full_like(label, 0), label)
    below = builder.map("lt", label, builder.iota(x.shape[dim], x.device, label.shape))
    hit = builder.map("bit_and", above, below, dtype=DType.BOOL)
    return builder.map("where", hit, value, builder.full_like(value, 0))


def _is_broadcast(node: Node) -> bool:
    source = node.inputs[0].shape
    same_rank = isinstance(node, Reindex) and len(source) == len(node.shape)
    return same_rank and getattr(node, "index", None) == positions(source)


def sum_rows_first(graph: Graph) -> Graph:
    """Where a total takes in results of its own rows, as a loss does, reduce each row first.

    That step can then join the kernel that has the rows at hand.
    """
    row_dims: dict[Node, tuple[int, ...]] = {}  # of the reductions that were broadcast into a value
    for node in graph.nodes:
        known = [row_dims[x] for x in node.inputs if x in row_dims]
        if isinstance(node, Reduce):
            row_dims[node] = node.dims
        elif known and (isinstance(node, Map) or _is_broadcast(node)):
            row_dims[node] = known[0]

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Reduce) or node.op not in FOLDS or node.inputs[0] not in row_dims:
            return None
        (x,), inner = inputs, row_dims[node.inputs[0]]
        length = math.prod(x.shape[dim].hint for dim in inner)
        if not set(inner) < set(node.dims) or length < 16 or x.numel.hint < _WORTH_TWO_STEPS:
            return None
        return builder.reduce(node.op, builder.reduce(node.op, x, inner), node.dims)

    return rewrite(graph, rule)


def split_interleaved_reductions(graph: Graph) -> Graph:
    """Where kept dimensions cut the reduced ones into short runs, reduce the slow ones first.

    The first step is then a column reduction over whole lines of memory, and the second is small.
    """
    found = grains(graph)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Reduce) or node.op not in (*FOLDS, "m2"):
            return None
        (x,), old = inputs, node.inputs[0]
        fastest_first = [dim for dim in reversed(found[old].order(old)) if x.shape[dim] != 1]
        fast = list(itertools.takewhile(node.dims.__contains__, fastest_first))
        slow = [dim for dim in node.dims if dim not in fast]
        run, depth = (math.prod(x.shape[dim].hint for dim in dims) for dims in (fast, slow))
        if not fast or run >= _SHORT_RUN or depth < 16 or x.numel.hint < _WORTH_TWO_STEPS:
            return None
        partial = builder.reduce(node.op, x, slow)
        if node.op != "m2":
            return builder.reduce(node.op, partial, fast)
        # The spread within the parts, plus the spread of the parts' means.
        count = builder.count(x, slow, partial)
        means = builder.map("div", builder.reduce("sum", x, slow), count)
        between = builder.reduce("m2", means, fast)
        between = builder.map("mul", between, builder.count(x, slow, between))
        return builder.map("add", builder.reduce("sum", partial, fast), between)

    return rewrite(graph, rule)
