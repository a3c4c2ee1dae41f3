"""What the three row schedulers share. They differ in where a row waits between passes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TypeVar

from spotweld.ir.kernel import Level, Load
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.row import RowLayout, emit_row, is_bulk, reread_loads
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import base
from spotweld.targets.cuda.schedulers.base import (
    THREADS,
    BaseConfig,
    Moves,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)

_LADDERS = {**base.LADDERS, "prefetch": (False, True), "matrix_rows": (1, 2, 4, 8)}


@dataclass(frozen=True, kw_only=True)
class RowConfig(BaseConfig):
    unroll: int = 1  # vectors that a thread has in flight
    threads_y: int = 1  # teams in a block, each of `threads_x` threads
    column_parts: int = 1  # blocks that share a row
    peel: bool = False  # start each row's vectors at an aligned address
    abreast: bool = False  # rows lie side by side in memory, so neighbouring threads take one each
    paired: bool = False  # or two each
    matrix_rows: int = 1  # of a GEMV: the rows of its matrix that a team takes at once
    vector_rows: int = 1  # and the vectors that it multiplies each with


@dataclass(frozen=True, kw_only=True)
class RegistersConfig(RowConfig):
    row_parts: int = 1  # blocks that share a column sum
    prefetch: bool = False  # ask early: for the next row or, in a GEMV, for every operand


C = TypeVar("C", bound=RowConfig)


def neighbours(config: RowConfig, radius: int) -> Moves:
    return base.moves(config, radius, _LADDERS)


def has_column_sums(problem: Problem) -> bool:
    return bool(problem.kernel.reductions(Level.COLUMN))


def is_separable(problem: Problem) -> bool:
    """Whether the column sums need no row's result, and so could be a kernel of their own."""
    return not any(problem.kernel.phases[v] for v in problem.kernel.reductions(Level.COLUMN))


def plain_start(problem: Problem, usual: BaseConfig, kind: type[C]) -> C | None:
    """What the tuner's starting points build on. Only a plain row kernel has any."""
    if not isinstance(usual, RowConfig) or problem.kernel.schedule != "row":
        return None
    return None if has_column_sums(problem) else kind(vector=usual.vector, peel=usual.peel)


def team_size(threads: int) -> int:
    """The smallest team of at least this many threads: a power of two, or whole warps."""
    return power_of_two_above(threads) if threads <= 32 else ceil_div(threads, 32) * 32


def widest_team(problem: Problem) -> int:
    return THREADS if problem.shares_launch else 2 * THREADS


