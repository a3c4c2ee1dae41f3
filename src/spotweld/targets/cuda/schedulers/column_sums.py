"""Default blocks for rows in registers that also feed column sums, as in a norm's gradient."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from spotweld.targets.cuda.arch import MAX_BLOCK_THREADS
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import pressure, rows
from spotweld.targets.cuda.schedulers.base import (
    THREADS,
    ceil_div,
    power_of_two_above,
)
from spotweld.targets.cuda.schedulers.rows import RegistersConfig as Config

_REGISTER_LIMITS = (64, 80, 96, 128, 168)
_BRIEF = 56 << 20  # bytes
_ENOUGH_IN_FLIGHT = 6144  # elements for each multiprocessor


def default(problem: Problem) -> Config | None:
    gpu, (widest, _) = problem.gpu, problem.best_vector(may_peel=False)
    most_columns = MAX_BLOCK_THREADS * max(widest, 8)
    blocks = power_of_two_above(ceil_div(problem.columns, most_columns))
    if blocks > gpu.max_cluster or not problem.options.persistent:
        return None
    if blocks > 1 and rows.is_separable(problem):
        return None  # a cluster's barrier for each row costs more than reading twice
    vectors = {widest} if problem.kernel.segment else {widest, min(widest, 4)}
    ranked = [x for vector in sorted(vectors) for x in _blocks_for_sums(problem, vector, blocks)]
    _, resident, config = max(ranked, key=lambda entry: entry[0])
    planes = blocks * max(problem.batch, 1)
    has_one_sum = planes == pressure.accumulator_words(problem.kernel) == 1
    if has_one_sum and (tall := _in_two_tall_blocks(problem, config)):
        return tall
    # Each block leaves partial sums, so it should take a few rows.
    teams = ceil_div(problem.rows, config.threads_y)
    least = max(9, 3 * config.threads_y) if problem.batch <= 1 else 3
    each = problem.rows * planes // gpu.multiprocessors
    threads = config.threads_x * config.threads_y
    # Yet a multiprocessor needs a dozen warps to hide the time of their loads.
    busy = min(ceil_div(384, threads), each // max(3 * config.threads_y // 2, 3))
    resident = max(min(resident, max(each // least, busy)), 1)
    if problem.is_fixed and not problem.shares_launch and gpu.occupancy(128) >= resident * threads:
        config = replace(config, max_registers=max(config.max_registers, 128))
    if planes == 1 and threads * resident <= MAX_BLOCK_THREADS and _has_costly_partials(problem):
        config, resident = replace(config, threads_y=config.threads_y * resident), 1
        teams = ceil_div(problem.rows, config.threads_y)
    parts = _in_full_waves(planes, gpu.multiprocessors * resident, teams)
    if teams <= 8 and planes >= 1.4 * gpu.multiprocessors:
        parts = 1  # which needs no second launch
    # On short rows, asking early costs more than it hides if the kernel is brief or has no vectors.
    prefetch = problem.columns > 256 or (
        config.vector > 1 and sum(problem.traffic.values()) > _BRIEF
    )
    in_flight = resident * config.threads_y * problem.columns
    prefetch &= not has_one_sum or in_flight < _ENOUGH_IN_FLIGHT
    return replace(config, row_parts=parts, prefetch=prefetch or not problem.is_fixed)


def _in_two_tall_blocks(problem: Problem, config: Config) -> Config | None:
    """For each multiprocessor. They leave few partial sums, and have many rows in flight."""
    threads, width = problem.gpu.occupancy(80) // 2, config.threads_x
    if config.max_registers > 80 or problem.shares_launch or not 32 < width <= threads // 2:
        return None
    height, multiprocessors = threads // width, problem.gpu.multiprocessors
    parts = max(min(2 * multiprocessors, ceil_div(problem.rows, height)), 1)
    if problem.is_fixed and parts < 0.9 * multiprocessors:
        return None
    prefetch = problem.is_fixed and sum(problem.traffic.values()) > _BRIEF
    return replace(config, threads_y=height, row_parts=parts, max_registers=80, prefetch=prefetch)


def _has_costly_partials(problem: Problem) -> bool:
    """Whether several wide sums, written by each block and read again, rival the rows' bytes."""
    words, gpu = pressure.accumulator_words(problem.kernel), problem.gpu
    is_wide = problem.is_fixed and words > 2 and words * problem.columns > 4096
    partials = 2 * gpu.multiprocessors * 8 * words * problem.columns
    is_plain = problem.batch <= 1 and not problem.shares_launch
    has_rows = problem.rows > 6 * gpu.multiprocessors  # enough for two blocks on each
    return is_wide and is_plain and has_rows and 20 * partials > sum(problem.traffic.values())


def _in_full_waves(planes: int, slots: int, teams: int) -> int:
    """The blocks for each plane: one wave, or several if one would leave many slots idle."""
    fewest = max(min(slots // planes, teams), 1)
    choices = (n for n in range(fewest, teams // 8 + 1) if -n * planes % slots <= 0.15 * n * planes)
    return next(choices, fewest)


def _blocks_for_sums(
    problem: Problem, vector: int, blocks: int
) -> Iterator[tuple[tuple[float, float], int, Config]]:
    """Each block shape's merit, how many such blocks a multiprocessor holds, and its config."""
    vectors, columns = problem.vectors_in_row(vector), max(problem.columns, 1) / blocks
    fixed, per_vector = pressure.of_row_with_column_sums(problem, vector)
    least = 16 if vector > 1 or vectors <= 64 else 32
    narrowest = max(min(vectors, least), problem.kernel.segment // vector)
    for unroll in (n for n in (1, 2, 3, 4, 8, 16) if n * vector <= 16):
        width = rows.team_size(max(ceil_div(vectors, unroll * blocks), narrowest))
        height, elements = max(THREADS // width, 1) if blocks == 1 else 1, unroll * vector
        held = {n: problem.gpu.occupancy(n) // (width * height) for n in _REGISTER_LIMITS}
        if width > MAX_BLOCK_THREADS or not (limits := [n for n in held if held[n]]):
            continue
        needed = fixed + unroll * per_vector + 8 * (unroll > 1)
        if width <= 32 and needed <= 136:  # a few spills cost less than barriers
            needed = min(needed, 128)
        resident = held[next((n for n in limits if n >= needed), limits[-1])]
        registers = max(n for n in limits if held[n] == resident)
        merit = min(resident * height * columns, _ENOUGH_IN_FLIGHT) * columns / (width * elements)
        merit *= elements / (elements + 2)  # for a thread's overhead
        merit *= 0.7 if resident == 1 else 1  # which waits at its barriers with nothing beside it
        if vector > 4:  # as measured
            is_paired = unroll == 2 and 1152 < columns <= 2048 and needed <= 128
            is_paired &= not _has_costly_partials(problem)
            merit *= 1.25 if is_paired else 0.9 if unroll > 1 else 1.15
        config = Config(
            vector=vector, unroll=unroll, threads_x=width, threads_y=height, column_parts=blocks,
            max_registers=registers, prefetch=True,
        )  # fmt: skip
        yield (min(registers - needed, 0), merit), resident, config
