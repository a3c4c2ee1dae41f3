"""How a tile kernel's values are vectorized, and how its tiles are shared among threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from spotweld.ir.index import ONE, Axis, Expr, product
from spotweld.ir.kernel import Access, Level, Load, Reduction, Value, Write, stride_along
from spotweld.ir.tiles import Accumulate, Exponential, Matrix, Product, TileKernel, Visible, Visit
from spotweld.targets.cpu.vectorization import Vectorization

COLUMNS = 128  # of a tile, at most
_DEPTH_PER_POINT = 16  # the multiply-adds that take as long as a point of a cheap kernel


def pitch_of(width: int) -> int:
    """As in tiles.h."""
    return (-(-width // 16) | 1) * 16


@dataclass(frozen=True)
class Pass:
    """A loop over a tile's scores."""

    given: list[Value]  # what it reads from tiles
    values: list[Value]  # what it computes, or reads from the arrays of `TilePlan.by_row`


class TilePlan:
    """A visit makes up to three passes: for the mask, for the maximum, and for the weights."""

    def __init__(self, kernel: TileKernel, vector_bytes: int) -> None:
        self.kernel, self.vector_bytes = kernel, vector_bytes
        self.rows = vector_bytes  # of a tile: four vectors
        (self.row,), (self.group, self.column) = kernel.rows, kernel.columns
        self.products, self.accumulates = kernel.each(Product), kernel.each(Accumulate)
        self.terms = next(iter(kernel.each(Exponential)), None)
        reductions, scores = kernel.each(Reduction), self.terms.args if self.terms else ()
        self.tops = [x for x in reductions if (x.op, x.args) == ("max", scores)]
        self.reductions = [x for x in reductions if x not in self.tops]
        self.additions = [write for write in kernel.writes if write.level is Level.ELEMENT]
        self.masks = [x for x in kernel.each(Visible) if x.args]
        # A kernel that visits every block must spread a NaN among the values that a mask hides.
        listed = any(isinstance(x, Load) for x in kernel.needed(kernel.each(Visit)))
        self.trims = listed and self.masks == kernel.each(Visible) != []

        self.along_rows = Vectorization(kernel, self.row, vector_bytes)
        self.scalars = Vectorization(kernel, None, vector_bytes)
        self.along_depth = {x: Vectorization(kernel, x, vector_bytes) for x in kernel.depths}
        self.by_row: list[Value] = []
        self.masking = self._pass([x.args[0] for x in self.masks], [])
        self.topping = self._pass(scores, [])
        weights = [x.args[0] for x in (*self.accumulates, *self.reductions)]
        self.weighting = self._pass([*weights, *self.additions], kernel.each(Exponential))
        looped = [x for own in (self.masking, self.topping, self.weighting) for x in own.values]
        loads = (x for x in dict.fromkeys(looped) if isinstance(x, Load) and not x.masked)
        self.along_rows.transposed = [x for x in loads if self.is_transposed(x)]

        self.endings = [write for write in kernel.writes if write.level is Level.ROW]
        self.ending = kernel.needed(self.endings, [*self.accumulates, *reductions])
        self.vectors = list(filter(self.along_rows.is_vector, looped))
        self.vectors += [x for x in self.ending if self.depth_of(x)]
        self.lanes = self.along_rows.lanes_for(self.vectors)
        for own in (self.along_rows, *self.along_depth.values()):
            own.lanes = self.lanes

        # Tasks never meet in a table that has its own elements for each row, if one task takes all
        # the batches or heads that share them. Of other tables, each worker has a copy.
        tables = [write for write in kernel.writes if write.combine]
        self.tables = sorted({write.slot for write in tables})
        apart = [x for x in tables if self._separates_rows(x)]
        self.copied = sorted({write.slot for write in tables if write not in apart})
        self.serial = [
            axis for axis in kernel.batch if any(axis not in x.index.axes for x in apart)
        ]

    def _pass(self, roots: Sequence[Value], more: Sequence[Value]) -> Pass:
        kernel, nest = self.kernel, self.along_rows
        tiled = [*self.products, *kernel.each(Visible), *more]
        outer = {
            x
            for x in kernel.body
            if nest.is_vector(x) and x not in nest.only_compared and not isinstance(x, Write)
            if self.column not in kernel.varies_with[x]
        }
        inner = kernel.needed(roots, {*tiled, *outer})
        read = {*roots, *(arg for x in inner for arg in x.args)}
        by_row = [x for x in kernel.body if x in outer and x in read]
        self.by_row += [x for x in by_row if x not in self.by_row]
        return Pass([x for x in tiled if x in read], [*by_row, *inner])

    def is_transposed(self, access: Access) -> bool:
        """Whether it touches a matrix with a dense line for each row."""
        varies, looked_up = self.kernel.varies_with, access.args[isinstance(access, Write) :]
        return (
            all(varies[x].isdisjoint((self.row, self.column)) for x in looked_up)
            and stride_along(access.index, self.column) == 1
            and stride_along(access.index, self.row) not in (None, 0, 1)
        )

    def depth_of(self, value: Value) -> Axis | None:
        """The axis along which a value of the epilogue is a vector."""
        own = (value, *value.args) if isinstance(value, Write) else (value,)
        varies = self.kernel.varies_with
        return next((axis for axis in self.kernel.depths for x in own if axis in varies[x]), None)

    def _separates_rows(self, write: Write) -> bool:
        """Whether its index is that of a dense tensor, with the row for one of its dimensions."""
        axes = write.index.axes
        if self.row not in axes or not axes <= set(self.kernel.axes):
            return False
        if sum(other.slot == write.slot for other in self.kernel.writes) > 1:
            return False
        by_stride, size = {stride_along(write.index, axis): axis for axis in axes}, ONE
        for _ in axes:
            if (axis := by_stride.pop(size, None)) is None:
                return False
            size *= axis.extent
        return True


def work_of(kernel: TileKernel) -> Expr:
    """In points of a cheap kernel."""
    depth = sum(matrix.width for matrix in kernel.each(Matrix))
    return product(kernel.extents) * (1 + depth // _DEPTH_PER_POINT)
