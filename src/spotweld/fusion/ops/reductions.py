"""Reductions and scans, and the sorts, which torch runs between our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spotweld.frontend.lowering import reductions
from spotweld.frontend.lowering.context import LOWERINGS, aten
from spotweld.fusion.datatypes import COMPLEX, FLOATING, DataType, category, real_type, widened
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import recorded
from spotweld.ir.graph import Node, Shape
from spotweld.ir.index import ONE
from spotweld.ir.ops import FOLDS


def _reduced(c: Lowering, x: Value, dims: Any, keepdim: Any) -> tuple[list[int], Shape]:
    rank = len(x.shape)
    if dims == [] and rank:
        c.fail("dims must name at least one dimension, not be empty")
    dims = list(range(rank)) if dims is None else [dims] if type(dims) is int else dims
    dims, keeps = c.dims(dims, rank, "dims"), c.flag(keepdim, "keepdim")
    sizes = enumerate(x.shape)
    return dims, tuple(ONE if d in dims else size for d, size in sizes if keeps or d not in dims)


def _accumulated(c: Lowering, op: str, dtype: DataType) -> DataType:
    if op in ("sum", "prod"):
        return DataType.Int if category(dtype) < FLOATING else widened(dtype)
    if category(dtype) == COMPLEX:
        c.fail(f"arg must be real, not {dtype.name}")
    return widened(dtype)


def _fold(op: str, like: Any) -> Callable[..., Any]:
    def lower(
        c: Lowering,
        arg: Any,
        dims: Any = None,
        keepdim: Any = False,
        dtype: Any = DataType.Null,
        *,
        dim: Any = None,
    ) -> Value:
        x = c.tensor(arg, "arg")
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        if dims is not None and dim is not None:
            c.fail("give dim or dims, not both")
        dims, shape = _reduced(c, x, dim if dims is None else dims, keepdim)
        natural = _accumulated(c, op, x.dtype)
        dtype = natural if dtype in (None, DataType.Null) else c.dtype(dtype)
        for d in dims if op in ("max", "min") else ():
            c.require(x.shape[d] - 1, lambda: f"arg must not be empty, as {c.show(x.shape)} is")
        return c.lowered(LOWERINGS[like], shape, dtype, x.node, dims)

    return recorded(lower, op)


def _scan(op: str) -> Callable[..., Any]:
    def lower(c: Lowering, arg: Any, dim: Any, init: Any = None) -> Value:
        x = c.tensor(arg, "arg")
        dtype, dim = _accumulated(c, op, x.dtype), c.dim(dim, len(x.shape) or 1)
        node = c.converted(x, dtype).node
        node = c.builder.scan(op, node, dim) if x.shape else node
        if init is not None:
            start = c.converted(c.scalar(init, "init"), dtype, x.shape)
            node = c.builder.map(FOLDS[op], start.node, node)
        keeps_type = category(x.dtype) == FLOATING  # unlike a reduction
        return c.converted(Value(node, dtype), x.dtype if keeps_type else dtype)

    return recorded(lower, f"cum{op}")


sum, prod = _fold("sum", aten.sum.dim_IntList), _fold("prod", aten.prod.dim_int)
max, min = _fold("max", aten.amax.default), _fold("min", aten.amin.default)
cumsum, cumprod, cummax, cummin = _scan("sum"), _scan("prod"), _scan("max"), _scan("min")


def _moments(
    c: Lowering, arg: Any, dims: Any, correction: Any, keepdim: Any
) -> tuple[Value, Value]:
    x = c.tensor(arg, "arg")
    if category(x.dtype) < FLOATING:
        c.fail(f"arg must be floating-point or complex, not {x.dtype.name}")
    if type(correction) not in (int, float) or not correction >= 0:
        c.fail(f"correction must be a number of at least 0, not {correction!r}")
    (dims, shape), dtype = _reduced(c, x, dims, keepdim), widened(x.dtype)
    variance = c.lowered(reductions.var, shape, dtype, x.node, dims, correction)
    mean = c.lowered(reductions.mean, shape, dtype, x.node, dims)
    return Value(variance.node, real_type(dtype)), mean


@recorded
def var(c: Lowering, arg: Any, dims: Any, correction: Any = 1, keepdim: Any = False) -> Value:
    return _moments(c, arg, dims, correction, keepdim)[0]


@recorded
def var_mean(
    c: Lowering, arg: Any, dims: Any, correction: Any = 1, keepdim: Any = False
) -> tuple[Value, Value]:
    return _moments(c, arg, dims, correction, keepdim)


@recorded
def welford(c: Lowering, arg: Any, dims: Any) -> tuple[Value, Value, Value]:
    """The mean, the sum of squared deviations from it, and the count."""
    variance, mean = _moments(c, arg, dims, 0, False)
    dims, shape = _reduced(c, arg, dims, False)
    m2: Node = c.builder.reduce("m2", c.converted(arg, mean.dtype).node, dims)
    count = c.builder.count(arg.node, dims, c.converted(c.operand(0, ""), DataType.Int, shape).node)
    return mean, Value(c.builder.reshape(m2, shape), variance.dtype), Value(count, DataType.Int)


def _sortable(c: Lowering, arg: Any, dim: Any) -> tuple[Value, int]:
    x = c.tensor(arg, "arg")
    if category(x.dtype) == COMPLEX:
        c.fail(f"arg must be real, not {x.dtype.name}")
    return x, c.dim(dim, len(x.shape) or 1)


@recorded
def topk(
    c: Lowering, arg: Any, k: Any, dim: Any = -1, largest: Any = True, sorted: Any = False
) -> tuple[Value, Value]:
    (x, dim), count = _sortable(c, arg, dim), c.size(c.integer(k, "k"), "k")
    if x.dtype is DataType.Bool:
        c.fail("arg must hold numbers, not Bool")
    if not x.shape:
        c.equal(count, ONE, lambda: f"k must be 1 for a 0-d tensor, not {c.show(count)}")
        return x, Value(c.operand(0, "").node, DataType.Int)
    length = x.shape[dim]
    c.require(length - count, lambda: f"k must be at most {c.show(length)}, not {c.show(count)}")
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    args = [x, count, dim, c.flag(largest, "largest"), c.flag(sorted, "sorted")]
    values, indices = c.library(torch.topk, args, [(shape, x.dtype), (shape, DataType.Int)])
    return values, indices


def _argsort(x: torch.Tensor, dim: int, descending: bool, stable: bool) -> torch.Tensor:
    return torch.argsort(x, dim=dim, descending=descending, stable=stable)


@recorded
def argsort(c: Lowering, arg: Any, dim: Any, descending: Any = False, stable: Any = False) -> Value:
    x, dim = _sortable(c, arg, dim)
    args = [x, dim, c.flag(descending, "descending"), c.flag(stable, "stable")]
    return c.library(_argsort, args, [(x.shape, DataType.Int)])[0]
