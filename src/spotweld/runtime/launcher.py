"""Chooses a Launch's variant from the real sizes and pointers, and remembers the choice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from spotweld.ir.plan import Launch
from spotweld.options import Options
from spotweld.runtime.tuning import tuned_variant, wants_tuning
from spotweld.targets.interface import Sizes, Target, Variant

_REMEMBERED_SHAPES = 512
_ALIGNMENT = 16


class Launcher:
    def __init__(self, launch: Launch, target: Target, options: Options) -> None:
        self.kernels = [part.kernel for part in launch.parts]
        self.device, self.target, self.options = launch.device, target, options
        self.symbols = tuple(dict.fromkeys(s for kernel in self.kernels for s in kernel.symbols))
        self._loaded: dict[tuple[int, ...], Callable[..., None]] = {}
        # Building starts now, for the sizes that the graph was traced with.
        self._likely_key = tuple(symbol.hint for symbol in self.symbols)
        self.likely = target.specialize(self.kernels, *self._decode(self._likely_key))

    def aligned(self, *sizes: int) -> Callable[..., None]:
        """The function for these sizes, where every pointer is a multiple of 16."""
        return self._loaded.get(sizes) or self._load(sizes)

    def misaligned(self, sizes: tuple[int, ...], pointers: Sequence[int]) -> Callable[..., None]:
        return self.aligned(*sizes, *(pointer % _ALIGNMENT for pointer in pointers))

    def _load(self, key: tuple[int, ...]) -> Callable[..., None]:
        if len(self.kernels) == 1 and wants_tuning(self.options):
            return partial(self._tune_and_run, key)
        return self._remember(key, self._specialize(key))

    def _tune_and_run(self, key: tuple[int, ...], *words: float) -> None:
        """Tuning waits for a real call, since a kernel's speed can depend on its data."""
        (kernel,), (sizes, (residues,)) = self.kernels, self._decode(key)
        if space := self.target.search_space(kernel, sizes, residues):
            variant = tuned_variant(space, kernel, sizes, words, self.device, self.options)
        else:
            variant = self._specialize(key)
        self._remember(key, variant)(*words)

    def _remember(self, key: tuple[int, ...], variant: Variant) -> Callable[..., None]:
        if len(self._loaded) >= _REMEMBERED_SHAPES:
            self._loaded = dict(list(self._loaded.items())[_REMEMBERED_SHAPES // 2 :])
        function = self._loaded[key] = variant.load()
        return function

    def _specialize(self, key: tuple[int, ...]) -> Variant:
        if key == self._likely_key:
            return self.likely
        return self.target.specialize(self.kernels, *self._decode(key))

    def _decode(self, key: tuple[int, ...]) -> tuple[Sizes, list[list[int]]]:
        rest = itertools.chain(key[len(self.symbols) :], itertools.repeat(0))
        residues = [list(itertools.islice(rest, len(kernel.buffers))) for kernel in self.kernels]
        return dict(zip(self.symbols, key, strict=False)), residues
