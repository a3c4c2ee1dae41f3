"""Tells from a mask which blocks of attention are hidden, partial or full, so that kernels skip.

Comparisons of positions are decided at a block's corners, at no cost, and those of two vectors from
their ranges in each block. Any other part is counted, over the dimensions that it varies along.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Constant, Iota, Map, Node, Reindex, Shape, at, positions
from spotweld.ir.index import ONE, ZERO, Expr, as_expr, minimum
from spotweld.ir.terms import Term
from spotweld.ops.flash import BLOCK, Flash, Visits
from spotweld.ops.operands import is_view

Bounds = tuple[Term, Term]  # whether a block may allow a score, and whether it surely allows all
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def visits_for(attend: Flash) -> tuple[Visits, Visits]:
    """The lists of the kernels over queries, and of the one over keys."""
    builder, mask, shape = attend.builder, attend.mask, attend.shape
    if mask is None or all((n.constant or 2 * BLOCK) <= BLOCK for n in shape[2:]):
        return [], []
    some, every = _Blocks(builder, shape, mask.device).bounds(mask, _broadcast(mask, shape))
    kinds = (some.to(DType.I32) + (some & every).to(DType.I32)).node
    by_query, by_key = (attend.every_block(along)[:2] for along in (1, 0))
    return [(*by_query, kinds)], [(*by_key, builder.transpose(kinds))]


def _broadcast(x: Node, shape: Shape) -> Shape:
    return tuple(ZERO if n == 1 else i for n, i in zip(x.shape, positions(shape), strict=True))


def _formula(node: Node, index: Shape) -> Expr | None:
    """An int64's value, if it follows from the position alone."""
    if node.dtype is not DType.I64:
        return None
    if isinstance(node, Constant | Iota):
        return at(node.value, index) if isinstance(node, Iota) else as_expr(int(node.value))
    if isinstance(node, Reindex) and is_view(node):
        return _formula(node.inputs[0], tuple(at(entry, index) for entry in node.index))
    if not (isinstance(node, Map) and node.op in _ARITHMETIC):
        return None
    parts = [_formula(x, index) for x in node.inputs]
    return None if None in parts else _ARITHMETIC[node.op](*parts)


def _chosen(condition: Bounds, yes: Bounds, no: Bounds) -> Bounds:
    some, every = condition
    return (some & yes[0]) | (~every & no[0]), (~some | yes[1]) & (every | no[1])


