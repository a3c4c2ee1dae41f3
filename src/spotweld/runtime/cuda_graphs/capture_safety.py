"""Tells the steps that only queue work on one GPU from those that need the host each time."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.ir.graph import CallKind, For, Operand, leaves
from spotweld.ir.plan import Invoke, Work, buffers_used
from spotweld.ops import library
from spotweld.passes.sections import binds_sizes
from spotweld.torch_shim import running


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def devices_of(step: Work) -> set[str]:
    return {buffer.device for buffer in buffers_used(step) if buffer.strides is not None}


def obstacle(step: Work, custom_ops: Collection[str] = ()) -> str | None:
    """Why a step can be neither recorded nor moved to another stream."""
    devices = devices_of(step)
    if not any(map(is_gpu, devices)):
        return "it runs on the CPU"
    if binds_sizes(step):
        return "its size depends on data"
    if len(devices) > 1:
        return "it moves data between devices"
    if not isinstance(step, Invoke):
        return None
    call = step.call
    if call.kind is CallKind.LIBRARY:
        return _library_obstacle(step)
    if call.kind is CallKind.USER_KERNEL:
        return None
    if isinstance(call, For):
        inner = (obstacle(work, custom_ops) for body in call.bodies for work in body.work)
        return next((f"of a step in its body: {reason}" for reason in inner if reason), None)
    if library.is_custom(call.target):
        return _custom_obstacle(call.target, custom_ops)
    if call.kind is CallKind.FALLBACK:
        return "it is a fallback, which may wait for the GPU or keep state on the host"
    if call.kind is CallKind.CONTROL_FLOW:
        return "the host reads its condition"
    if call.kind is not CallKind.HOST:
        return "it communicates"
    args = list(leaves((call.args, call.kwargs)))
    is_source = all(result.buffer.strides is not None for result in step.results) and not any(
        isinstance(arg, Operand) or (isinstance(arg, torch.Tensor) and not arg.is_cuda)
        for arg in args
    )
    return None if is_source else "it is work for the host"  # a source is a constant or a seed


def _library_obstacle(step: Invoke) -> str | None:
    name = getattr(torch_shim.family(step.call.target), "__name__", "")
    if name.endswith("_grouped_mm"):
        return "it may read its offsets on the host"
    if "efficient_attention" in name:
        names = running.argument_names(step.call.target)
        if dict((*zip(names, step.call.args, strict=False), *step.call.kwargs)).get("dropout_p"):
            return "this attention keeps the state of its dropout on the host"
    return None


def _custom_obstacle(op: Any, listed: Collection[str]) -> str | None:
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "it is tagged cudagraph_unsafe"
    if op.namespace in listed or op.name().split(".")[0] in listed:
        return None
    return "it may wait for the GPU or keep state on the host, and is not in cudagraphs.custom_ops"
