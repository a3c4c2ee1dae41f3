"""How long a large GEMM takes on a Hopper GPU, in our kernel and in the library's."""

from __future__ import annotations

from dataclasses import dataclass

import torch

TILE_ROWS, STAGE_BYTES = 128, 128  # the latter of k
# The share of the tensor cores' speed that tiles of each width reach.
EFFICIENCY = {256: 1.0, 192: 0.97, 128: 0.88, 64: 0.55}
_COLUMN_SECONDS = 2.8e-9  # for a stage, at full speed
_INSTRUCTION_SECONDS = 1.0e-9  # of an epilogue, for one column of a tile
_TILE_SECONDS = 0.2e-6  # between two tiles
_ENDS_SECONDS, _LIBRARY_ENDS_SECONDS = 5e-6, 3.5e-6  # to fill the pipeline, and to drain it
BANDWIDTH, LAUNCH_SECONDS = 3.3e12, 2e-6


@dataclass(frozen=True)
class GemmSize:
    batches: int
    m: int
    n: int
    k_bytes: int
    sums: int  # for each element
    multiprocessors: int

    def seconds(self, columns: int) -> float:
        """With tiles of so many columns, those of all sums together."""
        tiles = self.batches * -(-self.m // TILE_ROWS) * -(-self.n * self.sums // columns)
        stage = columns * _COLUMN_SECONDS / EFFICIENCY[columns]
        tile = -(-self.k_bytes // STAGE_BYTES) * stage + _TILE_SECONDS
        return -(-tiles // self.multiprocessors) * tile + _ENDS_SECONDS

    def best_columns(self, most: int = 256) -> int:
        fitting = (x for x in EFFICIENCY if x <= most and x % (64 * self.sums) == 0)
        return min(fitting, key=self.seconds)

    def our_seconds(self, moved_bytes: int, instructions: int) -> float:
        """`instructions` are the epilogue's, for each element."""
        lines = self.batches * -(-self.m // TILE_ROWS) * self.n / self.multiprocessors
        epilogue = lines * (instructions + 4) * _INSTRUCTION_SECONDS
        bound = max(epilogue, moved_bytes / BANDWIDTH) + _ENDS_SECONDS
        return max(self.seconds(self.best_columns()), bound)

    def library_seconds(self, moved_bytes: int, is_int8: bool) -> float:
        """It has enough shapes of tiles, and split-K, to lose little to the last wave."""
        columns = self.batches * self.m / TILE_ROWS * self.n * self.sums / self.multiprocessors
        busy = columns * self.k_bytes / STAGE_BYTES * _COLUMN_SECONDS
        busy *= 1.6 if is_int8 else 1.0  # torch runs a kernel for sm_80
        return max(busy, moved_bytes / BANDWIDTH) + self.sums * _LIBRARY_ENDS_SECONDS


def hopper_multiprocessors(device: str) -> int:
    """Zero for any other device."""
    if device == "cpu" or not torch.cuda.is_available():
        return 0
    gpu = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count if (gpu.major, gpu.minor) == (9, 0) else 0
