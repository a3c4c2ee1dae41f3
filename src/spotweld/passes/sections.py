"""Cuts a Plan into sections, each of which knows all of its sizes when it starts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Binding, leaves
from spotweld.ir.index import Symbol
from spotweld.ir.plan import Buffer, Invoke, Plan, Receive, Work, buffers_used, symbols_in
from spotweld.passes.memory.liveness import with_lifetimes

Name = Buffer | Symbol


@dataclass(frozen=True)
class Section:
    """Its plan takes a list of `takes` and returns one of `gives`; the last returns the results."""

    plan: Plan
    kind: Hashable
    takes: tuple[Name, ...]
    gives: tuple[Name, ...]


@dataclass
class _Draft:
    kind: Hashable
    work: list[Work]
    reads: Sequence[Receive] = ()  # the values that its sizes are read off, if it has no work


def binds_sizes(step: Work) -> bool:
    return isinstance(step, Invoke) and any(result.bindings for result in step.results)


def split_plan(plan: Plan, kind_of: Callable[[Work], Hashable]) -> list[Section]:
    """Steps of different kinds never share a section. Sections with no work have the kind None."""
    drafts = [_Draft(None, [], [received for received in plan.inputs if received.bindings])]
    for step in plan.work:
        kind = kind_of(step)
        if not drafts[-1].work or kind != drafts[-1].kind:
            drafts.append(_Draft(kind, []))
        drafts[-1].work.append(step)
        if isinstance(step, Invoke) and binds_sizes(step):
            drafts.append(_Draft(None, [], [result for result in step.results if result.bindings]))
    drafts = [draft for draft in drafts if draft.work or draft.reads]

    exists = {received.buffer for received in plan.inputs}
    taken: list[list[Buffer]] = []
    made: list[list[Buffer]] = []
    for draft in drafts:
        used = [buffer for step in draft.work for buffer in buffers_used(step)]
        used = list(dict.fromkeys(used + [received.buffer for received in draft.reads]))
        results = {
            r.buffer for step in draft.work if isinstance(step, Invoke) for r in step.results
        }
        taken.append([buffer for buffer in used if buffer in exists])
        made.append([buffer for buffer in used if buffer not in exists or buffer in results])
        exists.update(used)

    returned = [buffer for buffer in dict.fromkeys(plan.returned) if buffer in exists]
    sections = [_section(_Draft(None, []), returned, plan.outputs, ())]
    wanted = set(sections[0].takes)
    for draft, buffers, new in reversed(list(zip(drafts, taken, made, strict=True))):
        bound = [binding.symbol for received in draft.reads for binding in received.bindings]
        gives = tuple(name for name in (*new, *bound) if name in wanted)
        outputs = tuple(name.expr if isinstance(name, Symbol) else name for name in gives)
        sections.append(_section(draft, buffers, outputs, gives))
        wanted.update(sections[-1].takes)
    return sections[::-1]


def _section(
    draft: _Draft, buffers: list[Buffer], outputs: tuple[Any, ...], gives: tuple[Name, ...]
) -> Section:
    bindings = {received.buffer: received.bindings for received in draft.reads}
    # A call that finds sizes only passes its results on, so their layouts do not matter here.
    own = [out for out in leaves(outputs) if not (gives and isinstance(out, Buffer))]
    needed = symbols_in((draft.work, own)) - {b.symbol for bs in bindings.values() for b in bs}
    symbols = sorted(needed, key=lambda symbol: symbol.serial)
    inputs = [(buffer, bindings.get(buffer, ())) for buffer in buffers]
    inputs += [(Buffer(DType.OPAQUE, "cpu", (), None), (Binding(s, "value"),)) for s in symbols]
    received = tuple(Receive(buffer, (at,), own) for at, (buffer, own) in enumerate(inputs))
    plan = with_lifetimes(Plan(len(received), received, (), outputs), draft.work)
    return Section(plan, draft.kind, (*buffers, *symbols), gives)
