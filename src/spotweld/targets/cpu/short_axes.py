"""Unrolls a last axis that is too short for a vector, so that vectors run along the next one."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.folding import folded
from spotweld.ir.index import Axis, DataAxis, as_expr
from spotweld.ir.kernel import (
    Bind,
    Indexed,
    Kernel,
    Random,
    Value,
    at_points,
)

SHORT_AXES = (2, 3, 4)
_LEAST_NEXT_AXIS = 8


def without_short_axis(kernel: Kernel) -> Kernel:
    """For pointwise kernels whose writes never meet."""
    if len(kernel.columns) < 2:
        return kernel
    is_worth_it = kernel.columns[-2].extent.hint >= _LEAST_NEXT_AXIS and can_unroll(kernel)
    return unrolled(kernel) if is_worth_it else kernel


def can_unroll(kernel: Kernel) -> bool:
    last = kernel.columns[-1]
    return last.extent.constant in SHORT_AXES and not any(
        isinstance(v, Random) and last in kernel.varies_with[v] for v in kernel.body
    )


def unrolled(kernel: Kernel) -> Kernel:
    """Without its last axis, and with a copy of the work for each position along that."""
    *others, last = kernel.columns
    body = at_points(kernel, [{last: as_expr(n)} for n in range(last.extent.hint)])
    return folded(_with_distinct_binds(replace(kernel, columns=tuple(others), body=body)))


def _with_distinct_binds(kernel: Kernel) -> Kernel:
    """The copies of a lookup find different positions, so each needs an axis of its own."""
    originals: dict[Axis, Axis] = {}

    def rule(value: Value) -> Value:
        if isinstance(value, Bind):
            originals[axis := DataAxis(value.axis.extent)] = value.axis
            return replace(value, axis=axis)
        own = {originals[x.axis]: x.axis.expr for x in value.args if isinstance(x, Bind)}
        if own and isinstance(value, Indexed):
            return replace(value, index=value.index.substitute(own))
        return value

    return kernel.rewritten(rule)
