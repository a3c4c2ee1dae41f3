"""What each GPU architecture can do. The driver reads a present GPU's numbers from the device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

OLDEST_ARCH = 80
WGMMA_ARCH = 90  # no later generation has wgmma, so kernels that use it are built for sm_90a
_TEGRA = frozenset({87, 88, 101, 110})  # they share no machine code with other GPUs
MAX_BLOCK_THREADS = 1024
_WARP_SCHEDULERS = 4  # of a multiprocessor, each with its share of the registers


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    registers: int = 65536  # of a multiprocessor
    resident_threads: int = 2048  # the most on a multiprocessor
    is_later: bool = False  # than `arch`, so the driver translates our PTX for it
    allows_clusters: bool = True  # a context with few multiprocessors may not

    @property
    def max_cluster(self) -> int:
        return 8 if self.arch >= 90 and self.allows_clusters else 1

    @property
    def has_wgmma(self) -> bool:
        return self.arch == WGMMA_ARCH and not self.is_later

    @property
    def has_fp8(self) -> bool:
        return self.arch >= 89

    @property
    def has_vector_atomics(self) -> bool:
        return self.arch >= 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90

    def occupancy(self, registers: int) -> int:
        """How many threads fit on a multiprocessor, if each has this many registers."""
        warps = self.registers // _WARP_SCHEDULERS // (32 * max(registers, 1))
        return min(_WARP_SCHEDULERS * warps * 32, self.resident_threads)

    @property
    def wave(self) -> int:
        """The threads that fill the GPU, at the 64 registers of a usual kernel."""
        return self.multiprocessors * self.occupancy(64)


# For code that is made without its GPU: a typical one's multiprocessors, and a block's KiB.
TYPICAL_GPUS = {
    f"sm_{arch}": Gpu(f"sm_{arch}", arch, multiprocessors, kib << 10)
    for arch, (multiprocessors, kib) in {
        80: (108, 163), 86: (84, 99), 87: (16, 163), 89: (128, 99), 90: (132, 227),
        100: (148, 227), 103: (148, 227), 110: (20, 227), 120: (170, 99), 121: (48, 99),
    }.items()
}  # fmt: skip


def needs_ptx(built_for: int, runs_on: int) -> bool:
    """Machine code runs on its own generation only. The driver translates PTX for later ones."""
    is_tegra = built_for in _TEGRA or runs_on in _TEGRA
    return built_for != runs_on if is_tegra else built_for // 10 != runs_on // 10


def nearest_arch(runs_on: int, known: Iterable[int]) -> int:
    """The latest of those that a compiler knows whose code this GPU runs."""
    return max(arch for arch in known if arch == runs_on or (arch < runs_on and arch not in _TEGRA))
