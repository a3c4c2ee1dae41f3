"""Kernels rely on the layouts that tracing predicted, which a real operator may not keep to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from spotweld.errors import SpotweldError
from spotweld.ir.graph import CallKind, Operand
from spotweld.ir.plan import (
    Buffer,
    Invoke,
    Launch,
    Plan,
    Receive,
    View,
    Work,
    buffer_of,
    buffers_used,
)
from spotweld.ops.library import is_view
from spotweld.passes.memory.liveness import with_lifetimes
from spotweld.runtime.alignment import restrided
from spotweld.runtime.program import is_gpu_gemm
from spotweld.torch_shim import autograd
from spotweld.torch_shim.dtypes import TORCH_DTYPES


def as_planned(
    tensor: torch.Tensor | None, shape: Any, strides: Any, dtype: Any, op: str, may_be_lazy: bool
) -> Any:
    if tensor is None:
        return None
    if may_be_lazy:
        tensor = autograd.materialized(tensor)
    if tensor.shape != shape or tensor.dtype != dtype:
        raise SpotweldError(
            f"{op} returned {tensor.dtype} {tuple(tensor.shape)}, but its fake implementation"
            f" promised {dtype} {shape}"
        )
    if tensor.stride() == strides:
        return tensor
    steps = zip(shape, tensor.stride(), strides, strict=True)
    if not tensor.numel() or all(size == 1 or real == planned for size, real, planned in steps):
        return tensor
    return restrided(tensor, strides)


def has_planned_layout(step: Invoke, buffer: Buffer) -> bool:
    """Attention also returns 0-d tensors that only its own backward pass understands."""
    is_private = step.call.kind is CallKind.LIBRARY and len(step.results) > 1 and not buffer.shape
    return buffer.strides is not None and not is_private


def read_by_layout(plan: Plan) -> set[Buffer]:
    found: set[Buffer] = set()
    for step in plan.work:
        if isinstance(step, Launch) or is_gpu_gemm(step):
            found.update(buffers_used(step))
        elif step.overwrites or step.call.kind in (CallKind.USER_KERNEL, CallKind.CONTROL_FLOW):
            found.update(map(buffer_of, step.operands))
        else:
            found.update(x.buffer for x in step.operands if isinstance(x, View))
    return found


def with_conforming(plan: Plan) -> Plan:
    """Follows each call with one that checks, and mends, those results whose layouts matter."""
    read = read_by_layout(plan)
    matters = read.union(plan.returned)
    work: list[Work] = []
    for step in plan.work:
        work.append(step)
        if isinstance(step, Invoke) and not is_gpu_gemm(step):
            made = [result.buffer for result in step.results if result.buffer in matters]
            if step.call.origin.op == "aten._embedding_bag.default":
                # It may leave empty the indices that only its own backward pass reads.
                made = [buffer for buffer in made if buffer.dtype.is_float or buffer in read]
            work += [
                _conforming(step, buffer) for buffer in made if has_planned_layout(step, buffer)
            ]
    return with_lifetimes(plan, work)


def _conforming(step: Invoke, buffer: Buffer) -> Invoke:
    layout = buffer.shape, buffer.strides, TORCH_DTYPES[buffer.dtype]
    may_be_lazy = step.call.kind is CallKind.FALLBACK or is_view(step.call.target)
    args = Operand(0), *layout, step.call.origin.op, may_be_lazy
    call = replace(step.call, target=as_planned, args=args, kwargs=(), ordered=False)
    return Invoke(call, (buffer,), (Receive(buffer, (), ()),))
