"""Makes equal kernels one object, so that repeated layers are scheduled and built once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

from spotweld.ir.index import Apply, Axis, Expr
from spotweld.ir.kernel import Kernel, Slot, Value
from spotweld.ir.plan import BoundKernel, Launch, Plan


def dedup_kernels(plan: Plan) -> Plan:
    first: dict[Hashable, Kernel] = {}

    def shared(part: BoundKernel) -> BoundKernel:
        return replace(part, kernel=first.setdefault(_Shape().of(part.kernel), part.kernel))

    steps = [
        replace(step, parts=tuple(map(shared, step.parts))) if isinstance(step, Launch) else step
        for step in plan.steps
    ]
    return replace(plan, steps=tuple(steps))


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
