"""Compiles C++ to a shared library, and loads one."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from spotweld.errors import BuildError

_FLAGS = (
    "-std=c++17", "-O2", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-math-errno",
    "-fno-trapping-math", "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti",
    "-fno-asynchronous-unwind-tables", "-fno-stack-protector", "-fno-tree-vectorize", "-g0", "-w",
    "-Wno-psabi", "-pipe",
    # Linking takes a fraction of the time, and the process already has libc and libm.
    *(("-nostdlib",) if sys.platform == "linux" else ()),
)  # fmt: skip
_NO_COMPILER = (
    "spotweld needs a C++ compiler for CPU kernels: install g++ or clang, or run"
    " `pip install 'spotweld[toolchain]'`"
)


@dataclass(frozen=True)
class InstructionSet:
    vector_bytes: int
    flags: tuple[str, ...]  # these are part of the cache key


PLAIN = InstructionSet(16, ())
_AVX2 = InstructionSet(32, ("-mavx2", "-mfma", "-mf16c"))
_AVX512 = InstructionSet(64, (*_AVX2.flags, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"))


def instruction_set(capability: str, most_bits: int) -> InstructionSet:
    """`capability` is torch's name for what the processor can do."""
    usable = {"AVX512": [_AVX512, _AVX2], "AVX2": [_AVX2]}.get(capability, [])
    return next((isa for isa in usable if 8 * isa.vector_bytes <= most_bits), PLAIN)


def flags_for(isa: InstructionSet) -> list[str]:
    return [*_FLAGS, *isa.flags]


def _zig() -> list[str] | None:
    """The clang in the ziglang wheel. Unless told otherwise it builds for this very processor."""
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    return [program, "cc", "-mcpu=baseline"] if program else None


def find_compiler(chosen: str | None) -> list[str]:
    if chosen := chosen or os.environ.get("CXX"):
        program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen) or [chosen]
        if path := shutil.which(program):
            return [path, *arguments]
        raise BuildError(f"the C++ compiler {chosen!r}, named by build.cxx or CXX, was not found")
    for name in ("g++", "clang++", "c++"):
        if path := shutil.which(name):
            return [path]
    if command := _zig():
        return command
    raise BuildError(_NO_COMPILER)


def compile_library(source: str, flags: list[str], compiler: str | None) -> bytes:
    with tempfile.TemporaryDirectory(prefix="spotweld-") as folder:
        text, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        # g++ copies the file's path into its assembly, where a quote in it would be syntax.
        text.write_text(f'#line 1 "kernel.cpp"\n{source}', encoding="utf-8")
        command = [*find_compiler(compiler), *flags, str(text), "-o", str(library)]
        # zig would otherwise keep every object in a cache of its own.
        environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": folder, "ZIG_GLOBAL_CACHE_DIR": folder}
        try:
            done = subprocess.run(command, capture_output=True, env=environment, check=False)
        except OSError as error:
            raise BuildError(f"the C++ compiler {command[0]} could not start: {error}") from error
        if done.returncode or not library.exists():
            output = done.stderr.decode(errors="replace")
            end = f"ended with status {done.returncode}"
            if done.returncode < 0:
                end = f"was stopped by a signal ({signal.strsignal(-done.returncode)})"
            raise BuildError(f"{command[0]} {end}:\n{output}")
        return library.read_bytes()


_libraries: dict[bytes, ctypes.CDLL] = {}


def load_library(binary: bytes) -> ctypes.CDLL:
    digest = hashlib.sha256(binary).digest()
    if digest not in _libraries:
        # The loader tells libraries apart by path, so each gets a name of its own.
        with tempfile.NamedTemporaryFile(prefix=f"spotweld-{digest.hex()[:16]}-") as file:
            file.write(binary)
            file.flush()
            _libraries[digest] = ctypes.CDLL(file.name)
    return _libraries[digest]
