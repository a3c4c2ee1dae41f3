"""`embedding_bag` and its gradients. Bags of one size are a reduction, and others a scatter."""

from __future__ import annotations

import math
from typing import Any

from spotweld import torch_shim
from spotweld.frontend import operators
from spotweld.frontend.lowering.context import Context, Size, Unsupported, aten, lowers
from spotweld.frontend.lowering.counting import owners
from spotweld.frontend.lowering.indexing import formula, gather, index, scattered
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Lookup, Node, Shape, at, positions
from spotweld.ir.index import ONE, ZERO, DataAxis, Expr
from spotweld.ir.ops import identity
from spotweld.ir.terms import Term, where

_SUM, _MEAN, _MAX = range(3)
_LARGE = 1 << 16  # elements, from which the CPU's library sums them sooner


class _Bags:
    """Terms have a row for each pick, or one for each bag, and one column or a table's number."""

    def __init__(self, c: Context, picks: Node, offsets: Node, count: Expr, padding: int) -> None:
        if len(picks.shape) != 1 or len(offsets.shape) != 1 or ZERO in (*picks.shape, count):
            raise Unsupported("no picks or no bags, or not as a vector")
        self.c, self.builder, self.count, (self.length,) = c, c.builder, count, picks.shape
        self.picks = self.column(picks).to(DType.I64)
        self.counts = (
            self.picks.apply("ne", padding) if padding >= 0 else self.picks.like(1).to(DType.BOOL)
        )
        starts, (own,) = formula(offsets), positions(offsets.shape)
        self.size: Expr | None = at(starts, (ONE,)) if starts and own != ZERO else self.length
        if starts != own * self.size or self.size * count != self.length:
            self.size, bags = None, self._owners(Term(c.builder, offsets).to(DType.I64))
            self.bags = self.column(bags.node).apply("max", 0)
            if offsets.shape[0] != count:  # the last offset ends the last bag
                last = self.number(count - 1, self.bags).to(DType.I32)
                self.counts, self.bags = (
                    self.counts & (self.bags <= last),
                    self.bags.apply("min", last),
                )

    def _owners(self, starts: Term) -> Term:
        shape = starts.node.shape
        (own,) = positions(shape)
        previous = Term(
            self.builder, self.builder.reindex(starts.node, shape, [own - 1], [own - 1])
        )
        is_valid = (starts >= previous) & ((self.number(own, starts) > 0) | (starts <= 0))
        return owners(self.c, starts, is_valid, self.length) - 1

    def number(self, value: Expr, like: Term) -> Term:
        return Term(self.builder, self.builder.iota(value, self.c.device, like.node.shape))

    def column(self, x: Node) -> Term:
        return Term(self.builder, self.builder.reshape(x, (*x.shape, ONE)))

    def wide(self, x: Term, like: Term) -> Term:
        return Term(self.builder, self.builder.broadcast(x.node, like.node.shape))

    def rows(self, table: Node, picks: Term) -> Term:
        vector = self.builder.reshape(picks.node, picks.node.shape[:1])
        return Term(self.builder, index(self.c, table, [vector], wraps=False)).to(
            table.dtype.compute
        )

    def put(self, op: str, terms: Term, places: Term, count: Expr) -> Term:
        """Folds each term into the row that `places` names."""
        axis, (_, width), dtype = DataAxis(count), terms.node.shape, terms.node.dtype
        start = self.builder.constant(identity(op, dtype), dtype, self.c.device, (count, width))
        lookup = Lookup(axis), self.wide(places.to(DType.I64), terms).node
        cell = [axis.expr, positions(terms.node.shape)[1]]
        return Term(self.builder, scattered(self.c, start, terms.node, cell, [lookup], op))

    def fold(self, op: str, terms: Term) -> Term:
        """Over the picks of each bag that count."""
        terms = where(self.wide(self.counts, terms), terms, identity(op, terms.node.dtype))
        if self.size is None:
            return self.put(op, terms, self.bags, self.count)
        width = terms.node.shape[1]
        grouped = self.builder.reshape(terms.node, (self.count, self.size, width))
        total = self.builder.reduce(op, grouped, [1])
        return Term(self.builder, self.builder.reshape(total, (self.count, width)))

    def spread(self, each: Term) -> Term:
        """For each pick, the row of its bag."""
        if self.size is None:
            return self.rows(each.node, self.bags)
        width = each.node.shape[1]
        grouped = self.builder.spread(each.node, (self.count, self.size, width), (0, 2))
        return Term(self.builder, self.builder.reshape(grouped, (self.length, width)))

    def sizes(self) -> Term:
        return self.fold("sum", self.picks.like(1))

    def winners(self, values: Term) -> Term:
        """The first largest of each bag and column. As in eager, a NaN wins only if first."""
        place = self.number(positions(self.picks.node.shape)[0], self.picks)
        is_first = self.wide(place.apply("eq", self.spread(self.fold("min", place))), values)
        keys = where(values.is_nan(), where(is_first, values.like(math.inf), -math.inf), values)
        wins = keys.apply("eq", self.spread(self.fold("max", keys)))
        found = self.fold("min", where(wins, self.wide(place, values), DType.I64.highest))
        found = found.apply("min", self.number(self.length, found))  # an empty bag finds a zero
        vector = _fitted(self.c, self.picks, (self.length + 1,))
        return Term(self.builder, index(self.c, vector, [found.node], wraps=False))


