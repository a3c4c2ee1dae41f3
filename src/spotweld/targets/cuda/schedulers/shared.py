"""Persistent row kernels that hold a long row in the shared memory of a block or a cluster."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from spotweld.ir.kernel import Op
from spotweld.ir.ops import PRIMITIVES
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.row import RowLayout, reread_loads
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import pressure, rows
from spotweld.targets.cuda.schedulers.base import THREADS, BaseConfig

NAME = "shared"
neighbours = rows.neighbours
_COSTLY = 16  # instructions for each element


class Config(rows.RowConfig):
    """`column_parts` is the size of the cluster."""


def accepts(problem: Problem) -> bool:
    return problem.kernel.schedule == "row" and not rows.has_column_sums(problem)


def _is_quicker_in_one_pass(problem: Problem) -> bool:
    """Only loads wait in shared memory, so each pass computes its values from them anew."""
    kernel = problem.template.online.kernel
    ops = (x for x in kernel.body if isinstance(x, Op) and pressure.by_column(kernel, x))
    return not reread_loads(kernel) and sum(PRIMITIVES[x.op].cost for x in ops) >= _COSTLY


def default(problem: Problem) -> Config | None:
    if problem.has_rows_abreast or problem.sums_two_layouts or rows.gemv(problem):
        return None
    if _is_quicker_in_one_pass(problem):
        return None
    vector, peel, _ = rows.vectorized(problem)
    if vector == 1 and len(problem.kernel.columns) > 1:
        return None  # element by element, reading again from L2 is quicker
    if not (cluster := rows.cluster_for(problem, vector, peel)):
        return None
    blocks, share = cluster
    width = 2 * THREADS if share > 56 << 10 else THREADS
    unroll = 2 if vector >= 4 else 8 // vector
    return Config(vector=vector, unroll=unroll, threads_x=width, column_parts=blocks, peel=peel)


def starting_points(problem: Problem, usual: BaseConfig) -> Iterator[Config]:
    if plain := rows.plain_start(problem, usual, Config):
        yield from (replace(plain, unroll=2, column_parts=blocks) for blocks in (1, 2, 4, 8))


def fit(problem: Problem, config: Config) -> Config | None:
    fits = rows.may_hold(problem, config) and rows.is_valid(problem, config)
    return rows.in_whole_warps(problem, config) if fits else None


def lower(problem: Problem, config: Config) -> Emitted:
    return rows.lower(problem, config, RowLayout(in_shared_memory=True))
