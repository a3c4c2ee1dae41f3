"""Histograms, and their inverse, which repeats each position a given number of times."""

from __future__ import annotations

import math
from typing import Any

import torch

from spotweld.frontend.lowering.context import LENGTHS, Context, Size, Unsupported, aten, lowers
from spotweld.frontend.lowering.indexing import scattered
from spotweld.frontend.lowering.views import in_blocks
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Lookup, Node, positions
from spotweld.ir.index import ONE, ZERO, DataAxis, Expr, as_expr, maximum, minimum
from spotweld.ir.terms import Term, where
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_LARGE = 1 << 15  # elements, from which threads count into tables of their own
_MOST_TABLES, _LEAST_PER_BIN = 32, 8
_FEW_BINS = 1 << 13  # of which a GPU's blocks keep their own copies anyway


def _tally(c: Context, places: Term, weights: Term, bins: Expr) -> Node:
    """The sum of the weights at each place of a vector. A place that is no bin is an error."""
    builder, (length,), tables = c.builder, places.node.shape, ONE
    is_private = c.device != "cpu" and bins.constant is not None and bins.constant <= _FEW_BINS
    if length.hint >= _LARGE and not is_private:
        tables = maximum(
            minimum(length // (maximum(bins, ONE) * _LEAST_PER_BIN), as_expr(_MOST_TABLES)), ONE
        )
    # A CPU's thread takes a stretch of the elements, and a GPU's threads take turns.
    dim = int(c.device != "cpu")
    size = tables if dim else (length + tables - 1) // tables
    picks, terms = (
        builder.reshape(x.node, (length, ONE) if dim else (ONE, length))
        if tables == ONE
        else in_blocks(builder, x.node, size, 0, None if dim else tables)
        for x in (places, weights)
    )
    axis, empty = DataAxis(bins), builder.constant(0, terms.dtype, c.device, (tables, bins))
    at = [positions(picks.shape)[dim], axis.expr]
    return builder.reduce(
        "sum", scattered(c, empty, terms, at, [(Lookup(axis), picks)], "sum"), [0]
    )


def _overall(c: Context, op: str, x: Term) -> Term:
    return Term(c.builder, c.builder.reshape(c.builder.reduce(op, x.node, [0]), ()))


@lowers(aten.histc.default)
def histc(c: Context, x: Node, bins: Size = 100, min: Any = 0, max: Any = 0) -> Node:
    """The steps of eager's formula, each rounded as there, so that bins have the same edges."""
    dtype = x.dtype if x.dtype.is_float else DType.I64
    value = Term(c.builder, c.builder.reshape(x, (x.numel,))).to(dtype.compute)
    if min == max:
        low, high = _overall(c, "min", value), _overall(c, "max", value)
        spacing = torch.finfo(TORCH_DTYPES[dtype]).eps if dtype.is_float else 0
        margin = where(low.apply("eq", high), (low.apply("abs") * spacing).apply("max", 1), 0)
        edges: Any = (low - margin).node, (high + margin).node
    else:
        edges = min, max
    low, high, count = (
        Term(c.builder, c.tensor(number, dtype, (x.numel,))).to(dtype.compute)
        for number in (*edges, c.shape[0])
    )

    def rounded(step: Term) -> Term:
        return step.to(dtype).to(dtype.compute)

    inside = (value >= low) & (value <= high)
    scaled, width = rounded(rounded(value - low) * count), rounded(high - low)
    place = rounded(scaled.apply("div" if dtype.is_float else "truncdiv", width))
    place = where(inside & (place > 0), place.apply("min", count), 0).to(DType.I64)
    place = place.apply("min", Term(c.builder, c.tensor(c.shape[0] - 1, DType.I64, (x.numel,))))
    if min == max and dtype.is_float:
        place = where((low > -math.inf) & (high < math.inf), place, -1)
    return _tally(c, place, inside.to(DType.I64), c.shape[0])


def _bins(c: Context, x: Node, weights: Node | None = None, minlength: Size = 0) -> Term:
    """Negative values get a bin to miss, so that they are an error."""
    needed = _overall(c, "max", Term(c.builder, x).to(DType.I64).apply("max", 0)) + 1
    return needed.apply("max", c.term(minlength))


@lowers(aten.bincount.default)
def bincount(c: Context, x: Node, weights: Node | None = None, minlength: Size = 0) -> Node:
    places = Term(c.builder, x).to(DType.I64)
    terms = places.like(1) if weights is None else Term(c.builder, weights).to(c.dtype)
    return _tally(c, places, terms, c.shape[0])


def _repeated(c: Context, repeats: Node, **_: Any) -> Term:
    return _overall(c, "sum", Term(c.builder, repeats).to(DType.I64).apply("max", 0))


def owners(c: Context, ends: Term, is_valid: Term, length: Expr) -> Term:
    """For each of `length` positions, how many runs end before it. Each end must be valid."""
    axis, marks = DataAxis(length + 1), c.builder.constant(0, DType.I32, c.device, (length + 1,))
    lookup = Lookup(axis), where(is_valid, ends, -1).node
    ones = c.builder.full_like(ends.node, 1, DType.I32)
    marks = c.builder.scatter(marks, ones, [axis.expr], [lookup], "sum")
    return Term(c.builder, c.builder.scan("sum", c.builder.slice(marks, 0, ZERO, length), 0))


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(c: Context, repeats: Node, **_: Any) -> Term:
    (count,), (length,) = repeats.shape, c.shape
    if count == ZERO:
        raise Unsupported("nothing to repeat")
    each = Term(c.builder, repeats).to(DType.I64)
    ends = Term(c.builder, c.builder.scan("sum", each.node, 0))
    following, total = (
        Term(c.builder, c.builder.iota(value, c.device, repeats.shape))
        for value in (count - 1 - positions(repeats.shape)[0], length)
    )
    return owners(c, ends, (each >= 0) & ((following > 0) | ends.apply("eq", total)), length)


LENGTHS.update({aten.bincount.default: _bins, aten.repeat_interleave.Tensor: _repeated})
