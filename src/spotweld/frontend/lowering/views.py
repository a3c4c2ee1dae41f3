"""Views, and the copies that only move elements: each is a reindex or a concat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spotweld.frontend.lowering.context import (
    Context,
    Size,
    aten,
    from_the_end,
    lowers,
    normalized,
    prims,
)
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Constant, Node, Shape, positions
from spotweld.ir.index import ZERO, Expr, as_expr, maximum, minimum, nonnegative


@lowers(aten.view.default, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
@lowers(aten.alias, aten.detach, aten.detach_copy, aten.lift_fresh)
def reshape(c: Context, x: Node, *_: Any) -> Node:
    return c.builder.reshape(x, c.shape)


@lowers(aten.expand)
def expand(c: Context, x: Node, *_: Any, **__: Any) -> Node:
    return c.builder.broadcast(x, c.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(c: Context, x: Node, shape: Any, dims: Sequence[int]) -> Node:
    return c.builder.spread(x, c.shape, dims)


@lowers(aten.permute)
def permute(c: Context, x: Node, dims: Sequence[int]) -> Node:
    return c.builder.permute(x, [normalized(dim, x) for dim in dims])


@lowers(aten.transpose.int, aten.t)
def transpose(c: Context, x: Node, first: int = 0, second: int = -1) -> Node:
    a, b = normalized(first, x), normalized(second, x)
    return c.builder.permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(len(x.shape))])


@lowers(aten.as_strided)
def as_strided(c: Context, *_: Any, **__: Any) -> Node:
    return c.translator.view_in_memory(c.node)


def slice_start(start: Size | None, size: Expr) -> Expr:
    return minimum(maximum(from_the_end(start or 0, size), ZERO), size)


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(
    c: Context, x: Node, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Node:
    dim = normalized(dim, x)
    return c.builder.slice(x, dim, slice_start(start, x.shape[dim]), c.shape[dim], as_expr(step))


@lowers(aten.select.int, aten.select_copy.int)
def select(c: Context, x: Node, dim: int, position: Size) -> Node:
    dim, index = normalized(dim, x), list(positions(c.shape))
    index.insert(dim, from_the_end(position, x.shape[dim]))
    return c.builder.reindex(x, c.shape, index)


@lowers(aten.split.Tensor, aten.split_copy.Tensor, aten.split_with_sizes, aten.unsafe_split)
def split(c: Context, x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    dim, start, parts = normalized(dim, x), ZERO, []
    for result in c.results:
        parts.append(c.builder.slice(x, dim, start, result.shape[dim]))
        start += result.shape[dim]
    return parts


@lowers(aten.unbind.int)
def unbind(c: Context, x: Node, dim: int = 0) -> list[Node]:
    return [select(c, x, dim, position) for position in range(len(c.results))]


def diagonal_index(shape: Shape, offset: int, dim1: int, dim2: int) -> list[Expr]:
    """Where each position of a diagonal of this shape lies in its source."""
    rank = len(shape) + 1
    *others, along = positions(shape)
    special = {dim1 % rank: along + max(-offset, 0), dim2 % rank: along + max(offset, 0)}
    return [special[dim] if dim in special else others.pop(0) for dim in range(rank)]


@lowers(aten.diagonal.default)
def diagonal(c: Context, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return c.builder.reindex(x, c.shape, diagonal_index(c.shape, offset, dim1, dim2))


@lowers(aten.unfold)
def unfold(c: Context, x: Node, dim: int, size: int, step: int) -> Node:
    *index, inside = positions(c.shape)
    if index:
        index[dim] = index[dim] * step + inside
    return c.builder.reindex(x, c.shape, index)


@lowers(aten.flip, prims.rev)
def flip(c: Context, x: Node, dims: Sequence[int]) -> Node:
    flipped = {normalized(dim, x) for dim in dims}
    index = [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(positions(x.shape))]
    return c.builder.reindex(x, x.shape, index)


@lowers(aten.roll)
def roll(c: Context, x: Node, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Node:
    if not dims or not x.shape:
        x, dims = c.builder.reshape(x, (x.numel,)), [0]
    index = list(positions(x.shape))
    for shift, dim in zip(shifts, dims, strict=True):
        index[dim] = (index[dim] + as_expr(-shift) % x.shape[dim]) % x.shape[dim]
    return c.builder.reindex(x, x.shape, index)


@lowers(aten.repeat)
def repeat(c: Context, x: Node, repeats: Any) -> Node:
    own = positions(c.shape)[len(c.shape) - len(x.shape) :]
    return c.builder.reindex(x, c.shape, [i % n for i, n in zip(own, x.shape, strict=True)])


def _unpadded(c: Context, padding: Sequence[Size]) -> list[Expr]:
    index = list(positions(c.shape))
    for from_last, before in enumerate(padding[::2], start=1):
        index[-from_last] -= before
    return index


def inside(index: Sequence[Expr], shape: Shape) -> list[Expr]:
    """The mask that holds where an index is in range."""
    return [test for i, size in zip(index, shape, strict=True) for test in (i, size - 1 - i)]


def in_blocks(
    builder: GraphBuilder, x: Node, size: Expr, fill: float, count: Expr | None = None
) -> Node:
    """With its last dimension padded, and split into `count` blocks or as many as it takes."""
    *batch, length = x.shape
    shape = (*batch, count or (length + size - 1) // size, size)
    *own, block, member = positions(shape)
    place = block * size + member
    return builder.reindex(x, shape, (*own, place), [length - 1 - place], fill)


@lowers(aten.constant_pad_nd)
def constant_pad(c: Context, x: Node, padding: Sequence[Size], value: Any = 0) -> Node:
    index = _unpadded(c, padding)
    mask, fill = inside(index, x.shape), c.tensor(value)
    if isinstance(fill, Constant):
        return c.builder.reindex(x, c.shape, index, mask, fill.value)
    within = c.builder.reindex(c.builder.full_like(x, 1, DType.BOOL), c.shape, index, mask)
    return c.builder.map("where", within, c.builder.reindex(x, c.shape, index, mask), fill)


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(c: Context, x: Node, padding: Sequence[Size]) -> Node:
    pairs = zip(_unpadded(c, padding), x.shape, strict=True)
    return c.builder.reindex(x, c.shape, [maximum(minimum(i, n - 1), ZERO) for i, n in pairs])


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(c: Context, x: Node, padding: Sequence[Size]) -> Node:
    def reflect(i: Expr, size: Expr) -> Expr:
        i = i if nonnegative(i) else maximum(i, -i)
        return minimum(i, 2 * (size - 1) - i)

    return c.builder.reindex(x, c.shape, list(map(reflect, _unpadded(c, padding), x.shape)))


@lowers(aten.cat.default)
def cat(c: Context, tensors: Sequence[Node], dim: int = 0) -> Node:
    dim = normalized(dim, c.results[0])
    parts = []
    for x in tensors:
        if len(x.shape) == len(c.shape):  # an empty 1-d tensor may join any rank
            parts.append(c.tensor(x, shape=(*c.shape[:dim], x.shape[dim], *c.shape[dim + 1 :])))
    return c.builder.concat(parts, dim, c.shape)


@lowers(aten.stack)
def stack(c: Context, tensors: Sequence[Node], dim: int = 0) -> Node:
    dim = normalized(dim, c.results[0])
    shape = (*c.shape[:dim], as_expr(1), *c.shape[dim + 1 :])
    return cat(c, [c.builder.reshape(x, shape) for x in tensors], dim)


def _triangle(c: Context, x: Node, sign: int, diagonal: Size) -> Node:
    own = positions(x.shape)
    return c.builder.reindex(x, x.shape, own, [(own[-1] - own[-2] - diagonal) * sign])


@lowers(aten.triu)
def triu(c: Context, x: Node, diagonal: Size = 0) -> Node:
    return _triangle(c, x, 1, diagonal)


@lowers(aten.tril)
def tril(c: Context, x: Node, diagonal: Size = 0) -> Node:
    return _triangle(c, x, -1, diagonal)
