"""Fused attention faults on a misaligned pointer, and Dynamo has no guard against one."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from spotweld.ir.index import ZERO
from spotweld.ir.plan import Buffer, Invoke, View
from spotweld.ops import library
from spotweld.ops.attention import FusedAttention

_BYTES = 16


def may_fault(step: Invoke, inputs: Container[Buffer]) -> bool:
    def may_be_off(x: Buffer | View) -> bool:
        buffer, offset = (x.buffer, x.offset) if isinstance(x, View) else (x, ZERO)
        is_off = buffer in inputs or offset * buffer.dtype.size % _BYTES != 0
        return is_off and buffer.device != "cpu"

    is_attention = isinstance(target := step.call.target, FusedAttention) or library.is_attention(
        target
    )
    return is_attention and any(map(may_be_off, step.operands))


def call_aligned(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def aligned(x: Any) -> Any:
        is_off = isinstance(x, torch.Tensor) and x.data_ptr() % _BYTES
        return restrided(x, x.stride()) if is_off else x

    return function(*map(aligned, args), **{name: aligned(x) for name, x in kwargs.items()})


def restrided(tensor: torch.Tensor, strides: Any) -> torch.Tensor:
    """A copy in fresh memory. A stride may be zero."""
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy
