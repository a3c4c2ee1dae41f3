"""Rebuilds values of a Graph for one chunk of their rows, as the body of a loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Binding,
    Concat,
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Reduce,
    Reindex,
    Scatter,
    Store,
    Update,
    at,
    dense_strides,
    positions,
)
from spotweld.ir.index import ZERO, Expr, Symbol, maximum, minimum, recombine
from spotweld.ir.plan import symbols_in
from spotweld.ir.structured import Dot, Placed
from spotweld.ops import operands

# For each dimension, its position as a function of the chunk's row, or None for all of it.
Place = tuple[Expr | None, ...]


class NotRowWise(Exception):
    """A row of some value needs other rows of the large tensor."""


class ChunkBody:
    """Its inputs are the first row, the number of rows, what it writes, and what it reads."""

    def __init__(self, recomputes: Callable[[Node], bool], rows: int, written: int) -> None:
        self.builder, self.recomputes = GraphBuilder(), recomputes
        self.bounds = Symbol("start", 0, 0), Symbol("rows", 1, rows)
        self.rows = self.bounds[1].expr
        self.row = self.bounds[0].expr + positions((self.rows,))[0]
        self.first_read, self.written = 2 + written, 0
        self.read: dict[Node, Input] = {}
        self.made: dict[tuple[Node, Place], Node] = {}

    def place(self, node: Node, whole: int | None) -> Place:
        """Counts rows through all dimensions but `whole`."""
        sizes = tuple(size for dim, size in enumerate(node.shape) if dim != whole)
        place: list[Expr | None] = []
        for dim, (size, step) in enumerate(zip(sizes, dense_strides(sizes), strict=True)):
            is_slowest = all(earlier == 1 for earlier in sizes[:dim])
            row = self.row // step
            place.append(ZERO if size == 1 else row if is_slowest else row % size)
        return tuple(place if whole is None else (*place[:whole], None, *place[whole:]))

    def outside(self, node: Node) -> Node:
        """All of a tensor, which the loop gets in memory."""
        if node not in self.read:
            strides = getattr(node, "strides", None) or dense_strides(node.shape)
            position = self.first_read + len(self.read)
            self.read[node] = self.builder.derive(Input, node, position=position, strides=strides)
        return self.read[node]

    def write(self, value: Node, adds: bool = False) -> None:
        builder, strides = self.builder, dense_strides(value.shape)
        target = builder.derive(Input, value, position=2 + self.written, strides=strides)
        value = builder.map("add", target, value) if adds else value
        ready = builder.derive(Store, value, inputs=(value,), strides=strides, fresh=False)
        builder.derive(Update, target, inputs=(target, ready))
        self.written += 1

    def finish(self) -> tuple[Graph, list[Expr]]:
        """With the sizes of the outer graph that it takes last."""
        nodes = self.builder.finish([], 0).nodes
        used = symbols_in([list(vars(node).values()) for node in nodes]).difference(self.bounds)
        sizes, first = sorted(used, key=lambda x: x.serial), self.first_read + len(self.read)
        numbered = [*enumerate(self.bounds), *enumerate(sizes, first)]
        inputs = [Input(position=n, bindings=(Binding(size, "value"),)) for n, size in numbered]
        return Graph((*inputs, *nodes), (), first + len(sizes)), [size.expr for size in sizes]

    def chunk(self, node: Node, place: Place) -> Node:
        """Its first dimension has the chunk's rows, and the others are those taken whole."""
        if (node, place) not in self.made:
            self.made[node, place] = self._chunk(node, place)
        return self.made[node, place]

    def _chunk(self, node: Node, place: Place) -> Node:
        builder, free = self.builder, [dim for dim, entry in enumerate(place) if entry is None]
        shape = (self.rows, *(node.shape[dim] for dim in free))
        own = positions(shape)
        index = tuple(own[1 + free.index(d)] if x is None else x for d, x in enumerate(place))
        if isinstance(node, Constant):
            return builder.constant(node.value, node.dtype, node.device, shape)
        if isinstance(node, Iota):
            return builder.iota(at(node.value, index), node.device, shape)
        if isinstance(node, Reindex) and (self.recomputes(node) or not node.lookups):
            return self._view(node, place, shape, index)
        if not self.recomputes(node):
            return builder.reindex(self.outside(node), shape, index)
        if isinstance(node, Map):
            inputs = tuple(self.chunk(x, place) for x in node.inputs)
            return builder.add(replace(node, shape=shape, inputs=inputs))
        if isinstance(node, Reduce):
            wider = tuple(None if dim in node.dims else x for dim, x in enumerate(place))
            kept = [dim for dim, entry in enumerate(wider) if entry is None]
            x, builder.origin = self.chunk(node.inputs[0], wider), node.origin
            dims = [1 + kept.index(dim) for dim in node.dims]
            return builder.reshape(builder.reduce(node.op, x, dims, node.vector), shape)
        if isinstance(node, Concat) and node.dim in free:
            parts = tuple(self.chunk(x, place) for x in node.inputs)
            return builder.add(
                replace(node, shape=shape, inputs=parts, dim=1 + free.index(node.dim))
            )
        if isinstance(node, Scatter):
            return self._scatter(node, place, free)
        if isinstance(node, Dot) and len(place) == 2 and free == [1]:
            a, b, *added = node.inputs
            terms = [self.chunk(x, place) for x in added]
            weights = operands.placed(builder, self.outside(b.memory))
            return self.dot(node, self.placed(a, place), weights, *terms)
        raise NotRowWise

    def placed(self, operand: Placed, place: Place) -> Placed:
        value = self.chunk(operand.value, place)
        return operands.laid_out(self.builder, value, dense_strides(value.shape))

    def dot(self, like: Dot, a: Placed, b: Placed, *added: Node) -> Node:
        self.builder.origin, shape = like.origin, (a.shape[0], b.shape[1])
        inputs = (a, b, *added)
        return self.builder.add(
            replace(like, inputs=inputs, shape=shape, strides=dense_strides(shape))
        )

    def _view(self, node: Reindex, place: Place, shape: Any, index: Any) -> Node:
        source, *picks = node.inputs
        entries = [recombine(at(entry, index)) for entry in node.index]
        mask = [at(test, index) for test in node.mask]
        if self.recomputes(source) or isinstance(source, Iota | Constant):
            row, extents = positions(shape)[0], zip(entries, source.shape, strict=True)
            # A masked position may lie outside the source.
            inner = tuple(
                (_clamped(x, size) if mask else x) if x.axes <= row.axes else None
                for x, size in extents
            )
            entries = [row, *(x for x, fixed in zip(entries, inner, strict=True) if fixed is None)]
            if any(self.bounds[0] in x.symbols for x in entries):
                raise NotRowWise
            source = self.chunk(source, inner)
        else:
            source = self.outside(source)
        lookups = [(own, self.chunk(x, place)) for own, x in zip(node.lookups, picks, strict=True)]
        self.builder.origin = node.origin
        return self.builder.reindex(source, shape, entries, mask, node.fill, lookups)

    def _scatter(self, node: Scatter, place: Place, free: list[int]) -> Node:
        """As the gradient of a gather has it: each row of the values goes into the same row."""
        base, values, *_ = node.inputs
        if len(values.shape) != len(place):
            raise NotRowWise
        own = positions(values.shape)
        fixed = [dim for dim in range(len(place)) if dim not in free]
        if any((node.index[d], values.shape[d]) != (own[d], base.shape[d]) for d in fixed):
            raise NotRowWise
        inputs = tuple(self.chunk(x, place) for x in node.inputs)
        row, *rest = positions(inputs[1].shape)
        inner = tuple(rest[free.index(d)] if x is None else x for d, x in enumerate(place))
        index = (row, *(at(node.index[dim], inner) for dim in free))
        return self.builder.add(replace(node, shape=inputs[0].shape, inputs=inputs, index=index))


def _clamped(position: Expr, size: Expr) -> Expr:
    return maximum(minimum(position, size - 1), ZERO)
