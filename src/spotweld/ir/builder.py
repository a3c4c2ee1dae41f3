"""Builds a Graph, sharing equal nodes and composing views as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Call,
    Concat,
    Constant,
    Donated,
    External,
    Graph,
    Input,
    Iota,
    Lookup,
    Map,
    Node,
    Origin,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Shape,
    Store,
    Update,
    at,
    dense_strides,
    leaves,
    positions,
)
from spotweld.ir.index import ONE, ZERO, Expr, dot, minimum, nonnegative, product, repetition
from spotweld.ir.ops import PRIMITIVES, identity

N = TypeVar("N", bound=Node)
Lookups = Sequence[tuple[Lookup, Node]]
MAX_REPETITION = 128  # unchecked, an index grows exponentially along a chain of shuffles


class GraphBuilder:
    def __init__(self) -> None:
        self.origin = Origin()  # given to every new node
        self._nodes: list[Node] = []
        self._shared: dict[tuple[Any, ...], Any] = {}

    def add(self, node: N) -> N:
        """Append a node, or return an equal one that is already there."""
        is_unique = isinstance(node, Call | External | Update | Donated)
        if is_unique or (isinstance(node, Store) and node.fresh):
            self._nodes.append(node)
            return node
        # `hex` tells 0.0 from -0.0, and makes NaN equal to itself.
        fields = (v for name, v in vars(node).items() if name != "origin")
        key = (type(node), *(v.hex() if isinstance(v, float) else v for v in fields))
        if key not in self._shared:
            self._shared[key] = node
            self._nodes.append(node)
        return self._shared[key]

    def derive(self, kind: type[N], like: Node, **fields: Any) -> N:
        """A new node, by default with the shape, type and device of another."""
        defaults: dict[str, Any] = {"shape": like.shape, "dtype": like.dtype, "device": like.device}
        return self.add(kind(**defaults | fields, origin=self.origin))

    def rebuild(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        return self.add(node if inputs == node.inputs else replace(node, inputs=inputs))

    def finish(self, outputs: Sequence[Any], arity: int) -> Graph:
        """The graph, without the nodes that nothing needs."""
        live = {out for out in leaves(outputs) if isinstance(out, Node)}
        for node in reversed(self._nodes):
            if node in live or _has_effect(node):
                live.update((node, *node.inputs))
        return Graph(tuple(n for n in self._nodes if n in live), tuple(outputs), arity)

    # Values

    def constant(self, value: float, dtype: DType, device: str, shape: Shape = ()) -> Node:
        value = dtype.convert(value)
        return self.add(
            Constant(value=value, dtype=dtype, device=device, shape=shape, origin=self.origin)
        )

    def full_like(self, like: Node, value: float, dtype: DType | None = None) -> Node:
        return self.constant(value, dtype or like.dtype, like.device, like.shape)

    def iota(self, value: Expr, device: str, shape: Shape = ()) -> Node:
        if value.constant is not None:
            return self.constant(value.constant, DType.I64, device, shape)
        return self.add(
            Iota(value=value, dtype=DType.I64, device=device, shape=shape, origin=self.origin)
        )

    def map(self, op: str, *inputs: Node, dtype: DType | None = None) -> Node:
        dtype = dtype or (DType.BOOL if PRIMITIVES[op].predicate else inputs[-1].dtype)
        return self.derive(Map, inputs[-1], op=op, inputs=inputs, dtype=dtype)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype is dtype:
            return x
        if isinstance(x, Constant) and not x.dtype.is_float and not dtype.is_narrow:
            return self.full_like(x, x.value, dtype)
        return self.map("cast", x, dtype=dtype)

    # Views

    def reindex(
        self,
        x: Node,
        shape: Shape,
        index: Sequence[Expr],
        mask: Sequence[Expr] = (),
        fill: float = 0,
        lookups: Lookups = (),
    ) -> Node:
        index, fill = tuple(index), x.dtype.convert(fill)
        mask = tuple(test for test in mask if not nonnegative(test))
        if ZERO in shape or any(nonnegative(-1 - test) for test in mask):
            return self.constant(fill, x.dtype, x.device, shape)
        if not mask and not lookups:
            if shape == x.shape and index == positions(shape):
                return x
            if isinstance(x, Constant):
                return self.constant(x.value, x.dtype, x.device, shape)
            if isinstance(x, Iota):
                return self.iota(at(x.value, index), x.device, shape)
        if isinstance(x, Reindex) and not x.lookups and not (x.mask and mask):
            composed = [at(entry, index) for entry in x.index]
            if repetition(composed) <= MAX_REPETITION:
                if x.mask:
                    mask, fill = tuple(at(test, index) for test in x.mask), x.fill
                return self.reindex(x.inputs[0], shape, composed, mask, fill, lookups)
        return self.derive(
            Reindex,
            x,
            shape=shape,
            inputs=(x, *(positions for _, positions in lookups)),
            index=index,
            mask=mask,
            fill=fill if mask else 0,
            lookups=tuple(lookup for lookup, _ in lookups),
        )

    def broadcast(self, x: Node, shape: Shape) -> Node:
        return self.spread(x, shape, range(len(shape) - len(x.shape), len(shape)))

    def spread(self, x: Node, shape: Shape, dims: Iterable[int]) -> Node:
        """A broadcast in which the dimensions of `x` become `dims`."""
        own, index = positions(shape), []
        for size, dim in zip(x.shape, dims, strict=True):
            # A size such as `n // 2` may be traced as one, and broadcast, yet stay symbolic.
            may_be_one = size != shape[dim] and size.hint == 1
            position = minimum(own[dim], size - 1) if may_be_one else own[dim]
            index.append(ZERO if size == 1 else position)
        return self.reindex(x, shape, index)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = tuple(x.shape[dim] for dim in order)
        own = positions(shape)
        return self.reindex(x, shape, [own[order.index(dim)] for dim in range(len(order))])

    def transpose(self, x: Node) -> Node:
        """Swaps the last two dimensions."""
        *batch, rows, columns = range(len(x.shape))
        return self.permute(x, (*batch, columns, rows))

    def slice(self, x: Node, dim: int, start: Expr, length: Expr, step: Expr = ONE) -> Node:
        shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
        index = list(positions(shape))
        index[dim] = start + index[dim] * step
        return self.reindex(x, shape, index)

    def reshape(self, x: Node, shape: Shape) -> Node:
        own, index = positions(shape), [ZERO] * len(x.shape)
        for old, new in _matching_runs(x.shape, shape):
            flat = dot((own[d] for d in new), dense_strides(tuple(shape[d] for d in new)))
            strides = dense_strides(tuple(x.shape[d] for d in old))
            for dim, stride in zip(old, strides, strict=True):
                index[dim] = flat // stride if dim == old[0] else flat // stride % x.shape[dim]
        return self.reindex(x, shape, index)

    # Everything else

    def concat(self, parts: Sequence[Node], dim: int, shape: Shape) -> Node:
        filled = tuple(part for part in parts if ZERO not in part.shape)
        if not filled:
            return self.constant(0, parts[0].dtype, parts[0].device, shape)
        if len(filled) == 1:
            return filled[0]
        return self.derive(Concat, filled[0], shape=shape, inputs=filled, dim=dim)

    def reduce(self, op: str, x: Node, dims: Iterable[int], vector: int = 0) -> Node:
        dims = tuple(sorted(dim for dim in dims if x.shape[dim] != 1))
        shape = tuple(ONE if dim in dims else size for dim, size in enumerate(x.shape))
        finds_position = op in ("argmax", "argmin")
        dtype = DType.I64 if finds_position else x.dtype
        if ZERO in x.shape or (finds_position and not dims):
            return self.constant(identity(op, dtype), dtype, x.device, shape)
        if not dims:
            return self.map("sub", x, x) if op == "m2" else x
        return self.derive(
            Reduce, x, shape=shape, dtype=dtype, inputs=(x,), op=op, dims=dims, vector=vector
        )

    def count(self, x: Node, dims: Iterable[int], like: Node) -> Node:
        """How many elements a reduction of `x` takes in, with the shape and type of `like`."""
        size = product(x.shape[dim] for dim in dims)
        return self.cast(self.iota(size, like.device, like.shape), like.dtype)

    def scan(self, op: str, x: Node, dim: int) -> Node:
        if ZERO in x.shape or x.shape[dim] == 1:
            return x
        return self.derive(Scan, x, inputs=(x,), op=op, dim=dim)

    def scatter(
        self,
        base: Node,
        values: Node,
        index: Sequence[Expr],
        lookups: Lookups = (),
        combine: str | None = None,
    ) -> Node:
        if ZERO in values.shape:
            return base
        if (
            isinstance(values, Scatter)
            and not (lookups or combine)
            and values.inputs[0] is self.reindex(base, values.shape, index)
        ):
            # A view is written to and put back, which is a write to the whole.
            inner = list(zip(values.lookups, values.inputs[2:], strict=True))
            composed = [at(entry, values.index) for entry in index]
            return self.scatter(base, values.inputs[1], composed, inner, values.combine)
        return self.derive(
            Scatter,
            base,
            inputs=(base, values, *(positions for _, positions in lookups)),
            index=tuple(index),
            lookups=tuple(lookup for lookup, _ in lookups),
            combine=combine,
        )


def _has_effect(node: Node) -> bool:
    if isinstance(node, External):
        return isinstance(node, Input) or bool(node.bindings)
    return isinstance(node, Update) or (isinstance(node, Call) and node.ordered)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair runs of dimensions of two shapes that provably hold equally many elements."""
    left = [dim for dim, size in enumerate(old) if size != 1]
    right = [dim for dim, size in enumerate(new) if size != 1]
    runs = []
    while left:
        i, j = next(
            (
                (i, j)
                for i in range(1, len(left))
                for j in range(1, len(right))
                if product(old[d] for d in left[:i]) == product(new[d] for d in right[:j])
            ),
            (len(left), len(right)),
        )
        runs.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return runs
