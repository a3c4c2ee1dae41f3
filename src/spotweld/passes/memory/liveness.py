"""Writes the Plan by liveness: a buffer lives from just before its first use to its last."""

from collections.abc import Container, Sequence
from dataclasses import replace

from spotweld.ir.plan import (
    Allocate,
    Buffer,
    Invoke,
    Launch,
    Plan,
    Release,
    Step,
    Work,
    buffers_used,
)
from spotweld.passes.fuse.kernels import make_kernel
from spotweld.passes.fuse.stage import StageGraph
from spotweld.passes.fuse.units import Unit, users_by_buffer


def make_plan(staged: StageGraph, packs: list[list[Unit]]) -> Plan:
    users = users_by_buffer(staged, [unit for pack in packs for unit in pack])
    wanted = {buffer for buffer in users if len(users[buffer]) > 1}  # the rest stay in registers
    work: list[Work] = []
    for pack in packs:
        if pack[0].invoke:
            work.append(pack[0].invoke)
        else:
            parts = [make_kernel(unit.stages, staged.homes, wanted) for unit in pack]
            if parts := [part for part in parts if part.kernel.body]:
                work.append(Launch(parts[0].buffers[0].device, tuple(parts)))

    return with_lifetimes(Plan(staged.arity, staged.inputs, (), staged.outputs), work)


def with_lifetimes(plan: Plan, work: Sequence[Work], holding: Container[int] = ()) -> Plan:
    """`plan` with this work. After the steps numbered in `holding`, nothing is released yet."""
    exists = {received.buffer for received in plan.inputs}
    last_use = {buffer: i for i, step in enumerate(work) for buffer in buffers_used(step)}
    for buffer in plan.returned:
        last_use.pop(buffer, None)
    steps: list[Step] = []
    dead: list[Buffer] = []
    for i, step in enumerate(work):
        if isinstance(step, Invoke):
            exists.update(result.buffer for result in step.results)
        used = list(dict.fromkeys(buffers_used(step)))
        steps += [Allocate(buffer) for buffer in used if buffer not in exists]
        exists.update(used)
        steps.append(step)
        dead += [buffer for buffer in used if last_use.get(buffer) == i]
        if dead and i not in holding:
            steps.append(Release(tuple(dead)))
            dead.clear()
    steps += [Allocate(buffer) for buffer in dict.fromkeys(plan.returned) if buffer not in exists]
    return replace(plan, steps=tuple(steps))
