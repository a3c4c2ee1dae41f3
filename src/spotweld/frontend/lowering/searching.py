"""Binary search in sorted rows, unrolled into lookups."""

from __future__ import annotations

from typing import Any

from spotweld.frontend.lowering.context import Context, Unsupported, aten, lowers
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Lookup, Node, positions
from spotweld.ir.index import DataAxis
from spotweld.ir.terms import Term, where


def _search(c: Context, rows: Node, values: Any, dtype: DType, right: bool) -> Term:
    """The very steps of eager's search, so that NaNs and unsorted rows give its answers too."""
    length = rows.shape[-1].constant if rows.shape else None
    if length is None:
        raise Unsupported("a search in a row of symbolic length")
    rows, wanted = c.builder.cast(rows, dtype), Term(c.builder, c.tensor(values, dtype))
    low, high = (c.term(end, DType.I64) for end in (0, length))
    for _ in range(length.bit_length()):
        middle, axis = (low + high).apply("shift_right", 1), DataAxis(rows.shape[-1])
        index = (*positions(c.shape)[: len(rows.shape) - 1], axis.expr)
        lookup = Lookup(axis), middle.apply("min", length - 1).node
        found = Term(c.builder, c.builder.reindex(rows, c.shape, index, lookups=[lookup]))
        is_before = (found > wanted if right else found >= wanted) | (low >= high)
        low, high = where(is_before, low, middle + 1), where(is_before, middle, high)
    return low


@lowers(aten.searchsorted.Tensor)
def searchsorted(
    c: Context, rows: Node, values: Node, right: bool = False, side: str | None = None,
    sorter: Node | None = None, **_: Any,
) -> Term:  # fmt: skip
    if sorter is not None:
        raise Unsupported("a search through a sorter")
    return _search(c, rows, values, c.promoted([rows, values]), right or side == "right")


@lowers(aten.bucketize.Tensor)
def bucketize(c: Context, values: Node, bounds: Node, right: bool = False, **_: Any) -> Term:
    return _search(c, bounds, values, c.promoted([values, bounds]), right)
