"""Which values are vectors along an axis, and how their indices move from lane to lane."""

from __future__ import annotations

from collections.abc import Iterable

from spotweld.ir.index import Axis, Expr
from spotweld.ir.kernel import (
    Bind,
    Index,
    Indexed,
    Kernel,
    Load,
    Op,
    Test,
    Value,
    Write,
    stride_along,
)
from spotweld.targets.cpu.affine_ranges import AffineRange, affine_range

_SMALL_STEP = 1 << 20
_COMPARISONS = ("eq", "ne", "lt", "le")


class Vectorization:
    """Vectors run along `last`. Without it, every value is a scalar."""

    def __init__(self, kernel: Kernel, last: Axis | None, vector_bytes: int) -> None:
        self.kernel, self.last, self.vector_bytes = kernel, last, vector_bytes
        self.only_compared = self._find_only_compared()
        self.lanes = vector_bytes // 4
        self.transposed: list[Load] = []  # these are read from a transposed copy
        self.woven: dict[Write, list[Write]] = {}

    def lanes_for(self, held: Iterable[Value]) -> int:
        """As many as fit the widest of these values."""
        sizes = (value.dtype.size for value in held if value not in self.only_compared)
        return self.vector_bytes // max([4, *sizes])

    def is_vector(self, value: Value) -> bool:
        return self.last in self.kernel.varies_with[value]

    def _moves_by_index(self, value: Indexed) -> bool:
        """Whether no position read from a tensor differs between its lanes."""
        return not any(isinstance(x, Bind) and self.is_vector(x) for x in value.args)

    def step(self, value: Indexed) -> Expr | None:
        """How far the index moves from lane to lane, if evenly."""
        if self.last is None or not self._moves_by_index(value):
            return None
        return stride_along(value.index, self.last)

    def affine_range(self, value: Indexed) -> AffineRange | None:
        """For an index without a step, the one that it has in most vectors."""
        if self.last is None or not self._moves_by_index(value):
            return None
        return affine_range(value.index, self.last, self.lanes)

    def small_step(self, value: Value) -> int | None:
        """The step of a position or a test whose lanes lie within 32 bits of each other."""
        if not self.is_vector(value):
            return 0
        return if_small(self.step(value) if isinstance(value, Index | Test) else None)

    def _find_only_compared(self) -> set[Value]:
        """Positions that need no 64-bit lanes, which would halve the lanes of a whole kernel."""
        body = self.kernel.body
        found: set[Value] = {v for v in body if isinstance(v, Index) and self.small_step(v)}
        while others := [
            value
            for value in body
            if not found.isdisjoint(value.args)
            and not (
                isinstance(value, Op)
                and value.op in _COMPARISONS
                and all(arg in found or not self.is_vector(arg) for arg in value.args)
            )
        ]:
            found.difference_update(*(value.args for value in others))
        return found


def if_small(step: Expr | None) -> int | None:
    known = None if step is None else step.constant
    return known if known is not None and abs(known) < _SMALL_STEP else None
