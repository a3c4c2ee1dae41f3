"""Schedules kernels for a GPU, builds them, and runs them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from spotweld.ir.kernel import Kernel, Level
from spotweld.options import Options
from spotweld.targets.cuda import heuristics
from spotweld.targets.cuda.form import Gpu, Schedule
from spotweld.targets.cuda.packing import Grid, Piece, pack_launches
from spotweld.targets.cuda.problem import Problem, Template
from spotweld.targets.interface import Builder, Sizes
from spotweld.targets.printer import dynamic_format


class Device(Protocol):
    """A GPU or, in tests, the host shim."""

    gpu: Gpu
    allocate: Callable[[int], Any]  # bytes, to something with a `data_ptr` method

    def build_key(self, source: str) -> Sequence[str]: ...

    def compile(self, source: str) -> bytes: ...

    def load(self, binary: bytes, grid: Grid) -> Callable[[bytes], None]: ...


class CudaTarget:
    def __init__(self, device: Device, build: Builder, options: Options) -> None:
        self.device, self.build, self.options = device, build, options
        self._templates: dict[Kernel, Template] = {}

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> CudaVariant:
        choices, words = [], 0
        for kernel, own in zip(kernels, residues, strict=True):
            if kernel not in self._templates:
                self._templates[kernel] = Template(kernel)
            problem = Problem(self._templates[kernel], sizes, own)
            choices += [(*choice, words) for choice in self.schedule(problem)]
            words += len(dynamic_format(kernel))
        return CudaVariant(self, "".join(map(dynamic_format, kernels)), choices)

    def schedule(self, problem: Problem) -> list[tuple[Problem, Schedule]]:
        kernel, gpu, options = problem.kernel, self.device.gpu, self.options.fusion
        if kernel.schedule == "tile":
            return [(problem, heuristics.schedule_tile(problem, gpu))]
        if kernel.schedule == "column":
            return [(problem, heuristics.schedule_column(problem, gpu, options))]
        if not kernel.reductions(Level.COLUMN):
            return [(problem, heuristics.schedule_row(problem, gpu, options))]
        if together := heuristics.schedule_rows_with_columns(problem, gpu, options):
            return [(problem, together)]
        halves = (
            Problem(half, problem.sizes, problem.residues) for half in problem.template.halves
        )
        return [choice for half in halves for choice in self.schedule(half)]


class CudaVariant:
    def __init__(
        self, target: CudaTarget, words: str, choices: Sequence[tuple[Problem, Schedule, int]]
    ) -> None:
        self.device, self.words, self.choices = target.device, words, choices
        pieces = [Piece(*problem.emit(schedule), first) for problem, schedule, first in choices]
        self.grids, self.workspace_bytes = pack_launches(pieces, len(words))
        self.sources = [grid.source for grid in self.grids]
        self.binaries = [
            target.build(self.device.build_key(source), partial(self.device.compile, source))
            for source in self.sources
        ]

    def load(self) -> Callable[..., None]:
        launches = [
            (self.device.load(binary.result(), grid), grid.constants)
            for binary, grid in zip(self.binaries, self.grids, strict=True)
        ]
        pack = struct.Struct(f"{self.words}Q").pack
        allocate, workspace_bytes = self.device.allocate, self.workspace_bytes

        def run(*words: float) -> None:
            workspace = allocate(workspace_bytes) if workspace_bytes else None
            changing = pack(*words, 0 if workspace is None else workspace.data_ptr())
            for launch, constants in launches:
                launch(changing + constants)

        return run
