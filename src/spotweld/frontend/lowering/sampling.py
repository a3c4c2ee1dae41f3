"""Draws from categorical distributions."""

from __future__ import annotations

from typing import Any

from spotweld.frontend.lowering.context import Context, Layout, Size, aten, lowers
from spotweld.frontend.lowering.creation import rand
from spotweld.frontend.lowering.searching import search
from spotweld.frontend.lowering.sorting import ranked
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, Shape
from spotweld.ir.terms import Term

_CERTAIN = 2.0**62


@lowers(aten.multinomial.default)
def multinomial(
    c: Context, weights: Node, count: Size, replacement: bool = False, generator: Any = None
) -> Term:
    builder, last = c.builder, len(weights.shape) - 1

    def total(terms: Term, shape: Shape) -> Term:
        return Term(builder, builder.broadcast(builder.reduce("sum", terms.node, [last]), shape))

    def draws(shape: Shape) -> Term:
        own = Context(c.translator, c.node, [Layout(shape, DType.F64, c.device)])
        return rand(own, generator=generator)

    wide = Term(builder, weights).to(DType.F64)
    # This fails for a weight that is negative or not finite, and for a row of zeros.
    chances = (wide / total(wide.apply("abs"), weights.shape)).apply("probability")
    if count != 1 and not replacement:
        # The first to arrive, after exponential waits at these rates.
        waits = -(-draws(weights.shape)).apply("log1p")
        return ranked(c, (waits / chances).apply("log").to(DType.F32).node, c.shape[-1], False)
    # Integers add up alike in any order, so a weight of zero is never drawn.
    shares = (chances * _CERTAIN).to(DType.I64)
    ends, whole = Term(builder, builder.scan("sum", shares.node, last)), total(shares, c.shape)
    darts = (draws(c.shape) * whole.to(DType.F64)).to(DType.I64).apply("min", whole - 1)
    if count != 1:
        return search(c, ends.node, darts.node, right=True)
    is_passed = ends <= Term(builder, builder.broadcast(darts.node, weights.shape))
    return total(is_passed.to(DType.I64), c.shape)
