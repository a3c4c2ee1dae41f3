"""Schedules kernels for the CPU, and has them built."""

from __future__ import annotations

import platform
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from spotweld.ir.kernel import Kernel
from spotweld.native import toolchain
from spotweld.options import Options
from spotweld.platforms import cpu_vendor
from spotweld.targets.cpu import prelude
from spotweld.targets.cpu.emit import Source, emit
from spotweld.targets.cpu.kernel_config import WORKERS, LoopNest, Shares
from spotweld.targets.cpu.launch import Part, Schedule, openmp_functions
from spotweld.targets.cpu.templates import Instance, Templated, instantiate
from spotweld.targets.debugging import located
from spotweld.targets.interface import Build, Builder, Choice, Sizes
from spotweld.targets.printer import evaluate_recipe


class CpuTarget:
    def __init__(
        self, capability: str, thread_count: Callable[[], int], build: Builder, options: Options
    ) -> None:
        self.isa = toolchain.instruction_set(capability, options.cpu.simd)
        self.capability, self.build, self.options = capability, build, options
        fixed = options.cpu.threads if openmp_functions() else 1
        self.thread_count = thread_count if fixed is None else lambda: fixed
        self._nests: weakref.WeakKeyDictionary[Kernel, tuple[LoopNest, dict[bool, Source]]]
        self._nests = weakref.WeakKeyDictionary()
        self._instances = weakref.WeakKeyDictionary[Kernel, Instance]()

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> _Variant:
        return _Variant(self, kernels, sizes)

    def search_space(
        self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]
    ) -> _SearchSpace | None:
        if isinstance(kernel, Templated) or not kernel.columns:
            return None
        return _SearchSpace(self, kernel, sizes)

    def under(self, options: Options) -> CpuTarget:
        if options is self.options:
            return self
        return CpuTarget(self.capability, self.thread_count, self.build, options)

    def compile(self, text: str, flags: list[str]) -> Build:
        build = self.options.build
        compiler, flags = build.cxx, [*flags, f"-O{build.opt_level}"]
        if build.debug_info != "off":
            flags += ["-g1"] if build.debug_info == "lines" else ["-g", "-O0"]
            text = located(text, ".cpp", self.options.trace)
        key = [platform.machine(), platform.system(), compiler or "", *flags, text]
        return self.build(key, partial(toolchain.compile_library, text, flags, compiler))

    def schedule(self, kernel: Kernel, sizes: Sizes, threads: int) -> Part:
        if isinstance(kernel, Templated):
            if kernel not in self._instances:
                self._instances[kernel] = instantiate(kernel, self.isa.vector_bytes)
            made = self._instances[kernel]
            work = made.work.evaluate(sizes)
            workers = max(min(threads, work // self.options.cpu.grain), 1)
            shares = Shares(work, {WORKERS: workers}, splits_rows=False)
            return self._part(kernel, made.head, made.source, sizes, shares)
        if kernel not in self._nests:
            self._nests[kernel] = LoopNest(kernel, self.isa.vector_bytes, cpu_vendor()), {}
        nest, sources = self._nests[kernel]
        shares = nest.share(sizes, threads, self.options)
        if shares.splits_rows not in sources:
            sources[shares.splits_rows] = emit(nest, shares.splits_rows)
        return self._part(
            kernel, prelude.for_kernel(nest), sources[shares.splits_rows], sizes, shares
        )

    def _part(
        self, kernel: Kernel, head: str, emitted: Source, sizes: Sizes, shares: Shares
    ) -> Part:
        values = {**sizes, **shares.values}
        return Part(
            kernel,
            emitted.source,
            self.compile(head + emitted.source, toolchain.flags_for(self.isa)),
            evaluate_recipe(emitted.recipe, values),
            emitted.workspace.evaluate(values),
            [count.evaluate(values) for count in emitted.tasks],
            shares.values[WORKERS],
            shares.work,
        )


class _Variant:
    def __init__(self, target: CpuTarget, kernels: Sequence[Kernel], sizes: Sizes) -> None:
        self.target, self.kernels, self.sizes = target, kernels, sizes
        self.threads = target.thread_count()
        self.parts = self._schedule(self.threads)
        self.sources = [part.text for part in self.parts]
        self.launcher = target.compile(prelude.launcher(), toolchain.flags_for(toolchain.PLAIN))

    def _schedule(self, threads: int) -> list[Part]:
        return [self.target.schedule(kernel, self.sizes, threads) for kernel in self.kernels]

    def spilled_bytes(self) -> int:
        return 0

    def load(self) -> Callable[..., None]:
        threads = self.target.thread_count()
        parts = self.parts if threads == self.threads else self._schedule(threads)
        return Schedule(parts, threads, self.target.options.cpu.grain).runner(self.launcher)


class _SearchSpace:
    """The width of the vectors, and how many of the threads take part."""

    def __init__(self, target: CpuTarget, kernel: Kernel, sizes: Sizes) -> None:
        self.target, self.kernel, self.sizes = target, kernel, sizes
        self.threads, self.widest = target.thread_count(), 8 * target.isa.vector_bytes
        self.part = target.schedule(kernel, sizes, self.threads)
        self.machine = f"{platform.machine()} {target.capability} x{self.threads}"
        self.default: Choice = {"simd": self.widest, "workers": self.part.workers}
        self.others: list[Choice] = [{**self.default, "workers": n} for n in (1, self.threads)]

    def moves(self, choice: Choice, radius: int) -> dict[str, list[dict[str, int]]]:
        factors = [2.0**power for power in range(-radius, radius + 1) if power]
        return {name: [{name: int(int(choice[name]) * f)} for f in factors] for name in choice}

    def fit(self, choice: Choice) -> Choice | None:
        simd, workers = choice["simd"], choice["workers"]
        if simd not in (128, 256, 512) or int(simd) > self.widest or int(workers) < 1:
            return None
        return {"simd": simd, "workers": min(int(workers), self.threads)}

    def options(self, choice: Choice) -> Options:
        """Those under which the default is this choice."""
        if choice == self.default:
            return self.target.options
        # As a grain, the choice still holds when the number of threads changes.
        grain = max(self.part.work // int(choice["workers"]), 1)
        return self.target.options.updated({"cpu.simd": choice["simd"], "cpu.grain": grain})

    def variant(self, choice: Choice) -> _Variant:
        return _Variant(self.target.under(self.options(choice)), [self.kernel], self.sizes)
