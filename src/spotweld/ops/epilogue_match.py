"""Finds the bias, residual and activation that follow a GEMM or a convolution."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Constant, Iota, Map, Node, Reindex, Shape, positions
from spotweld.ir.index import ZERO
from spotweld.ops import operands
from spotweld.ops.context import Context

# Coefficients by the powers of x and of tanh(u(x)).
Polynomial = dict[tuple[int, int], float]
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_GELU_INNER: Polynomial = {
    (1, 0): math.sqrt(2 / math.pi),
    (3, 0): 0.044715 * math.sqrt(2 / math.pi),
}
_MOST_GELU_STEPS = 24


@dataclass(frozen=True)
class Epilogue:
    """`last` is a view of `activation(result + bias + residual)`, and nothing reads the steps."""

    last: Node
    strides: Shape  # that `last` has in the result's memory
    views: tuple[Reindex, ...] = ()
    bias: tuple[Node, int] | None = None  # a broadcast vector, and the dimension that it is along
    residual: tuple[Node, Shape] | None = None  # and the strides that make it lie as the result
    activation: str = "none"
    steps: tuple[Node, ...] = ()

    def bias_vector(self, c: Context, dtype: DType) -> Node | None:
        if self.bias is None:
            return None
        return vector_of(c.builder, _narrowed(c.builder, c[self.bias[0]], dtype), self.bias[1])

    def residual_memory(self, c: Context, like: Node, strides: Shape) -> Node | None:
        if self.residual is None:
            return None
        value = _narrowed(c.builder, c[self.residual[0]], like.dtype)
        memory = operands.stored(c.builder, value, self.residual[1])
        return operands.strided(c.builder, memory, like.shape, strides)

    def viewed(self, builder: GraphBuilder, result: Node) -> Node:
        for view in self.views:
            result = builder.reindex(result, view.shape, view.index)
        return result


def is_along(term: Node, dim: int) -> bool:
    """Whether it is a tensor that changes along this dimension alone."""
    own = positions(term.shape)
    others = {position.atom for at, position in enumerate(own) if at != dim and position != ZERO}
    if isinstance(term, Constant | Iota) or not others:
        return not isinstance(term, Constant | Iota)
    index = term.index + term.mask if isinstance(term, Reindex) and not term.lookups else own
    used = {axis for entry in index for axis in entry.axes}
    return used.isdisjoint(others) and own[dim].atom in used


def vector_of(builder: GraphBuilder, term: Node, dim: int) -> Node:
    (position,) = positions(shape := term.shape[dim : dim + 1])
    index = [position if at == dim else ZERO for at in range(len(term.shape))]
    return builder.reindex(term, shape, index)


def match_epilogue(c: Context, node: Node, strides: Shape, dim: int, has_bias: bool) -> Epilogue:
    """`strides` are the result's, and its channels, along `dim`, have a stride of one."""
    found = tried = Epilogue(node, strides)
    while tried.activation == "none" or tried.last.dtype is not node.dtype:
        if not (longer := _extended(c, tried, node, dim, has_bias)):
            break
        tried = longer
        is_work = tried.bias or tried.residual or tried.activation != "none"
        if is_work and tried.last.dtype is node.dtype and not operands.is_view(tried.last):
            found = tried
    return found


