"""Loads and launches kernels on a real GPU, through the CUDA driver."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from spotweld.errors import BuildError, SpotweldError
from spotweld.native import Memory
from spotweld.native.loading import engine
from spotweld.options import Options
from spotweld.platforms import check_gpu
from spotweld.targets.cuda import stream_counters
from spotweld.targets.cuda.arch import OLDEST_ARCH, Gpu
from spotweld.targets.cuda.compiler import Compiler, entry_name
from spotweld.targets.cuda.horizontal_fusion import Grid
from spotweld.targets.cuda.target import Launches

check_gpu()

from cuda.bindings import driver as cu  # noqa: E402

_LEAST_CARVEOUT = 25  # percent
_RESERVED_SHARED = 1 << 10  # bytes of each block
_NEEDS_MORE: set[int] = set()  # functions whose carveout the driver chooses, for some launch's sake
_SHARED_WITHOUT_ASKING = 48 << 10


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise SpotweldError(
            f"CUDA error {result[0].name}: {cu.cuGetErrorString(result[0])[1].decode()}"
        )
    return result[1] if len(result) == 2 else result[1:]


def _device(index: int) -> Any:
    _checked(cu.cuInit(0))
    return _checked(cu.cuDeviceGet(index))


@cache
def gpu_at(index: int) -> Gpu:
    """It makes no context, which would take memory on a GPU that may only be asked about."""
    device = _device(index)

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(cu.cuDeviceGetAttribute(key, device))

    return Gpu(
        name=_checked(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        registers=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        resident_threads=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
    )


@cache
def _context(index: int) -> Any:
    return _checked(cu.cuDevicePrimaryCtxRetain(_device(index)))


@contextmanager
def _current(context: Any) -> Iterator[None]:
    _checked(cu.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@cache
def _module(index: int, binary: bytes) -> Any:
    with _current(_context(index)):
        return _checked(cu.cuModuleLoadData(binary))


@cache
def _function(index: int, binary: bytes) -> Any:
    with _current(_context(index)):
        return _checked(cu.cuModuleGetFunction(_module(index, binary), entry_name(binary)))


def _stream_counters(index: int, variant: Launches) -> tuple[int, int, int]:
    """The address of those that streams keep, the number of streams, and the bytes of each."""
    first = variant.binaries[0].result() if variant.binaries else b""
    if (name := stream_counters.NAME.encode()) not in first:
        return 0, 0, 0
    with _current(_context(index)):
        address, size = _checked(cu.cuModuleGetGlobal(_module(index, first), name))
    return int(address), stream_counters.STREAMS, size // stream_counters.STREAMS


def new_stream(index: int) -> int:
    """One that nobody else has, unlike those that torch hands out in turn."""
    with _current(_context(index)):
        return int(_checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


class Driver:
    def __init__(self, index: int, memory: Memory, options: Options | None = None) -> None:
        self.index, self.memory = index, memory
        real, self.context = gpu_at(index), _context(index)
        if real.arch < OLDEST_ARCH:
            raise BuildError(
                f"{real.name} is sm_{real.arch}; spotweld needs sm_{OLDEST_ARCH} or later"
            )
        compiler = Compiler(real.arch, options or Options())
        self.gpu = replace(real, arch=compiler.arch, is_later=compiler.is_virtual)
        self.build_key, self.compile = compiler.build_key, compiler.compile

    def spilled_bytes(self, binary: bytes) -> int:
        local = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        with _current(self.context):
            return _checked(cu.cuFuncGetAttribute(local, _function(self.index, binary)))

    def _set_carveout(self, function: Any, grid: Grid) -> None:
        """A launch that starts early finds only the shared memory that the one before asked for."""
        gpu, attribute = self.gpu, cu.CUfunction_attribute
        with _current(self.context):
            registers = cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
            blocks = gpu.occupancy(_checked(registers)) // grid.threads
            blocks = min(blocks, -(-grid.blocks // gpu.multiprocessors))
            needed = blocks * (grid.shared_bytes + _RESERVED_SHARED)
            if 100 * needed > _LEAST_CARVEOUT * gpu.shared_bytes:
                _NEEDS_MORE.add(int(function))
            percent = -1 if int(function) in _NEEDS_MORE else _LEAST_CARVEOUT
            carveout = attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            _checked(cu.cuFuncSetAttribute(function, carveout, percent))

    def load(self, variant: Launches) -> Callable[..., None]:
        grids = []
        for binary, grid in zip(variant.binaries, variant.grids, strict=True):
            function = _function(self.index, binary.result())
            if grid.shared_bytes > _SHARED_WITHOUT_ASKING:
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                with _current(self.context):
                    _checked(cu.cuFuncSetAttribute(function, limit, self.gpu.shared_bytes))
            if self.gpu.has_dependent_launch:
                self._set_carveout(function, grid)
            shape = grid.blocks, grid.threads, grid.shared_bytes, grid.cluster
            grids.append((int(function), *shape, grid.constants, grid.tensor_maps))
        place = int(self.context), self.gpu.has_dependent_launch, self.memory
        fallback = cache(lambda: self.load(variant.without_clusters()))
        counters = _stream_counters(self.index, variant)
        return engine().cuda_kernel(
            variant.words, grids, variant.workspace_bytes, *place, fallback, counters
        )
