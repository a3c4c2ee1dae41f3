"""Applies a Graph that was traced for one score to all of them, as nodes of an outer Graph.

Each node gains four leading dimensions, which have size one where it does not vary.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from spotweld.frontend.lowering import Unsupported
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Concat,
    Constant,
    Iota,
    Lookup,
    Map,
    Node,
    Reindex,
    Scalar,
    Shape,
    at,
    positions,
)
from spotweld.ir.index import ONE, ZERO, Axis, DataAxis, Expr, within

RANK = 4


class Vmap:
    """`inputs` has the outer node for each Input, with the leading dimensions, or a Python value.

    What follows from those in `wide` is computed in float32, though it was traced in halves.
    """

    def __init__(
        self, builder: GraphBuilder, device: str, inputs: Mapping[Node, Node], wide: Sequence[Node]
    ) -> None:
        self.builder, self.device, self.made, self.wide = builder, device, dict(inputs), set(wide)

    def __getitem__(self, node: Node) -> Node:
        if node not in self.made:
            is_pointwise = isinstance(node, Constant | Iota | Scalar | Map | Reindex | Concat)
            if not is_pointwise or getattr(node, "op", "") == "random":
                raise Unsupported(f"{node.origin.op} in its function is not pointwise")
            self.made[node] = self._build(node, [self[x] for x in node.inputs])
        return self.made[node]

    def index(
        self, picks: Sequence[Node], shape: Shape, wraps: bool = True
    ) -> tuple[Shape, list[tuple[Lookup, Node]]]:
        """The index and the lookups with which these outer nodes pick from a tensor."""
        index, lookups = [], []
        for pick, size in zip(picks, shape, strict=False):
            if (known := _as_position(pick, size)) is None:
                lookups.append((Lookup(axis := DataAxis(size), wraps), pick))
                known = axis.expr
            index.append(known)
        return tuple(index), lookups

    def _build(self, node: Node, inputs: list[Node]) -> Node:
        builder = self.builder
        if isinstance(node, Scalar):
            number = builder.add(replace(node, inputs=tuple(inputs)))
            return builder.broadcast(number, (ONE,) * RANK)
        sizes = zip(*(x.shape[:RANK] for x in inputs), (ONE,) * RANK, strict=True)
        lead = tuple(next((n for n in own if n != 1), ONE) for own in sizes)
        shape = (*lead, *node.shape)
        own = positions(shape)[RANK:]
        if self.wide.intersection(node.inputs):
            self.wide.add(node)
        if isinstance(node, Constant):
            return builder.constant(node.value, node.dtype, self.device, shape)
        if isinstance(node, Iota):
            return builder.iota(at(node.value, own), self.device, shape)
        if isinstance(node, Reindex):
            return self._reindex(node, inputs, shape)
        inputs = [builder.broadcast(x, (*lead, *x.shape[RANK:])) for x in inputs]
        if isinstance(node, Concat):
            return builder.concat(inputs, node.dim + RANK, shape)
        assert isinstance(node, Map)
        dtype = node.dtype.compute if node in self.wide else node.dtype
        if node.op == "cast":
            return builder.cast(inputs[0], dtype)
        return builder.map(node.op, *inputs, dtype=dtype)

    def _reindex(self, node: Reindex, inputs: list[Node], shape: Shape) -> Node:
        (source, *picks), own = inputs, positions(shape)
        found: dict[Axis, Expr] = {}
        lookups: list[Any] = []
        for lookup, pick in zip(node.lookups, picks, strict=True):
            pick = self.builder.broadcast(pick, shape)
            if (known := _as_position(pick, lookup.axis.extent)) is None:
                lookups.append((lookup, pick))
            else:
                found[lookup.axis] = known
        lead = (ZERO if n == 1 else i for n, i in zip(source.shape[:RANK], own, strict=False))
        index, mask = ([at(x, own[RANK:], found) for x in part] for part in (node.index, node.mask))
        return self.builder.reindex(source, shape, (*lead, *index), mask, node.fill, lookups)


def _as_position(pick: Node, size: Expr) -> Expr | None:
    """A position that is known to be in range needs no lookup, and lets loads be vectorised."""
    if isinstance(pick, Constant):
        value = ZERO + int(pick.value)
    elif isinstance(pick, Iota):
        value = pick.value
    elif isinstance(pick, Map) and pick.op == "cast" and pick.dtype in (DType.I32, DType.I64):
        return _as_position(pick.inputs[0], size)
    elif isinstance(pick, Reindex) and not (pick.mask or pick.lookups):
        inner = _as_position(pick.inputs[0], size)
        return None if inner is None else at(inner, pick.index)
    else:
        return None
    return value if within(value, size) else None
