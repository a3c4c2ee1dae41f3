"""The collectives that move one rank's value from one placement to another."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from spotweld.frontend.collectives import start_and_wait
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.mesh import Line
from spotweld.ir.graph import Node, Shape, dense_strides
from spotweld.ir.index import ONE, ZERO, Expr, as_expr, exact_quotient
from spotweld.ops import operands
from spotweld.torch_shim import distributed


def share(c: Lowering, size: Expr, count: int, dim: int) -> Expr:
    """One rank's part of a dimension."""
    if (exact := exact_quotient(size, as_expr(count))) is not None:
        return exact
    c.require(
        -(size % count),
        lambda: f"dimension {dim} must divide among {count} ranks, as size {size.hint} does not",
    )
    return c.size(size // count, "")


def _with(shape: Shape, dim: int, *sizes: Expr) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


class Transfers:
    """Along one axis of the mesh. What travels is contiguous, whatever a rank's own layout."""

    def __init__(self, c: Lowering, line: Line) -> None:
        self.c, self.line, self.count = c, line, as_expr(line.size)

    def own_part(self, x: Value, dim: int) -> Value:
        length = share(self.c, x.shape[dim], self.line.size, dim)
        return replace(x, node=self.c.builder.slice(x.node, dim, length * self.line.place, length))

    def stacked(self, x: Value) -> Value:
        """Each rank's value, along a new first dimension."""
        one = replace(x, node=self.c.builder.reshape(x.node, (ONE, *x.shape)), order=None)
        node = self._run("all_gather_into_tensor", one, (self.count, *x.shape), self.line.size)
        return replace(one, node=node)

    def all_gather(self, x: Value, dim: int) -> Value:
        return replace(x, node=self._joined(self.stacked(x).node, dim))

    def all_to_all(self, x: Value, old: int, new: int) -> Value:
        parts, ones = self._parts(x, new), [1] * self.line.size
        node = self._run("all_to_all_single", parts, parts.shape, ones, ones)
        return replace(x, node=self._joined(node, old))

    def all_reduce(self, x: Value) -> Value:
        return replace(x, node=self._run("all_reduce", x, x.shape, "sum"))

    def reduce_scatter(self, x: Value, dim: int) -> Value:
        parts = self._parts(x, dim)
        shape = parts.shape[1:]
        node = self._run("reduce_scatter_tensor", parts, (ONE, *shape), "sum", self.line.size)
        return replace(x, node=self.c.builder.reshape(node, shape))

    def _parts(self, x: Value, dim: int) -> Value:
        """Each rank's part of a dimension, along a new first one."""
        builder, length = self.c.builder, share(self.c, x.shape[dim], self.line.size, dim)
        node = builder.reshape(x.node, _with(x.shape, dim, self.count, length))
        order = [dim, *(d for d in range(len(node.shape)) if d != dim)]
        return replace(x, node=builder.permute(node, order), order=None)

    def _joined(self, parts: Node, dim: int) -> Node:
        builder, shape = self.c.builder, parts.shape[1:]
        node = builder.permute(parts, [*range(1, dim + 1), 0, *range(dim + 1, len(parts.shape))])
        return builder.reshape(node, _with(shape, dim, shape[dim] * self.count))

    def _run(self, name: str, x: Value, shape: Shape, *args: Any) -> Node:
        c, group = self.c, self.line.group
        if ZERO in shape:
            return c.builder.constant(0, x.node.dtype, c.device, shape)
        if group is None:
            return x.node
        x = replace(x, order=None)
        sent: Any = c.in_memory(x)
        if not operands.same_strides(x.shape, sent.strides, dense_strides(x.shape)):
            sent = c.stored(x, fresh=False)
        wait = start_and_wait(
            c.builder, distributed.operator(name), (sent, *args, group), {}, group
        )
        return c.result(wait, shape, x.dtype).node
