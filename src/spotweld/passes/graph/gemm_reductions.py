"""Reductions of a generated GEMM's result, which its epilogue begins and a small kernel ends.

The epilogue leaves a partial result for each run of rows or columns. No sum depends on the order
in which the tiles are computed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Map, Node, Reduce, Reindex, positions
from spotweld.ir.index import ONE, ZERO
from spotweld.ir.terms import Term, where
from spotweld.ops import operands
from spotweld.ops.context import Context

# For each element, with the shuffles.
_INSTRUCTIONS = {"sum": 2, "max": 4, "min": 4, "argmax": 6, "argmin": 6, "sum_exp": 6}
NO_POSITION = 2**31 - 1
_DEEPEST = 32  # steps from a node to those that read it in the end


@dataclass(frozen=True)
class GemmReduction:
    """`node` reduces all columns or all rows of `source`. A "sum_exp" is of `source - shift`."""

    node: Reduce
    op: str
    source: Node
    is_by_row: bool  # it has a result for each row
    shift: Node | None = None

    @property
    def instructions(self) -> int:
        return _INSTRUCTIONS[self.op]

    @property
    def extreme(self) -> str | None:
        """The partial result from which this one's own counts."""
        return {"argmax": "max", "argmin": "min", "sum_exp": "max"}.get(self.op)

    def finished(self, c: Context, own: Node, extremes: Node | None) -> Node:
        """From its partial results, which are new nodes with the runs last or first."""
        builder, dims = c.builder, [int(self.is_by_row)]
        op, parts = self.op, Term(c.builder, own)
        if extremes and self.shift:
            shift = c[self.shift]
            for dim in self.node.dims:
                shift = builder.slice(shift, dim, ZERO, ONE)
            shift = builder.broadcast(builder.reshape(shift, (own.shape[0], ONE)), own.shape)
            op, parts = "sum", parts * (Term(builder, extremes) - Term(builder, shift)).apply("exp")
        elif extremes and self.extreme:
            best = builder.broadcast(builder.reduce(self.extreme, extremes, dims), own.shape)
            values = Term(builder, extremes)
            wins = values.apply("eq", Term(builder, best)) | values.is_nan()
            op, parts = "min", where(wins, parts, NO_POSITION)
        total = builder.cast(builder.reduce(op, parts.node, dims), self.node.dtype)
        return builder.reshape(total, self.node.shape)


def reductions_of(c: Context, source: Node, split: int) -> Iterator[GemmReduction]:
    """Those of a node whose dimensions before `split` are a GEMM's rows."""
    if source.dtype is not DType.F32:
        return
    dims = [dim for dim, size in enumerate(source.shape) if size != 1]
    rows, columns = (tuple(d for d in dims if (d < split) == first) for first in (True, False))

    def folds(x: Node, over: tuple[int, ...], *ops: str) -> Iterator[Any]:
        found = (y for y in c.users[x] if isinstance(y, Reduce) and y not in c.claimed)
        return (y for y in found if y.dims == over and y.op in ops and not y.vector)

    for node in folds(source, rows, "sum", "max", "min"):
        yield GemmReduction(node, node.op, source, False)
    for node in folds(source, columns, "sum", "max", "min", "argmax", "argmin"):
        yield GemmReduction(node, node.op, source, True)
    along = {positions(source.shape)[dim].atom for dim in columns}
    for shifted in _mapped(c, source, "sub"):
        shift: Any = shifted.inputs[1]
        if operands.is_view(shift) and all(along.isdisjoint(i.axes) for i in shift.index):
            for weights in _mapped(c, shifted, "exp"):
                for node in folds(weights, columns, "sum"):
                    yield GemmReduction(node, "sum_exp", source, True, shift)


def _mapped(c: Context, x: Node, op: str) -> Iterator[Node]:
    found = (y for y in c.users[x] if isinstance(y, Map) and y.op == op)
    return (y for y in found if y.inputs[0] is x and y.dtype is DType.F32)


def share_read(c: Context, is_reduced: Callable[[Node], bool]) -> Callable[[Node, Node], float]:
    """Makes a function that says how much of a node one of its users needs, from 0 to 1.

    A reduction that the epilogue has begun needs none, and a gather of labels very little.
    """
    known: dict[Node, float] = {}

    def share(node: Node, user: Node, depth: int = 0) -> float:
        if is_reduced(user):
            return 0
        if not (isinstance(user, Map) or operands.is_view(user)) or depth > _DEEPEST:
            is_gather = isinstance(user, Reindex) and user.inputs[0] is node
            return min(max(user.numel.hint, 1) / node.numel.hint, 1) if is_gather else 1
        if user not in known:
            known[user] = max((share(user, x, depth + 1) for x in c.users[user]), default=1)
        return min(known[user] * max(user.numel.hint, 1) / node.numel.hint, 1)

    return share
