"""Stage: one loop nest that fills a buffer. Fusion merges stages into kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from spotweld.ir.graph import Concat, Node, Shape, dense_strides
from spotweld.ir.index import ZERO, Axis, Expr, Symbol, dot, product
from spotweld.ir.plan import Buffer, Invoke, Receive, View, buffer_of


@dataclass(frozen=True)
class Home:
    """Where a value lies in memory."""

    buffer: Buffer
    strides: Shape
    offset: Expr = ZERO

    def at(self, index: Shape) -> Expr:
        return self.offset + dot(index, self.strides)


class Role(Enum):
    DEFINE = "define"  # computes `node` and gives it its home
    COPY = "copy"  # fills a whole buffer with `node`, wherever that is from
    PART = "part"  # the same, but other stages may write to the buffer, and readers wait
    SCATTER = "scatter"  # makes the writes of the Scatter `node`
    UPDATE = "update"  # overwrites an input of the graph


@dataclass(frozen=True, eq=False)
class Stage:
    node: Node
    role: Role
    target: Home
    index: Shape  # the position in what is looped over: for a reduction, its input
    axes: tuple[Axis, ...]  # from slowest to fastest in memory
    reduced: frozenset[Axis] = frozenset()
    offset: Expr = ZERO  # of the write
    reads: tuple[tuple[Buffer, Expr], ...] = ()
    computed: frozenset[Node] = frozenset()
    symbols: frozenset[Symbol] = frozenset()
    pinned: bool = False  # the target's layout is not ours to choose
    order: int = 0

    @property
    def overwrites(self) -> bool:
        return self.role in (Role.SCATTER, Role.UPDATE)

    @property
    def points(self) -> int:
        return product(axis.extent for axis in self.axes).hint

    def split(self, pieces: Mapping[Axis, list[Axis]]) -> Stage:
        """The same stage with each given axis replaced by the digits in `pieces`."""
        if not any(axis in pieces for axis in self.axes):
            return self
        values = {axis: flattened(digits) for axis, digits in pieces.items()}

        def digits(axes: Iterable[Axis]) -> list[Axis]:
            return [digit for axis in axes for digit in pieces.get(axis, [axis])]

        axes, reduced = tuple(digits(self.axes)), frozenset(digits(self.reduced))
        return replace(self.substituted(values), axes=axes, reduced=reduced)

    def substituted(self, values: Mapping[Axis, Expr]) -> Stage:
        return replace(
            self,
            index=tuple(entry.substitute(values) for entry in self.index),
            offset=self.offset.substitute(values),
            reads=tuple((buffer, offset.substitute(values)) for buffer, offset in self.reads),
        )


def flattened(axes: Iterable[Axis]) -> Expr:
    """The position among all points of some axes, slowest first."""
    axes = list(axes)
    return dot((axis.expr for axis in axes), dense_strides(tuple(axis.extent for axis in axes)))


def bytes_touched(buffer: Buffer, offset: Expr) -> int:
    points = product(axis.extent for axis in offset.axes).hint
    return min(points, buffer.span.hint) * buffer.dtype.size


@dataclass(frozen=True)
class StageGraph:
    """A graph as stages and calls, in an order in which they could run."""

    arity: int
    inputs: tuple[Receive, ...]
    work: tuple[Stage | Invoke, ...]
    homes: Mapping[Node, Home]
    outputs: tuple[Any, ...]

    @property
    def concats(self) -> set[Buffer]:
        """The buffers that concats fill, and that nothing else writes."""
        found = {home.buffer for node, home in self.homes.items() if isinstance(node, Concat)}
        stages = (x for x in self.work if isinstance(x, Stage) and x.role is not Role.PART)
        return found.difference(stage.target.buffer for stage in stages)

    @property
    def returned(self) -> list[Buffer]:
        return [buffer_of(out) for out in self.outputs if isinstance(out, Buffer | View)]
