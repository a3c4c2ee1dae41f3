"""Grouped GEMM, as in a mixture of experts: the `GroupedDot` node, and its call to torch."""

from __future__ import annotations

from typing import Any

import torch

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Node, positions
from spotweld.ir.index import Expr
from spotweld.ir.structured import GroupedDot, Placed
from spotweld.ir.terms import Term, where
from spotweld.ops import hopper_gemm, operands
from spotweld.ops.context import AtenCall, Context

aten = torch.ops.aten
NODE = GroupedDot


def _from_aten(
    builder: GraphBuilder,
    like: AtenCall,
    a: Placed,
    b: Placed,
    offs: Placed | None = None,
    bias: Placed | None = None,
    out_dtype: Any = None,
) -> Node | None:
    is_typed = a.dtype is b.dtype is like.dtype in HALVES
    if bias or not (is_typed and offs and offs.dtype is DType.I32 and len(a.shape) == 2):
        return None
    return hopper_gemm.node(builder, like, GroupedDot, (a, b, offs))


def _from_float8(
    builder: GraphBuilder,
    like: AtenCall,
    a: Placed,
    b: Placed,
    scale_a: Placed,
    scale_b: Placed,
    offs: Placed | None = None,
    bias: Placed | None = None,
    scale_result: Placed | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Node | None:
    if bias or scale_result or not offs or (len(a.shape), len(b.shape)) != (2, 3):
        return None
    inputs = a, b, offs, scale_a, scale_b
    types = DType.E4M3, DType.E4M3, DType.I32, DType.F32, DType.F32, DType.BF16
    is_scaled = (scale_a.shape, scale_b.shape) == (a.shape[:1], b.shape[::2])
    is_typed = (*(x.dtype for x in inputs), like.dtype) == types
    return (
        hopper_gemm.node(builder, like, GroupedDot, inputs, is_fast_accum=use_fast_accum)
        if is_scaled and is_typed
        else None
    )


FROM_ATEN: dict[Any, Any] = {
    aten._grouped_mm.default: _from_aten,
    aten._scaled_grouped_mm.default: _from_float8,
}


def checked_ends(c: Context, dot: GroupedDot, length: Expr) -> Node:
    """As in eager, it is an error if they fall, or pass the length that the groups divide."""
    builder, ends = c.builder, c[dot.inputs[2].value]
    before = [positions(ends.shape)[0] - 1]
    starts = Term(builder, builder.reindex(ends, ends.shape, before, mask=before))
    rising = where(Term(builder, ends) >= starts, Term(builder, ends), -1)
    return operands.stored(builder, operands.checked(builder, rising.node, length + 1))


def expand(c: Context, dot: GroupedDot) -> None:
    return None


def call_library(c: Context, dot: GroupedDot) -> None:
    def call() -> Node:
        a, b, ends, *scales = (x.memory for x in c.inputs(dot))
        if not scales:
            return c.call(aten._grouped_mm.default, [a, b, ends], dot, dot.strides)
        args = a, b, *scales, ends, None, None, torch.bfloat16, dot.is_fast_accum
        return c.call(aten._scaled_grouped_mm.default, args, dot, dot.strides)

    c.plan(dot, call)
