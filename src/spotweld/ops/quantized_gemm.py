"""GEMMs of float8 and int8: the `QuantizedDot` node, and its call to torch."""

from __future__ import annotations

from typing import Any

import torch

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Node
from spotweld.ir.index import ONE
from spotweld.ir.structured import Placed, QuantizedDot
from spotweld.ops import hopper_gemm
from spotweld.ops.context import AtenCall, Context
from spotweld.torch_shim.dtypes import TORCH_DTYPES

aten = torch.ops.aten
NODE = QuantizedDot
_FLOAT8_PAIRS = (DType.E4M3, DType.E4M3), (DType.E4M3, DType.E5M2), (DType.E5M2, DType.E4M3)


def _from_int8(builder: GraphBuilder, like: AtenCall, a: Placed, b: Placed) -> Node | None:
    return (
        hopper_gemm.node(builder, like, QuantizedDot, (a, b))
        if a.dtype is b.dtype is DType.I8
        else None
    )


def _from_float8(
    builder: GraphBuilder,
    like: AtenCall,
    a: Placed,
    b: Placed,
    scale_a: Placed,
    scale_b: Placed,
    bias: Placed | None = None,
    scale_result: Placed | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Node | None:
    """Scales by block, and arguments that eager refuses, are left to it."""
    (m, n), scales = like.shape, (scale_a, scale_b)
    is_by_tensor = all(x.numel == 1 and len(x.shape) <= 2 for x in scales)
    is_scaled = is_by_tensor or (scale_a.shape, scale_b.shape) == ((m, ONE), (ONE, n))
    is_typed = (a.dtype, b.dtype) in _FLOAT8_PAIRS and like.dtype in (*HALVES, DType.F32)
    is_typed &= all(x.dtype is DType.F32 and x.device == a.device for x in scales)
    if bias and not (bias.shape == (n,) and bias.dtype is like.dtype in HALVES):
        return None
    if scale_result or not (is_scaled and is_typed):
        return None
    inputs = a, b, *scales, *filter(None, [bias])
    return hopper_gemm.node(builder, like, QuantizedDot, inputs, is_fast_accum=use_fast_accum)


FROM_ATEN: dict[Any, Any] = {
    aten._int_mm.default: _from_int8,
    aten._scaled_mm.default: _from_float8,
}


def expand(c: Context, dot: QuantizedDot) -> None:
    return None


def call_library(c: Context, dot: QuantizedDot) -> None:
    def call() -> Node:
        args = [x.memory for x in c.inputs(dot)]
        if dot.dtype is DType.I32:
            return c.call(aten._int_mm.default, args, dot, dot.strides)
        args += [None] * (6 - len(args)) + [TORCH_DTYPES[dot.dtype], dot.is_fast_accum]
        return c.call(aten._scaled_mm.default, args, dot, dot.strides)

    c.plan(dot, call)
