"""Grouped GEMM, as in a mixture of experts: the `GroupedDot` node, and its call to torch."""

from __future__ import annotations

from typing import Any

import torch

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Node
from spotweld.ir.structured import GroupedDot, Placed
from spotweld.ops import gemm_cost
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
    """Only where we could generate it."""
    is_typed = a.dtype is b.dtype is like.dtype in HALVES and offs and offs.dtype is DType.I32
    if bias or not (is_typed and len(a.shape) == 2 and gemm_cost.hopper_multiprocessors(a.device)):
        return None
    fields = {"shape": like.shape, "strides": like.strides, "name": like.name}
    return builder.derive(GroupedDot, a, inputs=(a, b, offs), **fields)


FROM_ATEN: dict[Any, Any] = {aten._grouped_mm.default: _from_aten}


def expand(c: Context, dot: GroupedDot) -> None:
    return None


def call_library(c: Context, dot: GroupedDot) -> None:
    def call() -> Node:
        return c.call(aten._grouped_mm.default, [x.memory for x in c.inputs(dot)], dot, dot.strides)

    c.plan(dot, call)
