"""Lays out the records that launch.h reads, and calls it."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from spotweld.errors import DivisionByZero, IndexOutOfRange, SpotweldError
from spotweld.ir.kernel import NEEDS, Fault, Kernel
from spotweld.native.loading import engine
from spotweld.native.toolchain import load_library
from spotweld.targets.interface import Build
from spotweld.targets.printer import dynamic_format

_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# None is the whole process. LLVM's and Intel's runtimes have GNU's entry points too.
_OPENMP_LIBRARIES = (None, "libgomp.so.1", "libiomp5.so", "libomp.so", "libomp.dylib")
_SOFT_PAUSE = 1


@dataclass(frozen=True)
class Part:
    """One kernel of a launch, for given sizes and a given number of threads."""

    kernel: Kernel
    text: str  # without its prelude
    binary: Build
    sizes: list[int]
    workspace: int
    tasks: list[int]  # of each step
    workers: int
    work: int


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@cache
def openmp_functions() -> list[int] | None:
    """Those of the runtime that torch has loaded. We never load one: it would be a second pool."""
    for name in _OPENMP_LIBRARIES:
        try:
            library = ctypes.CDLL(name, mode=os.RTLD_NOLOAD if name else ctypes.DEFAULT_MODE)
            functions = [_address(library, function) for function in _OPENMP_FUNCTIONS]
        except (OSError, AttributeError):
            continue
        # After a fork, GNU's runtime would wait for threads that the child does not have.
        if hasattr(library, "omp_pause_resource_all"):
            os.register_at_fork(before=lambda: library.omp_pause_resource_all(_SOFT_PAUSE))  # noqa: B023
        return functions
    return None


def _words(numbers: Sequence[int]) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * len(numbers))(*numbers)


def _fault_error(code: int, kernel: Kernel) -> Exception:
    lines = ", ".join(dict.fromkeys(origin.line for origin in kernel.origins if origin.line))
    where = f" (in the kernel for {lines})" if lines else ""
    ops = dict.fromkeys(origin.op.removeprefix("aten.") for origin in kernel.origins)
    where += "".join(f"; {op} needs {NEEDS[op]}" for op in ops if op in NEEDS)
    if code == Fault.INDEX.value:
        return IndexOutOfRange(f"index out of range{where}")
    if code == Fault.PROBABILITY.value:
        return SpotweldError(f"a probability or a binary label is not between 0 and 1{where}")
    return DivisionByZero(f"ZeroDivisionError: integer division by zero{where}")


class Schedule:
    """Step n of every part runs in stage n, so that many small kernels share the threads."""

    def __init__(self, parts: Sequence[Part], threads: int, grain: int) -> None:
        libraries = [load_library(part.binary.result()) for part in parts]
        places, sizes, self.words, workspace = [], list[int](), "", 0
        for part in parts:
            places.append((len(self.words), len(sizes), workspace))
            self.words += dynamic_format(part.kernel)
            sizes += part.sizes
            workspace += part.workspace
        self._kernels: list[Kernel] = []  # of each job
        stages, jobs = list[int](), list[int]()
        for step in range(max(len(part.tasks) for part in parts)):
            first_job, busy, work, shared = len(self._kernels), 0, 0, False
            for part, library, place in zip(parts, libraries, places, strict=True):
                if tasks := part.tasks[step] if step < len(part.tasks) else 0:
                    workers = min(part.workers, tasks)
                    jobs += [_address(library, f"step{step}"), *place, tasks, workers, busy]
                    self._kernels.append(part.kernel)
                    busy, work, shared = busy + workers, work + part.work, shared or workers > 1
            # Always the whole team: GNU's runtime ends the threads that a smaller one leaves out.
            in_team = shared or (busy > 1 and work >= 2 * grain)
            stages += [first_job, len(self._kernels), threads if in_team else 1]
        self._arrays = [_words(stages), _words(jobs), _words(sizes)]
        head = [*(openmp_functions() or [0, 0, 0]), *map(ctypes.addressof, self._arrays)]
        self.record = struct.pack("8Q", *head, len(stages) // 3, workspace)

    def error(self, status: int) -> Exception:
        if status < 0:
            return MemoryError("no memory for the workspace of a CPU kernel")
        return _fault_error(status & 3, self._kernels[status >> 2])

    def runner(self, launcher: Build) -> Callable[..., None]:
        """A function of the kernels' pointers and arguments."""
        launch = _address(load_library(launcher.result()), "launch")
        return engine().cpu_kernel(self.words, launch, self.record, self.error)
