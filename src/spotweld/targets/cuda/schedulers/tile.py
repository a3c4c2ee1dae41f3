"""Pointwise kernels, flat over all axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.tile import emit_tile
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import base, column, streamed
from spotweld.targets.cuda.schedulers.base import THREADS, BaseConfig, ceil_div, unroll_for

NAME = "tile"
neighbours = base.moves
_MOST_LOADED_WORDS = 128  # for a vector. With more, few threads fit a multiprocessor.


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    unroll: int = 1  # vectors that a thread has in flight


def accepts(problem: Problem) -> bool:
    return problem.kernel.schedule == "tile"


def _vector(problem: Problem) -> int:
    vector, _ = problem.best_vector(may_peel=False)
    if vector == 8 and problem.divergent_tests(8) and not problem.divergent_tests(4):
        vector = 4
    if vector == 8 and _gathered_bytes(problem, 8) > 16 * _gathered_bytes(problem, 4):
        vector = 4
    while vector > 2 and sum(problem.loaded_words(vector).values()) > _MOST_LOADED_WORDS:
        vector //= 2
    return vector


def _gathered_bytes(problem: Problem, vector: int) -> int:
    """Those that go lane by lane, and a few more."""
    narrow = problem.narrow_accesses(vector, shift=True)
    return sum(map(problem.traffic.__getitem__, narrow)) + sum(problem.traffic.values()) // 128


def default(problem: Problem) -> Config | None:
    gpu, vector = problem.gpu, _vector(problem)
    if problem.is_fixed and 16 * problem.columns <= gpu.wave:
        vector = 1  # its time is that of one thread
    if gpu.has_vector_atomics and column.saves_atomics(problem):
        return None
    if not gpu.has_vector_atomics and any(write.combine for write in problem.kernel.writes):
        # Single atomics are quickest if a warp's lie side by side.
        return Config(unroll=unroll_for(problem, 1, 32))
    if ceil_div(problem.columns, vector) <= 2 * gpu.wave:
        return Config(vector=vector, threads_x=THREADS if problem.shares_launch else THREADS // 2)
    if streamed.pointwise(problem) or column.saves_work(problem) or column.saves_traffic(problem):
        return None
    return Config(vector=vector, unroll=base.pointwise_unroll(problem, vector))


def starting_points(problem: Problem, usual: BaseConfig) -> Iterator[Config]:
    # Column reductions leave in L2 what only another walk down the columns finds there.
    if not isinstance(usual, column.Config):
        yield Config(vector=usual.vector, unroll=2)


def fit(problem: Problem, config: Config) -> Config | None:
    return config if config.unroll * config.vector <= base.MOST_ELEMENTS else None


def lower(problem: Problem, config: Config) -> Emitted:
    flat = problem.template.flat
    lanes = problem.lanes(flat, config.vector)
    return problem.template.emit(emit_tile, flat, base.kernel_config(problem, config, lanes))
