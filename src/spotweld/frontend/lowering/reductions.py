"""Reductions and scans. Halves accumulate in float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from spotweld.frontend.lowering.context import Context, Unsupported, aten, lowers, prims
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, Reindex, positions
from spotweld.ir.index import minimum, product
from spotweld.ir.overflow import EAGER_VECTOR_BYTES, LARGEST
from spotweld.ir.terms import Term, where
from spotweld.passes.graph.reductions import equal_values, is_upcast
from spotweld.torch_shim.graphs import size_hint

Dims = int | Sequence[int] | None


def _dims(x: Node, dims: Dims, empty_means_all: bool = True) -> list[int]:
    if not x.shape:
        return []
    if dims is None or (empty_means_all and not isinstance(dims, int) and not dims):
        return list(range(len(x.shape)))
    return [dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims)]


def _upcast(c: Context, x: Node, dtype: DType) -> Node:
    return c.builder.cast(c.builder.cast(x, dtype), dtype.compute)


def _fold(op: str, c: Context, x: Node, dim: Dims = None, *_: Any, **__: Any) -> Node:
    return c.builder.reduce(op, _upcast(c, x, c.dtype), _dims(x, dim))


def _truth(op: str, c: Context, x: Node, dim: Dims = None, *_: Any) -> Node:
    flags = c.builder.cast(x, DType.BOOL)
    return c.builder.reduce(op, flags, _dims(x, dim, empty_means_all=False))


def _position(op: str, c: Context, x: Node, dim: Dims = None, *_: Any, **__: Any) -> Node:
    return c.builder.reduce(op, _upcast(c, x, x.dtype), _dims(x, dim))


def _with_position(op: str, c: Context, x: Node, dim: int, *_: Any) -> tuple[Node, Node]:
    return _fold(op, c, x, dim), _position(f"arg{op}", c, x, dim)


def _scan(op: str, c: Context, x: Node, dim: int, **_: Any) -> Node:
    return c.builder.scan(op, _upcast(c, x, c.dtype), dim % len(x.shape)) if x.shape else x


def _running_extremum(op: str, c: Context, x: Node, dim: int) -> tuple[Node, Node]:
    """With the position of the last element that equals it, or of the last NaN."""
    if not x.shape:
        return x, c.tensor(0, DType.I64)
    best, value = _scan(op, c, x, dim), Term(c.builder, _upcast(c, x, x.dtype))
    place = Term(c.builder, c.builder.iota(positions(x.shape)[dim], c.device, x.shape))
    wins = value.apply("eq", Term(c.builder, best)) | value.is_nan()
    return best, c.builder.scan("max", where(wins, place, 0).node, dim % len(x.shape))


lowers(aten.cummax.default)(functools.partial(_running_extremum, "max"))
lowers(aten.cummin.default)(functools.partial(_running_extremum, "min"))
lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)(functools.partial(_fold, "sum"))
lowers(aten.prod.default, aten.prod.dim_int)(functools.partial(_fold, "prod"))
lowers(aten.amax, aten.max.default)(functools.partial(_fold, "max"))
lowers(aten.amin, aten.min.default)(functools.partial(_fold, "min"))
lowers(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, "max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, "min"))
lowers(aten.argmax)(functools.partial(_position, "argmax"))
lowers(aten.argmin)(functools.partial(_position, "argmin"))
lowers(aten.max.dim)(functools.partial(_with_position, "max"))
lowers(aten.min.dim)(functools.partial(_with_position, "min"))
lowers(aten.cumsum.default)(functools.partial(_scan, "sum"))
lowers(aten.cumprod.default)(functools.partial(_scan, "prod"))


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(c: Context, x: Node, dim: int) -> Node:
    if not x.shape:
        return x
    terms = c.builder.cast(x, DType.F64 if c.device == "cpu" else x.dtype.compute)  # as in eager
    return c.builder.scan("logsumexp", terms, dim % len(x.shape))


@lowers(aten.mean.default, aten.mean.dim)
def mean(c: Context, x: Node, dim: Dims = None, *_: Any, **__: Any) -> Term:
    return _mean(c, c.builder.cast(x, c.dtype.compute), dim)


def _mean(c: Context, x: Node, dim: Dims, is_scaled: bool = False, vector: int = 0) -> Term:
    """Scaling the terms by a power of two keeps their sum finite, as Welford's mean is."""
    dims = _dims(x, dim)
    scale = 0.5 ** math.prod(x.shape[d].hint for d in dims).bit_length() if is_scaled else 1
    total = c.builder.reduce("sum", (Term(c.builder, x) * scale).node, dims, vector)
    return Term(c.builder, total) / (Term(c.builder, c.builder.count(x, dims, total)) * scale)


