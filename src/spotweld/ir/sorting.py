"""A Kernel that sorts each of its rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Concat, Constant, Map, Node, Reindex, Store, Strided
from spotweld.ir.kernel import Kernel

LONGEST_BITONIC = 1024  # row that one warp sorts, if its elements have at most 32 bits


@dataclass(frozen=True, eq=False, kw_only=True)
class SortKernel(Kernel):
    """It loads one element of dense rows, and writes that, or its column, or both.

    Each write goes to the column that a stable sort gives the element. Floats are in the order of
    their bits, so that a NaN goes by its sign, but the two zeros are equal.
    """

    descending: bool
    digits: int  # the lowest bytes, in which alone its elements differ

    @cached_property
    def schedule(self) -> str:
        return "sort"


def bits_in_use(x: Node) -> int | None:
    """Of integers that are plainly not negative, such as the experts that a router has chosen."""
    while isinstance(x, Store | Strided) or (isinstance(x, Reindex) and not x.mask):
        x = x.inputs[0]
    if isinstance(x, Concat) and all(each := [bits_in_use(part) or 0 for part in x.inputs]):
        return max(each)
    if isinstance(x, Map) and x.op == "cast" and x.dtype.is_integer:
        bits = bits_in_use(x.inputs[0])
        return bits if bits and bits < 8 * x.dtype.size else None
    mask = x.inputs[1] if isinstance(x, Map) and x.op == "bit_and" else None
    if isinstance(mask, Constant) and mask.value > 0:
        return int(mask.value).bit_length()
    return {DType.BOOL: 1, DType.U8: 8}.get(x.dtype)
