"""Gives each Cond and While of a Plan its bodies, ready to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from spotweld.ir.graph import ControlFlow
from spotweld.ir.plan import Invoke, Plan, Run, Step
from spotweld.runtime.saved import with_planned_layouts


def with_bodies_bound(plan: Plan, build: Callable[[Plan], Run]) -> Plan:
    def bound(step: Step) -> Step:
        if not (isinstance(step, Invoke) and isinstance(call := step.call, ControlFlow)):
            return step
        # A loop's body may return another layout than it was traced for.
        bodies = [with_planned_layouts(body, build(body)) for body in call.bodies]
        return replace(step, call=replace(call, target=partial(call.target, bodies)))

    return replace(plan, steps=tuple(map(bound, plan.steps)))
