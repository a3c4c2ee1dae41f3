"""Decides whether aligned stages can be one kernel, and which axes are its rows and columns.

This is the contract with the schedulers: each of them can run whatever is accepted here, at any
size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from spotweld.ir.graph import Reduce, Scan
from spotweld.ir.index import Axis, DataAxis, product
from spotweld.ir.kernel import Level
from spotweld.ir.ops import FOLDS
from spotweld.ir.plan import Buffer
from spotweld.passes.fuse.stage import Role, Stage

_SEGMENTS = (2, 4, 8, 16, 32, 64, 128, 256)  # a vector for each thread of at most a warp
_ON_CHIP_COLUMNS = 8192
_SHORT_ROW = 512
_LARGE = 1 << 15  # points, from which a badly ordered access costs more than a launch


class Refusal(Exception):
    """Why some stages cannot be one kernel."""


@dataclass(frozen=True)
class Domain:
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    segmented: bool = False

    def level_of(self, axes: frozenset[Axis]) -> Level | None:
        """The level at which exactly these axes vary."""
        batch, rows, columns = map(frozenset, (self.batch, self.rows, self.columns))
        if axes == batch | rows | columns:
            return Level.ELEMENT
        if axes == batch | rows:
            return Level.ROW
        if self.segmented and axes == (batch | rows | columns) - {self.columns[-1]}:
            return Level.SEGMENT
        return Level.COLUMN if axes == batch | columns else None

    def levels(self, stage: Stage) -> tuple[Level, Level]:
        """The level at which a stage loops, and that of its result."""
        axes = frozenset(stage.axes)
        kept = axes - stage.reduced if isinstance(stage.node, Reduce) else axes
        loop, result = self.level_of(axes), self.level_of(kept)
        if loop is None or result is None or (stage.reduced and loop is not Level.ELEMENT):
            raise Refusal("their shapes differ")
        return loop, result


def _runs_along_memory(stage: Stage) -> bool:
    return stage.axes[-1] in stage.reduced


def _are_short_rows_abreast(stages: Sequence[Stage], first: Stage) -> bool:
    """Whether a reduction across memory is better run as rows, since its input is used again."""
    length = product(axis.extent for axis in first.reduced).hint
    is_small = first.points < _LARGE
    suits_gpu = first.target.buffer.device != "cpu" and first.points >= 4096 * length
    results: set[Buffer] = set()
    for stage in stages:
        follows = any(buffer in results for buffer, _ in stage.reads)
        if follows and len(stage.axes) == len(first.axes):
            return length <= _SHORT_ROW and (is_small or suits_gpu)
        if follows or stage.reduced:
            results.add(stage.target.buffer)
    return False


def arrange(stages: Sequence[Stage]) -> Domain:
    domain = _choose_axes(stages)
    levels = {stage: domain.levels(stage) for stage in stages}
    reducing = {result for stage, (_, result) in levels.items() if stage.reduced}
    if any(isinstance(stage.node, Scan) and stage.reduced for stage in stages):
        reducing.add(Level.ROW)
    if any(loop not in (Level.ELEMENT, *reducing) for loop, _ in levels.values()):
        raise Refusal("their shapes differ")
    _check_memory_order(stages, levels)
    _check_shared_buffers(stages, levels)
    if reducing and any(_collides(stage) for stage in stages):
        raise Refusal("a scatter does not share a kernel with a reduction")
    if {Level.ROW, Level.COLUMN} <= reducing:
        _check_rows_with_columns(stages, levels, domain)
    return domain


def _collides(stage: Stage) -> bool:
    return stage.role is Role.SCATTER and (
        any(isinstance(axis, DataAxis) for axis in stage.offset.axes)
        or getattr(stage.node, "combine", None) is not None
    )


def _choose_axes(stages: Sequence[Stage]) -> Domain:
    def rank(stage: Stage) -> tuple[int, bool, bool, bool]:
        scans = isinstance(stage.node, Scan) and bool(stage.reduced)
        return len(stage.axes), scans, bool(stage.reduced), stage.pinned

    axes = max(stages, key=rank).axes
    reducing = [stage for stage in stages if stage.reduced]
    along = [stage for stage in reducing if _runs_along_memory(stage)]
    if reducing and not along and _are_short_rows_abreast(stages, reducing[0]):
        along = reducing
    down = {stage.reduced for stage in reducing if stage not in along}
    inner = max((stage.reduced for stage in along), key=len, default=frozenset())
    if len(down) > 1 or any(inner & rows for rows in down):
        raise Refusal("they reduce over different axes")
    others = tuple(axis for axis in axes if axis not in inner)
    if not along:
        rows = tuple(axis for axis in axes if any(axis in reduced for reduced in down))
        return Domain((), rows, tuple(axis for axis in axes if axis not in rows))
    columns = tuple(axis for axis in axes if axis in inner)
    for stage in along:
        if isinstance(stage.node, Scan):
            if tuple(axis for axis in stage.axes if axis in stage.reduced) != columns:
                raise Refusal("they scan over different axes")
        elif stage.reduced != inner and not (
            stage.reduced == set(columns[-1:])
            and columns[-1].extent.constant in _SEGMENTS
            and getattr(stage.node, "op", None) in FOLDS
        ):
            raise Refusal("they reduce over different axes")
    rows = tuple(axis for axis in others if all(axis in reduced for reduced in down))
    segmented = any(stage.reduced != inner for stage in along)
    return Domain(tuple(axis for axis in others if axis not in rows), rows, columns, segmented)


def _check_memory_order(stages: Sequence[Stage], levels: dict[Stage, tuple[Level, Level]]) -> None:
    fixed = [s for s in stages if (s.pinned or s.reduced) and levels[s][0] is Level.ELEMENT]
    if len(set(map(_along_memory, fixed))) > 1 and fixed[0].points >= _LARGE:
        raise Refusal("they walk memory in different orders")


def _along_memory(stage: Stage) -> tuple[Axis, ...]:
    """A scan's own axis comes last, wherever it lies. A GPU then takes its rows abreast."""
    is_scan = isinstance(stage.node, Scan) and stage.target.buffer.device != "cpu"
    steps = stage.offset.strides() if is_scan else {}
    return tuple(axis for axis in stage.axes if steps.get(axis) == 1)[-1:] or stage.axes[-1:]


