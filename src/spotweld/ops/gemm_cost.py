"""How long a large GEMM takes on a Hopper GPU, in our kernel and in the library's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from spotweld.ir.ops import PRIMITIVES

TILE_ROWS, STAGE_BYTES = 128, 128  # the latter of k
# The share of the tensor cores' speed that tiles of each width reach.
_EFFICIENCY = {256: 1.0, 192: 0.995, 128: 0.94, 64: 0.6}
_COLUMN_SECONDS = 2.65e-9  # for a stage, at full speed
_TILE_SECONDS, _LIBRARY_TILE_SECONDS = 0.8e-6, 0.6e-6  # between two tiles
_INSTRUCTION_SECONDS = {3: 2.4e-9, 7: 1.4e-9}  # of an epilogue with so many warps, for a column
_MOST_INSTRUCTIONS = 9  # of one primitive, in its form for results in 16 bits
_SHIFTING_INSTRUCTIONS, _STORE_SECONDS = 8, 15e-9  # the latter for a column of halves
_ENDS_SECONDS = 4e-6  # to fill the pipeline, and to drain it
_PARTIAL_STAGES = 3  # take as long as writing or reading one part's sums
_SENDING_SECONDS = 1.5e-6  # until another block sees them
_SPLITTING_SECONDS, _SPLITTING_SHARE = 3e-6, 0.02  # the latter of a kernel, for its workspace
_MOST_PARTS, _MOST_ENDS = 8, 3  # the latter for one helper
GELU_SECONDS = 0.35e-12  # for each element, in the library's epilogue
BANDWIDTH, LAUNCH_SECONDS = 3.3e12, 2e-6
_targeted: ContextVar[int | None] = ContextVar("hopper_multiprocessors", default=None)


def instructions_of(primitives: Iterable[str]) -> int:
    return sum(min(PRIMITIVES[op].cost, _MOST_INSTRUCTIONS) for op in primitives)


def joined_bytes(each: Iterable[int]) -> int:
    """Of several GEMMs' k in one accumulator, where each starts a stage."""
    first, *others = each
    return first + sum(-(-x // STAGE_BYTES) * STAGE_BYTES for x in others)


def _stage_seconds(columns: int) -> float:
    return columns * _COLUMN_SECONDS / _EFFICIENCY[columns]


@dataclass(frozen=True)
class StreamK:
    """Splits the tiles of a last wave along k, so that no cluster idles.

    Each tile has `parts` clusters. Any others are helpers, which sum the ends of several tiles.
    So all read from a few places along k, and L2 holds what they share.
    """

    tiles: int
    parts: int
    helpers: int
    first: int  # stages of the owner, which adds the other parts and runs the epilogue
    each: int  # stages of the other `parts`

    @staticmethod
    def choices(tiles: int, clusters: int, stages: int, sending: int) -> Iterator[StreamK]:
        """The other parts end `sending` stages before the owner's, so that it need not wait."""
        for parts in range(1, min(clusters // tiles, _MOST_PARTS) + 1):
            spare = clusters - parts * tiles
            for helpers in [0, *[spare] * (spare < tiles <= _MOST_ENDS * spare)]:
                others, share = parts - 1 + bool(helpers), helpers and 1 / -(-tiles // helpers)
                first = math.ceil((stages + others * sending) / (parts + share))
                each = first - sending
                if others and min(each, stages - first - (others - 1) * each) > 0:
                    yield StreamK(tiles, parts, helpers, first, each)

    @property
    def others(self) -> int:
        return self.parts - 1 + bool(self.helpers)

    @property
    def duration(self) -> int:
        """In stages."""
        return self.first + self.others * _PARTIAL_STAGES


@dataclass(frozen=True)
class GemmSize:
    batches: int
    m: int
    n: int
    k_bytes: int
    sums: int  # for each element
    multiprocessors: int
    instructions: int  # of the epilogue, for each element
    is_promoted: bool  # so that it needs a second set of accumulators
    may_split: bool  # along k

    def tiles(self, columns: int, cluster: int = 1) -> int:
        """`columns` are those of all sums together. A cluster's tiles count as one."""
        return (
            self.batches * -(-self.m // (TILE_ROWS * cluster)) * -(-self.n * self.sums // columns)
        )

    @property
    def fewest_rows(self) -> int:
        """Those that give most multiprocessors a square tile."""
        across = self.batches * -(-self.n * self.sums // TILE_ROWS)
        return max(self.multiprocessors // across, 1) * TILE_ROWS

    def waves(self, columns: int, cluster: int = 1) -> int:
        return -(-self.tiles(columns, cluster) // (self.multiprocessors // cluster))

    def epilogue_warps(self, columns: int) -> int:
        """A fourth warpgroup leaves each thread 128 registers."""
        return 7 if columns <= (64 if self.is_promoted else 192) else 3

    @property
    def stages(self) -> int:
        return -(-self.k_bytes // STAGE_BYTES)

    def stream_k(self, columns: int, cluster: int = 1) -> StreamK | None:
        clusters = self.multiprocessors // cluster
        if not self.may_split or not (left := self.tiles(columns, cluster) % clusters):
            return None
        sending = _PARTIAL_STAGES + round(_SENDING_SECONDS / _stage_seconds(columns))
        choices = [None, *StreamK.choices(left, clusters, self.stages, sending)]
        return min(choices, key=lambda split: self._seconds(columns, cluster, split))

    def seconds(self, columns: int, cluster: int = 1) -> float:
        return self._seconds(columns, cluster, self.stream_k(columns, cluster))

    def _seconds(self, columns: int, cluster: int, split: StreamK | None) -> float:
        """Each epilogue but the last runs under the next tile's sums."""
        stage = _stage_seconds(columns)
        sums = self.stages * stage + _TILE_SECONDS
        last = split.duration * stage + _SPLITTING_SECONDS if split else sums
        rate = _INSTRUCTION_SECONDS[self.epilogue_warps(columns)]
        width, is_shifted = columns // self.sums, self.n % 8 != 0
        epilogue = width * (self.instructions + 1 + _SHIFTING_INSTRUCTIONS * is_shifted) * rate
        if is_shifted:  # the ends of each run of a row take stores of their own
            epilogue = max(epilogue, width * _STORE_SECONDS * (1 + 88 / math.gcd(width, 256)))
        if (waves := self.waves(columns, cluster)) > 1:
            last = sums + (waves - 2) * max(sums, epilogue) + max(last, epilogue)
        return (last + epilogue) * (1 + _SPLITTING_SHARE * bool(split))

    def best_columns(self, most: int = 256) -> int:
        fitting = (x for x in _EFFICIENCY if x <= most and x % (64 * self.sums) == 0)
        return min(fitting, key=self.seconds)

    def our_seconds(self, moved_bytes: int) -> float:
        return max(self.seconds(self.best_columns()), moved_bytes / BANDWIDTH) + _ENDS_SECONDS

    def library_seconds(self, moved_bytes: int, is_int8: bool) -> float:
        """It has enough shapes of tiles, and split-K, to lose little to the last wave."""
        columns = self.batches * self.m / TILE_ROWS * self.n * self.sums / self.multiprocessors
        busy = 1.02 * columns * self.k_bytes / STAGE_BYTES * _COLUMN_SECONDS
        busy += columns / 256 * _LIBRARY_TILE_SECONDS
        busy *= 2 if is_int8 else 1  # torch runs a kernel for sm_80
        return max(busy, moved_bytes / BANDWIDTH) + self.sums * _ENDS_SECONDS


@contextmanager
def targeting(multiprocessors: int) -> Iterator[None]:
    """Sets `hopper_multiprocessors` of a GPU, for code that will run on another than this one."""
    before = _targeted.set(multiprocessors)
    try:
        yield
    finally:
        _targeted.reset(before)


def hopper_multiprocessors(device: str) -> int:
    """Zero for any other device."""
    if device != "cpu" and (targeted := _targeted.get()) is not None:
        return targeted
    if device == "cpu" or not torch.cuda.is_available():
        return 0
    gpu = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count if (gpu.major, gpu.minor) == (9, 0) else 0
