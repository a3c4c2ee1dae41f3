"""Chooses a Launch's variant from the real sizes and pointers, and remembers the choice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from spotweld.ir.plan import Launch
from spotweld.targets.interface import Target, Variant

_REMEMBERED_SHAPES = 512
_ALIGNMENT = 16


class Launcher:
    def __init__(self, launch: Launch, target: Target) -> None:
        self.kernels = [part.kernel for part in launch.parts]
        self.device, self.target = launch.device, target
        self.symbols = tuple(dict.fromkeys(s for kernel in self.kernels for s in kernel.symbols))
        self._loaded: dict[tuple[int, ...], Callable[..., None]] = {}
        # Building starts now, for the sizes that the graph was traced with.
        self._likely_key = tuple(symbol.hint for symbol in self.symbols)
        self.likely = self._specialize(self._likely_key)

    def aligned(self, *sizes: int) -> Callable[..., None]:
        """The function for these sizes, where every pointer is a multiple of 16."""
        return self._loaded.get(sizes) or self._load(sizes)

    def misaligned(self, sizes: tuple[int, ...], pointers: Sequence[int]) -> Callable[..., None]:
        return self.aligned(*sizes, *(pointer % _ALIGNMENT for pointer in pointers))

    def _load(self, key: tuple[int, ...]) -> Callable[..., None]:
        variant = self.likely if key == self._likely_key else self._specialize(key)
        if len(self._loaded) >= _REMEMBERED_SHAPES:
            self._loaded = dict(list(self._loaded.items())[_REMEMBERED_SHAPES // 2 :])
        function = self._loaded[key] = variant.load()
        return function

    def _specialize(self, key: tuple[int, ...]) -> Variant:
        rest = itertools.chain(key[len(self.symbols) :], itertools.repeat(0))
        residues = [list(itertools.islice(rest, len(kernel.buffers))) for kernel in self.kernels]
        sizes = dict(zip(self.symbols, key, strict=False))
        return self.target.specialize(self.kernels, sizes, residues)
