"""How a kernel's loop nest is vectorized, and how its work is shared among threads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from spotweld.ir.folding import with_narrow_positions
from spotweld.ir.index import ONE, ZERO, Axis, DataAxis, Expr, Symbol, product, within
from spotweld.ir.kernel import (
    Access,
    Kernel,
    Level,
    Load,
    Op,
    Prefix,
    Random,
    Reduction,
    Test,
    Value,
    Write,
    stride_along,
)
from spotweld.ir.moments import with_two_pass_moments
from spotweld.ir.ops import PRIMITIVES
from spotweld.ir.overflow import RareSum, with_eager_overflow
from spotweld.options import Options
from spotweld.targets.cpu.loop_interchange import RunningTotal, interchanged
from spotweld.targets.cpu.masked_lookups import with_guarded_masks
from spotweld.targets.cpu.short_axes import SHORT_AXES, with_short_axis_joined, without_short_axis
from spotweld.targets.cpu.vectorization import Vectorization
from spotweld.targets.interface import Sizes

# Chosen at launch, so that they need no new build.
WORKERS = Symbol("workers")
ROW_PARTS, COLUMN_PARTS = Symbol("row_parts"), Symbol("column_parts")
FINISH_PARTS = Symbol("finish_parts")  # into which the columns are cut to merge their partials
PARTIALS = Symbol("partials")  # vectors that each column reduction keeps
PITCH = Symbol("pitch")  # among those, from one task's to the next one's

_TILE_ROWS, TILE_COLUMNS = 256, 64  # of a transposed block, in elements
ROWS_PER_SUM = 512  # that one column accumulator takes, which bounds its rounding error
COLUMN_VECTORS = 256  # of accumulators that a task keeps in cache
GAP = 16  # vectors between two tasks' accumulators, against false sharing
_FEWEST_BAND_ROWS = 16
_BAND_LENGTHS = range(32, 8193)  # of the rows that are transposed whole
_COST_PER_POINT = 16  # the arithmetic that takes as long as a point's memory accesses
_WORST_IMBALANCE = 1.25  # of whole rows among threads, beyond which rows are split
_SHORTEST_PART = 2048  # of a split row, in elements
_MOST_TRANSPOSED = 8
_MOST_BLOCKED_TOTALS = 8  # for each row of a band, which lie on the stack
_LONGEST_UNROLLED, _MOST_UNROLLED = 17, 160  # vectors and values, which bound the time to build


@dataclass(frozen=True)
class Shares:
    work: int  # in points of a cheap kernel
    values: dict[Symbol, int]
    splits_rows: bool  # tasks share each row, and every pass over it is a step of its own


class LoopNest(Vectorization):
    """Vectors run along the last column axis. Each run of that axis has its own tail."""

    def __init__(self, kernel: Kernel, vector_bytes: int, vendor: str = "") -> None:
        # On a Xeon, a transposed block must fit L1. AMD's gain from long reads and prefetches.
        self.tile_rows = TILE_COLUMNS if vendor == "GenuineIntel" else _TILE_ROWS
        self.prefetches_tiles = vendor != "GenuineIntel"
        self.writes_may_meet = any(map(_may_meet, kernel.writes))
        if kernel.schedule == "tile" and not self.writes_may_meet:
            kernel = without_short_axis(interchanged(kernel))
        elif not self.writes_may_meet:
            kernel = with_short_axis_joined(interchanged(kernel))
        kernel = with_guarded_masks(with_narrow_positions(kernel))
        kernel = with_two_pass_moments(with_eager_overflow(kernel))
        self.scans_down = any(isinstance(value, RunningTotal) for value in kernel.body)
        super().__init__(kernel, kernel.columns[-1] if kernel.columns else None, vector_bytes)
        held = [v for v in kernel.body if self.is_vector(v) or isinstance(v, Reduction)]
        held += [arg for value in held if isinstance(value, Reduction) for arg in value.args]
        self.lanes = self.lanes_for(held)
        self.run_vectors = (self.last.extent + self.lanes - 1) // self.lanes if self.last else ONE
        self.vectors = self.run_vectors * product(axis.extent for axis in kernel.columns[:-1])
        self.band_rows = max(vector_bytes // 2, _FEWEST_BAND_ROWS)  # that are transposed whole
        self.across, self.transposed = self._find_transposes()
        self.is_blocked = self._is_blocked()
        self.woven = self._find_woven()
        self.is_unrolled = self._has_short_edged_runs()
        self.slabs = _separate_slabs(kernel) if self.writes_may_meet else ONE
        self.is_serial = self.writes_may_meet and self.slabs == 1
        self.weight = 1 + self.total_cost(self._usual()) // _COST_PER_POINT

    def _usual(self) -> list[Value]:
        rare = {value for value in self.kernel.body if isinstance(value, RareSum)}
        return self.kernel.needed(self.kernel.writes, rare)

    def total_cost(self, values: Iterable[Value]) -> int:
        """Roughly, instructions for one vector of each. Scalars are made outside the loop."""
        return sum(map(self._cost, filter(self.is_vector, values)))

    def _cost(self, value: Value) -> int:
        if isinstance(value, Op):
            return PRIMITIVES[value.op].cost
        if isinstance(value, Access):
            return 1 if self.step(value) == 1 else self.lanes
        return PRIMITIVES["random"].cost if isinstance(value, Random | Prefix) else 1

    def _has_short_edged_runs(self) -> bool:
        """As in padding. Unrolled, what happens at the edges is known at compile time."""
        kernel, last = self.kernel, self.last
        if kernel.schedule != "tile" or self.transposed or not (last and last.extent.constant):
            return False
        has_edges = any(
            isinstance(x, Test) or (isinstance(x, Load) and not x.args and self.step(x) is None)
            for x in filter(self.is_vector, kernel.body)
        )
        length = self.run_vectors.hint
        fits = length <= _LONGEST_UNROLLED and length * len(kernel.body) <= _MOST_UNROLLED
        return has_edges and fits

    def _find_transposes(self) -> tuple[Axis | None, list[Load]]:
        """An axis along which some loads are contiguous, that stride along the last one."""
        kernel = self.kernel
        if kernel.schedule == "column" or self.last is None or self.writes_may_meet:
            return None, []
        strided = [
            load
            for load in kernel.accesses
            if isinstance(load, Load) and not load.args and load.slot not in kernel.overwritten
            if self.is_vector(load) and self.step(load) not in (None, 1)
        ]
        if kernel.schedule == "row":
            return self._transposed_rows(strided)
        for axis in reversed(kernel.columns[:-1]):
            loads = [load for load in strided if stride_along(load.index, axis) == 1]
            if loads and axis.extent.hint >= 4:
                return axis, loads[:_MOST_TRANSPOSED]
        return None, []

    def _transposed_rows(self, strided: list[Load]) -> tuple[Axis | None, list[Load]]:
        """Those that run down the rows, and tables that are the same for all."""
        kernel, length = self.kernel, self.kernel.extents[2].constant or 0
        if len(kernel.columns) > 1 or kernel.segment or length not in _BAND_LENGTHS:
            return None, []
        if not kernel.rows or (across := kernel.rows[-1]).extent.hint < _FEWEST_BAND_ROWS:
            return None, []
        loads = [x for x in strided if stride_along(x.index, across) == 1 or self.is_table(x)]
        return across, loads[:_MOST_TRANSPOSED]

    def _is_blocked(self) -> bool:
        """Whether it transposes blocks. Rows that take several passes need whole bands instead."""
        kernel = self.kernel
        if kernel.schedule == "tile" or not self.transposed:
            return bool(self.transposed)
        if kernel.batch or kernel.reductions(Level.COLUMN):
            return False
        has_table = any(map(self.is_table, self.transposed))
        if has_table or len(kernel.reductions(Level.ROW)) > _MOST_BLOCKED_TOTALS:
            return False
        if any(isinstance(value, Prefix | RareSum) for value in kernel.body):
            return False
        is_one_pass = all(kernel.phases[x] <= (x.level is Level.ROW) for x in kernel.writes)
        return is_one_pass and kernel.extents[2].hint > 2 * TILE_COLUMNS

    def is_table(self, load: Load) -> bool:
        return self.kernel.varies_with[load].isdisjoint(self.kernel.rows)

    def _find_woven(self) -> dict[Write, list[Write]]:
        """Writes that take turns along memory, each with its whole group in that order."""
        kernel = self.kernel
        if kernel.schedule != "tile" or self.writes_may_meet:
            return {}
        places = {(write.slot, write.index): write for write in kernel.writes}
        found: dict[Write, list[Write]] = {}
        for first in kernel.writes:
            count = (self.step(first) or ONE).constant if self.is_vector(first) else 1
            if count in SHORT_AXES:
                wanted = [(first.slot, first.index + n) for n in range(count)]
                group = [places[place] for place in wanted if place in places]
                if len(group) == count and found.keys().isdisjoint(group):
                    found |= dict.fromkeys(group, group)
        return found

    @property
    def tiles(self) -> tuple[Expr, Expr, Expr]:
        """With transposes: how many planes there are, and blocks down and along each."""
        assert self.across is not None and self.last is not None
        others = (axis.extent for axis in self.kernel.columns[:-1] if axis is not self.across)
        return (
            product(others),
            (self.across.extent + self.tile_rows - 1) // self.tile_rows,
            (self.last.extent + TILE_COLUMNS - 1) // TILE_COLUMNS,
        )

    def share(self, sizes: Sizes, threads: int, options: Options) -> Shares:
        kernel, grain = self.kernel, options.cpu.grain
        batch, rows, columns = (extent.evaluate(sizes) for extent in kernel.extents)
        vectors, work = self.vectors.evaluate(sizes), batch * rows * columns * self.weight
        workers = 1 if self.is_serial else max(min(threads, work // grain), 1)
        row_parts, column_parts = max(min(workers, rows), 1), 1
        finish_parts = partials = pitch = 0
        if kernel.schedule == "tile":
            column_parts = workers
        elif kernel.reductions(Level.COLUMN):
            row_parts, column_parts = self._column_parts(batch, rows, vectors, workers)
            if row_parts == 1:  # each task finishes its own columns, and reuses their memory
                pitch = -(-vectors // column_parts) + GAP
                finish_parts, partials = column_parts, workers * pitch
            else:
                parts, pitch = batch * row_parts, vectors + GAP
                partials = parts * pitch
                finish_parts = max(min(workers, parts * vectors * self.lanes // grain), 1)
        elif options.fusion.split_reductions and self._gains_by_splitting(rows, columns, workers):
            row_parts = max(n for n in range(1, workers) if workers % n == 0 and rows % n == 0)
            column_parts = workers // row_parts
        values = {WORKERS: workers, ROW_PARTS: row_parts, COLUMN_PARTS: column_parts}
        values |= {FINISH_PARTS: finish_parts, PARTIALS: partials, PITCH: pitch}
        return Shares(work, values, kernel.schedule == "row" and column_parts > 1)

    def _column_parts(self, batch: int, rows: int, vectors: int, workers: int) -> tuple[int, int]:
        row_parts, column_parts = max(-(-rows // ROWS_PER_SUM), 1), 1
        if self.kernel.schedule == "column":
            column_parts = max(-(-vectors // COLUMN_VECTORS), 1)
            if self.scans_down:
                return 1, max(column_parts, -(-workers // max(batch, 1)))
            if row_parts == 1 and (column_parts >= workers or vectors >= rows * workers):
                return 1, -(-column_parts // workers) * workers
        # Enough parts that every worker has as many, unless there are so many that it is moot.
        while (tasks := batch * row_parts * column_parts) % workers and tasks < 8 * workers:
            row_parts += 1
        return max(min(row_parts, rows), 1), column_parts

    @property
    def can_split_rows(self) -> bool:
        scans = any(isinstance(value, Prefix) for value in self.kernel.body)
        return not (self.kernel.segment or scans or self.transposed)

    def _gains_by_splitting(self, rows: int, columns: int, workers: int) -> bool:
        uneven = -(-rows // workers) * workers > rows * _WORST_IMBALANCE
        return self.can_split_rows and uneven and (rows == 1 or columns >= _SHORTEST_PART * workers)


def _may_meet(write: Write) -> bool:
    """Such writes must happen in order."""
    return bool(write.combine) or any(isinstance(axis, DataAxis) for axis in write.index.axes)


def _separate_slabs(kernel: Kernel) -> Expr:
    """The points of the slowest axes, as far as each has a stretch of memory to itself."""
    count, rests = ONE, [write.index for write in kernel.writes]
    if kernel.schedule != "tile" or len({write.slot for write in kernel.writes}) < len(rests):
        return ONE
    for axis in kernel.columns[:-1]:
        strides = [stride_along(rest, axis) or ZERO for rest in rests]
        rests = [rest.substitute({axis: ZERO}) for rest in rests]
        if not all(map(within, rests, strides)):
            break
        count *= axis.extent
    return count