class _Blocks:
    def __init__(self, builder: GraphBuilder, scores: Shape, device: str) -> None:
        self.device = device
        self.builder, self.scores, self.own = builder, scores, positions(scores)
        self.shape = (*scores[:2], *((n + BLOCK - 1) // BLOCK for n in scores[2:]))
        self.bounds = cache(self._bounds)

    def _bounds(self, node: Node, index: Shape) -> Bounds:
        """Of a bool, which is read at this function of the scores' position."""
        if isinstance(node, Constant):
            return self._always(node.value)
        found = None
        if isinstance(node, Reindex) and not node.lookups:
            tests = [self._at_corners(at(test, index)) for test in node.mask]
            if None not in tests:
                found = self.bounds(node.inputs[0], tuple(at(entry, index) for entry in node.index))
                for test in filter(None, tests):
                    found = _chosen(test, found, self._always(node.fill))
        elif isinstance(node, Map) and node.op in ("bit_not", "bit_and", "bit_or", "where"):
            first, *others = (self.bounds(x, index) for x in node.inputs)
            yes, no = self._always(True), self._always(False)
            branches = {"bit_not": [no, yes], "bit_and": [*others, no], "bit_or": [yes, *others]}
            found = _chosen(first, *branches.get(node.op, others))
        elif isinstance(node, Map) and node.op in ("lt", "le", "eq", "ne"):
            low, high = (_formula(x, index) for x in node.inputs)
            if low and high and node.op in ("lt", "le"):
                found = self._at_corners(high - low - (node.op == "lt"))
            found = found or self._by_ranges(node, index)
        return found or self._counted(node, index)

    def _always(self, value: float) -> Bounds:
        fixed = self.builder.constant(value, DType.BOOL, self.device, self.shape)
        return Term(self.builder, fixed), Term(self.builder, fixed)

    def _at_corners(self, margin: Expr) -> Bounds | None:
        """Of `margin >= 0`."""
        extremes = self._extremes(margin)
        return extremes and (extremes[1] >= 0, extremes[0] >= 0)

    def _extremes(self, value: Expr) -> Bounds | None:
        """The least and the greatest in each block, if it is linear in the query and the key."""
        steps = {axis.expr: step.constant for axis, step in value.strides().items()}
        slopes = [steps.get(i, None if i.axes & value.axes else 0) for i in self.own[2:]]
        if None in slopes:
            return None
        blocks = positions(self.shape)
        corner = at(value, (*blocks[:2], *(block * BLOCK for block in blocks[2:])))
        reach = [(slope or 0) * (BLOCK - 1) for slope in slopes]
        extremes = (corner + sum(pick(step, 0) for step in reach) for pick in (min, max))
        least, most = (self.builder.iota(x, self.device, self.shape) for x in extremes)
        return Term(self.builder, least), Term(self.builder, most)

    def _by_ranges(self, node: Map, index: Shape) -> Bounds | None:
        """Of a comparison between integers that each vary with either the query or the key."""
        if not all(
            x.dtype.is_integer and ONE in self._sizes(_source(x, index)[1])[2:] for x in node.inputs
        ):
            return None
        (a_low, a_high), (b_low, b_high) = (self._range(x, index) for x in node.inputs)
        if node.op in ("lt", "le"):
            return a_low.apply(node.op, b_high), a_high.apply(node.op, b_low)
        some, every = (a_low <= b_high) & (b_low <= a_high), (a_high <= b_low) & (b_high <= a_low)
        return (some, every) if node.op == "eq" else (~every, ~some)

    def _range(self, node: Node, index: Shape) -> Bounds:
        formula = _formula(node, index)
        if formula is not None and (extremes := self._extremes(formula)):
            return extremes
        low, high = (self._reduced(op, *_source(node, index), node.dtype) for op in ("min", "max"))
        return low[0], high[0]

    def _counted(self, node: Node, index: Shape) -> Bounds:
        count, size = self._reduced("sum", node, index, DType.I32)
        return count > 0, count >= size

    def _sizes(self, index: Shape) -> Shape:
        """Those of the scores, with one for each dimension that an index does not vary along."""
        moving = {axis for entry in index for axis in entry.axes}
        return tuple(
            n if i.axes & moving else ONE for n, i in zip(self.scores, self.own, strict=True)
        )

    def _reduced(self, op: str, node: Node, index: Shape, dtype: DType) -> tuple[Term, int]:
        """Over each block, whose size it gives too. The last ones repeat their last elements."""
        builder, sizes = self.builder, self._sizes(index)
        sides = [as_expr(min(n.constant or BLOCK, BLOCK)) for n in sizes[2:]]
        rows, columns = ((n + side - 1) // side for n, side in zip(sizes[2:], sides, strict=True))
        shape = (*sizes[:2], rows, sides[0], columns, sides[1])
        batch, head, *digits = positions(shape)
        places = zip(digits[::2], digits[1::2], sides, sizes[2:], strict=True)
        score = (batch, head, *(minimum(block * side + i, n - 1) for block, i, side, n in places))
        values = builder.cast(
            builder.reindex(node, shape, [at(entry, score) for entry in index]), dtype
        )
        reduced = builder.reshape(builder.reduce(op, values, [3, 5]), (*shape[:3], columns))
        return Term(builder, builder.broadcast(reduced, self.shape)), (sides[0] * sides[1]).hint


def _source(node: Node, index: Shape) -> tuple[Node, Shape]:
    """Seen through broadcasts, which may come before a cast."""
    if isinstance(node, Reindex) and is_view(node):
        return _source(node.inputs[0], tuple(at(entry, index) for entry in node.index))
    if isinstance(node, Map) and node.op == "cast" and node.inputs[0].dtype.size < node.dtype.size:
        return _source(node.inputs[0], index) if node.inputs[0].dtype.is_integer else (node, index)
    if isinstance(node, Iota):
        used = node.value.axes
        pairs = zip(positions(node.shape), index, strict=True)
        index = tuple(entry if own.axes & used else ZERO for own, entry in pairs)
    return node, index
