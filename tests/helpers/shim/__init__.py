"""Runs the emitted CUDA text on CPU tensors, so that the CUDA target is tested without a GPU."""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from spotweld.cache.building import CachingBuilder
from spotweld.driver.backend import Backend
from spotweld.native.toolchain import compile_library, find_compiler, load_library
from spotweld.targets.cuda import nvrtc
from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.cuda.target import CudaTarget

HERE = Path(__file__).parent
# Few multiprocessors, so that small tensors reach the schedules that large ones get on hardware.
HOPPER = Gpu("shim", arch=90, multiprocessors=4, shared_bytes=227 << 10)
AMPERE = Gpu("shim", arch=80, multiprocessors=4, shared_bytes=99 << 10)
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off"]
QUICK = [*FLAGS, "-O0", "-nostdlib", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
PROBLEMS = [
    None, "index out of bounds", "misaligned", "foreign memory", "deadlock", "early write",
    "a probability is not between 0 and 1",
]  # fmt: skip
TWINS = "intrinsics.h", "tile_intrinsics.h"
ENTRY = """
extern "C" void enter(const void* parameters) { spotweld_kernel(*(const Parameters*)parameters); }
extern "C" int parameter_bytes() { return sizeof(Parameters); }
"""
_header_lock = threading.Lock()


class DeviceFault(RuntimeError):
    pass


@functools.cache
def machine(build):
    source = (HERE / "machine.cpp").read_text()
    binary = build([source], lambda: compile_library(source, [*FLAGS, "-O2"], None)).result()
    library = load_library(binary)
    ctypes.CDLL(library._name, mode=ctypes.RTLD_GLOBAL)
    return library


@functools.cache
def precompiled(prelude):
    """A folder with the prelude, parsed once: that is half of a small kernel's build."""
    folder = tempfile.TemporaryDirectory(prefix="shim-")
    header = Path(folder.name, "prelude.h")
    header.write_text(prelude)
    command = [*find_compiler(None), *QUICK, "-c", "-x", "c++-header", header]
    subprocess.run([*command, "-o", f"{header}.gch"], check=True)
    return folder


def extents(variant, words):
    """The first byte, and the one past the last, of each buffer that the kernels were given."""
    for piece, kernel in zip(variant.pieces, variant.kernels, strict=True):
        for at, slot in enumerate(kernel.buffers, piece.first_word):
            yield words[at]
            yield words[at] + max(slot.span.evaluate(piece.values), 0) * slot.dtype.size


class Shim:
    """A Device for CudaTarget. `counts` has the bytes accessed and the sectors touched."""

    def __init__(self, gpu=HOPPER, count_sectors=False, target=CudaTarget):
        self.gpu, self.target = gpu, target
        self.counts = (ctypes.c_long * 3)(0, 0, count_sectors)
        self.launched = []
        self.prelude = nvrtc.prelude("".join((HERE / name).read_text() for name in TWINS))
        self.backend = Backend(self.choose_target)

    def choose_target(self, device, options):
        self.machine = machine(default_builder())
        return self.target(self, CachingBuilder(options), options)

    def build_key(self, source):
        return [self.prelude, source]

    def compile(self, source):
        with _header_lock:
            header = Path(precompiled(self.prelude).name, "prelude.h")
        return compile_library(source + ENTRY, [*QUICK, "-include", str(header)], None)

    def spilled_bytes(self, binary):
        return 0

    def load(self, variant):
        pairs = zip(variant.binaries, variant.grids, strict=True)
        launches = [(self.load_grid(b.result(), grid), grid.constants) for b, grid in pairs]

        def run(*words):
            workspace = torch.full((variant.workspace_bytes,), 255, dtype=torch.uint8)
            start = workspace.data_ptr()
            ends = [*extents(variant, words), start, start + workspace.nbytes]
            for launch, constants in launches:
                launch(struct.pack(f"{variant.words}Q", *words, start) + constants, ends)

        return run

    def load_grid(self, binary, grid):
        library = load_library(binary)
        limits = dict(re.findall(r"SW_(MAX_THREADS|MAX_REGISTERS)\((\d+)\)", grid.source))
        cluster = grid.cluster
        assert grid.threads % 32 == 0 and grid.threads <= int(limits.get("MAX_THREADS", 1024))
        assert -(-grid.threads // 128) * 32 * int(limits.get("MAX_REGISTERS", 0)) <= 16384
        assert grid.shared_bytes <= self.gpu.shared_bytes and cluster <= self.gpu.max_cluster

        def launch(parameters, ends):
            assert len(parameters) == library.parameter_bytes() <= 32764
            self.launched.append(grid)
            status = self.machine.launch(
                library.enter, parameters, grid.blocks, grid.threads, cluster, grid.shared_bytes,
                (ctypes.c_size_t * len(ends))(*ends), len(ends) // 2, self.counts,
                hasattr(library, "await_count"),
            )  # fmt: skip
            if status:
                raise DeviceFault(PROBLEMS[status])

        return launch


@functools.cache
def default_builder():
    from spotweld import Options

    return CachingBuilder(Options())
