"""Unroll-and-jam: a team of threads takes several rows at once, and loads what they share once."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from spotweld.ir.index import ZERO, Axis, Expr
from spotweld.ir.kernel import Kernel, Level, Load, Prefix, at_points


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
    starts = {a: ZERO if new.extent == 1 else new.expr * factors[a] for a, new in shorter.items()}
    points: list[dict[Axis, Expr]] = [
        {axis: starts[axis] + step for axis, step in zip(factors, steps, strict=True)}
        for steps in itertools.product(*map(range, factors.values()))
    ]
    rows = (shorter.get(axis, axis) for axis in kernel.rows)
    return replace(
        kernel, rows=tuple(a for a in rows if a.extent != 1), body=at_points(kernel, points)
    )
