"""A float32 scatter-add whose bits do not depend on the order of its atomics.

One scatter finds the largest exponent that meets at each element. A second adds the terms in
64-bit fixed point, relative to that exponent. Integer addition is associative.
"""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.ir.builder import GraphBuilder, Lookups
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, Reindex, positions
from spotweld.ir.index import Expr, product
from spotweld.ir.terms import Term, where

_FRACTION_BITS, _BIAS, _NOT_FINITE = 23, 127, 255  # of float32
_SUM_BITS = 61  # of 64: a term is at most 4 before it is shifted, and the sum has a sign
# Where a term is not finite, the halves of the sum count the infinities. NaN counts as both.
_POSITIVE, _NEGATIVE = 1, 1 << 32
# The largest table at which we lead on an H100: in any case, for each index, and by its terms.
_SMALL_TABLE, _FOR_AN_INDEX, _TERMS_FOR_AN_ELEMENT = 1 << 21, 8, 16


def beats_sorting(base: Node, values: Node, lookups: Lookups) -> bool:
    """ATen sorts the indices and sums each run. We sort nothing, but pass over the table thrice."""
    stored = (x.inputs[0] if isinstance(x, Reindex) else x for _, x in lookups)
    indices = min(max((x.numel.hint for x in stored), default=0), terms := values.numel.hint)
    return base.numel.hint <= max(
        _SMALL_TABLE, indices * _FOR_AN_INDEX, terms // _TERMS_FOR_AN_ELEMENT
    )


def deterministic_scatter_add(
    builder: GraphBuilder, base: Node, values: Node, at: Sequence[Expr], lookups: Lookups
) -> Node:
    start, terms = Term(builder, base), Term(builder, values)
    top = builder.scatter(_exponent(start).node, _exponent(terms).node, at, lookups, "max")
    met = builder.reindex(top, values.shape, at, lookups=lookups)

    # Positions that are part of the destination keep their terms apart.
    sizes = zip(values.shape, positions(values.shape), strict=True)
    meeting = builder.iota(1 + product(n for n, own in sizes if own not in at), values.device)
    count_bits = _exponent(Term(builder, meeting).to(DType.F32)) - (_BIAS - 1)
    shift = _SUM_BITS - count_bits

    first, rest = _fixed(start, Term(builder, top), shift), _fixed(terms, Term(builder, met), shift)
    total = builder.scatter(first.node, rest.node, at, lookups, "sum")
    result = _floating(Term(builder, total), Term(builder, top), shift)
    return where(result.apply("eq", start), start, result).node  # a zero keeps its sign


def _exponent(x: Term) -> Term:
    """With its bias."""
    return x.bitcast(DType.I32).apply("shift_right", _FRACTION_BITS) & _NOT_FINITE


def _power_of_two(exponent: Term, like: Term) -> Term:
    power = (exponent + _BIAS).apply("shift_left", _FRACTION_BITS).bitcast(DType.F32)
    return Term(like.builder, like.builder.broadcast(power.node, like.node.shape))


def _scale(top: Term) -> Term:
    """Without its bias, and such that the power and its reciprocal are both normal."""
    return (top - _BIAS).apply("max", 1 - _BIAS).apply("min", _BIAS - 1)


def _fixed(x: Term, top: Term, shift: Term) -> Term:
    # A term that is computed in both passes may round differently, and must still not overflow.
    scaled = (x * _power_of_two(-_scale(top), x)).apply("max", -4).apply("min", 4)
    rounded = (scaled * _power_of_two(shift, x)).apply("round").to(DType.I64)
    nothing = rounded.like(0)
    marks = where(x < float("inf"), nothing, _POSITIVE)
    marks += where(x > float("-inf"), nothing, _NEGATIVE)
    return where(top < _NOT_FINITE, rounded, marks)


def _floating(total: Term, top: Term, shift: Term) -> Term:
    finite = total.to(DType.F32) * _power_of_two(-shift, total) * _power_of_two(_scale(top), total)
    nothing = finite.like(0)
    infinite = where((total & _NEGATIVE - 1) > 0, float("inf"), nothing)
    infinite += where(total >= _NEGATIVE, float("-inf"), nothing)
    return where(top < _NOT_FINITE, finite, infinite)
