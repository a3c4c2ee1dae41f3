"""Tells whether weights have changed, without reading them.

torch counts no write by a fused optimiser, to a batch norm's statistics, through `.data` or to an
inference tensor. Each of them does take the mark off a storage, as some reads do too.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spotweld.ir.plan import Run
from spotweld.native.loading import engine
from spotweld.torch_shim.graphs import version_of
from spotweld.torch_shim.materializers import Materializer, materializer
from spotweld.torch_shim.storages import is_marked, mark, places

lock = threading.RLock()  # torch's marks are not safe to change from two threads


def _mark(weight: Tensor) -> bool:
    """In such a way that its storage can still grow."""
    if not mark(weight):
        return False
    if theirs := materializer():
        theirs.replace(weight.untyped_storage(), _guarded(theirs))
    return True


@cache
def _guarded(theirs: Materializer) -> int:
    found = theirs.function, theirs.is_copy_on_write, theirs.memory_offset
    return int(engine().guarded_materializer(*found))


class _Stamps:
    """Several graphs may watch one storage, and only the first of them finds its mark gone."""

    def __init__(self) -> None:
        self.latest = 0
        self._of = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    def renewed(self, weight: Tensor) -> int | None:
        """A number that changes with each write. None where marks cannot tell."""
        storage = weight.untyped_storage()
        if not (is_marked(weight) and storage in self._of):
            if not (is_watchable(weight) and _mark(weight)):
                return None
            self._of[storage] = self.latest = self.latest + 1
        return self._of[storage]


_stamps = _Stamps()


def is_watchable(weight: Tensor) -> bool:
    """Not memory that NumPy, a mapped file or another process has too, and writes without torch."""
    is_dense = weight.layout is torch.strided and (weight.is_cpu or weight.is_cuda)
    return is_dense and weight.untyped_storage().resizable()


class WeightWatch:
    """Watches the weights at some positions among a graph's arguments. It holds none of them."""

    def __init__(self, args: Sequence[Any], positions: list[int]) -> None:
        self._positions = positions
        self._counted = [at for at in positions if not args[at].is_inference()]
        self._marked: list[int] = []
        self._unmarked: list[int] = []
        self._state: Any = None
        self._seen: dict[int, Any] = {}
        self._copies: dict[int, Tensor] = {}  # of the weights for which a lost mark is not enough

    def is_untouched(self, args: Sequence[Any]) -> bool:
        """The quick test, which may fail though nothing has changed."""
        marked = list(map(args.__getitem__, self._marked))
        return (
            self._state == self._quick_state(args, marked)
            and all(map(is_marked, marked))
            and all(self._equals_copy(args, at) for at in self._unmarked)
        )

    def has_changed(self, args: Sequence[Any]) -> bool:
        """Since the last time that this was asked. The caller holds the lock."""
        stamps = {at: _stamps.renewed(args[at]) for at in self._positions}
        self._marked = [at for at, stamp in stamps.items() if stamp is not None]
        self._unmarked = [at for at, stamp in stamps.items() if stamp is None]
        seen = {at: (stamps[at], args[at].storage_offset()) for at in self._marked}
        state = self._quick_state(args, [args[at] for at in self._marked])
        suspects = [
            at for at in self._positions if at not in seen or seen[at] != self._seen.get(at)
        ]
        changed = [at for at in suspects if not self._equals_copy(args, at)]
        is_counted = self._state is None or self._state[0] != state[0]
        self.keep_copies(args, [at for at in changed if at in self._copies or at not in seen])
        self._seen, self._state = seen, state
        return is_counted or bool(changed)

    def after_freeing(self, args: Sequence[Any], freed: list[int]) -> None:
        """Nothing can be computed again now, so a read of the others must not pass for a write."""
        self._positions = [at for at in self._positions if at not in freed]
        self.keep_copies(args, self._positions)
        self.has_changed(args)

    def keep_copies(self, args: Sequence[Any], positions: list[int]) -> None:
        self._copies |= {at: _bytes_of(args[at]).to("cpu", copy=True) for at in positions}

    def _equals_copy(self, args: Sequence[Any], at: int) -> bool:
        return at in self._copies and torch.equal(_bytes_of(args[at]).cpu(), self._copies[at])

    def _quick_state(self, args: Sequence[Any], marked: list[Tensor]) -> tuple[Any, ...]:
        """Assigning to `.data` may bring in another marked storage, or another part of this one."""
        return (
            list(map(version_of, map(args.__getitem__, self._counted))),
            places(marked),
            _stamps.latest,
        )


def _bytes_of(weight: Tensor) -> Tensor:
    return weight.detach().contiguous().flatten().view(torch.uint8)


@contextmanager
def only_reading(marked: Sequence[Tensor]) -> Iterator[None]:
    """Puts back the marks that the block takes off, by asking for pointers."""
    with lock:
        marked = list(filter(is_marked, marked))
        try:
            yield
        finally:
            for weight in marked:
                if not is_marked(weight):
                    _mark(weight)


def keeping_marks(positions: list[int], run: Run) -> Run:
    """For a graph that reads these weights as they are, while it or another has them frozen."""
    if not positions:
        return run
    pick = operator.itemgetter(*positions, positions[0])

    def reading(args: list[Any]) -> Any:
        if not (marked := list(filter(is_marked, pick(args)))):
            return run(args)
        with only_reading(marked):
            return run(args)

    return reading
