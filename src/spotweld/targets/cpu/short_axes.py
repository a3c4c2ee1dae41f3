"""Unrolls a last axis that is too short for a vector, or joins it with the next one."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.folding import folded
from spotweld.ir.index import Axis, as_expr
from spotweld.ir.kernel import Indexed, Kernel, Random, Reduction, Value, at_points, stride_along

SHORT_AXES = (2, 3, 4)
_LEAST_NEXT_AXIS = 8


def without_short_axis(kernel: Kernel) -> Kernel:
    """For pointwise kernels whose writes never meet. Both axes of a small matrix may go."""
    shorter = kernel
    for _ in range(2):
        if len(shorter.columns) < 2 or not can_unroll(shorter):
            break
        if (shorter := unrolled(shorter)).columns[-1].extent.hint >= _LEAST_NEXT_AXIS:
            return shorter
    return kernel


def with_short_axis_joined(kernel: Kernel) -> Kernel:
    """For reductions. What does not run through both axes is then read lane by lane."""
    if len(kernel.columns) < 2 or kernel.segment or not can_unroll(kernel):
        return kernel
    *others, slow, fast = kernel.columns
    both = Axis(slow.extent * fast.extent)
    digits = {slow: both.expr // fast.extent, fast: both.expr % fast.extent}

    def rule(value: Value) -> Value:
        if isinstance(value, Reduction):
            return replace(value, place=value.place.substitute(digits))
        return (
            replace(value, index=value.index.substitute(digits))
            if isinstance(value, Indexed)
            else value
        )

    joined = replace(kernel, columns=(*others, both)).rewritten(rule)
    largest = max(joined.accesses, key=joined.footprint)
    return joined if stride_along(largest.index, both) == 1 else kernel


def can_unroll(kernel: Kernel) -> bool:
    last = kernel.columns[-1]
    return last.extent.constant in SHORT_AXES and not any(
        isinstance(v, Random) and last in kernel.varies_with[v] for v in kernel.body
    )


def unrolled(kernel: Kernel) -> Kernel:
    """Without its last axis, and with a copy of the work for each position along that."""
    *others, last = kernel.columns
    body = at_points(kernel, [{last: as_expr(n)} for n in range(last.extent.hint)])
    return folded(replace(kernel, columns=tuple(others), body=body))
