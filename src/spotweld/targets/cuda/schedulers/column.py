"""Walks down the columns: column reductions, and pointwise kernels whose rows share many loads."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from spotweld.ir.index import ZERO
from spotweld.ir.kernel import Level, Load, Op, Value, stride_along
from spotweld.ir.ops import PRIMITIVES
from spotweld.targets.cuda.codegen.column import emit_column, scatters_down
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import base, pressure
from spotweld.targets.cuda.schedulers.base import (
    THREADS,
    BaseConfig,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)

NAME = "column"
neighbours = partial(base.moves, ladders={**base.LADDERS, "clustered": (False, True)})
_FEW_ROWS, _ONE_THREAD, _SHORT = 16, 64, 256
_LITTLE, _BRIEF, _UNCACHED, _LARGE = 7 << 20, 19 << 20, 24 << 20, 80 << 20  # bytes
_MOST_SENT = 16 << 10  # bytes of partial results that one block of a cluster receives


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    unroll: int = 1  # rows that a thread has in flight
    threads_y: int = 1  # along the rows
    row_parts: int = 1  # blocks that share a column: a split reduction, or split-K in a GEMV
    clustered: bool = False  # they merge their totals as a cluster, and not in a second launch


def accepts(problem: Problem) -> bool:
    kind = problem.kernel.schedule
    return kind == "column" or (kind == "tile" and problem.template.by_columns is not None)


def _by_columns(problem: Problem) -> Problem:
    view = problem.template.by_columns if problem.kernel.schedule == "tile" else None
    return problem.on(view or problem.template)


def _shared_by_rows(problem: Problem) -> list[Load]:
    kernel, loads = problem.kernel, (a for a in problem.traffic if isinstance(a, Load))
    return [load for load in loads if not pressure.by_row(kernel, load)]


def saves_traffic(problem: Problem) -> bool:
    """Whether a few long rows share operands that would leave L2 before the next row comes."""
    if not accepts(problem) or (down := _by_columns(problem)).rows > _FEW_ROWS:
        return False
    by_slot = Counter[int]()
    for load in _shared_by_rows(down):
        slot = down.kernel.buffers[load.slot]
        whole = slot.span.evaluate(down.sizes) * slot.dtype.size
        by_slot[load.slot] = min(by_slot[load.slot] + down.traffic[load], whole)
    is_outermost = down.kernel.rows == problem.kernel.columns[: len(down.kernel.rows)]
    is_light = pressure.kept_across_rows(down.kernel) <= 40
    return is_outermost and is_light and sum(by_slot.values()) >= _UNCACHED


def saves_atomics(problem: Problem) -> bool:
    """Whether each thread can take a run of a scatter's rows, and still fill its sectors."""
    if not accepts(problem) or not problem.template.by_lookups:
        return False
    down = _by_columns(problem)
    is_wide = down.kernel.columns[-1].extent.evaluate(down.sizes) >= 8
    return is_wide and down.rows >= 64 and down.rows * down.columns >= 16 * problem.gpu.wave


def saves_work(problem: Problem) -> bool:
    """Whether most of what a pointwise kernel loads and computes is the same in many rows."""
    if not accepts(problem):
        return False
    flat, problem = problem, _by_columns(problem)
    splits_last_axis = flat.template.splits_last_axis
    if splits_last_axis and problem.rows >= 1024 and problem.columns <= 256:
        return True
    kernel, (vector, _) = problem.kernel, problem.best_vector(may_peel=False)
    shared = _shared_by_rows(problem)
    # As in planes of odd size, where each lane of a flat vector would find its own place in each.
    apart = set(flat.narrow_accesses(flat.best_vector(may_peel=False)[0], shift=True))
    if problem.rows >= 8 and 3 <= len(apart.intersection(shared)) <= 40:
        return True
    gathers = not set(shared).isdisjoint(problem.narrow_accesses(vector, shift=True))
    size = sum(kernel.buffers[load.slot].dtype.size for load in shared)
    if problem.rows < (8 if gathers else 64) or size < 2 * problem.bytes_per_column:
        return False
    ops = (x for x in kernel.body if isinstance(x, Op) and pressure.by_column(kernel, x))
    work: dict[Value, int] = dict.fromkeys(ops, 1)
    work.update(problem.loaded_words(vector).items())
    each_row = sum(count for value, count in work.items() if pressure.by_row(kernel, value))
    most_kept = 100 if _has_many_parameters(problem, vector) else 40
    return sum(work.values()) >= 2 * each_row and pressure.kept_across_rows(kernel) <= most_kept


