"""Makes equal kernels one object, so that repeated layers are scheduled and built once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

from spotweld.ir.index import Apply, Axis, Expr, as_expr
from spotweld.ir.kernel import Access, Kernel, Load, Slot, Value, Write
from spotweld.ir.plan import BoundKernel, Buffer, Launch, Plan

_FEWEST_USERS, _MOST_SHARE, _ALIGNMENT = 8, 0.25, 16  # kernels, of a vector, and bytes


def dedup_kernels(plan: Plan) -> Plan:
    first: dict[Hashable, Kernel] = {}
    parts = (part for step in plan.steps if isinstance(step, Launch) for part in step.parts)
    users = Counter(x for part in parts for x in part.buffers if len(x.shape) == 1)

    def shared(part: BoundKernel) -> BoundKernel:
        part = _with_offsets(part, users)
        return replace(part, kernel=first.setdefault(_Shape().of(part.kernel), part.kernel))

    steps = [
        replace(step, parts=tuple(map(shared, step.parts))) if isinstance(step, Launch) else step
        for step in plan.steps
    ]
    return replace(plan, steps=tuple(steps))


def _with_offsets(part: BoundKernel, users: Counter[Buffer]) -> BoundKernel:
    """Where layers each use their own piece of one vector, the launch says where that starts."""
    kernel, starts, slots = part.kernel, [0] * len(part.buffers), list(part.kernel.buffers)
    for at, (buffer, slot) in enumerate(zip(part.buffers, kernel.buffers, strict=True)):
        if type(kernel) is not Kernel or users[buffer] < _FEWEST_USERS or not slot.span.constant:
            continue
        ranges = [_range_of(x) for x in kernel.accesses if x.slot == at]
        if not ranges or not all(ranges):
            continue
        start, end = min(x.start for x in ranges), max(x.stop for x in ranges)
        start -= start % (_ALIGNMENT // slot.dtype.size)
        if end - start <= _MOST_SHARE * slot.span.constant and end <= slot.span.constant:
            starts[at], slots[at] = start, Slot(slot.dtype, as_expr(end - start))
    if tuple(slots) == kernel.buffers:
        return part

    def rule(x: Value) -> Value:
        return replace(x, index=x.index - starts[x.slot]) if isinstance(x, Access) else x

    offsets = tuple(start * slot.dtype.size for start, slot in zip(starts, slots, strict=True))
    return replace(
        part, kernel=replace(kernel.rewritten(rule), buffers=tuple(slots)), offsets=offsets
    )


def _range_of(access: Access) -> range:
    """The elements that it may touch. Empty unless its index only grows along fixed axes."""
    index, axes = access.index, access.index.axes
    is_plain = not (index.symbols or any(index.applications()) or getattr(access, "masked", False))
    is_plain &= type(access) in (Load, Write)  # a search reads on from its index
    is_plain &= all(type(axis) is Axis and axis.extent.constant for axis in axes)
    if not is_plain or any(factor < 0 for factor in index.terms.values()):
        return range(0)
    first: dict[Any, int] = dict.fromkeys(axes, 0)
    last: dict[Any, int] = {axis: axis.extent.hint - 1 for axis in axes}
    return range(index.evaluate(first), index.evaluate(last) + 1)


class _Shape:
    """A kernel as plain data, in which axes and values go by their order of appearance."""

    def __init__(self) -> None:
        self.numbers: dict[Axis | Value, int] = {}

    def of(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self.of, item))
        if isinstance(item, Expr):
            return self.of(tuple(item.terms.items()))
        if isinstance(item, Apply):
            return item.op, self.of(item.left), self.of(item.right)
        if isinstance(item, Axis | Value):
            if item in self.numbers:
                return "again", self.numbers[item]
            self.numbers[item] = len(self.numbers)
        if isinstance(item, Axis):
            return type(item), self.of(item.extent)
        if isinstance(item, Kernel | Slot | Value):
            return type(item), *(self.of(getattr(item, field.name)) for field in fields(item))
        return repr(item) if isinstance(item, float) else item  # the two zeros differ
