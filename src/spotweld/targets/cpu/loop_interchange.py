"""Loop interchange: swaps a kernel's rows and columns, if vectors fit better the other way."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ONE, ZERO, Axis, Expr
from spotweld.ir.kernel import (
    Bind,
    Kernel,
    Level,
    Op,
    Prefix,
    Random,
    Reduction,
    Value,
    Write,
    stride_along,
)
from spotweld.targets.cpu.affine_ranges import affine_range
from spotweld.targets.cpu.short_axes import can_unroll, unrolled

_LEAST_SCANS_ABREAST = 4
_MANY_PLANES, _LEAST_PLANE = 16, 1 << 8  # enough for all threads, and elements to pay for a task
_MANY_LOADS = 9
_LEAST_RUN = 32  # of rows, that pays for merging a vector's lanes


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RunningTotal(Reduction):
    """A column's total up to this row. One task must therefore take all rows, in order."""

    level: Level = Level.COLUMN


def interchanged(kernel: Kernel) -> Kernel:
    """For kernels whose writes never meet."""
    if kernel.schedule == "tile":
        return _along_most_accesses(kernel)
    if not kernel.rows or not kernel.columns or kernel.segment:
        return kernel
    if _scans_across_memory(kernel):
        *slower, fastest = kernel.rows
        batch, rows = (*kernel.batch, *slower), kernel.columns
        return replace(kernel, batch=batch, rows=rows, columns=(fastest,)).rewritten(_down_rows)
    if _has_few_columns(kernel):
        kernel = unrolled(kernel).rewritten(_along_rows)
        return replace(kernel, batch=(), rows=kernel.batch + kernel.columns, columns=kernel.rows)
    return _plane_by_plane(kernel) if kernel.schedule == "column" else kernel


def _along_most_accesses(kernel: Kernel) -> Kernel:
    """A window over a transposed input has too many loads to transpose, so its stores stride."""

    def scattered(axis: Axis) -> int:
        ranges = (affine_range(x.index, axis, 1) for x in kernel.accesses)
        return sum(found is None or abs(found.step.hint) > 1 for found in ranges)

    others = [axis for axis in kernel.columns[:-1] if axis.extent.hint >= _LEAST_RUN]
    if not others or (now := scattered(kernel.columns[-1])) < _MANY_LOADS:
        return kernel
    best = min(reversed(others), key=scattered)
    if 4 * scattered(best) > now or any(isinstance(x, Bind | Random) for x in kernel.body):
        return kernel
    return replace(kernel, columns=(*(x for x in kernel.columns if x is not best), best))


def _plane_by_plane(kernel: Kernel) -> Kernel:
    """Columns that lie further apart than the rows become a batch, so that reads are in order."""
    largest = max(kernel.accesses, key=kernel.footprint)
    steps = {x: (stride_along(largest.index, x) or ZERO).hint for x in kernel.axes}
    row_steps = [steps[axis] for axis in kernel.rows]
    slower = tuple(itertools.takewhile(lambda x: steps[x] > max(row_steps), kernel.columns[:-1]))
    planes = replace(kernel, batch=kernel.batch + slower, columns=kernel.columns[len(slower) :])
    batch, rows, columns = (extent.hint for extent in planes.extents)
    return planes if slower and batch >= _MANY_PLANES and rows * columns >= _LEAST_PLANE else kernel


def _bytes_along(kernel: Kernel, axis: Axis, stride: Expr = ONE) -> int:
    """Of the accesses that have this stride along it."""
    moving = (x for x in kernel.accesses if stride_along(x.index, axis) == stride)
    return sum(map(kernel.footprint, moving))


def _scans_across_memory(kernel: Kernel) -> bool:
    across = kernel.rows[-1]
    return (
        kernel.schedule == "row"
        and not any(isinstance(value, Reduction) for value in kernel.body)
        and all(write.level is Level.ELEMENT for write in kernel.writes)
        and across.extent.hint >= _LEAST_SCANS_ABREAST
        and _bytes_along(kernel, across) > _bytes_along(kernel, kernel.columns[-1])
    )


def _down_rows(value: Value) -> Value:
    if not isinstance(value, Prefix):
        return value
    if value.dtype is not DType.F32 or value.op not in ("sum", "prod"):
        return RunningTotal(op=value.op, args=value.args, dtype=value.dtype)
    wide = Op(op="cast", args=value.args, dtype=DType.F64)  # as in eager
    total = RunningTotal(op=value.op, args=(wide,), dtype=DType.F64)
    return Op(op="cast", args=(total,), dtype=DType.F32)


def _has_few_columns(kernel: Kernel) -> bool:
    """Then each column becomes a row of its own, which is read with gaps."""
    down, last = kernel.rows[-1], kernel.columns[-1]
    return (
        kernel.schedule == "column"
        and down.extent.hint >= _LEAST_RUN
        and 2 * _bytes_along(kernel, down, last.extent) > _bytes_along(kernel, last)
        and all(write.level is Level.COLUMN for write in kernel.writes)
        and can_unroll(kernel)
    )


def _along_rows(value: Value) -> Value:
    return replace(value, level=Level.ROW) if isinstance(value, Reduction | Write) else value
