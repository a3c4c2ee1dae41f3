"""Rewrites reductions into forms that schedule better."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Constant,
    Graph,
    Iota,
    Map,
    Node,
    Reduce,
    Reindex,
    at,
    positions,
    reachable,
)
from spotweld.ir.index import ONE, ZERO, as_expr, nonnegative, product
from spotweld.ir.ops import FOLDS
from spotweld.ir.overflow import eager_lanes
from spotweld.ir.rewriter import rewrite
from spotweld.ir.terms import Term, where
from spotweld.ops.operands import stored
from spotweld.options import FusionOptions
from spotweld.passes.layouts import grains

# Contiguous runs shorter than this waste most of what a memory access brings in.
_SHORT_RUN, _LONG_ROW = 128, 1024
_WORTH_TWO_STEPS = 1 << 15
_MOST_TAPS = 32


def simplify_reductions(graph: Graph, options: FusionOptions) -> Graph:
    in_passes = _passes_over_planes(graph, 2 * options.unroll_reductions)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Reduce) or (node.op == "m2" and node.vector):
            return None
        (x,) = inputs
        count = _count(node)
        is_stencil = count <= _MOST_TAPS and options.unroll_reductions and _slides(node)
        if count <= options.unroll_reductions or is_stencil or node in in_passes:
            return _unrolled(builder, node, x)
        is_plain_sum = node.op == "sum" and len(node.dims) == 1
        return _closed_sum(builder, x, node.dims[0]) if is_plain_sum else None

    return rewrite(graph, rule)


def _count(node: Reduce) -> float:
    return math.prod(node.inputs[0].shape[dim].constant or math.inf for dim in node.dims)


def _passes_over_planes(graph: Graph, most: int) -> set[Node]:
    """A CPU's reductions over a few planes that are broadcast back, and those that follow them.

    As in a softmax over classes, each would take a pass of its own through memory.
    """
    short = {x for x in graph.nodes if isinstance(x, Reduce) and 1 < _count(x) <= most}
    if all(node.device != "cpu" for node in short):
        return set()
    found, largest = grains(graph), Counter[Node]()  # of the pointwise values that follow from each
    for user in (x for x in reversed(graph.nodes) if isinstance(x, Map | Reindex)):
        for x in user.inputs:
            largest[x] = max(largest[x], largest[user], user.numel.hint)
    after = set[Node]()
    for node in graph.nodes:
        if isinstance(node, Reduce) and node in short and node.device == "cpu":
            (x,) = node.inputs
            steps = (found[x].strides[dim] for dim in node.dims if x.shape[dim] != 1)
            if min(steps) >= _SHORT_RUN and (x in after or largest[node] >= x.numel.hint):
                after.add(node)
        elif isinstance(node, Map | Reindex) and not after.isdisjoint(node.inputs):
            after.add(node)
    return after.intersection(short)


def _slides(node: Reduce) -> bool:
    """Whether it reduces windows that overlap. Unrolled, neighbours share their loads."""
    x = node.inputs[0]
    reduced = {positions(x.shape)[dim].atom for dim in node.dims}

    def is_window(view: Node) -> bool:
        if not isinstance(view, Reindex) or view.numel.hint < 2 * view.inputs[0].numel.hint:
            return False
        return any(entry.axes & reduced and entry.axes - reduced for entry in view.index)

    sources = reachable([x], lambda y: y.inputs if isinstance(y, Map) else ())
    return len(sources) <= _MOST_TAPS // 2 and any(map(is_window, sources))


def _unrolled(builder: GraphBuilder, node: Reduce, x: Node) -> Node:
    elements, index = [], list(positions(node.shape))
    for point in itertools.product(*(range(x.shape[dim].hint) for dim in node.dims)):
        for dim, position in zip(node.dims, point, strict=True):
            index[dim] = as_expr(position)
        elements.append(builder.reindex(x, node.shape, index))
    if node.op in FOLDS:
        return functools.reduce(functools.partial(builder.map, FOLDS[node.op]), elements)
    terms = [Term(builder, element) for element in elements]
    return (_squared_deviations(terms) if node.op == "m2" else _best_place(terms, node.op)).node


def _squared_deviations(terms: list[Term]) -> Term:
    """Counted from the first, those of equal values are exactly zero."""
    gaps = [term - terms[0] for term in terms]
    mean = sum(gaps[1:], gaps[0]) * (1 / len(gaps))
    first, *squares = ((gap - mean) * (gap - mean) for gap in gaps)
    return sum(squares, first)


def _best_place(terms: list[Term], op: str) -> Term:
    """The first that equals the extreme, or is the NaN that the extreme then is."""
    builder, fold = terms[0].builder, op.removeprefix("arg")
    best = functools.reduce(lambda a, b: a.apply(fold, b), terms)
    place = Term(builder, builder.full_like(best.node, len(terms) - 1, DType.I32))
    for n, term in reversed(list(enumerate(terms[:-1]))):
        place = where(term.apply("eq", best) | term.is_nan(), n, place)
    return place.to(DType.I64)


def _is_invariant(x: Node, dim: int) -> bool:
    """Whether a value is plainly the same all along a dimension."""
    if isinstance(x, Map):
        return x.op in ("cast", "neg") and _is_invariant(x.inputs[0], dim)
    if isinstance(x, Reindex) and not x.lookups:
        return not any(positions(x.shape)[dim].atom in entry.axes for entry in x.index + x.mask)
    if isinstance(x, Iota):
        return positions(x.shape)[dim].atom not in x.value.axes
    return isinstance(x, Constant)


def _closed_sum(builder: GraphBuilder, x: Node, dim: int, may_split: bool = True) -> Node | None:
    """Without a loop, for the gradients of losses: terms that are one-hot, or invariant in `dim`.

    Two terms that could cancel in each element are added before they are multiplied.
    """
    is_add = isinstance(x, Map) and x.op == "add" and may_split
    terms = x.inputs if is_add else (x,)
    if all(_is_invariant(term, dim) for term in terms):
        if x.dtype not in (DType.F32, DType.F64) or not nonnegative(x.shape[dim] - 1):
            return None
        first = builder.slice(x, dim, ZERO, ONE)
        return builder.map("mul", first, builder.count(x, [dim], first))
    if is_add and all(term.dtype is x.dtype for term in terms):
        first_sum, second_sum = (_closed_sum(builder, term, dim, False) for term in terms)
        return first_sum and second_sum and builder.map("add", first_sum, second_sum)
    return _sum_of_one_hot(builder, x, dim) if isinstance(x, Map) and x.op == "where" else None


def _sum_of_one_hot(builder: GraphBuilder, x: Map, dim: int) -> Node | None:
    """`sum(where(position == label, value, 0))` is `value`, if the label is a position at all."""
    test, value, otherwise = x.inputs
    if not (isinstance(test, Map) and test.op == "eq" and _is_invariant(value, dim)):
        return None
    ramp, label = sorted(test.inputs, key=lambda side: _is_invariant(side, dim))
    is_zero = isinstance(otherwise, Constant) and otherwise.value == 0
    is_ramp = isinstance(ramp, Iota) and ramp.value == positions(x.shape)[dim]
    if not (is_zero and is_ramp and _is_invariant(label, dim)):
        return None
    label, value = (builder.slice(y, dim, ZERO, ONE) for y in (label, value))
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

    That step can then join the kernel that has the rows at hand. Long rows of odd length go first
    too if operands are broadcast, or each lane of a vector would have to find its own row.
    """
    found = grains(graph)
    row_dims: dict[Node, tuple[int, ...]] = {}  # of the reductions that were broadcast into a value
    for node in graph.nodes:
        known = [row_dims[x] for x in node.inputs if x in row_dims]
        if isinstance(node, Reduce):
            row_dims[node] = node.dims
        elif known and (isinstance(node, Map) or _is_broadcast(node)):
            row_dims[node] = known[0]

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Reduce) or node.op not in FOLDS:
            return None
        (x,), old = inputs, node.inputs[0]
        inner = row_dims.get(old) or _odd_rows(old, found[old].order(old))
        length = math.prod(x.shape[dim].hint for dim in inner)
        if not set(inner) < set(node.dims) or length < 16 or x.numel.hint < _WORTH_TWO_STEPS:
            return None
        return builder.reduce(node.op, builder.reduce(node.op, x, inner), node.dims)

    return rewrite(graph, rule)


