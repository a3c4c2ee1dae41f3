"""The positions of a row's elements in stable sorted order, from reductions, scans and scatters.

Values become integer keys of the same order. Then a row takes one of four ways:

- a few smallest keys are found one after the other, each by a minimum;
- a short row counts, for each key, the keys that come before it;
- up to about a hundred of a long row are found among the blocks with the smallest minima;
- any other row gets a radix sort, whose number of kernels does not depend on its length.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import operators
from spotweld.frontend.lowering.context import Context, Size, lowers
from spotweld.frontend.lowering.indexing import gather
from spotweld.frontend.lowering.views import in_blocks
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Lookup, Node, positions
from spotweld.ir.index import ONE, ZERO, DataAxis, Expr, as_expr
from spotweld.ir.sorting import bits_in_use
from spotweld.ir.terms import Term, where

_FEW = 8
_SHORT_ROW = 512
_MOST_SELECTED = _SHORT_ROW // 4
_DIGIT_BITS, _BLOCK = 8, 64
_LOW_WORD = 2**32 - 1
_UNUSED_BITS = {DType.BF16: 16, DType.F16: 13}  # the lowest, of such a number as a float32


@dataclass(frozen=True)
class _Keys:
    values: Term  # int32 or int64
    bits: int  # of a signed integer that holds each


def _keys(c: Context, x: Node) -> _Keys:
    """As in eager, NaN is the largest value, and the two zeros are equal."""
    value, bits = Term(c.builder, x).to(x.dtype.compute), 8 * x.dtype.compute.size
    if x.dtype.is_float:
        whole = DType.I64 if bits > 32 else DType.I32
        raw = value.bitcast(whole)
        key = where(value.is_nan(), whole.highest, where(raw < 0, whole.lowest - raw, raw))
        unused = _UNUSED_BITS.get(x.dtype, 0)
        return _Keys(key.apply("shift_right", unused) if unused else key, bits - unused)
    used = bits_in_use(x)
    value = value.to(DType.I64 if (used or bits) > 32 else DType.I32)
    return _Keys(value - 2 ** (used - 1), used) if used else _Keys(value, bits)


def _ramp(c: Context, like: Term, dim: int = -1) -> Term:
    shape = like.node.shape
    return Term(c.builder, c.builder.iota(positions(shape)[dim], c.device, shape))


def _taken(c: Context, row: Term, picks: Term) -> Term:
    return Term(c.builder, gather(c, row.node, len(row.node.shape) - 1, picks.node))


def _in_blocks(c: Context, row: Term, size: int, fill: float) -> Term:
    return Term(c.builder, in_blocks(c.builder, row.node, as_expr(size), fill))


def _in_memory(c: Context, x: Term) -> Term:
    return Term(c.builder, c.in_memory(x.node))


def _across(c: Context, row: Term, count: Expr) -> Term:
    """Each element of a row, repeated along a new last dimension."""
    shape = row.node.shape
    return Term(c.builder, c.builder.spread(row.node, (*shape, count), range(len(shape))))


def _folded(c: Context, op: str, table: Term) -> Term:
    """Reduces the last dimension but one."""
    *batch, _, width = table.node.shape
    total = c.builder.reduce(op, table.node, [len(batch)])
    return Term(c.builder, c.builder.reshape(total, (*batch, width)))


def _pairs(c: Context, row: Term) -> tuple[Term, Term, Term]:
    """In a square: each element, each of the others, and whether the other comes earlier."""
    other = _across(c, row, row.node.shape[-1])
    own = Term(c.builder, c.builder.transpose(other.node))
    return own, other, _ramp(c, own, -2) < _ramp(c, own)


def _by_counting(c: Context, keys: Term, count: Expr) -> Term:
    own, other, is_earlier = _pairs(c, _in_memory(c, keys))
    is_before = (own > other) | (own.apply("eq", other) & is_earlier)
    ranks = _across(c, _folded(c, "sum", is_before.to(DType.I32)), count)
    is_here = ranks.apply("eq", _ramp(c, ranks).to(DType.I32))
    return _folded(c, "sum", where(is_here, _ramp(c, ranks, -2).to(DType.I32), 0)).to(DType.I64)


def _by_minima(c: Context, distinct: Term, count: int, place_bits: int) -> Term:
    """The smallest keys themselves.

    Each is then left out by its position: another kernel may compute its value with other rounding.
    """
    *batch, _ = shape = distinct.node.shape
    found, rest, place = [], distinct, _ramp(c, distinct).to(DType.I32)
    for _ in range(count):
        found.append(c.builder.reduce("min", rest.node, [len(batch)]))
        last = (Term(c.builder, found[-1]) & 2**place_bits - 1).to(DType.I32)
        is_last = place.apply("eq", Term(c.builder, c.builder.broadcast(last.node, shape)))
        rest = where(is_last, distinct.node.dtype.highest, rest)
    return Term(c.builder, c.builder.concat(found, len(batch), (*batch, as_expr(count))))


def _by_selection(c: Context, distinct: Term, count: int) -> Term:
    """The `count` groups with the smallest minima hold the `count` smallest keys."""
    *batch, length = distinct.node.shape
    if length.hint <= _SHORT_ROW:
        return _by_counting(c, distinct, as_expr(count))
    groups = math.isqrt(length.hint * count)
    table = _in_blocks(c, distinct, groups, distinct.node.dtype.highest)
    depth = table.node.shape[-2]
    chosen = _by_selection(c, _folded(c, "min", table), count)
    places = _across(c, chosen, depth)
    places += _ramp(c, places) * groups
    places = Term(c.builder, c.builder.reshape(places.node, (*batch, depth * count)))
    inside = _taken(c, distinct, places.apply("min", length.hint - 1))
    candidates = where(places < length.hint, inside, distinct.node.dtype.highest)
    return _taken(c, places, _by_selection(c, _in_memory(c, candidates), count))


def _radix_pass(c: Context, blocks: Term, digit_bits: int) -> Term:
    """Sorts by the lowest digit of the high words, and drops that digit."""
    builder, radix = c.builder, as_expr(1 << digit_bits)
    *batch, count, size = shape = blocks.node.shape
    *rows, block, _ = positions(shape)
    digits = _in_memory(c, (blocks.apply("shift_right", 32) & radix.hint - 1).to(DType.I32))
    digit, place = DataAxis(radix), DataAxis(count * size)
    cell, by_digit = (*rows, digit.expr * count + block), [(Lookup(digit), digits.node)]
    nothing = builder.constant(0, DType.I32, c.device, (*batch, radix * count))
    histogram = builder.scatter(nothing, digits.like(1).node, cell, by_digit, "sum")
    totals = builder.scan("sum", histogram, len(batch))
    ends = Term(builder, builder.reindex(totals, shape, cell, lookups=by_digit))
    own, other, is_earlier = _pairs(c, digits)
    places = ends - _folded(c, "sum", (own.apply("eq", other) & ~is_earlier).to(DType.I32))
    rest = (blocks.apply("shift_right", digit_bits) & ~_LOW_WORD) | (blocks & _LOW_WORD)
    empty = builder.constant(0, DType.I64, c.device, (*batch, count * size))
    moved = builder.scatter(empty, rest.node, (*rows, place.expr), [(Lookup(place), places.node)])
    return Term(builder, builder.reshape(moved, shape))


def _by_radix(c: Context, keys: _Keys, count: Expr) -> Term:
    """Each element is a position, below 32 bits of its key. The padding sorts last."""
    *batch, length = shape = keys.values.node.shape
    unsigned = keys.values.to(DType.I64) - DType.I64.convert(-(2 ** (keys.bits - 1)))
    order = _ramp(c, unsigned)
    for start in range(0, keys.bits, 32):
        word = (
            _taken(c, unsigned, order) & ~_LOW_WORD if start else unsigned.apply("shift_left", 32)
        )
        blocks = _in_blocks(c, word | order, _BLOCK, -1)
        for done in range(start, min(start + 32, keys.bits), _DIGIT_BITS):
            blocks = _radix_pass(c, blocks, min(_DIGIT_BITS, keys.bits - done))
        padded = c.builder.reshape(blocks.node, (*batch, blocks.node.shape[-2] * _BLOCK))
        kept = count if start + 32 >= keys.bits else length
        order = Term(c.builder, c.builder.slice(padded, len(shape) - 1, ZERO, kept)) & _LOW_WORD
    return order


def ranked(c: Context, x: Node, count: Expr, descending: bool, is_short: bool = False) -> Term:
    """The first `count` positions along the last dimension. A symbolic length may be `is_short`."""
    *batch, length = x.shape
    if ZERO in (*x.shape, count) or length == ONE:
        return Term(c.builder, c.builder.constant(0, DType.I64, c.device, (*batch, count)))
    keys = _keys(c, x)
    keys = _Keys(~keys.values, keys.bits) if descending else keys
    is_short |= (length.constant or math.inf) <= _SHORT_ROW
    place_bits = ((length.constant or (_SHORT_ROW if is_short else 2**31)) - 1).bit_length()
    wanted, bits = count.constant or math.inf, keys.bits + place_bits
    # With its position below it, each key is distinct. A spare bit keeps it from the padding.
    whole = DType.I32 if bits < 32 else DType.I64
    distinct = keys.values.to(whole) * 2**place_bits + _ramp(c, keys.values).to(whole)
    if bits < 64 and wanted <= _FEW:
        order = _by_minima(c, distinct, count.hint, place_bits).to(DType.I64)
    elif is_short:
        order = _by_counting(c, keys.values, count)
    elif bits < 64 and wanted <= _MOST_SELECTED and length.constant:
        order = _by_selection(c, distinct, count.hint)
    else:
        order = _by_radix(c, keys, count)
    return order & 2**place_bits - 1


@lowers(operators.ranked)
def _lower_ranked(c: Context, x: Node, count: Size, dim: int, descending: bool) -> Node:
    is_short = statically_known_true(c.node.args[0].meta["val"].shape[dim] <= _SHORT_ROW)
    order = [*(other for other in range(len(x.shape)) if other != dim), dim]
    found = ranked(c, c.builder.permute(x, order), c.shape[dim], descending, is_short)
    return c.builder.permute(found.node, [order.index(own) for own in range(len(order))])
