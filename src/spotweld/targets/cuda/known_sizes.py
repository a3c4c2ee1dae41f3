"""What generated code may assume about sizes: their values, or what a whole class has in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from spotweld.ir.index import Expr, Monomial
from spotweld.targets.interface import Sizes


class KnownSizes(Protocol):
    sizes: Sizes  # those to schedule for, which are the largest unless `is_open`
    residues: Sequence[int]  # of the kernel's pointers, modulo 16
    is_exact: bool  # the code will meet no other sizes
    is_open: bool  # it may meet any larger ones

    def stand_in(self, size: Expr) -> int:
        """A number that has only those small factors that the size is sure to have."""

    def coefficients(self, terms: Mapping[Monomial, Expr]) -> dict[Monomial, int]:
        """An index's terms, with numbers for the sizes in them, and without those that vanish."""


@dataclass
class ExactSizes:
    sizes: Sizes
    residues: Sequence[int]
    is_exact, is_open = True, False

    def stand_in(self, size: Expr) -> int:
        return size.evaluate(self.sizes)

    def coefficients(self, terms: Mapping[Monomial, Expr]) -> dict[Monomial, int]:
        return {atoms: n for atoms, size in terms.items() if (n := size.evaluate(self.sizes))}
