"""The tile IR: a Kernel of back-to-back GEMMs, as in FlashAttention.

A block of rows keeps its *resident* matrices, and visits blocks of columns, whose matrices are
*streamed*. Each visit multiplies the two kinds into scores, runs scalar values on the scores, and
multiplies the results by streamed matrices into accumulators. Scores never reach memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

from spotweld.ir.graph import Shape, leaves
from spotweld.ir.index import Axis, Symbol
from spotweld.ir.kernel import Access, Indexed, Kernel, Level, Reduction, Value, Write

V = TypeVar("V", bound=Value)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Matrix(Access):
    """An operand of (batches, heads, lines, width) that starts at `index`. Its lines are dense.

    It has a line for each column if it is streamed, and otherwise for each row. A paged one
    has pages for batches, and `args[0]` is the page that holds the column.
    """

    places: Shape  # the batch and the head that are read
    extents: Shape  # of the first three dimensions
    strides: Shape
    width: int
    is_streamed: bool

    @property
    def page_size(self) -> int:
        """Zero unless it is paged."""
        return self.extents[2].hint if self.args else 0


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Product(Value):
    """The row's line of the resident `args[0]`, dotted with the column's line of `args[1]`."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Visible(Value):
    """True in a full block, and the optional mask `args[0]` in a partial one.

    It is false for the columns with which a target pads the last block.
    """


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Exponential(Value):
    """Online softmax: `exp(scale * (args[0] - top))`, where `top` is the row's maximum.

    It is zero if that is minus infinity. Every sum of the kernel must be proportional to it, since
    targets go by a running maximum, and rescale the sums. What uses it uses no Product besides.
    """

    scale: float  # positive


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Accumulate(Value):
    """The sum over columns of the weight `args[0]`, times element `axis` of the line of `args[1]`.

    The weight is rounded to the matrix's type. It is zero where nothing is Visible.
    """

    axis: Axis


class Block(IntEnum):
    HIDDEN = 0
    PARTIAL = 1
    FULL = 2


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Visit(Value):
    """A list of blocks of columns: `args` are its length, and each entry's number and `Block`.

    They depend on the row only through its block, and on `TileKernel.entry`.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class TileKernel(Kernel):
    """Its axes are (batch, head), (row,) and (group, column). Sums run over both of the last.

    A Write at ROW level may vary along one of `depths`, and one at ELEMENT level adds. The buffer
    of a Write that adds is zeroed by the kernel itself.
    """

    depths: tuple[Axis, ...]
    entry: Axis
    block: tuple[int, int]  # the rows and the columns that one entry of a Visit stands for
    is_heavy_last: bool  # later rows are likely to visit more, as under a causal mask
    is_isolated: bool  # a weight of zero takes nothing from a line, not even a NaN

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *super().axes, *self.depths, self.entry

    @cached_property
    def schedule(self) -> str:
        return "attention"

    def each(self, kind: type[V]) -> list[V]:
        return [value for value in self.body if isinstance(value, kind)]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        sizes = leaves([(m.places, m.extents, m.strides) for m in self.each(Matrix)])
        found = {*super().symbols, *(symbol for size in sizes for symbol in size.symbols)}
        return tuple(sorted(found, key=lambda symbol: symbol.serial))

    @cached_property
    def varies_with(self) -> dict[Value, frozenset[Axis]]:
        row = frozenset(self.batch + self.rows)
        found: dict[Value, frozenset[Axis]] = {}
        for value in self.body:
            own = frozenset[Axis]()
            if isinstance(value, Indexed):
                own = value.index.axes.intersection(self.axes)
            if isinstance(value, Product | Visible):
                found[value] = row.union(self.columns)
            elif isinstance(value, Matrix):
                lines = self.columns[-1] if value.is_streamed else self.rows[0]
                depth = next(axis for axis in self.depths if axis.extent == value.width)
                found[value] = frozenset({lines, depth}).union(*(x.axes for x in value.places))
            elif isinstance(value, Accumulate):
                found[value] = row | {value.axis}
            elif isinstance(value, Reduction):
                found[value] = row
            elif isinstance(value, Write) and value.level is Level.ROW:
                found[value] = row | own
            else:
                found[value] = own.union(*(found[arg] for arg in value.args))
        return found

    def with_writes(self, writes: list[Write]) -> TileKernel:
        part = self.only([*writes, *self.each(Visit)])  # type: ignore[list-item]
        assert isinstance(part, TileKernel)
        return part