def _fitted(c: Context, x: Term, shape: Shape) -> Node:
    """A column as a vector of this shape, cut short or padded with zeros."""
    (own,), length = positions(shape), x.node.shape[0]
    return c.builder.reindex(x.node, shape, [own, ZERO], [length - 1 - own])


@lowers(operators.bags)
def embedding_bag(
    c: Context, table: Node, picks: Node, offsets: Node, scales: bool = False, mode: int = _SUM,
    sparse: bool = False, weights: Node | None = None, include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Node | Term]:  # fmt: skip
    bags = _Bags(c, picks, offsets, c.shape[0], padding_idx)
    values, sizes = bags.rows(table, bags.picks), bags.sizes()
    best: Node | Term = c.tensor(0, DType.I64, c.results[3].shape)
    if mode == _MAX:
        best = bags.winners(values)
        is_filled = bags.wide(sizes > 0, best)
        result = Term(c.builder, gather(c, table, 0, best.node))
        result, best = where(is_filled, result, 0), where(is_filled, best, 0)
    else:
        if weights is not None:
            values *= bags.wide(bags.column(weights), values)
        result = bags.fold("sum", values)
    if mode == _MEAN:
        result /= bags.wide(sizes.apply("max", 1).to(c.dtype.compute), result)
    # Only gradients read the other results, whose lengths vary with the device and the mode.
    numbers = bags.spread(bags.number(positions(sizes.node.shape)[0], sizes))
    return [
        result,
        _fitted(c, numbers, c.results[1].shape),
        _fitted(c, sizes, c.results[2].shape),
        best,
    ]


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def unless_aten_is_quicker(c: Context, *args: Any, **kwargs: Any) -> list[Node | Term]:
    table, picks, _, _, mode, sparse, _, _, padding = torch_shim.all_arguments(
        c.node.target, args, kwargs
    )
    if sparse and c.node.target is aten._embedding_bag.default:
        raise Unsupported("a sparse gradient, which reads ATen's own results")
    is_plain_sum = mode != _MAX and padding < 0 and table.dtype is not DType.F64
    if c.device == "cpu" and is_plain_sum and (picks.numel * c.shape[1]).hint >= _LARGE:
        raise Unsupported("a large sum")
    return embedding_bag(c, *args, **kwargs)


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    c: Context, grad: Node, picks: Node, offsets: Node, numbers: Node, sizes: Node, best: Node,
    height: Size, scales: bool, mode: int, sparse: bool, weights: Node | None,
    padding_idx: int = -1,
) -> Term:  # fmt: skip
    if scales:
        raise Unsupported("gradients that are scaled by frequency")
    bags = _Bags(c, picks, offsets, grad.shape[0], padding_idx)
    terms = Term(c.builder, grad).to(c.dtype.compute)
    if mode == _MAX:
        is_filled, rows = bags.wide(bags.sizes() > 0, terms), Term(c.builder, best)
        return bags.put("sum", where(is_filled, terms, 0), rows.apply("max", 0), c.shape[0])
    if mode == _MEAN:
        terms /= bags.wide(bags.sizes().apply("max", 1).to(c.dtype.compute), terms)
    terms = bags.spread(terms)
    if weights is not None:
        terms *= bags.wide(bags.column(weights), terms)
    return bags.put("sum", where(bags.wide(bags.counts, terms), terms, 0), bags.picks, c.shape[0])


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def weights_backward(
    c: Context, grad: Node, table: Node, picks: Node, offsets: Node, numbers: Node, mode: int,
    padding_idx: int = -1,
) -> Term:  # fmt: skip
    bags = _Bags(c, picks, offsets, grad.shape[0], padding_idx)
    terms = bags.rows(table, bags.picks) * bags.spread(Term(c.builder, grad).to(c.dtype.compute))
    return where(bags.counts, Term(c.builder, c.builder.reduce("sum", terms.node, [1])), 0)
