"""Gives each step of control flow in a Plan its bodies, ready to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from spotweld.ir.graph import ControlFlow, For
from spotweld.ir.plan import Invoke, Plan, Run, Step
from spotweld.options import Options

# The loop is captured whole, with the steps around it.
_IN_A_FOR = {"cudagraphs.enabled": False, "streams.extra": 0}


def with_bodies_bound(plan: Plan, options: Options, build: Callable[[Plan, Options], Run]) -> Plan:
    def bound(step: Step) -> Step:
        if not (isinstance(step, Invoke) and isinstance(call := step.call, ControlFlow)):
            return step
        own = options.updated(_IN_A_FOR) if isinstance(call, For) else options
        bodies = [build(body, own) for body in call.bodies]
        return replace(step, call=replace(call, target=partial(call.target, bodies)))

    return replace(plan, steps=tuple(map(bound, plan.steps)))
