"""A Kernel that sorts each of its rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from spotweld.ir.kernel import Kernel


@dataclass(frozen=True, eq=False, kw_only=True)
class SortKernel(Kernel):
    """It loads one element of dense rows, and writes that, or its column, or both.

    Each write goes to the column that a stable sort gives the element. Floats are in the order of
    their bits, so that a NaN goes by its sign, but the two zeros are equal.
    """

    descending: bool

    @cached_property
    def schedule(self) -> str:
        return "sort"
