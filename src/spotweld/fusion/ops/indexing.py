"""Reads and writes at positions that a tensor gives. A position out of range is an error."""

from __future__ import annotations

import math
from typing import Any

from spotweld.frontend.lowering import indexing
from spotweld.fusion.datatypes import COMPLEX, FLOATING, INTEGER, category, widened
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import recorded
from spotweld.ir.index import ONE
from spotweld.ir.terms import Term, where


def _picks(c: Lowering, index: Any, name: str = "index", rank: int | None = None) -> Value:
    picks = c.tensor(index, name)
    if category(picks.dtype) != INTEGER:
        c.fail(f"{name} must hold integers, not {picks.dtype.name}")
    if rank is not None and picks.rank != rank:
        c.fail(f"{name} must have rank {rank}, not {picks.rank}")
    return picks


def _check_fits(c: Lowering, picks: Value, x: Value, name: str, but: int | None = None) -> None:
    def problem() -> str:
        return f"index must be no larger than {name}, {c.show(x.shape)}, not {c.show(picks.shape)}"

    for dim, (own, other) in enumerate(zip(picks.shape, x.shape, strict=True)):
        if dim != but:
            c.require(other - own, problem)


@recorded
def index_select(c: Lowering, arg: Any, index: Any, dim: Any) -> Value:
    x, picks = c.tensor(arg, "arg"), _picks(c, index)
    dim = c.dim(dim, len(x.shape))
    if sum(size != 1 for size in picks.shape) > 1:
        c.fail(f"index must be a vector, not have the shape {c.show(picks.shape)}")
    flat = c.builder.reshape(picks.node, (picks.node.numel,))
    shape = (*x.shape[:dim], flat.numel, *x.shape[dim + 1 :])
    return c.lowered(indexing.index_select, shape, x.dtype, x.node, dim, flat)


@recorded
def gather(c: Lowering, arg: Any, index: Any, dim: Any) -> Value:
    x = c.tensor(arg, "arg")
    picks, dim = _picks(c, index, rank=x.rank), c.dim(dim, len(x.shape))
    _check_fits(c, picks, x, "arg", but=dim)
    return c.lowered(indexing.gather, picks.shape, x.dtype, x.node, dim, picks.node)


@recorded
def take_along_axis(c: Lowering, arg: Any, index: Any, dim: Any) -> Value:
    x = c.tensor(arg, "arg")
    picks, dim = _picks(c, index, rank=x.rank), c.dim(dim, len(x.shape))
    common = c.broadcast_shape([(*v.shape[:dim], ONE, *v.shape[dim + 1 :]) for v in (x, picks)])
    source, places = (
        c.builder.broadcast(v.node, (*common[:dim], v.shape[dim], *common[dim + 1 :]))
        for v in (x, picks)
    )
    return c.lowered(indexing.gather, places.shape, x.dtype, source, dim, places)


@recorded
def scatter(c: Lowering, arg: Any, index: Any, src: Any, dim: Any) -> Value:
    x, source = c.tensor(arg, "arg"), c.operand(src, "src")
    picks, dim = _picks(c, index, rank=x.rank), c.dim(dim, len(x.shape))
    _check_fits(c, picks, x, "arg", but=dim)
    if source.is_tensor:
        if (source.rank, source.dtype) != (x.rank, x.dtype):
            c.fail(f"src must be {x!r}, as arg is, not {source!r}")
        _check_fits(c, picks, source, "src")
    elif category(x.dtype) != COMPLEX:
        c.real(source, "src")
    return c.lowered(indexing.scatter, x.shape, x.dtype, x.node, dim, picks.node, source.node)


@recorded
def embedding_fwd(
    c: Lowering,
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = None,
    sparse: Any = None,
) -> Value:
    """`max_norm` shortens the rows that are returned, and leaves `weight` as it is."""
    picks, table = _picks(c, input, "input"), c.tensor(weight, "weight")
    if table.rank != 2:
        c.fail(f"weight must have rank 2, not {table.rank}")
    shape = (*picks.shape, table.shape[1])
    rows = c.lowered(indexing.embedding, shape, table.dtype, table.node, picks.node)
    return rows if max_norm is None else _shortened(c, rows, max_norm, norm_type)


def _shortened(c: Lowering, rows: Value, max_norm: Any, norm_type: Any) -> Value:
    if category(rows.dtype) != FLOATING:
        c.fail(f"with max_norm, weight must be floating-point, not {rows.dtype.name}")
    dtype, last = widened(rows.dtype), [len(rows.shape) - 1]
    x = c.term(rows, dtype)
    size, order = x.apply("abs"), c.real(2 if norm_type is None else norm_type, "norm_type")
    powers = size.apply("pow", c.term(order, dtype, rows.shape))
    total = Term(c.builder, c.builder.reduce("sum", powers.node, last))
    limit, p = (
        c.term(number, dtype, total.node.shape) for number in (c.real(max_norm, "max_norm"), order)
    )
    largest = Term(c.builder, c.builder.reduce("max", size.node, last))
    norm = where(p < math.inf, total.apply("pow", 1 / p), largest)
    factor = where(norm > limit, limit / (norm + 1e-7), norm.like(1))
    scaled = x * Term(c.builder, c.builder.broadcast(factor.node, rows.shape))
    return c.converted(Value(scaled.node, dtype), rows.dtype)
