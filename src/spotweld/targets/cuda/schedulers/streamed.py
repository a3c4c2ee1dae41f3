"""Row kernels that read the row again in each pass, and pointwise kernels a row at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from spotweld.ir.kernel import Op, stride_along
from spotweld.ir.ops import PRIMITIVES
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.row import RowLayout, reread_loads
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import column, rows
from spotweld.targets.cuda.schedulers.base import (
    THREADS,
    BaseConfig,
    ceil_div,
    pointwise_unroll,
    power_of_two_below,
)

NAME = "streamed"
neighbours = rows.neighbours
_MANY_OPS = 16  # whose values fill the registers of more sites
_NEAR = 8  # elements between a warp's neighbouring loads, up to which they share sectors


@dataclass(frozen=True, kw_only=True)
class Config(rows.RowConfig):
    """Any number of blocks may share a row. Each pass is then a launch of its own."""

    row_parts: int = 1  # blocks that share a column sum


def accepts(problem: Problem) -> bool:
    kind = problem.kernel.schedule
    return kind == "row" or (kind == "tile" and problem.template.by_rows is not None)


def _by_rows(problem: Problem) -> Problem:
    view = problem.template.by_rows if problem.kernel.schedule == "tile" else None
    return problem.on(view or problem.template)


def default(problem: Problem) -> Config | None:
    gpu = problem.gpu
    if problem.kernel.schedule == "tile":
        is_left = column.saves_traffic(problem) or column.saves_atomics(problem)
        return None if is_left else pointwise(problem)
    if rows.has_column_sums(problem):
        vector, _ = problem.best_vector(may_peel=False)
        parts = max(min(2 * gpu.multiprocessors // max(problem.batch, 1), problem.rows), 1)
        together = Config(vector=vector, unroll=2, threads_x=512, row_parts=parts)
        return None if rows.is_separable(problem) else together
    if problem.sums_two_layouts:  # a thread's vector serves one, and its neighbours the other
        vector = problem.widest_vector
        width = min(power_of_two_below(problem.vectors_in_row(vector)), 16)
        return Config(vector=vector, unroll=2, threads_x=width, threads_y=32, abreast=True)
    if problem.sums_pairs:  # a warp then shares each load
        width = min(power_of_two_below(problem.columns // 16), 4)
        return Config(unroll=4, threads_x=width, threads_y=THREADS // width, abreast=True)
    if problem.has_rows_abreast:
        paired = problem.rows >= gpu.wave // 8 and problem.can_pair_rows
        width = min(power_of_two_below(gpu.wave * (1 + paired) // problem.rows), 32)
        if reread_loads(problem.kernel) and problem.columns >= 128:
            width = max(width, 16)  # with fewer rows under way, L2 keeps them for the next pass
        height = max(THREADS // width, 32)
        return Config(unroll=8, threads_x=width, threads_y=height, abreast=True, paired=paired)
    if gemv := rows.gemv(problem):
        return Config(**vars(gemv[0]))
    vector, peel, most = rows.vectorized(problem)
    vectors, widest = problem.vectors_in_row(vector, peel), rows.widest_team(problem)
    costs = [PRIMITIVES[x.op].cost for x in problem.kernel.body if isinstance(x, Op)]
    if vector >= 4 and (len(costs) > _MANY_OPS or sum(costs) > 3 * _MANY_OPS):
        most = min(most, 2)
    most = min(most, 4 if len(problem.kernel.columns) > 1 else 8)
    config = Config(vector=vector, unroll=power_of_two_below(most), peel=peel)
    parts = min(gpu.wave // THREADS // max(problem.rows, 1), vectors // (THREADS * config.unroll))
    if parts > 1 and vectors > 8 * widest and problem.options.split_reductions:
        # More threads make up for the few bytes that each has in flight.
        if vector == 1 and problem.rows > 1 and problem.rows * vectors >= 128 * gpu.wave:
            parts = max(min(4 * parts, vectors // (4 * THREADS * config.unroll)), parts)
        words = sum(problem.loaded_words(vector).values()) * config.unroll
        is_many = vector >= 4 and problem.rows >= 16 and parts >= 4
        if is_many and 40 <= words // config.unroll <= 56 and not problem.shares_launch:
            # A stencil's loads take twice the usual registers, so half the threads are one wave.
            config = replace(config, unroll=2, threads_x=THREADS // 2)
        elif is_many and words <= 56:
            # Left to itself, the compiler saves registers by waiting for each load in turn.
            config = replace(config, max_registers=64)
            if not problem.shares_launch:
                config, parts = replace(config, threads_x=THREADS // 2), 2 * parts
        return replace(config, column_parts=parts)
    width = min(THREADS if problem.rows * THREADS >= gpu.wave else widest, vectors)
    return rows.in_whole_warps(problem, replace(config, threads_x=width))


def pointwise(problem: Problem) -> Config | None:
    """For long rows that allow more wide accesses if each is aligned on its own."""
    narrow = problem.narrow_accesses(problem.widest_vector)
    if not narrow or not accepts(problem):
        return None
    if (by_rows := _by_rows(problem)).columns < 1024:
        return _warp_for_each_row(problem, by_rows)
    (flat, _), (vector, peel) = problem.best_vector(False), by_rows.best_vector(may_peel=True)
    if vector < flat or len(by_rows.narrow_accesses(vector, peel)) >= len(narrow):
        return None
    vectors, unroll = by_rows.vectors_in_row(vector, peel), pointwise_unroll(by_rows, vector)
    parts = ceil_div(vectors, THREADS * unroll)
    width = rows.team_size(ceil_div(vectors, parts * unroll))
    config = Config(
        vector=vector, unroll=unroll, threads_x=width, threads_y=max(THREADS // width, 1),
        column_parts=parts, peel=peel,
    )  # fmt: skip
    return rows.in_whole_warps(by_rows, config)


def _warp_for_each_row(problem: Problem, by_rows: Problem) -> Config | None:
    """Where vectors gather and straddle rows, each lane would have to find its own row."""
    if by_rows.columns < 96 or not by_rows.columns % 4 or not problem.gathers:
        return None
    steps = (stride_along(access.index, problem.kernel.columns[-1]) for access in problem.traffic)
    if any(step is not None and abs(step.evaluate(problem.sizes)) > _NEAR for step in steps):
        return None
    return Config(unroll=4, threads_x=32, threads_y=THREADS // 32)


def starting_points(problem: Problem, usual: BaseConfig) -> Iterator[Config]:
    if plain := rows.plain_start(problem, usual, Config):
        parts = ceil_div(4 * problem.gpu.multiprocessors, max(problem.rows, 1))
        yield replace(plain, unroll=4, column_parts=parts)


def fit(problem: Problem, config: Config) -> Config | None:
    problem = _by_rows(problem)
    config = rows.in_whole_warps(problem, config)
    may_split = problem.options.split_reductions or problem.kernel.schedule == "tile"
    if config.column_parts > 1 and not may_split:
        return None
    if rows.has_column_sums(problem) and config.threads_y * config.column_parts > 1:
        return None
    return config if rows.is_valid(problem, config, config.row_parts) else None


def lower(problem: Problem, config: Config) -> Emitted:
    split = config.column_parts > 1 or problem.kernel.schedule == "tile"
    return rows.lower(_by_rows(problem), config, RowLayout(), split=split)
