"""A tensor's bits as another type.

Kernels hold narrow floats in float32, which loses the payload of a NaN. Where those bits could be
seen, or the memory itself, the host makes a view instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import fx

from spotweld.frontend.lowering.context import Context, Unsupported, aten, lowers, prims
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, positions
from spotweld.ir.index import as_expr
from spotweld.ir.terms import Term

_CASTS = aten._to_copy.default, prims.convert_element_type.default
_MOVES = aten.clone.default, aten.where.self, aten.masked_fill.Scalar


def _whole(dtype: DType) -> DType:
    return DType.I64 if dtype.size == 8 else DType.I32


def _encoded(x: Term) -> Term:
    """An integer whose lowest bits are those of `x`."""
    dtype = x.node.dtype
    if dtype is DType.BF16:  # this keeps the payload of a NaN
        return x.to(DType.F32).bitcast(DType.I32).apply("shift_right", 16)
    return x.bitcast(_whole(dtype)) if dtype.is_float else x.to(_whole(dtype))


def _decoded(bits: Term, dtype: DType) -> Term:
    if dtype.is_float:
        return bits.to(_whole(dtype)).bitcast(dtype)
    return (bits & 0xFF if dtype is DType.BOOL else bits).to(dtype)


def _regrouped(c: Context, bits: Term, old: int, new: int) -> Term:
    """From elements of `old` bytes to those of `new`. The lowest byte comes first."""
    if old == new:
        return bits
    if old > new:
        shape = (*bits.node.shape, as_expr(old // new))
        whole = Term(c.builder, c.builder.spread(bits.node, shape, range(len(shape) - 1)))
        shift = Term(c.builder, c.builder.iota(positions(shape)[-1] * 8 * new, c.device, shape))
        return whole.apply("shift_right", shift.to(whole.node.dtype))
    *own, last = positions(c.shape)
    parts = (
        c.builder.reindex(bits.node, c.shape, (*own, last * (new // old) + n))
        for n in range(new // old)
    )
    placed = (
        (Term(c.builder, part).to(_whole(c.dtype)) & 256**old - 1).apply("shift_left", 8 * old * n)
        for n, part in enumerate(parts)
    )
    return functools.reduce(Term.__or__, placed)


def _is_plain_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) and node.target is not aten.view.dtype


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if _is_plain_view(user) else [user]


def _computes(node: fx.Node) -> bool:
    """Whether it takes and gives numbers, among which all NaNs are alike."""
    if node.target in _CASTS:
        return node.meta["val"].dtype != node.all_input_nodes[0].meta["val"].dtype
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target not in _MOVES


def _source(node: fx.Node) -> fx.Node:
    source = node.args[0]
    return _source(source) if _is_plain_view(source) else source


@lowers(aten.view_copy.dtype)
def copy_of_bits(c: Context, x: Node, dtype: torch.dtype) -> Node:
    if x.dtype is c.dtype:
        return x
    source = _source(c.node)
    is_exact = _computes(source) or (x.dtype is DType.BF16 and source.op == "placeholder")
    if x.dtype.is_narrow and not is_exact:
        raise Unsupported("the bits of a narrow float that may hold other data")
    bits = _regrouped(c, _encoded(Term(c.builder, x)), x.dtype.size, c.dtype.size)
    return _decoded(bits, c.dtype).node


@lowers(aten.view.dtype)
def view_of_bits(c: Context, x: Node, dtype: torch.dtype) -> Node:
    readers = list(_readers(c.node))
    is_seen = any(user.op == "output" or user.target is aten.view.dtype for user in readers)
    is_seen |= c.dtype.is_narrow and not all(map(_computes, readers))
    # Regrouping what is in memory anyway would be slower than reading it as it is.
    is_free = x.dtype.size != c.dtype.size and _source(c.node) in c.translator.externals
    if x.dtype is not c.dtype and (is_seen or is_free):
        raise Unsupported("a view of memory")
    return copy_of_bits(c, x, dtype)
