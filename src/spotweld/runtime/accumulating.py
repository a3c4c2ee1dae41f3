"""Lets a GPU's GEMM add to its residual in place, where nothing needs that afterwards."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from spotweld.ir.plan import Buffer, Invoke, Plan, Work, as_view, buffers_used
from spotweld.ops.gemm import Gemm
from spotweld.ops.operands import same_strides
from spotweld.passes.memory.liveness import with_lifetimes
from spotweld.passes.memory.reuse import at_home, foreign_buffers, with_homes
from spotweld.runtime import program


def accumulate_in_place(plan: Plan) -> Plan:
    last_use = {buffer: at for at, step in enumerate(plan.work) for buffer in buffers_used(step)}
    foreign = foreign_buffers(plan)
    kept = foreign | set(plan.returned)
    homes: dict[Buffer, Buffer] = {}
    work: list[Work] = []
    for at, step in enumerate(plan.work):
        work.append(moved := with_homes(step, homes))
        if not (isinstance(step, Invoke) and isinstance(moved, Invoke)):
            continue
        if not (program.is_gpu_gemm(step) and cast(Gemm, step.call.target).has_c):
            continue
        c, result = as_view(step.operands[-1]), step.results[0].buffer
        residual = c.buffer
        is_dead = last_use[residual] == at and residual not in kept
        is_alone = buffers_used(step).count(residual) == 1
        fills = same_strides(c.shape, c.strides, result.strides or ())
        fills &= c.offset == 0 and residual.span == result.span
        if is_dead and is_alone and fills and result not in foreign:
            homes[result] = homes.get(residual, residual)
            work[-1] = replace(moved, results=(), overwrites=(homes[result],))
    if not homes:
        return plan
    return with_lifetimes(
        replace(plan, outputs=tuple(at_home(x, homes) for x in plan.outputs)), work
    )
