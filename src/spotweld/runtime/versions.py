"""Lets autograd notice a write to the memory of a tensor that a forward pass saved.

The engine makes views behind autograd's back, so each has a version counter of its own.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from spotweld.ir.plan import Buffer, Plan, Run, View, buffer_of


class Aliases(NamedTuple):
    """Outputs in one piece of memory, with the position of the input that it belongs to, if any."""

    outputs: list[int]
    input: int | None


def saved_aliases(plan: Plan, visible: int) -> list[Aliases]:
    """Those with a saved tensor, in memory that the caller has. `visible` outputs are not saved."""
    inputs = {received.buffer: received.path[0] for received in plan.inputs}
    sharers = defaultdict[Buffer, list[int]](list)
    for at, output in enumerate(plan.outputs):
        if isinstance(output, Buffer | View):
            sharers[buffer_of(output)].append(at)
    found = []
    for buffer, outputs in sharers.items():
        views = [at for at in outputs if isinstance(plan.outputs[at], View)]
        if buffer in inputs:
            if saved := [at for at in views if at >= visible]:
                found.append(Aliases(saved, inputs[buffer]))
        elif views and outputs[0] < visible <= outputs[-1]:
            found.append(Aliases(outputs, None))
    return found


def with_shared_versions(aliases: list[Aliases], run: Run) -> Run:
    def forward(args: list[Any]) -> Any:
        owners = [None if at is None else args[at] for _, at in aliases]
        results = list(run(args))
        for (outputs, _), owner in zip(aliases, owners, strict=True):
            owner = results[outputs[0]] if owner is None else owner
            for at in outputs:
                alias = owner.detach()  # which shares the counter, and keeps it through `.data`
                alias.data = results[at]
                results[at] = alias
        return results

    return forward if aliases else run
