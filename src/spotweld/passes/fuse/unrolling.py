"""Unrolls short axes of pointwise stages, where that gives two groups one loop domain.

A softmax over five planes of an image then reads them once, and keeps its sums in registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from spotweld.ir.graph import Node
from spotweld.ir.index import Axis, as_expr
from spotweld.passes.fuse.stage import Home, Stage
from spotweld.passes.fuse.staging import with_accesses

_MOST_COPIES, _MOST_COPIES_ON_CPU = 12, 18
_MOST_FIELDS = 4  # along memory, where each copy then takes every n-th element
_LEAST_POINTS = 1 << 18  # that are left, so that they fill a GPU


def unrollings(
    a: Sequence[Stage], b: Sequence[Stage], homes: Mapping[Node, Home]
) -> Iterator[tuple[list[Stage], list[Stage]]]:
    """The two groups with some short axes unrolled, from the fewest copies up."""
    if any(stage.reduced or stage.overwrites for stage in (*a, *b)):
        return
    choices = [
        (x, y)
        for x, y in itertools.product(_short_axes(a), _short_axes(b))
        if (x or y) and _left(a, x) == _left(b, y)
    ]
    least = _LEAST_POINTS // (16 if a[0].target.buffer.device == "cpu" else 1)
    for x, y in sorted(choices, key=lambda pair: _copies(pair[0]) + _copies(pair[1])):
        if _left(a, x) >= least:
            yield _unrolled(a, x, homes), _unrolled(b, y, homes)


def _copies(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent.hint for axis in axes)


def _left(stages: Sequence[Stage], axes: Sequence[Axis]) -> int:
    return stages[0].points // _copies(axes)


def _short_axes(stages: Sequence[Stage]) -> list[tuple[Axis, ...]]:
    last = {x for stage in stages for x in stage.axes[-1:] if x.extent.hint > _MOST_FIELDS}
    fixed = [axis for axis in stages[0].axes if axis.extent.constant and axis not in last]
    choices = (x for count in range(3) for x in itertools.combinations(fixed, count))
    most = _MOST_COPIES_ON_CPU if stages[0].target.buffer.device == "cpu" else _MOST_COPIES
    return [axes for axes in choices if _copies(axes) <= most]


def _unrolled(
    stages: Sequence[Stage], axes: Sequence[Axis], homes: Mapping[Node, Home]
) -> list[Stage]:
    def copy(stage: Stage, point: tuple[int, ...]) -> Stage:
        values = dict(zip(axes, map(as_expr, point), strict=True))
        left = tuple(axis for axis in stage.axes if axis not in values)
        return with_accesses(replace(stage.substituted(values), axes=left), homes)

    points = list(itertools.product(*(range(axis.extent.hint) for axis in axes)))
    return [copy(stage, point) for stage in stages for point in points] if axes else [*stages]
