"""Reuses the memory of large CPU tensors.

The C allocator gives such memory back to the system, and faulting it in again takes longer than
most kernels do. The pool keeps a reference to each tensor's storage, and hands the storage out
again once that reference is the only one. The tensors are ordinary ones in every other way.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, lru_cache

import torch

from spotweld import torch_shim
from spotweld.ir.plan import Buffer
from spotweld.options import Options

SMALLEST = 1 << 20  # bytes; the C allocator does well on less
_REMEMBERED_KINDS = 256

_Kind = tuple[int, torch.dtype, bool]  # elements, their type, and whether in inference mode


class _Block:
    def __init__(self, tensor: torch.Tensor, kind: _Kind) -> None:
        self.tensor, self.kind, self.bytes = tensor, kind, tensor.nbytes
        self.storage = tensor.untyped_storage()
        self._at_rest = self._references()

    def _references(self) -> tuple[int, int]:
        return torch_shim.storage_users(self.storage), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._references() == self._at_rest

    def is_as_new(self) -> bool:
        """A past owner may have resized it, shared it with a process, or be watching it."""
        storage = self.storage
        changed = storage.nbytes() != self.bytes or not storage.resizable() or storage.is_shared()
        return not (changed or vars(storage) or weakref.getweakrefcount(storage))


class Pool:
    """Tracks at most `capacity` bytes, in use or idle, and forgets the least recently used."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.bytes = capacity, 0
        self._fresh = torch_shim.allocator(torch.device("cpu"))
        self._view = torch_shim.viewer()
        self._lock = threading.Lock()
        self._by_kind = OrderedDict[_Kind, list[_Block]]()  # keys and lists both from old to recent
        self._by_age = OrderedDict[_Block, None]()

    def allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """As `torch.empty_strided`."""
        span = _span(shape, strides)
        # Never waiting for the lock also makes this safe after a fork.
        if SMALLEST <= span * dtype.itemsize <= self.capacity and self._lock.acquire(False):
            try:
                if block := self._take((span, dtype, torch.is_inference_mode_enabled())):
                    return self._view(block.tensor, shape, strides, 0)
            finally:
                self._lock.release()
        return self._fresh(shape, strides, dtype)

    def _take(self, kind: _Kind) -> _Block | None:
        blocks = self._by_kind.get(kind)
        if blocks is None:  # a size that comes only once is not worth keeping
            self._by_kind[kind] = []
            if len(self._by_kind) > _REMEMBERED_KINDS:
                oldest = next(iter(self._by_kind))
                for stale in list(self._by_kind[oldest]):
                    self._forget(stale)
                del self._by_kind[oldest]
            return None
        self._by_kind.move_to_end(kind)
        for block in reversed(blocks):
            if block.is_idle():
                if not block.is_as_new():
                    self._forget(block)
                    break
                blocks.remove(block)
                blocks.append(block)
                self._by_age.move_to_end(block)
                return block
        span, dtype, _ = kind
        while self.bytes + span * dtype.itemsize > self.capacity:
            self._forget(next(iter(self._by_age)))
        block = _Block(self._fresh((span,), (1,), dtype), kind)
        blocks.append(block)
        self._by_age[block] = None
        self.bytes += block.bytes
        return block

    def _forget(self, block: _Block) -> None:
        self._by_kind[block.kind].remove(block)
        del self._by_age[block]
        self.bytes -= block.bytes


@lru_cache(maxsize=4 * _REMEMBERED_KINDS)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)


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
