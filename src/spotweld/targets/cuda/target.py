"""Schedules kernels for a GPU, builds them, and runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol

from spotweld.ir.kernel import Kernel
from spotweld.options import Options
from spotweld.targets.cuda import space
from spotweld.targets.cuda.form import Gpu, Method, Schedule
from spotweld.targets.cuda.heuristics import Scheduler
from spotweld.targets.cuda.packing import Piece, pack_launches
from spotweld.targets.cuda.problem import Problem, Template
from spotweld.targets.debugging import kernel_name
from spotweld.targets.interface import Builder, Choice, Sizes
from spotweld.targets.printer import dynamic_format


class Device(Protocol):
    """A GPU or, in tests, the host shim."""

    gpu: Gpu

    def build_key(self, source: str) -> Sequence[str]: ...

    def compile(self, source: str) -> bytes: ...

    def load(self, variant: CudaVariant) -> Callable[..., None]: ...

    def spilled_bytes(self, binary: bytes) -> int: ...


class CudaTarget:
    def __init__(self, device: Device, build: Builder, options: Options) -> None:
        self.device, self.build, self.options = device, build, options
        self._templates: dict[Kernel, Template] = {}

    def _problem(self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]) -> Problem:
        if kernel not in self._templates:
            self._templates[kernel] = Template.of(kernel, self.options.numerics)
        return Problem(self._templates[kernel], sizes, residues)

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> CudaVariant:
        schedule = Scheduler(self.device.gpu, self.options.fusion, packed=len(kernels) > 1)
        choices, words = [], 0
        for kernel, own in zip(kernels, residues, strict=True):
            choices += [(*choice, words) for choice in schedule(self._problem(kernel, sizes, own))]
            words += len(dynamic_format(kernel))
        return CudaVariant(self, "".join(map(dynamic_format, kernels)), choices)

    def search_space(
        self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]
    ) -> CudaSearchSpace | None:
        problem = self._problem(kernel, sizes, residues)
        defaults = Scheduler(self.device.gpu, self.options.fusion, packed=False)(problem)
        return CudaSearchSpace(self, *defaults[0]) if defaults[0][0] is problem else None


def _as_choice(schedule: Schedule) -> Choice:
    return asdict(schedule) | {"method": schedule.method.value}


class CudaSearchSpace:
    def __init__(self, target: CudaTarget, problem: Problem, default: Schedule) -> None:
        self.target, self.problem, self.gpu = target, problem, target.device.gpu
        self.machine = f"{self.gpu.name} sm_{self.gpu.arch} x{self.gpu.multiprocessors}"
        self.default = _as_choice(default)
        self.others = list(map(_as_choice, space.other_methods(problem, default, self.gpu)))

    def _schedule(self, choice: Choice) -> Schedule:
        fields: dict[str, Any] = {**choice, "method": Method(choice["method"])}
        return Schedule(**fields)

    def moves(self, choice: Choice, radius: int) -> dict[str, list[dict[str, int]]]:
        return space.moves(self._schedule(choice), radius)

    def fit(self, choice: Choice) -> Choice | None:
        if choice["method"] not in [method.value for method in Method]:
            return None
        options = self.target.options.fusion
        fitted = space.fitted(self.problem, self._schedule(choice), self.gpu, options)
        return _as_choice(fitted) if fitted else None

    def variant(self, choice: Choice) -> CudaVariant:
        words = dynamic_format(self.problem.kernel)
        return CudaVariant(self.target, words, [(self.problem, self._schedule(choice), 0)])


class CudaVariant:
    def __init__(
        self, target: CudaTarget, words: str, choices: Sequence[tuple[Problem, Schedule, int]]
    ) -> None:
        self.target, self.device, self.words, self.choices = target, target.device, words, choices
        pieces = [Piece(*problem.emit(schedule), first) for problem, schedule, first in choices]
        self.grids, self.workspace_bytes = pack_launches(pieces, len(words))
        self.sources = [grid.source for grid in self.grids]
        name = kernel_name(problem.kernel for problem, _, _ in choices)
        self.binaries = [
            target.build(self.device.build_key(source), partial(self.device.compile, source))
            for source in (f"#define spotweld_kernel {name}\n{text}" for text in self.sources)
        ]

    def without_clusters(self) -> CudaVariant:
        gpu = replace(self.device.gpu, allows_clusters=False)
        schedule = Scheduler(gpu, self.target.options.fusion, packed=len(self.choices) > 1)
        choices = [(*new, first) for problem, _, first in self.choices for new in schedule(problem)]
        return CudaVariant(self.target, self.words, choices)

    def spilled_bytes(self) -> int:
        return max((self.device.spilled_bytes(b.result()) for b in self.binaries), default=0)

    def load(self) -> Callable[..., None]:
        return self.device.load(self)
