"""Spreads the NaNs and infinities of the blocks that generated attention skips, as eager does."""

from __future__ import annotations

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, Shape, positions
from spotweld.ir.index import ZERO
from spotweld.ir.terms import Term


def poisoned(builder: GraphBuilder, result: Node, *summed: Node) -> Node:
    """A dense GEMM spreads even a hidden NaN or infinity, down its column of the result.

    `summed` are the matrices that the result is a weighted sum of, or vectors of those weights.
    """
    total = Term(builder, result)
    for x in summed:
        wide = Term(builder, x).to(DType.F32)
        total += _over_lines("sum", wide - wide, result.shape)
    return total.to(result.dtype).node


def poison_of_scores(builder: GraphBuilder, query: Node, key: Node, scale: float) -> Term:
    """NaN for each query with a score that minus infinity cannot hide, and otherwise zero.

    A term of a score is largest with the least or the greatest key, so those two tell.
    """
    rows, columns = (Term(builder, x).to(DType.F32) for x in (query, key))
    low, high = (rows * scale * _over_lines(op, columns, query.shape) for op in ("min", "max"))
    furthest = low.apply("max", high).apply("max", 0)
    return Term(builder, builder.reduce("sum", (furthest - furthest).node, [3]))


def unless_empty(builder: GraphBuilder, logarithm: Node) -> Node:
    """Of each row's sum. Where a row with no key gives zeros, only a NaN here spreads."""
    return Term(builder, logarithm).apply("max", 0).apply("min", 0).node


def _over_lines(op: str, x: Term, shape: Shape) -> Term:
    """Reduces each column over all lines that a head of this shape meets, and spreads it there."""
    builder, (batches, heads, lines, width) = x.builder, x.node.shape
    shared = heads if heads.hint <= shape[1].hint else shape[1]
    grouped = builder.reshape(x.node, (batches, shared, heads // shared * lines, width))
    reduced = builder.reduce(op, grouped, [2, 0] if shape[0] == 1 else [2])
    batch, head, _, column = positions(shape)
    index = batch % reduced.shape[0], head // (shape[1] // shared), ZERO, column % width
    return Term(builder, builder.reindex(reduced, shape, index))