def _extended(
    c: Context, so_far: Epilogue, node: Node, dim: int, has_bias: bool
) -> Epilogue | None:
    value, user = so_far.last, c.sole_user(so_far.last)
    if isinstance(user, Map) and user.op == "cast":
        is_harmless = user.dtype in (node.dtype, node.dtype.compute)
        return replace(so_far, last=user) if is_harmless else None
    if so_far.activation != "none":
        return None
    if isinstance(user, Reindex):
        strides, offset = operands.through(user, so_far.strides) or ((), None)
        if offset == 0 and user.numel == node.numel and operands.is_dense(user.shape, strides):
            return replace(so_far, last=user, strides=strides, views=(*so_far.views, user))
        return None
    if isinstance(user, Map) and user.op == "max" and _is_zero(user.inputs[1]):
        return replace(so_far, last=user, activation="relu")
    if gelu := _tanh_gelu(c, value):
        return replace(so_far, last=gelu, activation="gelu_tanh")
    if not isinstance(user, Map) or user.op != "add" or user in c.claimed:
        return None
    term = user.inputs[user.inputs[0] is value]
    if term is value or _narrowed(GraphBuilder(), term, node.dtype).dtype is not node.dtype:
        return None
    longer = replace(so_far, last=user, steps=(*so_far.steps, user))
    for at, layout in enumerate(zip(value.shape, so_far.strides, strict=True)):
        if layout == (node.shape[dim], 1) and is_along(term, at) and not (has_bias or so_far.bias):
            return replace(longer, bias=(term, at))
    if so_far.residual or _is_broadcast(term):
        return None
    return replace(longer, residual=(term, so_far.strides))


def _is_broadcast(term: Node) -> bool:
    while isinstance(term, Map) and term.op == "cast":
        term = term.inputs[0]
    if not isinstance(term, Reindex) or term.lookups:
        return isinstance(term, Constant | Iota)
    used = {axis.expr for entry in term.index for axis in entry.axes}
    return not used.issuperset(set(positions(term.shape)) - {ZERO})


def _is_zero(node: Node) -> bool:
    return isinstance(node, Constant) and node.value == 0


def _narrowed(builder: GraphBuilder, term: Node, dtype: DType) -> Node:
    """Without the cast that has widened it from this type, if one has."""
    if isinstance(term, Reindex) and operands.is_view(term) and term.dtype is not dtype:
        return builder.reindex(_narrowed(builder, term.inputs[0], dtype), term.shape, term.index)
    is_cast = isinstance(term, Map) and term.op == "cast" and term.dtype is not dtype
    return term.inputs[0] if is_cast else term


def _tanh_gelu(c: Context, x: Node) -> Node | None:
    """Multiplies out the arithmetic on `x`, so that every way to write the formula matches.

    Libraries have GELU in its tanh form only, so the exact one does not.
    """
    known: dict[Node, Polynomial] = {x: {(1, 0): 1.0}}

    def term(node: Node) -> Polynomial:
        return {(0, 0): node.value} if isinstance(node, Constant) else known.get(node, {})

    for _ in range(_MOST_GELU_STEPS):
        waiting = (user for node in known for user in c.users[node] if user not in known)
        step = next((user for user in waiting if all(map(term, user.inputs))), None)
        if not isinstance(step, Map) or not (value := _applied(step, *map(term, step.inputs))):
            return None
        if _is_close(value, _GELU):
            is_private = all(u is step or u in known for node in known for u in c.users[node])
            return step if is_private else None
        known[step] = value
    return None


def _applied(step: Map, first: Polynomial, *others: Polynomial) -> Polynomial | None:
    if step.op == "cast" and step.dtype.size > 1 and step.dtype.is_float:
        return first
    if step.op == "tanh" and _is_close(first, _GELU_INNER):
        return {(0, 1): 1.0}
    if step.op == "sigmoid" and _is_close(_times(first, {(0, 0): 0.5}), _GELU_INNER):
        return {(0, 0): 0.5, (0, 1): 0.5}
    if step.op == "add":
        return {key: first.get(key, 0) + others[0].get(key, 0) for key in first | others[0]}
    return _times(first, *others) if step.op == "mul" else None


def _times(first: Polynomial, second: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), left in first.items():
        for (k, m), right in second.items():
            product[i + k, j + m] += left * right
    return dict(product)


def _is_close(first: Polynomial, second: Polynomial) -> bool:
    """Within the rounding of constants to float32."""
    return first.keys() == second.keys() and all(
        math.isclose(first[key], second[key], rel_tol=3e-7) for key in first
    )
