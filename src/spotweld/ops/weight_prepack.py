"""Keeps frozen weights on the CPU in the layouts that oneDNN and MKL compute from.

Otherwise those libraries rearrange them in every call.
"""

from __future__ import annotations

from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Input, Node, dense_strides
from spotweld.ir.structured import Conv, Dot, Structured
from spotweld.ops import operands
from spotweld.ops.context import Context
from spotweld.ops.frozen import is_worth_keeping
from spotweld.torch_shim import cpu_libraries
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_LEAST_WEIGHTS = 1 << 14  # elements, below which the call itself costs more than packing saves


def _should_pack(c: Context, node: Structured) -> bool:
    weight = node.inputs[1]
    if not (c.has_torch and node.device == "cpu" and weight in c.frozen) or node in c.frozen:
        return False
    base = operands.base_of(weight.memory)
    is_kept = isinstance(base, Input) or is_worth_keeping(base)
    is_supported = cpu_libraries.has_onednn(TORCH_DTYPES[node.dtype])
    return is_kept and is_supported and c.wants("pack_weights", weight.numel.hint >= _LEAST_WEIGHTS)


def _packed(c: Context, node: Structured, pack: Any, *args: Any) -> Node:
    c.note("weights packed", node)
    return c.call(pack, args, node, None, shape=(), dtype=DType.OPAQUE)


def linear(c: Context, dot: Dot, bias: Node | None) -> Node | None:
    """MKL packs for one number of rows. oneDNN's float32 GEMMs measure as slower than MKL's."""
    m, by_mkl = dot.shape[0].constant, dot.dtype is DType.F32
    if not _should_pack(c, dot) or (by_mkl and not (m and cpu_libraries.has_mkl())):
        return None
    builder, (a, b, *_) = c.builder, c.inputs(dot)
    if not operands.same_strides(a.shape, a.memory.strides, dense_strides(a.shape)):
        a = operands.placed(builder, a.value, operands.stored(builder, a.value))
    rows = operands.viewed(builder, b, builder.transpose)
    bias = bias and operands.stored(builder, bias)
    pack, multiply = cpu_libraries.mkl_linear() if by_mkl else cpu_libraries.onednn_linear()
    weight = _packed(c, dot, pack, operands.stored(builder, rows.value), m)
    rest: list[Any] = [rows.memory, bias, m] if by_mkl else [bias, "none", [], None]
    return c.call(multiply, [a.memory, weight, *rest], dot, dot.strides)


def convolution(c: Context, conv: Conv) -> Node | None:
    window, wanted = conv.window, operands.channels_last(conv.shape)
    is_flat = len(conv.shape) == 4 and operands.same_strides(conv.shape, conv.strides, wanted)
    if not (is_flat and window.output_padding is None and _should_pack(c, conv)):
        return None
    builder, (x, weight, *bias) = c.builder, c.inputs(conv)
    pack, convolve = cpu_libraries.onednn_convolution()
    steps = *map(list, (window.padding, window.stride, window.dilation)), window.groups
    shape = [size.constant for size in x.shape]
    packed = _packed(c, conv, pack, weight.memory, *steps, None if None in shape else shape)
    image = operands.stored(builder, x.value, operands.channels_last(x.shape))
    added = operands.stored(builder, bias[0]) if bias else None
    # Its ReLU would turn NaN into 0, so that is left to a kernel of ours.
    return c.call(convolve, [image, packed, added, *steps, "none", [], None], conv, conv.strides)
