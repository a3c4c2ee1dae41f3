"""Lets a collective overwrite an operand that nothing else needs, which saves it a copy."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from spotweld.ir.graph import CallKind, Collective
from spotweld.ir.index import product
from spotweld.ir.plan import Buffer, Invoke, buffer_of
from spotweld.passes.fuse.stage import StageGraph
from spotweld.passes.fuse.units import Unit


def donate_to_collectives(staged: StageGraph, units: list[Unit]) -> list[Unit]:
    ours: set[Buffer] = set()  # a fallback's result may be a view, and a constant lasts
    readers = Counter(staged.returned)
    for unit in units:
        kind = unit.invoke and unit.invoke.call.kind
        if kind in (None, CallKind.LIBRARY):
            ours.update(unit.written)
        if kind is not CallKind.WAIT:
            readers.update(unit.read if kind else set(unit.read).difference(unit.written))
    ours.difference_update(received.buffer for received in staged.inputs)

    def donated(invoke: Invoke | None) -> Invoke | None:
        if invoke and isinstance(call := invoke.call, Collective) and call.in_place:
            sent = invoke.operands[0]
            buffer = buffer_of(sent)
            if buffer in ours and readers[buffer] == 1 and product(sent.shape) == buffer.span:
                return replace(invoke, call=replace(call, target=call.in_place))
        return invoke

    if all(donated(unit.invoke) is unit.invoke for unit in units):
        return units
    new = {unit: replace(unit, invoke=donated(unit.invoke)) for unit in units}
    for unit in new.values():
        unit.after = set(map(new.__getitem__, unit.after))
    return list(new.values())
