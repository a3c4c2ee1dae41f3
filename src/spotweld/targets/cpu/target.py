"""Schedules kernels for the CPU, builds them, and runs them."""

from __future__ import annotations

import ctypes
import platform
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from spotweld.errors import DivisionByZero, IndexOutOfRange
from spotweld.ir.index import DataAxis, Symbol
from spotweld.ir.kernel import Fault, Kernel, Level, Prefix, with_two_pass_moments
from spotweld.options import Options
from spotweld.targets.cpu import toolchain
from spotweld.targets.cpu.emit import (
    COLUMN_PARTS,
    ROW_PARTS,
    THREADS,
    Program,
    emit,
    lanes_for,
    vector_count,
)
from spotweld.targets.interface import Builder, Sizes
from spotweld.targets.printer import dynamic_format, evaluate_recipe, pack_words

_ROWS_PER_SUM = 512  # that one float32 column accumulator takes
_COLUMN_VECTORS = 256  # of accumulators that a task keeps in cache


def _fault_error(code: int, kernel: Kernel) -> Exception:
    lines = ", ".join(dict.fromkeys(origin.line for origin in kernel.origins if origin.line))
    where = f" (in the kernel for {lines})" if lines else ""
    if code == Fault.INDEX.value:
        return IndexOutOfRange(f"index out of range{where}")
    if code == Fault.DIVISION.value:
        return DivisionByZero(f"ZeroDivisionError: integer division by zero{where}")
    return MemoryError(f"no memory for a kernel's workspace{where}")


class CpuTarget:
    def __init__(
        self, capability: str, thread_count: Callable[[], int], build: Builder, options: Options
    ) -> None:
        self.isa, self.build, self.options = toolchain.instruction_set(capability), build, options
        fixed = options.cpu.threads
        self.thread_count = thread_count if fixed is None else lambda: fixed
        self._programs: weakref.WeakKeyDictionary[Kernel, dict[bool, Program]]
        self._programs = weakref.WeakKeyDictionary()

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> _Variant:
        return _Variant(self, kernels, sizes)

    def program(self, kernel: Kernel, splits_rows: bool) -> Program:
        programs = self._programs.setdefault(kernel, {})
        if splits_rows not in programs:
            lanes = lanes_for(kernel, self.isa.vector_bytes)
            programs[splits_rows] = emit(with_two_pass_moments(kernel), lanes, splits_rows)
        return programs[splits_rows]

    def divide_work(self, kernel: Kernel, sizes: Sizes, threads: int) -> dict[Symbol, int]:
        batch, rows, columns = (extent.evaluate(sizes) for extent in kernel.extents)
        vectors = vector_count(kernel, lanes_for(kernel, self.isa.vector_bytes))[1].evaluate(sizes)
        threads = max(min(threads, batch * rows * columns // self.options.cpu.grain), 1)
        if any(
            write.combine or any(isinstance(axis, DataAxis) for axis in write.index.axes)
            for write in kernel.writes
        ):
            threads = 1  # writes may meet, and must then happen in order
        row_parts, column_parts = max(min(threads, rows), 1), 1
        if kernel.schedule == "tile":
            column_parts = threads
        elif kernel.reductions(Level.COLUMN):
            if kernel.schedule == "column":
                column_parts = max(-(-vectors // _COLUMN_VECTORS), 1)
            row_parts = max(-(-threads // column_parts), -(-rows // _ROWS_PER_SUM))
            row_parts = max(min(row_parts, rows), 1)
        elif rows < threads and self.options.fusion.split_reductions and _can_split(kernel):
            row_parts, column_parts = 1, threads
        return {THREADS: threads, ROW_PARTS: row_parts, COLUMN_PARTS: column_parts}


def _can_split(kernel: Kernel) -> bool:
    return not kernel.segment and not any(isinstance(value, Prefix) for value in kernel.body)


class _Scheduled:
    """One kernel, for given sizes and a given number of threads."""

    def __init__(self, target: CpuTarget, kernel: Kernel, sizes: Sizes, threads: int) -> None:
        shares = target.divide_work(kernel, sizes, threads)
        program = target.program(kernel, kernel.schedule == "row" and shares[COLUMN_PARTS] > 1)
        self.kernel, self.source = kernel, program.source
        self.sizes = pack_words(evaluate_recipe(program.recipe, {**sizes, **shares}))
        lanes = lanes_for(kernel, target.isa.vector_bytes)
        text = f"#define SW_LANES {lanes}\n{toolchain.prelude()}{program.source}"
        flags = toolchain.flags_for(target.isa)
        compile_ = partial(toolchain.compile_library, text, flags, target.options.build.cxx)
        key = [platform.machine(), platform.system(), target.options.build.cxx or "", *flags, text]
        self.binary = target.build(key, compile_)

    def load(self) -> Callable[..., None]:
        function = toolchain.load_library(self.binary.result()).kernel
        function.argtypes = [ctypes.c_char_p, ctypes.c_char_p]
        pack, sizes, kernel = (
            struct.Struct(dynamic_format(self.kernel)).pack,
            self.sizes,
            self.kernel,
        )

        def run(*words: float) -> None:
            if fault := function(pack(*words), sizes):
                raise _fault_error(fault, kernel)

        return run


class _Variant:
    def __init__(self, target: CpuTarget, kernels: Sequence[Kernel], sizes: Sizes) -> None:
        self.target, self.kernels, self.sizes = target, kernels, sizes
        self.sources = [part.source for part in self._schedule(target.thread_count())]

    def _schedule(self, threads: int) -> list[_Scheduled]:
        return [_Scheduled(self.target, kernel, self.sizes, threads) for kernel in self.kernels]

    def load(self) -> Callable[..., None]:
        by_threads: dict[int, list[tuple[Callable[..., None], slice]]] = {}
        thread_count = self.target.thread_count

        def prepare(threads: int) -> list[tuple[Callable[..., None], slice]]:
            parts, start = [], 0
            for part in self._schedule(threads):
                end = start + len(dynamic_format(part.kernel))
                parts.append((part.load(), slice(start, end)))
                start = end
            return by_threads.setdefault(threads, parts)

        def run(*words: float) -> None:
            threads = thread_count()
            for function, own in by_threads.get(threads) or prepare(threads):
                function(*words[own])

        return run
