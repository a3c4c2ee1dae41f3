"""GEMMs with few rows on tensor cores, with weights that are decoded in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from spotweld.ir.kernel import Load
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.skinny import (
    Copies,
    Tiling,
    emit_skinny,
    staged_bytes,
    sums_bytes,
)
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers import base
from spotweld.targets.cuda.schedulers.base import BaseConfig, Moves, ceil_div
from spotweld.targets.cuda.skinny_match import SkinnyGemm

NAME = "skinny"
_SIDES = {
    "tile_rows": tuple(range(8, 65, 8)),
    "tile_columns": tuple(range(16, 129, 16)),
    "tile_depth": (64, 128, 256, 512, 1024, 2048),
    "matrix_rows": (1, 2),
}
_LEAST_DEPTH = 256
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_EARLY_BYTES = 24 << 10  # of weights for each multiprocessor, which L2 fetches ahead of the launch
_RESERVED_BYTES = 1024  # of shared memory, for each block
_REGISTERS = (248, 200, 168, 144, 128, 96, 64, 32)
_STARTING_POINTS = 12


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    unroll: int = 1  # stages of the pipeline
    column_parts: int = 1  # blocks of a cluster, which split the sum
    matrix_rows: int = 1  # tiles of 16 lines of weights that a warp takes
    # A block's few lines, its lines of weights, and the depth of a stage.
    tile_rows: int = 0
    tile_columns: int = 0
    tile_depth: int = 0

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile_rows, self.tile_columns, self.tile_depth, 16 * self.matrix_rows)


def accepts(problem: Problem) -> bool:
    """The sum must be a whole number of rounds, in which a warp takes four runs."""
    skinny = problem.template.skinny
    return bool(skinny and problem.known.stand_in(skinny.gemm.depth) % (4 * skinny.run) == 0)


def _skinny(problem: Problem) -> SkinnyGemm:
    assert problem.template.skinny is not None
    return problem.template.skinny


# What a config takes. The choice of a default asks for each of these hundreds of times.


@lru_cache(maxsize=8)
def _sizes(problem: Problem) -> tuple[int, ...]:
    """The batch, the few lines, the lines of weights, and the depth."""
    skinny = _skinny(problem)
    return tuple(
        n.evaluate(problem.sizes) for n in (*skinny.result.kernel.extents, skinny.gemm.depth)
    )


@lru_cache(maxsize=16)
def _copies(problem: Problem, depth: int) -> Copies:
    every = _skinny(problem).runs(depth)
    return tuple(tuple(runs.copy_bytes(x, problem.known) for x in runs.streams) for runs in every)


@lru_cache(maxsize=64)
def _stage_bytes(problem: Problem, few: int, lines: int, depth: int) -> tuple[int, int]:
    """Of the few lines, and of the weights."""
    skinny, found = _skinny(problem), [0, 0]
    every = zip(skinny.gemm.operands, skinny.runs(depth), _copies(problem, depth), strict=True)
    for operand, runs, sizes in every:
        is_weights, staged = skinny.is_weights(operand), itertools.compress(runs.streams, sizes)
        found[is_weights] += sum(
            staged_bytes(runs, x, lines if is_weights else few) for x in staged
        )
    return found[0], found[1]


def _stage(problem: Problem, c: Config) -> tuple[int, int]:
    return _stage_bytes(problem, c.tile_rows, c.tile_columns, c.tile_depth)


def _blocks(problem: Problem, c: Config) -> int:
    batch, rows, columns, _ = _sizes(problem)
    return batch * ceil_div(rows, c.tile_rows) * ceil_div(columns, c.tile_columns) * c.column_parts


def _steps(problem: Problem, c: Config) -> int:
    return ceil_div(_sizes(problem)[3], c.tile_depth * c.column_parts)


def _accumulators(problem: Problem, c: Config) -> int:
    return len(_skinny(problem).gemm.sums) * c.matrix_rows * c.tile_rows // 2


def _room(problem: Problem, resident: int) -> int:
    """The shared memory that each of so many blocks can have on one multiprocessor."""
    return (problem.gpu.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES


def _resident(problem: Problem, c: Config) -> int:
    """How many blocks a multiprocessor is meant to hold. Zero if even one would spill."""
    skinny, gpu = _skinny(problem), problem.gpu
    wanted = max(ceil_div(_blocks(problem, c), gpu.multiprocessors), 1 + problem.shares_launch)
    sums = sums_bytes(skinny, c.tiling, c.threads_x, c.column_parts)
    shared = max(c.unroll * sum(_stage(problem, c)), sums) + _RESERVED_BYTES
    registers = _accumulators(problem, c) + c.tile_rows * skinny.run // 32 + 70
    threads = gpu.occupancy(registers) if registers <= _REGISTERS[0] else 0
    return min(wanted, (gpu.shared_bytes + _RESERVED_BYTES) // shared, threads // c.threads_x)


def _cycles(problem: Problem, c: Config) -> float:
    """Of the busiest multiprocessor. The constants are fitted to 500 timings on an H200."""
    skinny, gpu, resident = _skinny(problem), problem.gpu, _resident(problem, c)
    blocks, steps, (few, weights) = _blocks(problem, c), _steps(problem, c), _stage(problem, c)
    turns, warps = ceil_div(blocks, gpu.multiprocessors), resident * c.threads_x // 32
    matrices = [x for x in skinny.gemm.operands if skinny.is_weights(x)]
    decoded = sum(not isinstance(x.value, Load) for x in matrices)
    fragments, across = c.tile_columns * c.tile_depth / 256, c.tile_rows / 8
    stage = fragments * (22 * decoded + across * (4.7 * len(matrices) + 2 / c.matrix_rows))
    stage += (few + weights) / 320 + 1.9 * c.threads_x
    # Four schedulers share the warps. Other warps hide latencies, and other blocks hide barriers.
    issue = turns * steps * stage * ceil_div(warps, 4) / warps * (1 + 1.4 / warps + 0.27 / resident)
    lines = c.tile_columns * len(matrices)
    memory = blocks * steps * (weights + 8 * lines) / (19 * gpu.multiprocessors)
    from_l2 = turns * steps * (few + weights) / 50
    overhead = (4000 + 2900 * (c.column_parts > 1)) * ceil_div(turns, resident)
    total = (issue**4 + memory**4 + from_l2**4) ** 0.25 + overhead
    # The others in its launch would have to wait for a block that fills a multiprocessor.
    return total * (2 if problem.shares_launch and resident == 1 else 1)


def _candidates(problem: Problem) -> Iterator[Config]:
    """Each has as many stages as leave room for the blocks that its multiprocessor gets."""
    few, run = ceil_div(max(_sizes(problem)[1], 1), 8) * 8, _skinny(problem).run
    # Kernels can share a launch only if their blocks and clusters are alike.
    warps, parts = ((8,), (1,)) if problem.shares_launch else (range(2, 17), (1, 2))
    # Stages of one round are slow, but may be all that a small shared memory holds.
    least = 8 * run if _FEWEST_STAGES * 32 * few * run <= problem.gpu.shared_bytes else 4 * run
    depths = [depth for depth in _SIDES["tile_depth"] if least <= depth <= 64 * run]
    depths = [x for x in depths if all(16 in sizes for sizes in _copies(problem, x))]
    shapes = itertools.product(_SIDES["tile_columns"], _SIDES["matrix_rows"], (1, 2, 4, 8))
    for (lines, tiles, layers), split, depth in itertools.product(shapes, parts, depths):
        count = lines // (16 * tiles) * layers
        if count not in warps:
            continue
        c = Config(
            vector=2, unroll=_FEWEST_STAGES, threads_x=32 * count, column_parts=split,
            matrix_rows=tiles, tile_rows=few, tile_columns=lines, tile_depth=depth,
        )  # fmt: skip
        if fit(problem, c) and (resident := _resident(problem, c)):
            fitting = _room(problem, resident) // max(sum(_stage(problem, c)), 1)
            yield replace(c, unroll=max(min(fitting, _MOST_STAGES, _steps(problem, c) + 1), 2))


def default(problem: Problem) -> Config | None:
    skinny, (batch, _, _, depth) = _skinny(problem), _sizes(problem)
    # The row schedulers run a GEMV of halves as quickly, and can take its norm too.
    is_gemv = skinny.result.kernel.extents[1].constant in (1, 2)
    if depth < _LEAST_DEPTH or (not skinny.is_quantised and (is_gemv or batch > 1)):
        return None
    return min(_candidates(problem), key=lambda c: _cycles(problem, c), default=None)


def starting_points(problem: Problem, usual: BaseConfig) -> list[Config]:
    return sorted(_candidates(problem), key=lambda c: _cycles(problem, c))[:_STARTING_POINTS]


def neighbours(config: Config, radius: int) -> Moves:
    return base.moves(config, radius, {**base.LADDERS, **_SIDES})


def fit(problem: Problem, config: Config) -> Config | None:
    c = config
    if any(getattr(c, side) not in ladder for side, ladder in _SIDES.items()):
        return None
    abreast, rest = divmod(c.tile_columns, 16 * c.matrix_rows)
    if rest or c.threads_x % (32 * abreast) or c.threads_x > 512 or c.unroll < 2:
        return None
    if c.tile_depth % (4 * _skinny(problem).run * c.tiling.layers(c.threads_x)):
        return None
    if c.column_parts > problem.gpu.max_cluster or c.tile_columns % (c.column_parts * c.vector):
        return None
    return c if _accumulators(problem, c) <= 128 else None


def lower(problem: Problem, config: Config) -> Emitted:
    skinny, gpu, resident = _skinny(problem), problem.gpu, max(_resident(problem, config), 1)
    own = base.kernel_config(problem, config, problem.tile_lanes(skinny.result, config.vector))
    # Left to itself, the compiler would save registers for blocks that will never come.
    most = next(n for n in _REGISTERS if gpu.occupancy(n) >= resident * config.threads_x)
    own, tiling = replace(own, max_registers=config.max_registers or most), config.tiling
    if gpu.has_dependent_launch:
        at_once = _blocks(problem, config) * _stage(problem, config)[1]
        early = round(_EARLY_BYTES * gpu.multiprocessors / max(at_once, 1))
        # Blocks that start early would crowd onto the first multiprocessors to fall idle.
        least = 0 if problem.shares_launch else _room(problem, resident + 1) + 128
        tiling = tiling._replace(early=min(max(early, 1), _MOST_STAGES), least_bytes=least)
    copies = _copies(problem, config.tile_depth)
    return problem.template.emit(emit_skinny, problem.kernel, skinny, own, tiling, copies)
