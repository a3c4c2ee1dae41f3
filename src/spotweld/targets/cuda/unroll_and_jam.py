"""Unroll-and-jam: a thread takes several points at once, and loads what they share once."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from spotweld.ir.folding import folded
from spotweld.ir.index import ZERO, Axis, Expr, as_expr, product
from spotweld.ir.kernel import (
    Access,
    Kernel,
    Level,
    Literal,
    Load,
    Op,
    Prefix,
    Reduction,
    Value,
    at_points,
)
from spotweld.ir.ops import FOLDS

_MOST_POINTS = 4
_LARGE = 1 << 21  # points, of which a quarter still fill a GPU
_WORTHWHILE = 0.75  # the share of the instructions that may be left


class GemvAxes(NamedTuple):
    """The row axes of a GEMV, which may have a few vectors."""

    matrix: Axis  # moves through the matrix, and leaves a vector where it is
    vectors: Axis | None  # the other way round


def gemv_axes(kernel: Kernel) -> GemvAxes | None:
    """None unless a kernel only reduces rows, and one of its operands serves many of them."""
    if any(write.level is not Level.ROW for write in kernel.writes) or kernel.segment:
        return None
    if kernel.overwritten or any(isinstance(value, Prefix) for value in kernel.body):
        return None
    axes = kernel.varies_with
    loads = [v for v in kernel.body if isinstance(v, Load) and kernel.columns[-1] in axes[v]]
    if not loads:
        return None
    own = axes[max(loads, key=kernel.footprint)]
    matrix = [a for a in kernel.rows if a in own and any(a not in axes[v] for v in loads)]
    vectors = [a for a in kernel.rows if a not in own and a.extent.constant]
    return GemvAxes(matrix[-1], vectors[-1] if vectors else None) if matrix else None


def unroll_and_jam(kernel: Kernel, factors: Mapping[Axis, int]) -> Kernel:
    """A kernel whose point does the work of `factor` points along each axis, which it divides."""
    shorter = {axis: Axis(axis.extent // factor) for axis, factor in factors.items()}
    gone = {axis for axis, new in shorter.items() if new.extent == 1}
    starts = {a: ZERO if a in gone else new.expr * factors[a] for a, new in shorter.items()}
    points: list[dict[Axis, Expr]] = [
        {axis: starts[axis] + step for axis, step in zip(factors, steps, strict=True)}
        for steps in itertools.product(*map(range, factors.values()))
    ]
    rows = (shorter.get(axis, axis) for axis in kernel.rows if axis not in gone)
    return replace(kernel, rows=tuple(rows), body=at_points(kernel, points))


def without_short_axes(kernel: Kernel) -> Kernel:
    """Jams the axes that only tell a few cases apart, such as a pixel's place in a stride.

    Each case then has its own instructions, and no longer those of all. The first axis stays, since
    it is usually a batch, and so does the one along which vectors run.
    """
    totals = kernel.reductions(Level.COLUMN)
    if kernel.schedule == "row" or product(kernel.extents).hint < _LARGE:
        return kernel
    rows = kernel.rows[1:] if all(x.op in FOLDS and x.dtype.is_float for x in totals) else ()
    columns = kernel.columns[not kernel.rows : -1]
    if columns and kernel.rows and not any(map(partial(_is_streamed, kernel), kernel.accesses)):
        columns += kernel.columns[-1:]  # as in sums of forces, whose operands are all small
    if len(kernel.columns) > 1 and kernel.schedule == "tile" and kernel.columns[-1].extent == 3:
        columns += kernel.columns[-1:]  # no vector lies on whole records of three
    short = [x for x in (*rows, *columns) if 1 < (x.extent.constant or 0) <= _MOST_POINTS]
    if not short:
        return kernel
    best, least = kernel, _WORTHWHILE * _instructions(kernel)
    for axes in (*itertools.combinations(short, 1), *itertools.combinations(short, 2)):
        if (count := product(axis.extent for axis in axes).hint) <= _MOST_POINTS:
            jammed = folded(_at_all_points(kernel, axes))
            if (each := _instructions(jammed) / count) < least:
                best, least = jammed, each
    return best


def _is_streamed(kernel: Kernel, access: Access) -> bool:
    axes = kernel.varies_with[access]
    return not (axes.isdisjoint(kernel.rows) or axes.isdisjoint(kernel.columns[:-1]))


def _instructions(kernel: Kernel) -> float:
    """For each point. A vector shares what does not move along it, and a column what stays."""

    def share(value: Value) -> float:
        axes = kernel.varies_with[value.args[0] if isinstance(value, Reduction) else value]
        if isinstance(value, Literal) or (kernel.rows and axes.isdisjoint(kernel.rows)):
            return 0
        last = kernel.columns[-1]
        return 1 if last in axes or last.extent.hint < 4 else 1 / 4

    return sum(map(share, kernel.body))


def _at_all_points(kernel: Kernel, axes: tuple[Axis, ...]) -> Kernel:
    for axis in axes:
        points = [{axis: as_expr(step)} for step in range(axis.extent.hint)]
        rows, columns = (
            tuple(x for x in own if x is not axis) for own in (kernel.rows, kernel.columns)
        )
        body = at_points(kernel, points, _joined if axis in kernel.rows else None)
        kernel = replace(kernel, rows=rows, columns=columns, body=body)
    return kernel


def _joined(total: Reduction, terms: list[Value]) -> list[Value]:
    """The terms of several rows meet before they go into their column's total."""

    def fold(a: Value, b: Value) -> Value:
        return Op(op=FOLDS[total.op], args=(a, b), dtype=a.dtype)

    sums = list(itertools.accumulate(terms, fold))
    return [*sums[1:], replace(total, args=(sums[-1],))]
