"""Pointwise kernels with a transposed input, coalesced by square tiles in shared memory."""

from __future__ import annotations

import math

from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.transpose import TILE_SIDE, emit_transpose
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers.base import BaseConfig, kernel_config, moves

NAME = "transpose"
neighbours = moves


class Config(BaseConfig):
    """The tile's size is fixed, so the block's settles how many vectors a thread takes."""


def accepts(problem: Problem) -> bool:
    return problem.template.tiles is not None


def default(problem: Problem) -> Config | None:
    assert problem.template.tiles is not None
    sides = [side.evaluate(problem.sizes) for side in problem.template.tiles[0].kernel.extents[1:]]
    # A plane that fills a third of one tile is gathered from L1 more quickly.
    is_small = max(sides) < TILE_SIDE and 3 * math.prod(sides) < TILE_SIDE**2
    # So are wide elements whose aligned rows would leave most of a second tile idle.
    spills_over = problem.widest_vector <= 4 and sides[1] in range(TILE_SIDE + 4, 90, 4)
    fills_tiles = 4 * min(sides) >= TILE_SIDE and not (is_small or spills_over)
    return Config(vector=problem.widest_vector) if fills_tiles else None


def starting_points(problem: Problem, usual: BaseConfig) -> list[Config]:
    return []


def fit(problem: Problem, config: Config) -> Config | None:
    return config if config.threads_x in (128, 256, 512) else None


def lower(problem: Problem, config: Config) -> Emitted:
    tiles = problem.template.tiles
    assert tiles is not None
    lanes, swapped_lanes = (problem.tile_lanes(flat, config.vector) for flat in tiles)
    own = kernel_config(problem, config, lanes)
    return problem.template.emit(emit_transpose, *tiles, own, swapped_lanes)