def _for_moments(c: Context, x: Node) -> Node:
    """Eager on the CPU takes them in float64, where any square fits. Its norms do not."""
    may_overflow = x.dtype in (DType.F32, DType.BF16)
    is_wide = c.device == "cpu" and may_overflow and "norm" not in c.builder.origin.op
    return c.builder.cast(x, DType.F64 if is_wide else c.dtype.compute)


def _eager_vector(c: Context, x: Node) -> int:
    """For the statistics of a CPU's layer or group norm. Eager's channels-last kernel has none."""
    op = c.builder.origin.op
    if c.device != "cpu" or not ("layer_norm" in op or "group_norm" in op):
        return 0
    example = c.node.args[0].meta["val"]
    if "group" in op and 1 not in map(size_hint, (example.size(-1), example.stride(-1))):
        return 1
    while isinstance(x, Reindex):
        x = x.inputs[0]
    given = x.inputs[0].dtype if is_upcast(x) and x.origin.op == op else x.dtype
    return 0 if given is DType.F16 else EAGER_VECTOR_BYTES // given.size


def _equal_limit(c: Context, x: Node, dim: Dims, like: Node, vector: int) -> Term | float:
    """The size from which equal values make eager's variance NaN."""
    length = product(x.shape[d] for d in _dims(x, dim))
    if not vector:
        return math.inf
    root, rest = math.sqrt(LARGEST[x.dtype]), minimum(length % vector, length // vector)
    if rest.constant is not None:
        return math.inf if rest.constant else root
    is_ragged = Term(c.builder, c.builder.iota(rest, x.device, like.shape)) > 0
    return where(is_ragged, math.inf, Term(c.builder, c.builder.full_like(like, root)))


@lowers(aten.var.correction)
def var(c: Context, x: Node, dim: Dims = None, correction: Any = None, **_: Any) -> Term:
    if not isinstance(correction, int | float | None):
        raise Unsupported("a symbolic correction")
    m2 = c.builder.reduce("m2", _for_moments(c, x), _dims(x, dim), _eager_vector(c, x))
    freedom = Term(c.builder, c.builder.count(x, _dims(x, dim), m2))
    if correction != 0:
        freedom = (freedom - (1 if correction is None else correction)).apply("max", 0)
    return Term(c.builder, m2) / freedom


@lowers(aten.std.correction)
def std(c: Context, x: Node, dim: Dims = None, **options: Any) -> Term:
    return var(c, x, dim, **options).apply("sqrt")


@lowers(aten.var_mean.correction)
def var_mean(c: Context, x: Node, dim: Dims = None, **options: Any) -> tuple[Term, Term]:
    variance, wide, op = var(c, x, dim, **options), _for_moments(c, x), c.builder.origin.op
    # Eager's batch norm on the CPU sums in float64.
    is_batch_norm = "norm" in op and "layer" not in op and "group" not in op
    if c.device == "cpu" and is_batch_norm and wide.dtype is DType.F32 and not is_upcast(wide):
        center = _mean(c, wide, dim, is_scaled=True)
        return where(variance.is_nan(), center - center + math.inf, variance), center
    vector = _eager_vector(c, x)
    center = _mean(c, wide, dim, "norm" not in op and wide.dtype is x.dtype.compute, vector)
    if vector and center.node.shape == x.shape:  # a row of one needs no reduction
        return variance + center * center * 0.0, center
    if _is_widened(wide):  # equal values then sum exactly
        return variance, center
    # With no spread, a norm would magnify the mean's rounding error. Welford's mean has none.
    limit = _equal_limit(c, wide, dim, center.node, vector)
    are_equal, value = equal_values(c.builder, wide, _dims(x, dim), limit)
    return where(are_equal, 0, variance), where(are_equal, value, center)


def _is_widened(x: Node) -> bool:
    return _is_widened(x.inputs[0]) if isinstance(x, Reindex) else is_upcast(x)


@lowers(aten.std_mean.correction)
def std_mean(c: Context, x: Node, dim: Dims = None, **options: Any) -> tuple[Term, Term]:
    variance, center = var_mean(c, x, dim, **options)
    return variance.apply("sqrt"), center


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    c: Context, x: Node, labels: Node, weight: Node | None = None, reduction: int = 1
) -> Node | Term:
    p, y = (
        Term(c.builder, c.builder.reshape(v, x.shape)).apply("probability") for v in (x, labels)
    )
    miss, hit = (log.apply("max", -100) for log in ((-p).apply("log1p"), p.apply("log")))
    losses = (y - 1) * miss - y * hit
    if weight is not None:
        losses *= Term(c.builder, c.tensor(weight, c.dtype.compute, x.shape))
    if not reduction:
        return losses
    return (
        mean(c, losses.node)
        if reduction == 1
        else c.builder.reduce("sum", losses.node, _dims(x, None))
    )
