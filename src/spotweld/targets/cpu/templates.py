"""The kernels that are written around loops of their own: attention, and GEMMs with few rows."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.ir.index import Expr
from spotweld.ir.skinny import SkinnyKernel
from spotweld.ir.tiles import TileKernel
from spotweld.targets.cpu import prelude
from spotweld.targets.cpu.emit import Source
from spotweld.targets.cpu.skinny import SkinnyWriter, skinny_work
from spotweld.targets.cpu.tiles.plan import TilePlan, work_of
from spotweld.targets.cpu.tiles.steps import emit_tiles

Templated = TileKernel | SkinnyKernel


@dataclass(frozen=True)
class Instance:
    """It leaves only the number of workers to the launch."""

    head: str
    source: Source
    work: Expr  # in points of a cheap kernel


def instantiate(kernel: Templated, vector_bytes: int) -> Instance:
    if isinstance(kernel, TileKernel):
        plan = TilePlan(kernel, vector_bytes)
        return Instance(prelude.for_tiles(plan), emit_tiles(plan), work_of(kernel))
    writer = SkinnyWriter(kernel, vector_bytes)
    return Instance(prelude.for_skinny(writer), writer.emit(), skinny_work(kernel))
