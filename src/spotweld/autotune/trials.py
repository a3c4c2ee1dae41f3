"""Runs variants of a kernel on scratch outputs, to time them and to compare their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from spotweld.autotune import timing
from spotweld.ir.kernel import Kernel
from spotweld.targets.interface import Sizes
from spotweld.torch_shim.dtypes import TORCH_DTYPES

Function = Callable[..., None]


class Trials:
    """Inputs are the caller's own, and are only read. Nothing here draws random numbers."""

    def __init__(self, kernel: Kernel, sizes: Sizes, words: Sequence[float], device: str) -> None:
        self.device, self.words = torch.device(device), list(words)
        self.outputs: list[torch.Tensor] = []
        for slot in {write.slot for write in kernel.writes}:
            buffer = kernel.buffers[slot]
            skipped = int(words[slot]) % 16 // buffer.dtype.size
            length = skipped + max(buffer.span.evaluate(sizes), 0)
            scratch = torch.empty(length, dtype=TORCH_DTYPES[buffer.dtype], device=device)
            self.outputs.append(scratch[skipped:])
            self.words[slot] = scratch.data_ptr() + skipped * buffer.dtype.size

    def results(self, function: Function) -> list[torch.Tensor]:
        for output in self.outputs:
            output.fill_(output.is_floating_point())  # zero is a safe index
        function(*self.words)
        return self.outputs

    def agrees(self, function: Function, expected: Sequence[torch.Tensor]) -> bool:
        """Up to what summing in another order can change."""
        for got, wanted in zip(self.results(function), expected, strict=True):
            if torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)):
                continue
            tolerance = 1e-4 if got.is_floating_point() and got.element_size() >= 4 else 1e-2
            a, b = (x.float().nan_to_num(1e3, 2e3, -2e3) for x in (got, wanted))
            if not (a - b).norm() <= tolerance * b.norm():
                return False
        return True

    def seconds(self, function: Function, calls: int) -> float:
        return timing.repeated_seconds(partial(function, *self.words), calls, self.device)

    def cold_seconds(self, function: Function) -> float:
        return timing.cold_seconds(partial(function, *self.words), self.device)
