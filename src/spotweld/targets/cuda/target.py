"""Schedules kernels for a GPU, builds them, and runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from spotweld.ir.depthwise import DepthwiseKernel
from spotweld.ir.gemm_kernel import GemmKernel
from spotweld.ir.kernel import Kernel
from spotweld.ir.sorting import SortKernel
from spotweld.ir.tiles import TileKernel
from spotweld.options import Options
from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.cuda.depthwise.launch import depthwise_piece
from spotweld.targets.cuda.hopper_gemm.launch import gemm_piece
from spotweld.targets.cuda.hopper_gemm.problem import GemmProblem
from spotweld.targets.cuda.horizontal_fusion import Piece, fuse_launches
from spotweld.targets.cuda.known_sizes import ExactSizes, KnownSizes
from spotweld.targets.cuda.problem import Problem, Template
from spotweld.targets.cuda.schedulers.base import launch_values
from spotweld.targets.cuda.schedulers.registry import Schedule, default_schedules, leaner
from spotweld.targets.cuda.search_space import CudaSearchSpace
from spotweld.targets.cuda.sorting.launches import sort_piece
from spotweld.targets.cuda.tiles.config import TileProblem
from spotweld.targets.cuda.tiles.launches import tile_piece
from spotweld.targets.debugging import kernel_name
from spotweld.targets.interface import Build, Builder, Sizes
from spotweld.targets.printer import dynamic_format

_MOST_SPILLED = 256  # bytes of a thread, from which a default schedule gives way


class Device(Protocol):
    """A GPU or, in tests, the host shim."""

    gpu: Gpu

    def build_key(self, source: str) -> Sequence[str]: ...

    def compile(self, source: str) -> bytes: ...

    def load(self, variant: Launches) -> Callable[..., None]: ...

    def spilled_bytes(self, binary: bytes) -> int: ...


class CudaTarget:
    def __init__(self, device: Device, build: Builder, options: Options) -> None:
        self.device, self.build, self.options = device, build, options
        self._templates: dict[Kernel, Template] = {}

    @staticmethod
    def text_only(gpu: Gpu, options: Options) -> CudaTarget:
        """Its variants have their text and their launch shapes, but are never built."""
        device: Any = SimpleNamespace(gpu=gpu, build_key=str, compile=str.encode)
        unbuilt: Any = lambda key, compile_: None  # noqa: E731
        return CudaTarget(device, unbuilt, options)

    def template(self, kernel: Kernel) -> Template:
        if kernel not in self._templates:
            self._templates[kernel] = Template.of(kernel, self.options.numerics)
        return self._templates[kernel]

    def problem(self, kernel: Kernel, known: KnownSizes, shares_launch: bool = False) -> Problem:
        gpu, options = self.device.gpu, self.options.fusion
        return Problem(self.template(kernel), known, gpu, options, shares_launch)

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> Launches:
        if isinstance(kernel := kernels[0], TileKernel):
            tiled = TileProblem(kernel, sizes, residues[0], self.device.gpu)
            piece = tile_piece(tiled, self.options.numerics)
            return Launches(self, dynamic_format(kernel), [piece], kernels)
        if isinstance(kernel, SortKernel):
            return Launches(self, dynamic_format(kernel), [sort_piece(kernel, sizes)], kernels)
        if isinstance(kernel, DepthwiseKernel):
            return Launches(self, dynamic_format(kernel), [depthwise_piece(kernel, sizes)], kernels)
        if isinstance(kernel, GemmKernel):
            return GemmLaunches(self, GemmProblem(kernel, sizes, residues[0], self.device.gpu))
        parts, words = [], ""
        for kernel, own in zip(kernels, residues, strict=True):
            problem = self.problem(kernel, ExactSizes(sizes, own), len(kernels) > 1)
            parts += [(schedule, len(words)) for schedule in default_schedules(problem)]
            words += dynamic_format(kernel)
        return DefaultVariant(self, words, parts)

    def search_space(
        self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]
    ) -> CudaSearchSpace[CudaVariant] | None:
        if type(kernel) is not Kernel:
            return None
        return self.space_of(self.problem(kernel, ExactSizes(sizes, residues)))

    def space_of(self, problem: Problem) -> CudaSearchSpace[CudaVariant] | None:
        """None for a kernel that runs as two."""
        usual, words = default_schedules(problem)[0], dynamic_format(problem.kernel)
        if usual.problem is not problem:
            return None
        return CudaSearchSpace(usual, lambda schedule: CudaVariant(self, words, [(schedule, 0)]))

    def compile(self, text: str, name: str) -> Build:
        source = f"#define spotweld_kernel {name}\n{text}"
        return self.build(self.device.build_key(source), partial(self.device.compile, source))


class Launches:
    """The grids that run some kernels. Building them has begun."""

    def __init__(
        self, target: CudaTarget, words: str, pieces: Sequence[Piece], kernels: Sequence[Kernel]
    ) -> None:
        self.target, self.device, self.words = target, target.device, words
        self.pieces, self.kernels = pieces, kernels
        self.grids, self.workspace_bytes = fuse_launches(pieces, len(words))
        self.sources = [grid.source for grid in self.grids]
        self.binaries = [target.compile(text, kernel_name(kernels)) for text in self.sources]

    def without_clusters(self) -> Launches:
        return self

    def spilled_bytes(self) -> int:
        return max((self.device.spilled_bytes(b.result()) for b in self.binaries), default=0)

    def load(self) -> Callable[..., None]:
        return self.device.load(self)


class GemmLaunches(Launches):
    def __init__(self, target: CudaTarget, problem: GemmProblem) -> None:
        self.problem, piece = problem, gemm_piece(problem, target.options.numerics)
        super().__init__(target, dynamic_format(problem.kernel), [piece], [problem.kernel])

    def without_clusters(self) -> Launches:
        gpu = replace(self.problem.gpu, allows_clusters=False)
        return GemmLaunches(self.target, replace(self.problem, gpu=gpu))


def _piece(schedule: Schedule, first_word: int) -> Piece:
    values = {**schedule.problem.sizes, **launch_values(schedule.config)}
    return Piece(schedule.lower(), values, first_word, sum(schedule.problem.traffic.values()))


class CudaVariant(Launches):
    """Each of `parts` has the place of its kernel's first word among `words`."""

    def __init__(
        self, target: CudaTarget, words: str, parts: Sequence[tuple[Schedule, int]]
    ) -> None:
        self.parts = parts
        pieces = [_piece(own, first) for own, first in parts]
        super().__init__(target, words, pieces, [own.problem.kernel for own, _ in parts])

    def without_clusters(self) -> CudaVariant:
        gpu, is_shared = replace(self.device.gpu, allows_clusters=False), len(self.parts) > 1
        parts = [
            (new, first)
            for old, first in self.parts
            for new in default_schedules(replace(old.problem, gpu=gpu, shares_launch=is_shared))
        ]
        return CudaVariant(self.target, self.words, parts)


class DefaultVariant(CudaVariant):
    """Its schedules only estimated their registers, and heavy spills cost many times the work."""

    def load(self) -> Callable[..., None]:
        variant: CudaVariant = self
        while (spilled := variant.spilled_bytes()) > _MOST_SPILLED:
            parts = [(leaner(own) or own, first) for own, first in variant.parts]
            other = CudaVariant(self.target, self.words, parts)
            if other.spilled_bytes() >= spilled:
                break
            variant = other
        return self.device.load(variant)
