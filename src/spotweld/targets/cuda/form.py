"""The records that pass between the schedulers, the emitters and the launcher."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from spotweld.ir.index import ONE, Expr
from spotweld.options import NumericsOptions
from spotweld.targets.cuda.lanes import LaneFacts
from spotweld.targets.printer import Recipe


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    is_later: bool = False  # than `arch`, so the driver translates our PTX for it
    allows_clusters: bool = True  # a context with few multiprocessors may not

    @property
    def max_cluster(self) -> int:
        return 8 if self.arch >= 90 and self.allows_clusters else 1

    @property
    def has_warpgroups(self) -> bool:
        return self.arch == 90 and not self.is_later


class Method(Enum):
    TILE = "tile"
    TRANSPOSE = "transpose"
    REGISTERS = "registers"  # rows, held there between passes
    SHARED = "shared"  # rows, held in shared memory
    STREAMED = "streamed"  # rows, read again in each pass
    COLUMN = "column"
    TENSOR = "tensor"  # matrix products, on tensor cores


ROW_METHODS = (Method.REGISTERS, Method.SHARED, Method.STREAMED)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warpgroups: bool

    def warps(self, count: int) -> tuple[int, int, int]:
        """How a block's warps share its rows, its columns and its depth."""
        if self.warpgroups:
            return count, 1, 1
        # A warp with less than 32 by 32 sums would mostly wait for shared memory.
        deep = min(max(count * 1024 // (self.rows * self.columns), 1), self.depth // 16, count)
        down = across = 1
        while down * across * deep < count:
            if self.rows // down > self.columns // across:
                down *= 2
            else:
                across *= 2
        return down, across, deep


@dataclass(frozen=True)
class Schedule:
    """A scheduler's choices for one kernel at one size."""

    method: Method
    vector: int  # neighbouring columns that a thread takes
    unroll: int  # vectors that a thread has in flight
    threads_x: int  # along the columns
    threads_y: int = 1  # along the rows
    column_parts: int = 1  # blocks that share a row: a cluster or, if streamed, any number
    row_parts: int = 1  # blocks that share a column reduction
    peel: bool = False  # start each row's vectors at an aligned address
    abreast: bool = False  # rows lie side by side in memory, so neighbouring threads take one each
    prefetch: bool = False  # ask early: for the next row or, in a product, for every operand
    max_registers: int = 0  # for each thread; with zero, the compiler chooses
    matrix_rows: int = 1  # of a product: the rows of its matrix that a team takes at once
    vector_rows: int = 1  # and the vectors that it multiplies each with
    # On tensor cores, a block's part of the result and of the sum. `unroll` counts its stages.
    tile_rows: int = 0
    tile_columns: int = 0
    tile_depth: int = 0
    warpgroups: bool = False  # four warps multiply as one, straight from shared memory

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile_rows, self.tile_columns, self.tile_depth, self.warpgroups)


@dataclass(frozen=True)
class Form:
    """All that the generated text depends on. Sizes that share a form share a binary."""

    method: Method
    unroll: int
    lanes: LaneFacts
    crosswise: LaneFacts | None  # for a transpose, the same along the other axis of its tiles
    wide: bool  # 64-bit positions
    within_warp: bool  # a row has at most 32 threads
    whole_sites: int  # how many of a thread's first sites are sure to lie inside the row
    clustered: bool
    split: bool  # blocks meet through global memory, between launches
    abreast: bool
    prefetch: bool
    max_threads: int
    max_registers: int
    numerics: NumericsOptions
    # Constants if the kernel's sizes are, else symbols.
    threads_x: Expr
    threads_y: Expr
    column_parts: Expr
    row_parts: Expr
    tiling: Tiling | None = None
    factor_lanes: tuple[LaneFacts, ...] = ()

    @property
    def cluster(self) -> Expr:
        return self.column_parts if self.clustered else ONE


@dataclass(frozen=True)
class Pass:
    """A device function, and how to launch it."""

    body: str
    recipe: Recipe
    blocks: Expr
    threads: Expr
    shared_bytes: Expr
    max_threads: int
    max_registers: int = 0
    cluster: Expr = ONE


@dataclass(frozen=True)
class Emitted:
    passes: tuple[Pass, ...]  # run one after the other
    workspace_bytes: Expr
