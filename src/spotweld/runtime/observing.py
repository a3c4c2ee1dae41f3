"""Lets a tool look at the tensors of a running plan, before and after each step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from spotweld.ir.graph import Call, CallKind, Operand
from spotweld.ir.index import Symbol
from spotweld.ir.plan import (
    Buffer,
    Invoke,
    Launch,
    Plan,
    Work,
    buffer_of,
    buffers_used,
    symbols_in,
)
from spotweld.passes.memory.liveness import with_lifetimes
from spotweld.runtime.launcher import Launcher
from spotweld.runtime.layout_guards import as_planned


@dataclass(frozen=True)
class Moment:
    step: Work  # one of the Plan's own
    launcher: Launcher | None
    values: Mapping[Buffer, Any]  # what the step uses; a call's results only after it
    sizes: Mapping[Symbol, int]


class Observer:
    def before(self, moment: Moment) -> None:
        """What a kernel is about to write is allocated, but holds anything."""

    def after(self, moment: Moment) -> None:
        """Not called if the step raised."""


def with_observer(plan: Plan, launchers: Mapping[int, Launcher], observer: Observer) -> Plan:
    def visit(method: Any, step: Work, buffers: list[Buffer], symbols: set[Symbol]) -> Invoke:
        own, names = tuple(dict.fromkeys(buffers)), tuple(symbols)
        function = partial(_visit, method, step, launchers.get(id(step)), own, names)
        args = [Operand(at) for at in range(len(own))], [symbol.expr for symbol in names]
        return Invoke(Call(target=function, kind=CallKind.HOST, args=args), own, ())

    work: list[Work] = []
    for step in plan.work:
        if isinstance(step, Invoke) and step.call.target is as_planned:
            work.insert(-1, step)
            continue
        used = buffers_used(step)
        ready = used if isinstance(step, Launch) else list(map(buffer_of, step.operands))
        work.append(visit(observer.before, step, ready, symbols_in(step)))
        work += [step, visit(observer.after, step, used, symbols_in((step, used)))]
    return with_lifetimes(plan, work)


def _visit(
    method: Any, step: Work, launcher: Launcher | None, buffers: tuple[Buffer, ...],
    symbols: tuple[Symbol, ...], values: list[Any], sizes: list[int],
) -> None:  # fmt: skip
    known = dict(zip(symbols, sizes, strict=True))
    method(Moment(step, launcher, dict(zip(buffers, values, strict=True)), known))
