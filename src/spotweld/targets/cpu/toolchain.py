"""Compiles C++ to a shared library, and loads one."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from spotweld.errors import BuildError
from spotweld.targets.printer import read_header

_FLAGS = (
    "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fwrapv", "-ffp-contract=off",
    "-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fno-strict-aliasing", "-w",
    "-Wno-psabi", "-pipe",
)  # fmt: skip
_HEADERS = (
    ("cpu", "platform.h"), ("", "types.h"), ("cpu", "halves.h"), ("", "scalar.h"),
    ("cpu", "vector.h"), ("", "reducers.h"), ("cpu", "loops.h"),
)  # fmt: skip


@dataclass(frozen=True)
class InstructionSet:
    vector_bytes: int
    flags: tuple[str, ...]


# By torch's name for what the processor can do. The flags are part of the cache key.
_INSTRUCTION_SETS = {
    "AVX512": InstructionSet(64, ("-march=x86-64-v4", "-mprefer-vector-width=512")),
    "AVX2": InstructionSet(32, ("-march=x86-64-v3",)),
}


def instruction_set(capability: str) -> InstructionSet:
    return _INSTRUCTION_SETS.get(capability, InstructionSet(16, ()))


def prelude() -> str:
    return "".join(read_header(f"spotweld.targets.{p}".rstrip("."), name) for p, name in _HEADERS)


def flags_for(isa: InstructionSet) -> list[str]:
    return [*_FLAGS, *isa.flags]


def _find_compiler(chosen: str | None) -> str:
    chosen = chosen or os.environ.get("CXX")
    for name in [chosen] if chosen else ["g++", "clang++", "c++"]:
        if path := shutil.which(name):
            return path
    if chosen:
        raise BuildError(f"the C++ compiler {chosen!r}, named by build.cxx or CXX, was not found")
    raise BuildError("spotweld needs a C++ compiler for CPU kernels: install g++ or clang")


def compile_library(source: str, flags: list[str], compiler: str | None) -> bytes:
    with tempfile.TemporaryDirectory(prefix="spotweld-") as folder:
        library = Path(folder, "kernel.so")
        command = [_find_compiler(compiler), *flags, "-x", "c++", "-", "-o", str(library)]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode or not library.exists():
            raise BuildError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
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
