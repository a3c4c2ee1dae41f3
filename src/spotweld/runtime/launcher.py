"""Chooses a Launch's variant from the real sizes and pointers, and remembers the choice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from spotweld.autotune.kernels import tuned_choice, wants_tuning
from spotweld.errors import is_our_fault
from spotweld.ir.plan import Launch
from spotweld.options import Options
from spotweld.runtime.repro import kernel_error
from spotweld.targets.interface import Target, Variant

_REMEMBERED_SHAPES = 512
_ALIGNMENT = 16


class Launcher:
    def __init__(self, launch: Launch, target: Target, options: Options) -> None:
        self.launch, self.kernels = launch, [part.kernel for part in launch.parts]
        self.device, self.target, self.options = launch.device, target, options
        self.symbols = tuple(dict.fromkeys(s for kernel in self.kernels for s in kernel.symbols))
        self._loaded: dict[tuple[object, ...], Callable[..., None]] = {}
        # Building starts now, for the sizes that the graph was traced with.
        aligned = [[0] * len(kernel.buffers) for kernel in self.kernels]
        self.likely = target.specialize(self.kernels, {s: s.hint for s in self.symbols}, aligned)

    def choose(self, sizes: Sequence[int], words: Sequence[float]) -> Callable[..., None]:
        """The function for these values of `symbols`, and these pointers and arguments."""
        rest, residues = iter(words), []
        for kernel in self.kernels:
            own = list(itertools.islice(rest, len(kernel.buffers) + len(kernel.arguments)))
            residues.append(tuple(int(word) % _ALIGNMENT for word in own[: len(kernel.buffers)]))
        key = *sizes, *residues, self.device == "cpu" and torch.get_num_threads()
        function = self._loaded.get(key)
        if function is None:
            if len(self._loaded) >= _REMEMBERED_SHAPES:
                self._loaded = dict(list(self._loaded.items())[_REMEMBERED_SHAPES // 2 :])
            try:
                function = self._loaded[key] = self._variant(sizes, residues, words).load()
            except Exception as error:
                if not is_our_fault(error):
                    raise
                raise kernel_error(self.launch, sizes, residues, self.options, error) from error
        return function

    def _variant(
        self, values: Sequence[int], residues: Sequence[Sequence[int]], words: Sequence[float]
    ) -> Variant:
        sizes, kernel = dict(zip(self.symbols, values, strict=True)), self.kernels[0]
        # Tuning waits for a real call, since a kernel's speed can depend on its data.
        tunes = len(self.kernels) == 1 and wants_tuning(self.options)
        if tunes and (space := self.target.search_space(kernel, sizes, residues[0])):
            choice = tuned_choice(space, kernel, sizes, words, self.device, self.options)
            return space.variant(choice)
        if all(size == symbol.hint for symbol, size in sizes.items()) and not any(
            map(any, residues)
        ):
            return self.likely
        return self.target.specialize(self.kernels, sizes, residues)
