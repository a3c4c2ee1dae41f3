"""Reuses the memory of large CPU tensors.

The C allocator gives such memory back to the system, and faulting it in again takes longer than
most kernels do. The pool keeps a reference to each tensor's storage, and hands the storage out
again once that reference is the only one. The tensors are ordinary ones in every other way.
native/pool.h does the work.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import torch

from spotweld import torch_shim
from spotweld.ir.plan import Buffer
from spotweld.native.loading import engine
from spotweld.options import Options

SMALLEST = 1 << 20  # bytes; the C allocator does well on less


class Pool:
    """Tracks at most `capacity` bytes, in use or idle, and forgets the least recently used."""

    allocate: Callable[..., torch.Tensor]  # as `torch.empty_strided`, of shape, strides and dtype

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        record = SimpleNamespace(
            smallest=SMALLEST,
            capacity=min(capacity, sys.maxsize // 2),
            fresh=torch_shim.allocator(torch.device("cpu")),
            view=torch_shim.viewer(),
            in_inference_mode=torch.is_inference_mode_enabled,
            user_counter=torch_shim.user_counter,
            weak_references=weakref.getweakrefcount,
        )
        self.allocate, self._bytes = engine().pool(record)

    @property
    def bytes(self) -> int:
        return self._bytes()


@cache
def shared_pool(megabytes: int) -> Pool:
    """One for all graphs that have the same `cpu.pool_mb`."""
    return Pool(megabytes << 20)


def allocator_for(buffer: Buffer, options: Options) -> Callable[..., torch.Tensor] | None:
    """The pool's, if the buffer can be one that it serves."""
    is_small = buffer.span.constant is not None and buffer.span.hint * buffer.dtype.size < SMALLEST
    if buffer.device != "cpu" or is_small or not options.cpu.pool_mb:
        return None
    return shared_pool(options.cpu.pool_mb).allocate