def _check_shared_buffers(
    stages: Sequence[Stage], levels: dict[Stage, tuple[Level, Level]]
) -> None:
    writers: dict[Buffer, Stage] = {}
    written = {(stage.target.buffer, stage.offset) for stage in stages}
    for stage in stages:
        other = writers.setdefault(stage.target.buffer, stage)
        # The copies of an unrolled stage have one order.
        if other.order != stage.order and not (stage.role is other.role is Role.PART):
            raise Refusal("one overwrites what the other writes")
    for stage in stages:
        for buffer, offset in stage.reads:
            writer = writers.get(buffer)
            if writer is None:
                continue
            if writer.role in (Role.PART, Role.SCATTER):
                raise Refusal("a concat or scatter must be complete before it is read")
            if (buffer, offset) not in written:
                raise Refusal("one reads elements that the other writes elsewhere in its loop")
            if writer.role is Role.UPDATE and levels[writer][0] is not Level.ELEMENT:
                raise Refusal("many threads read what one would overwrite")
            if levels[writer][1] is Level.COLUMN and levels[stage][0] is not Level.COLUMN:
                raise Refusal("a column's result is ready only when the kernel ends")


def _check_rows_with_columns(
    stages: Sequence[Stage], levels: dict[Stage, tuple[Level, Level]], domain: Domain
) -> None:
    """Rows too long for the chip run as two kernels, or slowly if the halves are not separable."""
    if domain.segmented or any(
        stage.role is Role.UPDATE or isinstance(stage.node, Scan) for stage in stages
    ):
        raise Refusal("column sums do not share a kernel with scans, segments or updates")
    if product(axis.extent for axis in domain.columns).hint <= _ON_CHIP_COLUMNS:
        return
    after_rows: set[Buffer] = set()
    for stage in stages:
        follows = any(buffer in after_rows for buffer, _ in stage.reads)
        if follows and levels[stage][1] is Level.COLUMN:
            raise Refusal("the column sums need results of rows that may not fit on the chip")
        if follows or (stage.reduced and levels[stage][1] is Level.ROW):
            after_rows.add(stage.target.buffer)
