"""Binary search in sorted rows."""

from __future__ import annotations

from typing import Any

from spotweld.frontend.lowering.context import Context, aten, lowers
from spotweld.frontend.lowering.indexing import gather
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Lookup, Node, Search, positions
from spotweld.ir.index import DataAxis
from spotweld.ir.terms import Term, where


def search(c: Context, rows: Node, wanted: Node, right: bool) -> Term:
    """The very steps of eager's search, so that NaNs and unsorted rows give its answers too."""
    builder, length = c.builder, rows.shape[-1].constant
    if length is None:
        inputs = builder.cast(wanted, wanted.dtype.compute), c.in_memory(rows)
        found = builder.derive(Search, wanted, inputs=inputs, dtype=DType.I64, right=right)
        return Term(builder, found)
    # Unrolled into lookups, a search is pointwise, and fuses anywhere.
    value, whole = Term(builder, wanted), DType.I32 if length < 1 << 30 else DType.I64
    low, high = (Term(builder, builder.full_like(wanted, end, whole)) for end in (0, length))
    for _ in range(length.bit_length()):
        middle, axis = (low + high).apply("shift_right", 1), DataAxis(rows.shape[-1])
        index = (*positions(wanted.shape)[: len(rows.shape) - 1], axis.expr)
        lookup = Lookup(axis), middle.apply("min", length - 1).node
        met = Term(builder, builder.reindex(rows, wanted.shape, index, lookups=[lookup]))
        is_before = (met > value if right else met >= value) | (low >= high)
        low, high = where(is_before, low, middle + 1), where(is_before, middle, high)
    return low.to(DType.I64)


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    c: Context, rows: Node, values: Any, right: bool = False, side: str | None = None,
    sorter: Node | None = None, **_: Any,
) -> Term:  # fmt: skip
    dtype = c.promoted([rows, values])
    if sorter is not None:
        rows = gather(c, rows, len(rows.shape) - 1, sorter)
    return search(c, c.builder.cast(rows, dtype), c.tensor(values, dtype), right or side == "right")


@lowers(aten.bucketize.Tensor)
def bucketize(c: Context, values: Node, bounds: Node, right: bool = False, **_: Any) -> Term:
    dtype = c.promoted([values, bounds])
    return search(c, c.builder.cast(bounds, dtype), c.tensor(values, dtype), right)