def vectorized(problem: Problem) -> tuple[int, bool, int]:
    """The vector, whether to peel, and how many vectors a thread holds: about 64 bytes."""
    kernel = problem.kernel
    # Peeling aligns each row's own operands, and thereby misaligns those that all rows share.
    shared = sum(isinstance(x, Load) and not is_bulk(kernel, x) for x in problem.traffic)
    vector, peel = problem.best_vector(may_peel=not kernel.segment)
    if peel and problem.only_sums_rows and 2 * shared > len(problem.traffic):
        unpeeled, _ = problem.best_vector(may_peel=False)
        vector, peel = (unpeeled, False) if unpeeled >= 4 else (vector, peel)
    most = min(64 // (vector * problem.bytes_per_column), 32 // vector, most_held(problem, vector))
    return vector, peel, max(most, 1)


def most_held(problem: Problem, vector: int) -> int:
    """The vectors whose loads fit a thread's registers. A stencil loads one tensor many times."""
    loaded = problem.loaded_words(vector).items()
    return 80 // max(sum(words for x, words in loaded if is_bulk(problem.kernel, x)), 1)


def in_whole_warps(problem: Problem, config: C) -> C:
    if config.abreast:
        return config
    is_shared = config.column_parts > 1
    width = max(config.threads_x, problem.kernel.segment // config.vector, 32 * is_shared)
    width = team_size(width)
    height = 1 if is_shared else max(config.threads_y, 32 // width)
    return replace(config, threads_x=width, threads_y=height)


def gemv_divisors(problem: Problem) -> list[int]:
    """Stand-ins for the rows of a GEMV's matrix and its vectors. Other kernels have one of each."""
    axes = problem.template.gemv or (None, None)
    return [problem.known.stand_in(axis.extent) if axis else 1 for axis in axes]


def gemv(problem: Problem) -> tuple[RowConfig, bool] | None:
    """If there are rows enough to fill the GPU: a config, and whether registers hold the row."""
    if not (axes := problem.template.gemv):
        return None
    matrix, count = (axis.extent.evaluate(problem.sizes) if axis else 1 for axis in axes)
    vector, _ = problem.best_vector(may_peel=False)
    vectors = problem.vectors_in_row(vector)
    if vector < 4 or vectors < 32 or problem.rows < 2 * problem.gpu.multiprocessors * count:
        return None
    together = max(n for n in range(1, 9) if count % n == 0)
    # Each team redoes a norm in front, so it then takes more rows, and is done with it sooner.
    has_norm = max(problem.kernel.phases.values()) > 1
    is_wide = vectors <= 2 * THREADS if has_norm else count == 1 and vectors <= THREADS
    is_held = problem.options.persistent and vectors <= (4 if count == 1 else 2) * THREADS
    matrices = max(problem.bytes_per_column * vector // 16, 1)
    most = 4 if is_wide or has_norm or not is_held else min(2 * matrices, 4)
    rows = next(n for n in (4, 2, 1) if n == 1 or (matrix % n == 0 and n * matrices <= most))
    rows = 1 if gemv_divisors(problem)[0] % rows else rows  # at the other sizes of a class
    unroll = 2 if is_wide or not is_held else 4
    width = team_size(ceil_div(vectors, unroll)) if is_held else THREADS // 2
    width = power_of_two_above(width) if problem.shares_launch else width
    height = max((THREADS if problem.shares_launch else THREADS // 2) // width, 1)
    block = RowConfig(vector=vector, unroll=unroll, threads_x=width, threads_y=height)
    return replace(block, matrix_rows=rows, vector_rows=together), is_held


def cluster_for(problem: Problem, vector: int, peel: bool) -> tuple[int, int] | None:
    """The blocks that hold a long row on the chip, and the bytes in each, if that pays."""
    kernel, gpu, rows = problem.kernel, problem.gpu, max(problem.rows, 1)
    if not problem.options.persistent or not (held := reread_loads(kernel)):
        return None
    vectors = problem.vectors_in_row(vector, peel)
    row_bytes = vectors * sum(max(vector * kernel.buffers[v.slot].dtype.size, 4) for v in held)
    to_fill = min(gpu.multiprocessors // rows, vectors // 512)
    # Blocks hide each other's loads and stores: three for both, two if there are only loads.
    stores = any(write.level is Level.ELEMENT for write in kernel.writes)
    blocks = power_of_two_above(ceil_div(row_bytes, (64 if stores else 104) << 10))
    blocks = min(max(blocks, power_of_two_below(to_fill)), gpu.max_cluster)
    share = row_bytes // blocks
    leaves_gpu_idle = 4 * rows * blocks < gpu.multiprocessors and share > 96 << 10
    return None if share > 0.8 * gpu.shared_bytes or leaves_gpu_idle else (blocks, share)


def is_valid(problem: Problem, c: RowConfig, row_parts: int = 1) -> bool:
    is_plain = not has_column_sums(problem) and not problem.kernel.segment
    matrix, vectors = gemv_divisors(problem)
    return (
        c.unroll * c.vector <= base.MOST_ELEMENTS
        and (not c.peel or (is_plain and c.vector > 1 and problem.known.is_exact))
        and (not c.abreast or (is_plain and c.column_parts == 1 and not c.peel))
        and (not c.abreast or c.vector == 1 or problem.only_sums_rows)
        and (not c.paired or (c.abreast and c.vector == 1 and problem.can_pair_rows))
        and matrix % c.matrix_rows == vectors % c.vector_rows == 0
        and c.matrix_rows * c.vector_rows <= 32
        and row_parts <= (max(problem.rows, 1) if has_column_sums(problem) else 1)
    )


def may_hold(problem: Problem, config: RowConfig) -> bool:
    """Whether the row may stay on the chip, in a cluster of `column_parts` blocks."""
    is_cluster = config.column_parts.bit_count() == 1
    return (
        problem.options.persistent and is_cluster and config.column_parts <= problem.gpu.max_cluster
    )


def lower(
    problem: Problem,
    config: RowConfig,
    layout: RowLayout,
    constant: Collection[str] = (),
    split: bool = False,
) -> Emitted:
    """`constant` names the launch parameters that go into the text even if sizes are symbolic."""
    template = problem.template.jammed(config.matrix_rows, config.vector_rows)
    template = template.paired if config.paired else template
    problem, is_held = problem.on(template), layout.in_registers or layout.in_shared_memory
    flat = template.two_pass if is_held else template.online
    at_launch = set() if problem.is_fixed else base.LAUNCH_SYMBOLS.keys() - constant
    if is_held and problem.kernel.extents[2].constant is not None:
        at_launch &= {"row_parts"}  # such a row has few block shapes, however many rows there are
    if config.column_parts == 1 and not split:
        at_launch -= {"column_parts"}
    within_warp = config.threads_x * config.column_parts <= (1 if config.abreast else 32)
    layout = replace(layout, abreast=config.abreast, within_warp=within_warp)
    lanes = problem.lanes(flat, config.vector, config.peel)
    own = base.kernel_config(problem, config, lanes, at_launch, split)
    return template.emit(emit_row, flat, own, layout)
