"""Times the kernels of the calls that run inside `with PythonProfiler()`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from spotweld.autotune.timing import Stopwatch
from spotweld.fusion.errors import FusionError
from spotweld.fusion.steering import scheduler_of
from spotweld.ir.kernel import Kernel, Load, Write
from spotweld.targets.interface import Sizes, Target, Variant


@dataclass(frozen=True)
class KernelProfile:
    """One launch. Bytes count each buffer once, from its first element to its last."""

    name: str
    scheduler: str
    device: str
    input_bytes: int
    output_bytes: int
    time_ms: float = 0.0

    @property
    def effective_bandwidth_gbs(self) -> float:
        return (self.input_bytes + self.output_bytes) / self.time_ms / 1e6 if self.time_ms else 0.0


@dataclass(frozen=True)
class FusionProfile:
    kernel_profiles: list[KernelProfile] = field(default_factory=list)

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)


class _Thread(threading.local):
    profiler: PythonProfiler | None = None


current = _Thread()


class PythonProfiler:
    """`profile` describes this thread's latest call. Manual and automatic runs are timed alike."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self.profile = FusionProfile()

    def __enter__(self) -> PythonProfiler:
        if current.profiler is not None:
            raise FusionError("a PythonProfiler is active already")
        current.profiler, self.profile = self, FusionProfile()
        return self

    def __exit__(self, *exception: object) -> None:
        current.profiler = None


def _bytes(kernels: Sequence[Kernel], sizes: Sizes, kind: type[Load | Write]) -> int:
    return sum(
        max(kernel.buffers[slot].span.evaluate(sizes), 0) * kernel.buffers[slot].dtype.size
        for kernel in kernels
        for slot in {value.slot for value in kernel.body if isinstance(value, kind)}
    )


class _TimedVariant:
    def __init__(self, variant: Variant, facts: KernelProfile) -> None:
        self.variant, self.facts, self.sources = variant, facts, variant.sources

    def load(self) -> Callable[..., None]:
        return partial(self._timed, self.variant.load())

    def _timed(self, run: Callable[..., None], *words: float) -> None:
        stopwatch = Stopwatch(torch.device(self.facts.device))
        run(*words)
        elapsed = stopwatch.stop().seconds() * 1e3
        if current.profiler is not None:
            kernels = current.profiler.profile.kernel_profiles
            kernels.append(replace(self.facts, name=f"kernel{len(kernels)}", time_ms=elapsed))


class TimedTarget:
    def __init__(self, target: Target, device: torch.device) -> None:
        self.target, self.device = target, device

    def search_space(self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]) -> Any:
        return None

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> Variant:
        names = "+".join(dict.fromkeys(scheduler_of(kernel).name for kernel in kernels))
        moved = _bytes(kernels, sizes, Load), _bytes(kernels, sizes, Write)
        facts = KernelProfile("", names, str(self.device), *moved)
        return _TimedVariant(self.target.specialize(kernels, sizes, residues), facts)
