"""Walks down the columns: column reductions, and pointwise kernels whose rows share many loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from spotweld.ir.kernel import Level, Load
from spotweld.targets.cuda.codegen.column import emit_column
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import base
from spotweld.targets.cuda.schedulers.base import (
    THREADS,
    BaseConfig,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)

NAME = "column"
neighbours = base.moves


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    unroll: int = 1  # rows that a thread has in flight
    threads_y: int = 1  # along the rows
    row_parts: int = 1  # blocks that share a column: a split reduction, or split-K in a GEMV


def accepts(problem: Problem) -> bool:
    kind = problem.kernel.schedule
    return kind == "column" or (kind == "tile" and problem.template.by_columns is not None)


def _by_columns(problem: Problem) -> Problem:
    view = problem.template.by_columns if problem.kernel.schedule == "tile" else None
    return problem.on(view or problem.template)


def _shared_by_rows(problem: Problem) -> list[Load]:
    kernel, loads = problem.kernel, (a for a in problem.traffic if isinstance(a, Load))
    return [load for load in loads if kernel.varies_with[load].isdisjoint(kernel.rows)]


def saves_loads(problem: Problem) -> bool:
    """Whether most of what a pointwise kernel loads is the same in each of many rows."""
    if not accepts(problem) or (problem := _by_columns(problem)).rows < 64:
        return False
    shared = sum(problem.kernel.buffers[load.slot].dtype.size for load in _shared_by_rows(problem))
    return shared >= 2 * problem.bytes_per_column


def default(problem: Problem) -> Config:
    problem = _by_columns(problem)
    vector, _ = problem.best_vector(may_peel=False)
    # Each lane holds its sums and its shared operands in registers throughout.
    held = len(_shared_by_rows(problem)) + len(problem.kernel.reductions(Level.COLUMN))
    vector = 4 if held * vector > 40 and vector == 8 else vector
    widest = max(32, THREADS // power_of_two_above(problem.rows))
    width = min(power_of_two_above(problem.vectors_in_row(vector)), widest)
    unroll = base.unroll_for(problem, vector, 64)
    block = Config(vector=vector, unroll=unroll, threads_x=width, threads_y=THREADS // width)
    return (_pointwise if problem.kernel.schedule == "tile" else _reduction)(problem, block)


def _pointwise(problem: Problem, block: Config) -> Config:
    vector, unroll = block.vector, block.unroll
    rows_each = max(unroll, 4)
    if gathered := set(problem.narrow_accesses(vector)).difference(_shared_by_rows(problem)):
        # Each such element takes a register, and finding its place is worth more rows.
        unroll = min(unroll, power_of_two_below(32 // (len(gathered) * vector)))
        spare = problem.rows * problem.columns // (4 * vector * problem.gpu.wave)
        rows_each = max(min(power_of_two_below(spare), 16), unroll)
    parts = ceil_div(problem.rows, rows_each * block.threads_y)
    return replace(block, unroll=unroll, row_parts=parts)


def _reduction(problem: Problem, block: Config) -> Config:
    wave, tiles = problem.gpu.wave, ceil_div(problem.vectors_in_row(block.vector), block.threads_x)
    parts = min(wave // THREADS // tiles, problem.rows // (2 * block.threads_y * block.unroll))
    parts = parts if parts > 2 and problem.options.split_reductions else 1
    if parts > 1 and problem.rows <= 512 and problem.rows * problem.columns <= 8 * wave:
        # Narrow blocks spread so little work well enough, and need no second launch.
        return Config(vector=min(block.vector, 2), unroll=8, threads_x=8, threads_y=THREADS // 8)
    return replace(block, row_parts=parts, max_registers=64)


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
    return config if fits else None


def lower(problem: Problem, config: Config) -> Emitted:
    problem = _by_columns(problem)
    flat, split = problem.template.flat, config.row_parts > 1 or problem.kernel.schedule == "tile"
    at_launch = () if problem.is_fixed else ("threads_x", "threads_y", "row_parts")
    own = base.kernel_config(problem, config, problem.lanes(flat, config.vector), at_launch, split)
    return problem.template.emit(emit_column, flat, own)
