"""Chooses what a loop asks of memory ahead of time, where the processor would not foresee it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from spotweld.ir.index import ONE, ZERO, Axis, Expr, as_expr, minimum, nonnegative
from spotweld.ir.kernel import Access, Bind, Guard, Load, Op, stride_along
from spotweld.targets.cpu.kernel_config import LoopNest
from spotweld.targets.cpu.loop_fission import Sweep

_LONGEST_ROW = 1 << 16  # elements; two longer rows would not stay in the cache
_MIDDLING_ROWS = range(256, 8193)  # whose outputs gain from being asked for in the first sweep
_TILE_ROWS_AHEAD = 2
_BYTES_AHEAD = 2048
_ONE_STREAM = 256  # bytes between accesses, such as a window's, that one prefetch serves
_ROWS_AHEAD, _LARGE_TABLE = 16, 1 << 20


def prefetches(
    nest: LoopNest, sweeps: Sequence[Sweep], sweep: Sweep, splits_rows: bool
) -> Iterator[tuple[Access, Expr]]:
    """Accesses, and how many elements past each to ask for."""
    kernel, sweeps = nest.kernel, [each for each in sweeps if not each.is_rare]
    if nest.across is not None and nest.is_blocked:
        # A block's rows are short, and far apart.
        for access, stride in _streams(nest, sweep, nest.across):
            yield access, stride * _TILE_ROWS_AHEAD
    elif kernel.schedule == "row" and kernel.rows and sweeps[1:] and not splits_rows:
        # While a row is worked on in the cache, memory is free to deliver the next one.
        if sweep is max(sweeps[1:], key=lambda later: nest.total_cost(later.values)):
            fits = minimum(as_expr(_LONGEST_ROW) // kernel.extents[2], ONE)
            for access, stride in _streams(nest, sweeps[0], kernel.rows[-1]):
                yield access, stride * fits
        if sweep is sweeps[0] and kernel.extents[2].hint in _MIDDLING_ROWS:
            for access, _ in _streams(nest, sweeps[-1], kernel.rows[-1]):
                if not isinstance(access, Load):
                    yield access, ZERO
    elif kernel.columns:
        # The processor's own prefetcher stops at the end of each page.
        for access, _ in _streams(nest, sweep, (kernel.rows[-1:] or kernel.columns)[0]):
            yield access, as_expr(_BYTES_AHEAD // kernel.buffers[access.slot].dtype.size)
        # Nor does it follow a load that wraps around or runs backward from one run to the next.
        for load in (x for x in sweep.values if isinstance(x, Load) and not x.args):
            affine = nest.affine_range(load) if nest.step(load) != 1 else None
            if affine and affine.step in (1, -1):
                yield load, as_expr(_BYTES_AHEAD // kernel.buffers[load.slot].dtype.size)


def _streams(nest: LoopNest, sweep: Sweep, axis: Axis) -> Iterator[tuple[Access, Expr]]:
    """The contiguous accesses that move with an axis, and their strides along it."""
    found: list[Access] = []

    def is_near(a: Access, b: Access) -> bool:
        gap, size = (a.index - b.index).constant, nest.kernel.buffers[a.slot].dtype.size
        return a.slot == b.slot and gap is not None and abs(gap) * size <= _ONE_STREAM

    for value in sweep.values:
        if not isinstance(value, Access) or any(isinstance(arg, Bind) for arg in value.args):
            continue
        stride, is_masked = stride_along(value.index, axis), getattr(value, "masked", False)
        if nest.step(value) != 1 or stride is None or stride == 0 or is_masked:
            continue
        if not any(is_near(value, other) for other in found):
            found.append(value)
            yield value, stride


def looked_up_rows(nest: LoopNest, sweep: Sweep) -> Iterator[tuple[Access, Bind, Load, Expr]]:
    """Short rows of large tables, each with its position, and how far on to read a later one."""
    kernel = nest.kernel
    for access in sweep.values:
        binds = [arg for arg in access.args if isinstance(arg, Bind)]
        if not isinstance(access, Access) or len(binds) != 1 or nest.step(access) != 1:
            continue
        assert nest.last is not None
        slot, picks = kernel.buffers[access.slot], binds[0].args[0]
        while isinstance(picks, Guard) or (isinstance(picks, Op) and picks.op == "cast"):
            picks = picks.args[0]
        if not isinstance(picks, Load) or picks.args or not picks.dtype.is_integer:
            continue
        rows = min(_BYTES_AHEAD * 2 // max(nest.last.extent.hint * slot.dtype.size, 1), _ROWS_AHEAD)
        moving = [axis for axis in kernel.axes if axis in picks.index.axes]
        step = stride_along(picks.index, moving[-1]) if moving else None
        is_far = slot.span.hint * slot.dtype.size >= _LARGE_TABLE
        if (
            rows
            and is_far
            and step
            and nonnegative(step)
            and stride_along(access.index, binds[0].axis)
        ):
            yield access, binds[0], picks, step * rows
