"""Scatter-adds into small tables, of which each block keeps a copy in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from spotweld.ir.kernel import Write
from spotweld.targets.cuda.codegen.histogram import emit_histogram
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import base
from spotweld.targets.cuda.schedulers.base import BaseConfig, ceil_div, power_of_two_below

NAME = "histogram"
neighbours = base.moves
_THREADS = 512
_MOST_BYTES, _REPLICATED_BYTES = 96 << 10, 48 << 10  # of a block's tables
_COLLISIONS = 32  # additions into each element, from which the copies cost less than they save


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    unroll: int = 1
    column_parts: int = 1  # blocks


def _tables(problem: Problem) -> dict[int, int]:
    """The bytes of each slot that is only added to, smallest first, while they fit."""
    kernel, found = problem.kernel, dict[int, int]()
    others = {x.slot for x in kernel.accesses if not (isinstance(x, Write) and x.combine == "sum")}
    sizes = (
        (ceil_div(table.span.evaluate(problem.sizes), 32) * 32 * table.dtype.size, slot)
        for slot in {write.slot for write in kernel.writes} - others
        if (table := kernel.buffers[slot]).span.constant or not problem.known.is_open
    )
    for size, slot in sorted(sizes):
        if 0 < size <= min(_MOST_BYTES, problem.gpu.shared_bytes) - sum(found.values()):
            found[slot] = size
    return found


def accepts(problem: Problem) -> bool:
    kernel = problem.kernel
    return kernel.schedule == "tile" and bool(kernel.columns and _tables(problem))


def _vector(problem: Problem) -> int:
    """The widest that suits the other accesses, since additions go lane by lane in any case."""
    tables = _tables(problem)
    traffic = {x: size for x, size in problem.traffic.items() if x.slot not in tables}
    for vector in (n for n in (8, 4, 2) if n <= max(problem.widest_vector, 4)):
        slow = sum(traffic.get(x, 0) for x in problem.narrow_accesses(vector, shift=True))
        if 3 * slow <= sum(traffic.values()):
            return vector
    return 1


def _config(problem: Problem) -> Config:
    vector, threads = _vector(problem), base.THREADS if problem.shares_launch else _THREADS
    steps, most = max(ceil_div(problem.columns, threads * vector), 1), problem.gpu.wave // threads
    # Each block ends with atomics on the same few addresses, so it should take some steps.
    most = min(most, max(steps // 4, 2 * problem.gpu.multiprocessors))
    unroll = min(base.pointwise_unroll(problem, vector), power_of_two_below(steps // most))
    return Config(vector=vector, threads_x=threads, unroll=unroll, column_parts=min(steps, most))


def default(problem: Problem) -> Config | None:
    smallest = problem.kernel.buffers[next(iter(_tables(problem)))].span.evaluate(problem.sizes)
    additions = problem.columns * problem.template.points
    return _config(problem) if additions >= _COLLISIONS * smallest else None


def starting_points(problem: Problem, usual: BaseConfig) -> Iterator[Config]:
    if not isinstance(usual, Config):
        yield _config(problem)


def fit(problem: Problem, config: Config) -> Config | None:
    return config if config.unroll * config.vector <= base.MOST_ELEMENTS else None


def lower(problem: Problem, config: Config) -> Emitted:
    flat, tables = problem.template.flat, _tables(problem)
    replicas = min(power_of_two_below(_REPLICATED_BYTES // sum(tables.values())), 32)
    lanes = problem.lanes(flat, config.vector)
    own = base.kernel_config(problem, config, lanes, ["column_parts"], split=True)
    return problem.template.emit(emit_histogram, flat, own, tuple(tables), replicas)