def _odd_rows(x: Node, order: list[int]) -> tuple[int, ...]:
    length = x.shape[order[-1]].hint if order else 0
    if x.device == "cpu" or length < _LONG_ROW or length % 4 == 0 or x.numel.hint < length << 8:
        return ()
    steps = reachable([x], lambda y: y.inputs if isinstance(y, Map) else ())
    views = (y for y in steps if isinstance(y, Reindex))
    return (order[-1],) if any(1 < y.inputs[0].numel.hint < x.numel.hint for y in views) else ()


def is_upcast(x: Node) -> bool:
    return isinstance(x, Map) and x.op == "cast" and x.inputs[0].dtype.size < x.dtype.size


def equal_values(
    builder: GraphBuilder, x: Node, dims: Sequence[int], limit: Term | float = math.inf
) -> tuple[Term, Term]:
    """Whether a reduction takes in just one value, of a size from zero to `limit`, and that value.

    Bits are much cheaper to compare than floats, which may be NaN.
    """
    bits = builder.map("bitcast", x, dtype=DType.I64 if x.dtype is DType.F64 else DType.I32)
    high, low = (Term(builder, builder.reduce(op, bits, dims)) for op in ("max", "min"))
    value = high.bitcast(x.dtype)
    size = value.apply("abs")
    return high.apply("eq", low) & ((size > 0) & (size < limit)), value