def _has_many_parameters(problem: Problem, vector: int) -> bool:
    """As in a sum of several norms' gradients. Only a narrow vector's fit the registers."""
    streams = len(problem.traffic) - len(_shared_by_rows(problem))
    is_plain = streams >= 4 and problem.rows >= 1024 and problem.columns >= 24
    is_plain = is_plain and not problem.narrow_accesses(vector)
    return is_plain and pressure.kept_across_rows(problem.kernel) > 24


def default(problem: Problem) -> Config:
    problem = _by_columns(problem)
    vector, _ = problem.best_vector(may_peel=False)
    # Each lane holds its sums and its shared operands in registers throughout.
    held = len(_shared_by_rows(problem)) + len(problem.kernel.reductions(Level.COLUMN))
    vector = 4 if held * vector > 40 and vector == 8 else vector
    if problem.kernel.schedule == "tile":
        return _pointwise(problem, vector)
    if vector == 1 and (run := _interleaved_run(problem)):
        return Config(unroll=4, threads_x=2 * run, threads_y=16, max_registers=64)
    config = _reduction(problem, vector)
    threads = problem.vectors_in_row(config.vector) * config.threads_y * config.row_parts
    is_sparse = config.vector == 8 and config.row_parts == 1 and 3 * threads < 2 * problem.gpu.wave
    return narrower if is_sparse and (narrower := _reduction(problem, 4)).row_parts == 1 else config


def _interleaved_run(problem: Problem) -> int:
    """The length of a short last axis whose runs follow each other from row to row, or zero.

    A block that is a few runs wide then reads one stretch of memory in each warp.
    """
    kernel, traffic = problem.kernel, problem.traffic
    if not traffic or not 48 <= problem.rows <= _SHORT or problem.columns < problem.gpu.wave:
        return 0
    run, largest = kernel.columns[-1].extent.constant or 0, max(traffic, key=traffic.__getitem__)
    is_next = stride_along(largest.index, kernel.rows[-1]) == run
    is_lean = pressure.of_column_reduction(problem, 1, 4) <= 64
    return run if 4 < run < 16 and is_next and is_lean else 0


