"""Persistent row kernels that hold the row in registers: of part of a warp, up to a cluster."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from spotweld.ir.kernel import Level, Load
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.row import RowLayout, is_bulk, reread_loads
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import column_sums, rows
from spotweld.targets.cuda.schedulers.base import (
    THREADS,
    BaseConfig,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)

NAME = "registers"
Config = rows.RegistersConfig
neighbours = rows.neighbours
# With symbolic sizes, fewer choices mean fewer builds.
_ELEMENT_UNROLLS, _VECTOR_UNROLLS = (4, 8, 12, 16, 24, 32), (1, 2, 4, 8, 16)
_MOST_ABREAST = 68  # registers that a thread's loads may fill
_STORING_TEAMS = (8, 2), (16, 4), (48, 8), (128, 16)  # up to so many vectors, so many threads


def accepts(problem: Problem) -> bool:
    is_bounded = not problem.known.is_open or problem.kernel.extents[2].constant is not None
    return problem.kernel.schedule == "row" and is_bounded


def default(problem: Problem) -> Config | None:
    if rows.has_column_sums(problem):
        return column_sums.default(problem)
    if problem.sums_two_layouts or problem.sums_pairs:
        return None
    if problem.has_rows_abreast:
        return _abreast(problem)
    if gemv := rows.gemv(problem):
        config, is_held = gemv
        has_one_vector = rows.gemv_divisors(problem)[1] == 1
        return Config(**vars(config), prefetch=has_one_vector) if is_held else None
    vector, peel, most = rows.vectorized(problem)
    if problem.vectors_in_row(vector, peel) <= rows.widest_team(problem) * most:
        may_hold = problem.options.persistent or not reread_loads(problem.kernel)
        return _in_a_block(problem, vector, peel, most) if may_hold else None
    return _in_a_cluster(problem, vector, peel)


def _in_a_block(problem: Problem, vector: int, peel: bool, most: int) -> Config:
    vectors = problem.vectors_in_row(vector, peel)
    least = ceil_div(vectors, rows.widest_team(problem))
    if vectors > THREADS and vector * problem.bytes_per_column <= 80:
        most = max(most, 2)  # a barrier among very many warps costs more than the registers
    loaded = problem.loaded_words(vector).items()
    shared = sum(words for load, words in loaded if not is_bulk(problem.kernel, load))
    if vectors > 2 * THREADS and vector > 1 and shared >= 8:
        most = min(most, 3)  # weights and biases wait in registers too
    # A little more in each thread may save a row its barriers, or half of its threads.
    if 16 * most < vectors <= 48 * most and problem.is_fixed and vector < problem.widest_vector:
        most = min(ceil_div(3 * most, 2), max(rows.most_held(problem, vector), most))
    most = max(min(most, problem.rows * vectors // problem.gpu.wave), least)
    ladder = range(33) if problem.is_fixed else _VECTOR_UNROLLS if vector > 1 else _ELEMENT_UNROLLS
    unrolls = [n for n in ladder if least <= n <= most]

    narrowest = max(min(vectors, _narrowest(problem, vector)), problem.kernel.segment // vector)

    def config(unroll: int) -> Config:
        width = rows.team_size(max(ceil_div(vectors, unroll), narrowest))
        width = power_of_two_above(width) if problem.shares_launch else width
        # Blocks start at a limited rate, so each must have enough to do.
        is_light = width < 32 or (width == 32 and vector == 1 and unroll <= 8)
        height = max((THREADS if problem.shares_launch or is_light else THREADS // 2) // width, 1)
        return Config(vector=vector, unroll=unroll, threads_x=width, threads_y=height, peel=peel)

    def cost(c: Config) -> float:
        """In vectors: each thread has its overhead, and more if it waits for other warps."""
        return c.threads_x * (c.unroll + (1.5 if vector > 1 else 4) * (1 + (c.threads_x > 32) / 2))

    return min(map(config, unrolls or [power_of_two_above(least)]), key=cost)


def _narrowest(problem: Problem, vector: int) -> int:
    """A narrower team's accesses would not coalesce. L1 makes up for that in loads, not stores."""
    vectors = problem.vectors_in_row(vector)
    if vector == problem.widest_vector and vector > 1:
        return 16
    if all(x.level is Level.ROW for x in problem.kernel.writes):
        return min(power_of_two_below(problem.columns // 10), 16)
    is_light = sum(problem.traffic.values()) < 5 * problem.rows * problem.columns  # in bytes
    if vector == 1 and is_light and 48 < vectors <= 56:
        return 8  # as in a window of 7 by 7, where a team of 16 would idle for a quarter
    return next((width for most, width in _STORING_TEAMS if vectors <= most), 32)


def _in_a_cluster(problem: Problem, vector: int, peel: bool) -> Config | None:
    """With a multiprocessor to itself, a block has registers enough for its part of a long row."""
    blocks, _ = rows.cluster_for(problem, vector, peel) or (1, 0)
    if blocks == 1 or max(problem.rows, 1) * blocks > problem.gpu.multiprocessors:
        return None
    config = Config(vector=vector, unroll=32 // vector, column_parts=blocks, peel=peel)
    config = _covering(problem, config)
    fits = config.threads_x <= 768 and vector > 1 and problem.bytes_per_column <= 4
    fits &= config.unroll <= rows.most_held(problem, vector)
    return config if fits else None


def _abreast(problem: Problem) -> Config | None:
    columns = max(problem.columns, 1)
    most = max(min(64 // problem.bytes_per_column, rows.most_held(problem, 1)), 4)
    width = power_of_two_above(ceil_div(columns, min(most, 32)))
    words = sum(ceil_div(a.dtype.size, 4) for a in problem.traffic if isinstance(a, Load))
    # Threads that hold twice as much still beat reading again, or merging among more warps.
    only_reduces = all(write.level is Level.ROW for write in problem.kernel.writes)
    if width > (8 if only_reduces else 16) and words * ceil_div(columns, 8) <= _MOST_ABREAST:
        width = 8 if problem.is_fixed and reread_loads(problem.kernel) else width
    if width > 16 or not problem.options.persistent:
        return None
    paired = problem.rows >= problem.gpu.wave // 4 and problem.can_pair_rows
    if paired:
        width = min(power_of_two_above(ceil_div(2 * columns, min(most, 32))), 16)
    unroll, height = ceil_div(columns, width), max(THREADS // width, 16 if paired else 32)
    unroll = unroll if problem.is_fixed else power_of_two_above(unroll)
    config = Config(unroll=unroll, threads_x=width, threads_y=height, abreast=True, paired=paired)
    # Two large blocks share a multiprocessor, if all that a thread loads fits the registers.
    fits = width == 16 and words * unroll * (1 + paired) <= 48
    return replace(config, max_registers=64) if fits else config


def starting_points(problem: Problem, usual: BaseConfig) -> Iterator[Config]:
    if plain := rows.plain_start(problem, usual, Config):
        yield from (replace(plain, unroll=4, column_parts=blocks) for blocks in (1, 2, 4, 8))


def _covering(problem: Problem, config: Config) -> Config:
    vectors = problem.vectors_in_row(config.vector, config.peel)
    width = ceil_div(vectors, config.unroll * config.column_parts)
    return rows.in_whole_warps(problem, replace(config, threads_x=width))


def fit(problem: Problem, config: Config) -> Config | None:
    if config.prefetch and not (rows.has_column_sums(problem) or problem.template.gemv):
        return None
    fits = rows.may_hold(problem, config) and rows.is_valid(problem, config, config.row_parts)
    return _covering(problem, config) if fits else None


def _whole_sites(problem: Problem, config: Config) -> int:
    """A thread has seven predicate registers, too few to test each of many single elements."""
    team, length = config.threads_x * config.column_parts, problem.kernel.extents[2].constant
    if config.vector > 1 or config.abreast or team > 32 or not problem.known.is_exact:
        return 0
    if length is not None or rows.has_column_sums(problem):
        return 0
    below = max((n for n in _ELEMENT_UNROLLS if n < config.unroll), default=0)
    return below if below * team <= problem.columns else 0


def lower(problem: Problem, config: Config) -> Emitted:
    whole = _whole_sites(problem, config)
    layout = RowLayout(in_registers=True, whole_sites=whole, prefetch=config.prefetch)
    constant = ["threads_x"] if config.threads_x == 32 or whole else []
    return rows.lower(problem, config, layout, constant)