def zero_variance_of_equal_values(graph: Graph) -> Graph:
    """Rows may take two passes, which would square the rounding error of the mean.

    Columns take Welford's update, widened values sum exactly, and a norm's lowering does this.
    """
    found = grains(graph)

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Reduce) or node.op != "m2" or "norm" in node.origin.op:
            return None
        (x,), old = inputs, node.inputs[0]
        slowest_first = [dim for dim in found[old].order(old) if x.shape[dim] != 1]
        if is_upcast(x) or slowest_first[-1] not in node.dims:
            return None
        m2 = Term(builder, builder.reduce("m2", x, node.dims))
        return where(equal_values(builder, x, node.dims)[0], 0, m2).node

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
        between = builder.reduce("m2", means, fast, int(node.vector == 1))
        between = builder.map("mul", between, builder.count(x, slow, between))
        m2 = Term(builder, builder.reduce("sum", partial, fast)) + Term(builder, between)
        return (_with_overflow(m2, node, x, slow) if node.vector > 1 else m2).node

    return rewrite(graph, rule)


def _with_overflow(m2: Term, norm: Reduce, x: Node, slow: list[int]) -> Term:
    """As in ir/overflow.py, for a row that no one kernel sees whole."""
    builder, lanes = m2.builder, eager_lanes(norm.vector, x.dtype)
    length, place = product(x.shape[dim] for dim in norm.dims), norm.place(positions(x.shape))
    if (length % norm.vector).constant:
        return m2
    line = tuple(ONE if dim in slow else size for dim, size in enumerate(x.shape))
    first_line = tuple(ZERO if dim in slow else i for dim, i in enumerate(positions(x.shape)))
    across = at(place, first_line)
    own = builder.cast(builder.iota(at(across, positions(line)) % lanes, x.device, line), DType.I32)
    # In a table, since an index would keep a kernel from joining the axes of a line.
    own = builder.broadcast(own if across % lanes == 0 else stored(builder, own), x.shape)
    wanted = (across - place) % lanes + length % norm.vector * lanes
    is_first = Term(builder, builder.iota(wanted, x.device, x.shape)).to(DType.I32)
    terms = where(is_first.apply("eq", Term(builder, own)), Term(builder, x), 0.0)
    parts = builder.reduce("sum", terms.node, slow)
    total = Term(builder, builder.reduce("sum", parts, norm.dims))
    mean = total / Term(builder, builder.count(x, norm.dims, m2.node)) * lanes
    return m2 + mean * mean * 0.0