def _block(problem: Problem, vector: int) -> Config:
    vectors, unroll = problem.vectors_in_row(vector), base.unroll_for(problem, vector, 64)
    width = min(power_of_two_above(vectors), max(32, THREADS // power_of_two_above(problem.rows)))
    height = THREADS // width
    if vectors < 40 and 5 * vectors < 4 * width * ceil_div(vectors, width):
        # So that few threads idle, a block takes whole rows, as many as make whole warps.
        exact = power_of_two_below(3 * THREADS // 2 // vectors)
        width, height = (width, height) if vectors * exact % 32 else (vectors, exact)
    return Config(vector=vector, unroll=unroll, threads_x=width, threads_y=height)


def _writes_patches(problem: Problem) -> bool:
    """As im2col does, in halves. Its loads go lane by lane with any vector."""
    if not problem.template.splits_last_axis or problem.rows < problem.gpu.wave:
        return False
    is_stored_whole = all(isinstance(x, Load) for x in problem.narrow_accesses(8))
    return problem.widest_vector == 8 and problem.columns <= 256 and is_stored_whole


def _pointwise(problem: Problem, vector: int) -> Config:
    if _has_many_parameters(problem, vector):
        is_paired = problem.columns >= 64 or pressure.kept_across_rows(problem.kernel) <= 56
        vector = min(1 + is_paired, vector)
        width = 16 if problem.columns <= 16 * vector else 32
        height = 128 // width
        parts = ceil_div(problem.rows, height * (16 if problem.rows > 1 << 14 else 8))
        return Config(vector=vector, unroll=2, threads_x=width, threads_y=height, row_parts=parts)
    if _writes_patches(problem):
        block = _block(problem, 8)
        return replace(block, unroll=1, row_parts=ceil_div(problem.rows, 8 * block.threads_y))
    block = _block(problem, vector)
    unroll = min(block.unroll, 4)
    most_rows = _ONE_THREAD if vector == 1 else _FEW_ROWS
    if problem.rows <= most_rows and problem.columns >= vector * problem.gpu.wave:
        return Config(vector=vector, unroll=_even_unroll(problem, problem.rows, unroll))
    rows_each = 4
    gathered = set(problem.narrow_accesses(vector))
    if scatters_down(problem.kernel):
        spare = problem.rows * problem.columns // (vector * problem.gpu.wave)
        rows_each = max(min(power_of_two_below(spare), 16), unroll)
    elif gathered or (vector == 1 and len(_shared_by_rows(problem)) >= 3):
        # Each such element takes a register, and finding its place is worth more rows.
        in_each_row = len(gathered.difference(_shared_by_rows(problem)))
        unroll = min(unroll, power_of_two_below(32 // (max(in_each_row, 1) * vector)))
        spare = problem.rows * problem.columns // (4 * vector * problem.gpu.wave)
        rows_each = max(min(power_of_two_below(spare), 16), unroll)
    while block.threads_y > 1 and problem.rows <= rows_each * block.threads_y // 2:
        block = replace(block, threads_x=2 * block.threads_x, threads_y=block.threads_y // 2)
    parts = ceil_div(problem.rows, rows_each * block.threads_y)
    return replace(block, unroll=unroll, row_parts=parts)


def _without_spills(problem: Problem, vector: int) -> Config:
    """The block with the most rows in flight that the registers allow."""
    # Fewer lanes also mean fewer partial results for a second launch to merge.
    if vector == 8 and pressure.accumulator_words(problem.kernel) > 2:
        vector = 4
    block = _block(problem, vector)
    for registers, unroll in itertools.product((64, 128), (8, 4, 2, 1)):
        fits = pressure.of_column_reduction(problem, vector, unroll) <= registers
        if fits and unroll <= block.unroll:
            return replace(block, unroll=unroll, max_registers=registers)
    return replace(block, unroll=1)


def _for_short_columns(problem: Problem, block: Config) -> Config:
    """A site past the last row costs as much arithmetic as any, and so does merging threads."""
    steps = (stride_along(x.index, problem.kernel.rows[-1]) or ZERO for x in problem.traffic)
    waves = problem.vectors_in_row(block.vector) / problem.gpu.wave
    # Rows that lie close together share their sectors.
    is_filled = waves >= (4 if any(0 < step.hint < 128 for step in steps) else 0.5)
    if is_filled and problem.rows <= _ONE_THREAD:
        height = min(block.threads_y, 1 if waves >= 2 else 4)
        block = replace(block, threads_x=THREADS // height, threads_y=height)
    is_one_trip = problem.rows < _ONE_THREAD and waves * block.threads_y <= 2
    block = replace(block, unroll=min(block.unroll, 8 if is_one_trip else 4))
    each = ceil_div(max(problem.rows, 1), block.threads_y)
    return replace(block, unroll=_even_unroll(problem, each, block.unroll))


def _even_unroll(problem: Problem, rows: int, most: int) -> int:
    """The largest that leaves few sites idle."""
    unrolls = range(most, 0, -1) if problem.is_fixed else (most, min(most, 2), 1)
    return next(n for n in unrolls if ceil_div(rows, n) * n <= 1.2 * rows)


def _reduction(problem: Problem, vector: int) -> Config:
    gpu, block = problem.gpu, _without_spills(problem, vector)
    if 1 < problem.rows <= _SHORT:
        block = _for_short_columns(problem, block)
    vectors, threads = problem.vectors_in_row(block.vector), block.threads_x * block.threads_y
    resident = gpu.multiprocessors * (gpu.occupancy(block.max_registers or 128) // threads)
    tiles = ceil_div(vectors, block.threads_x)
    # Blocks of 64 columns may fill the GPU with no second launch.
    narrow = max(64 // block.vector, 8)
    enough = 0.9 * gpu.multiprocessors if problem.rows <= 1024 else 0.75 * resident
    is_large = sum(problem.traffic.values()) >= _LARGE
    is_few = 2 * tiles < resident and not (is_large and problem.rows > 1024)
    is_few &= problem.rows > block.threads_y * block.unroll  # or more rows of threads would idle
    if narrow < block.threads_x <= 32 and is_few and vectors >= narrow * enough:
        return _taller(problem, replace(block, threads_x=narrow, threads_y=THREADS // narrow))
    # Single elements keep few bytes in flight, and take few registers.
    is_single = block.vector * problem.bytes_per_column <= 4 and problem.rows >= 2048
    parts = resident * (1 + is_single) // tiles
    is_costly = sum(PRIMITIVES[x.op].cost for x in problem.kernel.body if isinstance(x, Op)) > 30
    if is_large and is_costly and (is_single or tiles * parts < 0.93 * resident):
        parts = ceil_div(3 * resident, tiles)  # several waves even out among the multiprocessors
    parts = min(parts, problem.rows // (2 * block.threads_y * block.unroll))
    parts = parts if parts > 2 and problem.options.split_reductions else 1
    if parts > 1 and problem.rows <= 512 and problem.rows * problem.columns <= 8 * gpu.wave:
        # Narrower blocks yet spread so little work well enough.
        return Config(vector=min(block.vector, 2), unroll=8, threads_x=8, threads_y=THREADS // 8)
    if parts > 1 and (together := _in_one_launch(problem, block)):
        return together
    is_brief = problem.columns < 256 and sum(problem.traffic.values()) <= _BRIEF
    if is_brief and parts > 16 and block.threads_x >= 32 and not problem.shares_launch:
        # Merging takes much of its time, and narrower blocks leave fewer partial results.
        parts = min(2 * gpu.multiprocessors // ceil_div(vectors, 16), problem.rows // 32)
        return replace(block, threads_x=16, threads_y=THREADS // 16, row_parts=max(parts, 1))
    return replace(block, row_parts=parts)


def _taller(problem: Problem, block: Config) -> Config:
    """Few blocks on long columns need more warps each, to keep enough loads in flight."""
    each = problem.vectors_in_row(block.vector) / block.threads_x / problem.gpu.multiprocessors
    if problem.rows < 512 or problem.shares_launch or block.vector > 4 or each > 3:
        return block
    is_lean = block.max_registers == 64 and pressure.accumulator_words(problem.kernel) <= 4
    factor = 4 if each <= 1 and is_lean else 2
    return replace(block, threads_y=factor * block.threads_y) if block.max_registers else block


def _in_one_launch(problem: Problem, block: Config) -> Config | None:
    """For so little data that a second launch would take a third of the time."""
    rows, columns, vector = problem.rows, problem.columns, min(block.vector, 4)
    is_matrix = len(problem.kernel.axes) == 2
    if problem.shares_launch or not (problem.known.is_exact and is_matrix) or vector < 4:
        return None
    if problem.narrow_accesses(4, shift=True) != problem.narrow_accesses(block.vector, shift=True):
        return None  # four bytes are too few to shift into place
    block = replace(block, vector=4, unroll=min(block.unroll * block.vector // 4, 8))
    if rows <= 1024 and columns >= 2048:
        width = 8 if columns <= 32 * problem.gpu.multiprocessors else 16
        return replace(block, threads_x=width, threads_y=2 * THREADS // width)
    streams = sum(pressure.by_row(problem.kernel, access) for access in problem.traffic)
    if rows > 4096 or sum(problem.traffic.values()) > _LITTLE or streams > 1:
        return None
    width, parts = 4 if columns <= 256 else 8, 4 if rows <= 1024 else 8
    unroll = min(block.unroll, power_of_two_above(ceil_div(rows * width, THREADS * parts)))
    block = replace(
        block, threads_x=width, threads_y=THREADS // width, row_parts=parts, unroll=unroll
    )
    return replace(block, clustered=True) if _can_be_cluster(problem, block) else None


def starting_points(problem: Problem, usual: BaseConfig) -> Iterator[Config]:
    if problem.kernel.schedule == "tile":
        problem, vector = _by_columns(problem), usual.vector
        width = min(power_of_two_above(ceil_div(problem.columns, vector)), 32)
        height, parts = THREADS // width, max(problem.rows * width // 2048, 1)
        yield Config(vector=vector, unroll=4, threads_x=width, threads_y=height, row_parts=parts)


def fit(problem: Problem, config: Config) -> Config | None:
    may_split = problem.options.split_reductions or problem.kernel.schedule == "tile"
    most_parts = max(_by_columns(problem).rows, 1) if may_split else 1
    fits = config.unroll * config.vector <= base.MOST_ELEMENTS and config.row_parts <= most_parts
    is_cluster = config.clustered and _can_be_cluster(problem, config)
    return replace(config, clustered=is_cluster) if fits else None


def _can_be_cluster(problem: Problem, config: Config) -> bool:
    sent = 4 * pressure.accumulator_words(problem.kernel) * config.threads_x * config.vector
    is_size = config.row_parts.bit_count() == 1 and 1 < config.row_parts <= problem.gpu.max_cluster
    return problem.kernel.schedule == "column" and is_size and sent * config.row_parts <= _MOST_SENT


def lower(problem: Problem, config: Config) -> Emitted:
    problem = _by_columns(problem)
    flat = problem.template.flat
    split = problem.kernel.schedule == "tile" or (config.row_parts > 1 and not config.clustered)
    # A single line of threads has nothing to merge.
    block = ("threads_x", "threads_y") * (config.threads_y > 1 or problem.kernel.schedule == "tile")
    at_launch = () if problem.is_fixed else (*block, "row_parts")
    own = base.kernel_config(problem, config, problem.lanes(flat, config.vector), at_launch, split)
    return problem.template.emit(emit_column, flat, own)
