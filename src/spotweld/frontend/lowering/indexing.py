"""Reads and writes at positions that a tensor gives, and writes into slices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from spotweld.frontend.lowering.context import (
    Context,
    Size,
    Unsupported,
    aten,
    from_the_end,
    is_tensor,
    lowers,
    normalized,
    prims,
)
from spotweld.frontend.lowering.deterministic_sums import beats_sorting, deterministic_scatter_add
from spotweld.frontend.lowering.views import diagonal_index, inside, slice_start
from spotweld.ir import graph
from spotweld.ir.builder import Lookups
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Constant,
    Iota,
    Lookup,
    Map,
    Node,
    Reindex,
    Shape,
    dense_strides,
    positions,
    slowest_first,
)
from spotweld.ir.index import (
    ONE,
    ZERO,
    DataAxis,
    Expr,
    as_expr,
    dot,
    maximum,
    minimum,
    product,
    within,
)
from spotweld.ir.ops import identity
from spotweld.ir.terms import Term, where

Indices = Sequence[Node | None]
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
    "floordiv": operator.floordiv,
}


def formula(picks: Node, depth: int = 8) -> Expr | None:
    """The values as an index expression, if they follow from ranges by simple arithmetic."""
    if isinstance(picks, Iota | Constant):
        return picks.value if isinstance(picks, Iota) else as_expr(int(picks.value))
    is_view = isinstance(picks, Reindex) and not (picks.mask or picks.lookups)
    combine = _ARITHMETIC.get(picks.op) if isinstance(picks, Map) else None
    if not (depth and picks.dtype is DType.I64 and (is_view or combine)):
        return None
    parts = [part for x in picks.inputs if (part := formula(x, depth - 1)) is not None]
    if len(parts) < len(picks.inputs):
        return None
    if combine:
        is_sure = combine is not operator.floordiv or (parts[1].constant or 0) > 0
        return combine(*parts) if is_sure else None
    assert isinstance(picks, Reindex)
    found = graph.at(parts[0], picks.index)
    return None if any(found.applications()) else found


def _folded(c: Context, indices: Indices) -> Indices:
    """Not for overwriting: a formula may repeat a place, and only lookups write in order."""

    def fold(picks: Node) -> Node:
        known = formula(picks) if isinstance(picks, Map | Reindex) else None
        return picks if known is None else c.builder.iota(known, picks.device, picks.shape)

    return [picks and fold(picks) for picks in indices]


def _look_up(c: Context, picks: Node, extent: Expr, wraps: bool) -> tuple[Expr, Lookups]:
    """An index expression for the values of `picks`, and the lookup that it needs, if any."""
    if picks.device != c.device:
        raise Unsupported("indices on another device")
    if (known := formula(picks, depth=0)) is not None and within(known, extent):
        return known, []
    axis = DataAxis(extent)
    # 64 bits would halve a CPU's lanes, and double a GPU's checks. Counting back adds the extent.
    fits = not wraps or within(extent, as_expr(1 << 31))
    if not (picks.dtype is DType.I32 and fits):
        picks = c.builder.cast(picks, DType.I64)
    return axis.expr, [(Lookup(axis, wraps), picks)]


def _placed(c: Context, x: Node, shape: Shape, end: int) -> Node:
    """`x` broadcast to `shape`, with its last dimension just before `end`."""
    return c.builder.broadcast(c.builder.reshape(x, x.shape + (ONE,) * (len(shape) - end)), shape)


def _at_least_1d(c: Context, x: Node) -> Node:
    return x if x.shape else c.builder.reshape(x, (ONE,))


def _common_size(sizes: Sequence[Expr]) -> Expr:
    """What they broadcast to. Those that were traced as one may still be symbolic."""
    others = [size for size in dict.fromkeys(sizes) if size != 1] or [ONE]
    if wide := [size for size in others if size.hint != 1 or len(others) == 1]:
        return wide[0]
    largest = functools.reduce(maximum, others)
    return largest * product(minimum(size, ONE) for size in others)  # nothing, if one is empty


def _advanced(
    c: Context, x: Node, indices: Indices, wraps: bool
) -> tuple[Shape, list[Expr], Lookups]:
    """The shape of `x[indices]`, and where each of its elements lies in `x`."""
    picked = {dim: picks for dim, picks in enumerate(indices) if picks is not None}
    if any(picks.dtype in (DType.BOOL, DType.U8) for picks in picked.values()):
        raise Unsupported("a boolean mask makes a size depend on data")
    rank = max(len(picks.shape) for picks in picked.values())
    padded = [(ONE,) * (rank - len(picks.shape)) + picks.shape for picks in picked.values()]
    common = tuple(map(_common_size, zip(*padded, strict=True)))
    first = min(picked) if max(picked) - min(picked) == len(picked) - 1 else 0
    kept = tuple(size for dim, size in enumerate(x.shape) if dim not in picked)
    shape = kept[:first] + common + kept[first:]
    own = positions(shape)
    others, index = list(own[:first] + own[first + rank :]), []
    lookups: list[tuple[Lookup, Node]] = []
    for dim, size in enumerate(x.shape):
        if dim not in picked:
            index.append(others.pop(0))
            continue
        entry, needs = _look_up(c, _placed(c, picked[dim], shape, first + rank), size, wraps)
        index.append(entry)
        lookups += needs
    return shape, index, lookups


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(c: Context, x: Node, indices: Indices, wraps: bool = True) -> Node:
    shape, source, lookups = _advanced(c, x, _folded(c, indices), wraps)
    return c.builder.reindex(x, shape, source, lookups=lookups)


@lowers(aten.index_select.default)
def index_select(c: Context, x: Node, dim: int, picks: Node) -> Node:
    return index(c, _at_least_1d(c, x), [None] * normalized(dim, x) + [picks], wraps=False)


@lowers(aten.take)
def take(c: Context, x: Node, picks: Node) -> Node:
    return index(c, c.builder.reshape(x, (x.numel,)), [picks])


@lowers(aten.embedding)
def embedding(c: Context, weight: Node, picks: Node, *_: Any) -> Node:
    return index(c, weight, [picks], wraps=False)


def _along(c: Context, x: Node, dim: int, picks: Node) -> tuple[list[Expr], Lookups]:
    source = list(positions(picks.shape))
    source[dim], lookups = _look_up(c, picks, x.shape[dim], wraps=False)
    return source, lookups


@lowers(aten.gather.default)
def gather(c: Context, x: Node, dim: int, picks: Node, **_: Any) -> Node:
    if ZERO in picks.shape:
        return c.tensor(0)
    x, picks = _at_least_1d(c, x), _at_least_1d(c, picks)
    source, lookups = _along(c, x, dim, picks)
    return c.builder.reindex(x, picks.shape, source, lookups=lookups)


def _bans_atomics(c: Context) -> bool:
    return c.device != "cpu" and torch.are_deterministic_algorithms_enabled()


def scattered(
    c: Context, x: Node, values: Node, at: list[Expr], lookups: Lookups, combine: str | None
) -> Node:
    is_ordered = (lookups or combine) and not (combine and x.dtype.is_integer)
    if is_ordered and _bans_atomics(c):
        if combine != "sum" or x.dtype.compute is not DType.F32:
            raise Unsupported("deterministic mode rules out atomics")
        if not beats_sorting(x, values, lookups):
            raise Unsupported("in deterministic mode, sorting is faster for so large a table")
        x, values = c.builder.cast(x, DType.F32), c.builder.cast(values, DType.F32)
        return deterministic_scatter_add(c.builder, x, values, at, lookups)
    if combine and x.dtype.size < 4:
        # Halves accumulate in float32, and atomics come in 32 and 64 bits.
        wide = DType.F32 if x.dtype.is_float else DType.I32
        x, values = c.builder.cast(x, wide), c.builder.cast(values, wide)
    return c.builder.scatter(x, values, at, lookups, combine)


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(c: Context, x: Node, indices: Indices, values: Node, accumulate: bool = False) -> Any:
    picked = [(dim, picks) for dim, picks in enumerate(indices) if picks is not None]
    if len(picked) == 1 and picked[0][1].dtype is DType.BOOL and values.numel == 1:
        dim, mask = picked[0]
        chosen = c.term(_placed(c, mask, x.shape, dim + len(mask.shape)), DType.BOOL)
        old, new = c.term(x), Term(c.builder, c.tensor(c.builder.reshape(values, ())))
        return where(chosen, old + new if accumulate else new, old)
    indices = _folded(c, indices) if accumulate else indices
    shape, at, lookups = _advanced(c, x, indices, wraps=True)
    values = c.builder.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :])
    return scattered(
        c, x, c.tensor(values, shape=shape), at, lookups, "sum" if accumulate else None
    )


@lowers(aten.index_copy.default)
def index_copy(c: Context, x: Node, dim: int, picks: Node, source: Node) -> Node:
    x = _at_least_1d(c, x)
    indices = [None] * normalized(dim, x) + [_at_least_1d(c, picks)]
    shape, at, lookups = _advanced(c, x, indices, wraps=False)
    return scattered(c, x, c.builder.reshape(source, shape), at, lookups, None)


@lowers(aten.index_add.default)
def index_add(c: Context, x: Node, dim: int, picks: Node, source: Node, alpha: Any = 1) -> Node:
    x = _at_least_1d(c, x)
    indices = [None] * normalized(dim, x) + [_at_least_1d(c, picks)]
    shape, at, lookups = _advanced(c, x, _folded(c, indices), wraps=False)
    values = c.builder.reshape(source, shape)
    if alpha != 1:
        scale = c.tensor(alpha, x.dtype.compute, shape)
        values = c.builder.map("mul", values, scale, dtype=x.dtype)
    return scattered(c, x, values, at, lookups, "sum")


def _is_one_hot(x: Node, dim: int, picks: Node, combine: str | None) -> bool:
    """Whether each row of a constant gets one value, as in the gradient of a `gather` of labels.

    A comparison with each position then needs nothing in memory.
    """
    one_each = tuple(ONE if own == normalized(dim, x) else n for own, n in enumerate(x.shape))
    is_plain = combine is None or (combine == "sum" and x.dtype is not DType.BOOL)
    is_filled = isinstance(x, Constant) and x.shape[dim] not in (ZERO, ONE)
    return is_filled and is_plain and picks.shape == one_each


def _scatter_along(
    c: Context, x: Node, dim: int, picks: Node, source: Any, combine: str | None
) -> Node:
    if ZERO in picks.shape:
        return x
    x, picks = _at_least_1d(c, x), _at_least_1d(c, picks)
    if is_tensor(source) and source.shape:
        source = c.builder.reindex(source, picks.shape, positions(picks.shape))
    values = c.tensor(source, x.dtype, picks.shape)
    if _is_one_hot(x, dim, picks, combine):
        ramp = c.builder.iota(positions(x.shape)[dim], c.device, x.shape)
        checked = c.builder.broadcast(gather(c, ramp, dim, picks), x.shape)
        old, new = (Term(c.builder, c.builder.broadcast(own, x.shape)) for own in (x, values))
        is_hit = Term(c.builder, ramp).apply("eq", Term(c.builder, checked))
        return where(is_hit, old + new if combine else new, old).node
    at, lookups = _along(c, x, dim, picks)
    return c.builder.cast(scattered(c, x, values, at, lookups, combine), x.dtype)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(c: Context, x: Node, dim: int, picks: Node, source: Any, reduce: Any = None) -> Node:
    return _scatter_along(c, x, dim, picks, source, {"add": "sum", "multiply": "prod"}.get(reduce))


@lowers(aten.scatter_add.default)
def scatter_add(c: Context, x: Node, dim: int, picks: Node, source: Node) -> Node:
    return _scatter_along(c, x, dim, picks, source, "sum")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    c: Context, x: Node, dim: int, picks: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    combine = {"mean": "sum", "amax": "max", "amin": "min"}.get(reduce, reduce)
    if not include_self:
        x = _scatter_along(c, x, dim, picks, identity(combine, x.dtype), None)
    result = _scatter_along(c, x, dim, picks, source, combine)
    if reduce != "mean":
        return result
    start = c.builder.full_like(result, include_self, DType.I64)
    count = Term(c.builder, _scatter_along(c, start, dim, picks, 1, "sum")).apply("max", 1)
    divide = "div" if x.dtype.is_float else "floordiv"
    return Term(c.builder, result).apply(divide, count.to(x.dtype.compute)).node


def _is_written_back(c: Context) -> bool:
    """Whether this updates a graph input, so that touching only the slice saves a whole pass."""
    source = c.node
    while source.target in _WRITES or getattr(source.target, "is_view", False):
        source = source.args[0]
    pending, seen = [c.node], set()
    while pending and source.op == "placeholder":
        for user in pending.pop().users:
            if user.target is aten.copy_.default and user.args[0] is source:
                return True
            if user not in seen and (user.target in _WRITES or user.target in _RESHAPES):
                seen.add(user)
                pending.append(user)
    return False


def _overlaid(c: Context, x: Node, part: Node, dim: int, start: Expr, step: Expr) -> Node:
    """`x`, with `part` at positions `start`, `start + step` and so on along `dim`."""
    shape = (*x.shape[:dim], part.shape[dim], *x.shape[dim + 1 :])
    part = c.tensor(part, shape=shape)
    if _is_written_back(c):
        at = list(positions(shape))
        at[dim] = start + at[dim] * step
        return c.builder.scatter(x, part, at)
    source = list(positions(x.shape))
    distance = source[dim] - start
    source[dim] = distance // step
    mask = [*inside([distance], ((shape[dim] - 1) * step + 1,)), -(distance % step)]
    if isinstance(x, Constant) and step == 1:
        return c.builder.reindex(part, x.shape, source, mask, x.value)
    covered = c.builder.reindex(c.builder.full_like(part, 1, DType.BOOL), x.shape, source, mask)
    if within(start, step):
        # Neighbours then read one element without a test, which keeps the loads wide.
        source[dim] = positions(x.shape)[dim] // step
        mask = inside([source[dim]], (shape[dim],))
    return c.builder.map("where", covered, c.builder.reindex(part, x.shape, source, mask), x)


@lowers(aten.slice_scatter)
def slice_scatter(
    c: Context,
    x: Node,
    part: Node,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Size = 1,
) -> Node:
    dim = normalized(dim, x)
    if part.shape == x.shape:
        return part
    return _overlaid(c, x, part, dim, slice_start(start, x.shape[dim]), as_expr(step))


@lowers(aten.select_scatter)
def select_scatter(c: Context, x: Node, part: Node, dim: int, position: Size) -> Node:
    dim = normalized(dim, x)
    start = from_the_end(position, x.shape[dim])
    if _is_written_back(c):
        own = positions(part.shape)
        return c.builder.scatter(
            x, c.tensor(part, shape=part.shape), (*own[:dim], start, *own[dim:])
        )
    part = c.builder.reshape(part, (*part.shape[:dim], ONE, *part.shape[dim:]))
    return _overlaid(c, x, part, dim, start, ONE)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    c: Context, x: Node, part: Node, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Node:
    part = c.tensor(part, shape=part.shape)
    return c.builder.scatter(x, part, diagonal_index(part.shape, offset, dim1, dim2))


@lowers(aten.as_strided_scatter.default, prims.as_strided_scatter.default)
def as_strided_scatter(
    c: Context, x: Node, part: Node, size: Any, strides: Sequence[Size], offset: Size | None = None
) -> Node:
    example = c.node.args[0].meta["val"]
    layout = tuple(map(c.translator.sizes, example.stride()))
    order = slowest_first([stride.hint for stride in layout])
    steps = zip(x.shape, layout, dense_strides(x.shape, order), strict=True)
    has_gaps = any(size != 1 and real != dense for size, real, dense in steps)
    if has_gaps or c.translator.sizes(example.storage_offset()) != 0:
        raise Unsupported("a write by strides into part of a storage")
    in_order = c.builder.permute(x, order)
    at = dot(positions(part.shape), map(as_expr, strides)) + (offset or 0)
    flat = c.builder.reshape(in_order, (x.numel,))
    flat = c.builder.scatter(flat, c.tensor(part, shape=part.shape), [at])
    restore = [order.index(dim) for dim in range(len(order))]
    return c.builder.permute(c.builder.reshape(flat, in_order.shape), restore)


_WRITES = (
    aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default,
    aten.index_put.default, aten.index_copy.default, aten.index_add.default, aten.scatter.src,
)  # fmt: skip
_RESHAPES = (aten.view.default, aten.alias.default)
