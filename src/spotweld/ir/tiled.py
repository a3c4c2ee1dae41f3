"""Generated attention in a Graph. `ops/flash.py` builds these nodes, and they become a TileKernel.

A score function or a mask is made of ordinary nodes, over (batch, heads, queries, keys). Those that
follow from `Scores` exist only inside a `Tiled` node, and are never stored.
"""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.ir.graph import Node, Shape
from spotweld.ir.index import Expr
from spotweld.ir.structured import Structured


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Paged(Node):
    """Keys or values in a GPU's forward kernel, which stand where a Placed would.

    Its inputs are in memory: a pool of (pages, heads, lines, width), and each sequence's pages.
    """


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scores(Node):
    """`a @ b.T` in float32, of a Placed with a line for each query and one with one for each key.

    Either may have fewer heads, each of which serves a run of them. The second may have one batch.
    """


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Unmasked(Node):
    """Whether a score counts: in a block that is visited, and full or allowed by the mask."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BelowTop(Node):
    """`exp(scale * (x - top))`, where `top` is the greatest of a query's scores."""

    scale: float


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class OverKeys(Node):
    """The "sum" or the "max" over the last dimension, which stays."""

    op: str


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Weighted(Node):
    """`weights @ matrix` in float32, with the matrix Placed.

    In a transposed Tiled it is `weights.T @ matrix`, summed over the heads that share their keys.
    """


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Tiled(Structured):
    """One kernel's results, which come first among its inputs. Its shape is that of the scores.

    The rest are lists of blocks to visit, in threes: the length, and each entry's number and kind.
    Those have the dimensions (batch, heads, blocks of rows, entries), or size one in any of them.
    Rows are queries, or if it is transposed, keys.
    """

    layouts: tuple[Shape, ...]  # the strides of each result
    block: tuple[int, int]  # queries and keys
    key_heads: Expr | None = None  # of its results, given only if it is transposed
    is_isolated: bool = False  # see TileKernel

    @property
    def results(self) -> tuple[Node, ...]:
        return self.inputs[: len(self.layouts)]

    @property
    def visits(self) -> list[tuple[Node, ...]]:
        return [self.inputs[at : at + 3] for at in range(len(self.layouts), len(self.inputs), 3)]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Part(Node):
    """One of the results of the Tiled `inputs[0]`."""

    position: int
