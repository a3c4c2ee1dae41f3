"""What an emitter is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.ir.index import ONE, Expr
from spotweld.options import NumericsOptions
from spotweld.targets.cuda.vectorization import VectorFacts
from spotweld.targets.printer import Recipe


@dataclass(frozen=True)
class KernelConfig:
    """What every emitter's text depends on. Sizes that share a config share a binary."""

    lanes: VectorFacts
    unroll: int
    wide: bool  # 64-bit positions
    cluster: Expr  # the blocks that meet in shared memory
    split: bool  # blocks meet through global memory, between launches
    merging_threads: int  # that share a column's partial results
    max_threads: int
    max_registers: int
    numerics: NumericsOptions
    # Constants, or symbols that get their values at launch.
    threads_x: Expr
    threads_y: Expr
    column_parts: Expr
    row_parts: Expr

    @property
    def clustered(self) -> bool:
        return self.cluster != 1


@dataclass(frozen=True)
class Pass:
    """A device function, and how to launch it."""

    body: str
    recipe: Recipe
    blocks: Expr
    threads: Expr
    shared_bytes: Expr
    max_threads: int
    max_registers: int = 0
    cluster: Expr = ONE
    header: str = ""  # what its body needs beyond the prelude
    tensor_maps: tuple[tuple[Expr, ...], ...] = ()  # it finds them at `maps`, and is launched alone
    starts_early: bool = False  # it waits for the launch before by itself


@dataclass(frozen=True)
class Emitted:
    passes: tuple[Pass, ...]  # run one after the other
    workspace_bytes: Expr
