"""Lets a backward pass overwrite a saved tensor, as a loss's gradient does the logits.

Whether anything else holds the tensor is known only at run time, so the Plan first claims it: it
gets the same memory if nothing does, and otherwise a copy.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Call, CallKind, Operand, Origin
from spotweld.ir.plan import Buffer, Invoke, Launch, Plan, Receive, Work, buffer_of, buffers_used
from spotweld.options import Options
from spotweld.passes.dependencies import is_pure
from spotweld.passes.memory.liveness import with_lifetimes
from spotweld.passes.memory.memory_reorder import held_bytes
from spotweld.passes.memory.reuse import overwritable, reuse_in_place, with_homes

_LEAST_GAIN = 0.02  # of the peak, since a claim takes the host's time
_LEAST_BYTES = 1 << 20


def alias_saved(tensor: torch.Tensor) -> torch.Tensor:
    """Once the Plan has released `tensor`, whoever else holds it shows in the storage's count."""
    return tensor.data


def claim_saved(alias: torch.Tensor) -> torch.Tensor:
    def references(tensor: torch.Tensor) -> tuple[int, int]:
        storage = tensor.untyped_storage()
        return torch_shim.storage_users(storage), sys.getrefcount(storage)

    is_borrowed = not alias.untyped_storage().resizable() or (alias.is_cpu and alias.is_shared())
    if is_borrowed or references(alias) != references(alias.new_empty(0)):
        return alias.new_empty_strided(alias.shape, alias.stride()).copy_(alias)
    return alias


def claim_donated(plan: Plan, options: Options) -> Plan:
    """Adds the claims that lower the peak. Kernels use them after `in_claimed_memory`."""

    def is_worth_claiming(buffer: Buffer) -> bool:
        is_pooled = buffer.device == "cpu" and buffer.likely_bytes <= options.cpu.pool_mb << 20
        return buffer.likely_bytes >= _LEAST_BYTES and not is_pooled  # the pool holds its own

    donated = {x.buffer for x in plan.inputs if x.is_donated and is_worth_claiming(x.buffer)}
    donated.difference_update(
        plan.returned, *(buffers_used(x) for x in plan.work if not is_pure(x))
    )
    # A CUDA graph keeps all its inputs, and nothing is freed while streams are forked.
    if (
        not (donated and options.memory.reuse)
        or options.cudagraphs.enabled
        or options.streams.extra
    ):
        return plan
    reused = reuse_in_place(plan)
    held, claims = held_bytes(reused), list(_claimable(reused, donated))
    gains = (sum(buffer.likely_bytes for buffer in own) for own in claims)
    least = max((size - gain for size, gain in zip(held, gains, strict=True)), default=0)
    work: list[Work] = []
    for step, size, own in zip(plan.work, held, claims, strict=True):
        for saved in own if size > (1 + _LEAST_GAIN) * least else ():
            alias = Buffer(DType.OPAQUE, saved.device, (), None)
            claimed = Buffer(saved.dtype, saved.device, saved.shape, saved.strides)
            work += [_step(alias_saved, saved, alias), _step(claim_saved, alias, claimed)]
        work.append(step)
    return with_lifetimes(plan, work)


def in_claimed_memory(plan: Plan) -> Plan:
    sources: dict[Buffer, Buffer] = {}
    homes: dict[Buffer, Buffer] = {}
    work: list[Work] = []
    for step in plan.work:
        work.append(with_homes(step, homes) if homes else step)
        if isinstance(step, Invoke) and step.call.target is alias_saved:
            sources[step.results[0].buffer] = buffer_of(step.operands[0])
        elif isinstance(step, Invoke) and step.call.target is claim_saved:
            homes[sources[buffer_of(step.operands[0])]] = step.results[0].buffer
    return with_lifetimes(plan, work) if homes else plan


def _step(function: Callable[..., Any], operand: Buffer, result: Buffer) -> Invoke:
    origin = Origin(function.__name__)
    call = Call(target=function, kind=CallKind.LIBRARY, args=(Operand(0),), origin=origin)
    return Invoke(call, (operand,), (Receive(result, (), ()),))


def _claimable(plan: Plan, donated: set[Buffer]) -> Iterator[list[Buffer]]:
    """For each step, the donated buffers that it reads last and could write new results over."""
    last_use = {buffer: at for at, step in enumerate(plan.work) for buffer in buffers_used(step)}
    exists = {received.buffer for received in plan.inputs}
    for at, step in enumerate(plan.work):
        found: dict[Buffer, Buffer] = {}
        used = buffers_used(step)
        for part in step.parts if isinstance(step, Launch) else ():
            for write, slot in overwritable(part.kernel):
                result, saved = part.buffers[write.slot], part.buffers[slot]
                dies = saved in donated and last_use[saved] == at and used.count(saved) == 1
                if dies and result not in exists and saved not in found.values():
                    found.setdefault(result, saved)
        exists.update(used)
        yield list(found.values())
