"""Convolution: the `Conv` node, when it becomes a GEMM, and its call to cuDNN or torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Node, positions
from spotweld.ir.index import ONE, ZERO, product
from spotweld.ir.plan import View
from spotweld.ir.structured import Conv, Placed, Window
from spotweld.ir.terms import Term
from spotweld.ops import cudnn, gemm, im2col, operands, weight_prepack
from spotweld.ops.context import AtenCall, Context
from spotweld.ops.epilogue_match import Epilogue, match_epilogue

NODE = Conv
_FEW_PIXELS = 4  # output channels for each pixel, from which oneDNN's copy of the weights shows
_MOST_FUSED = 1 << 30  # elements: torch cuts only the plain call into pieces that cuDNN can index


def _from_aten(
    builder: GraphBuilder,
    like: AtenCall,
    x: Placed,
    weight: Placed,
    bias: Placed | None,
    *rest: Any,
) -> Node | None:
    *steps, is_transposed, output_padding, groups = rest
    numbers = [groups, *(n for step in (*steps, output_padding) for n in step)]
    numbers += [size.constant for size in weight.shape]
    is_typed = like.dtype in gemm.TYPES or like.dtype.is_integer
    if not is_typed or not all(isinstance(n, int) for n in numbers):
        return None
    rank = len(like.shape) - 2
    stride, padding, dilation, extra = ((tuple(s) * rank)[:rank] for s in (*steps, output_padding))
    window = Window(stride, padding, dilation, groups, extra if is_transposed else None)
    inputs = (x, weight, bias.value) if bias else (x, weight)
    layout = {"shape": like.shape, "strides": like.strides}
    return builder.derive(Conv, x, inputs=inputs, window=window, name=like.name, **layout)


FROM_ATEN = {torch.ops.aten.convolution.default: _from_aten}


def live_convolutions(c: Context) -> list[Conv]:
    return [conv for conv in c.each(Conv) if _is_live(c, conv)]


def _is_live(c: Context, conv: Conv) -> bool:
    """Whether it runs on each call, and is of the plain kind. Rewrites leave others alone."""
    is_plain = conv.window.output_padding is None and conv.numel.hint * conv.inputs[0].numel.hint
    return bool(is_plain) and conv.dtype.is_float and conv not in c.frozen


def is_channels_last(shape: Any, strides: Any) -> bool:
    return operands.same_strides(shape, strides, operands.channels_last(shape))


def uses_tensor_cores(device: str, dtype: DType) -> bool:
    is_tf32 = dtype is DType.F32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
    return device != "cpu" and torch.backends.cudnn.enabled and (dtype in HALVES or is_tf32)


def has_few_pixels(c: Context, conv: Conv) -> bool:
    """On the CPU, such a convolution spends much of its time rearranging its weights."""
    weight, elements = conv.inputs[1], conv.numel.constant
    if conv.device != "cpu" or conv.dtype is not DType.F32 or not elements or weight in c.frozen:
        return False
    is_large = weight.numel.hint >= 1 << 18 and _FEW_PIXELS * elements <= conv.filter_shape[0] ** 2
    return is_large and is_channels_last(weight.shape, weight.memory.strides)


def _is_aligned(conv: Conv) -> bool:
    return all(count % 8 == 0 for count in conv.filter_shape[:2])


def takes_epilogue(conv: Conv) -> bool:
    """With few channels to a group, as in a depthwise one, cuDNN's fused form is far slower."""
    is_flat = len(conv.shape) == 4 and is_channels_last(conv.shape, conv.strides)
    is_small = max(conv.numel.hint, conv.inputs[0].numel.hint) < _MOST_FUSED
    return is_flat and is_small and _is_aligned(conv) and uses_tensor_cores(conv.device, conv.dtype)


def epilogue_of(c: Context, node: Node, has_bias: bool) -> Epilogue:
    """What follows a convolution's result, or a value of its shape."""
    return match_epilogue(c, node, operands.channels_last(node.shape), 1, has_bias)


def with_bias(builder: GraphBuilder, result: Node, bias: Node | None) -> Node:
    if bias is None:
        return result
    spread = builder.spread(bias, result.shape, [1])
    return (Term(builder, result) + Term(builder, spread)).rounded_lazily(result.dtype)


# In simpler terms


def expand(c: Context, conv: Conv) -> Node | None:
    builder, window = c.builder, conv.window
    new = replace(conv, inputs=tuple(c.inputs(conv)))
    is_pointwise = set(conv.filter_shape[2:]) == {1} and window.groups == 1
    if is_pointwise and not any(window.padding) and _is_live(c, conv) and _prefers_gemm(c, conv):
        c.note("convolution as matmul", conv)
        return im2col.as_gemm(builder, new)
    if c.has_torch:
        return None
    if ZERO in (conv.numel, conv.inputs[0].numel, conv.inputs[1].numel):
        return with_bias(builder, builder.full_like(conv, 0), new.bias)
    if window.output_padding is not None:
        return _untransposed(builder, new, window.output_padding)
    if conv.device == "cpu" or conv.dtype is DType.F64 or conv.dtype.is_integer:
        return im2col.as_gemm(builder, new)
    return _in_two_dimensions(builder, new) if len(window.stride) == 1 else None


def _prefers_gemm(c: Context, conv: Conv) -> bool:
    """In float32, torch lets cuDNN round to TF32 where it would not let cuBLAS."""
    is_half = conv.device != "cpu" and conv.dtype in HALVES
    gains = is_half and _is_aligned(conv) and set(conv.window.stride) == {1}
    gains = (gains or has_few_pixels(c, conv)) and is_channels_last(conv.shape, conv.strides)
    return c.wants("conv_as_matmul", gains)


def _untransposed(builder: GraphBuilder, conv: Conv, extra: Sequence[int]) -> Node:
    """A plain convolution with the same result: zeros between the pixels, and a flipped filter."""
    (x, weight, *bias), window, rank = conv.inputs, conv.window, len(extra)
    channels, each, *taps = weight.shape
    reaches = [(n - 1) * step for n, step in zip(taps, window.dilation, strict=True)]
    shape = (*x.shape[:2], *(n + reach for n, reach in zip(conv.shape[2:], reaches, strict=True)))
    index, mask = list(positions(shape)), []
    for dim, (step, margin) in enumerate(zip(window.stride, window.padding, strict=True), start=2):
        spread = index[dim] - reaches[dim - 2] + margin
        index[dim] = spread // step
        mask += [spread, -(spread % step), (x.shape[dim] - 1) * step - spread]
    image = builder.reindex(x.value, shape, index, mask)
    members = channels // window.groups
    filter_, member, *places = positions(shape := (each * window.groups, members, *taps))
    flipped = (n - 1 - place for n, place in zip(taps, places, strict=True))
    index = [filter_ // each * members + member, filter_ % each, *flipped]
    filters = builder.reindex(weight.value, shape, index)
    inputs = operands.placed(builder, image), operands.placed(builder, filters), *bias
    window = Window((1,) * rank, (0,) * rank, window.dilation, window.groups)
    return builder.add(replace(conv, inputs=inputs, window=window))


def _in_two_dimensions(builder: GraphBuilder, conv: Conv) -> Node:
    """cuDNN has no convolution in one."""

    def flat(x: Node) -> Any:
        return *x.shape[:2], ONE, x.shape[2]

    w = conv.window
    images = (operands.placed(builder, builder.reshape(x.value, flat(x))) for x in conv.inputs[:2])
    window = Window((1, *w.stride), (0, *w.padding), (1, *w.dilation), w.groups)
    layout: Any = {"shape": flat(conv), "strides": operands.channels_last(flat(conv))}
    made = replace(conv, inputs=(*images, *conv.inputs[2:]), window=window, **layout)
    return builder.reshape(builder.add(made), conv.shape)


# Calling a library


@dataclass(frozen=True)
class Convolution(cudnn.CudnnOp):
    """Its operands are the image, the filters, and then the residual and the bias that it has."""

    window: Window
    has_residual: bool = False
    has_bias: bool = False
    has_relu: bool = False  # without it there is no residual

    def terms(self, operands: Sequence[Any]) -> int:
        return product(operands[1].shape[1:]).hint

    def __call__(self, *given: Tensor) -> Tensor:
        w, bias = self.window, given[-1] if self.has_bias else None
        steps = w.stride, w.padding, w.dilation
        if self.has_residual:
            return torch.cudnn_convolution_add_relu(*given[:3], 1, bias, *steps, w.groups)
        if self.has_relu:
            return torch.cudnn_convolution_relu(*given[:2], bias, *steps, w.groups)
        extra = w.output_padding or (0,) * len(w.stride)
        return torch.convolution(*given[:2], bias, *steps, bool(w.output_padding), extra, w.groups)

    def describe(self, graph: cudnn.CudnnGraph, result: View, given: Sequence[View]) -> None:
        views = [result, *given]
        if self.has_bias:
            views[-1] = replace(views[-1], shape=(ONE, *views[-1].shape, ONE, ONE))
        # cuDNN tells the layout by the strides, those of dimensions of size 1 too.
        out, x, weight, *added = graph.operands(
            [replace(view, strides=operands.channels_last(view.shape)) for view in views]
        )
        if not self.has_relu:
            graph.convolve(x, weight, out, self.window)
            return
        virtual = partial(graph.virtual, result.shape, strides=operands.channels_last(result.shape))
        total = graph.convolve(x, weight, virtual(), self.window)
        for term in added:
            total = graph.apply("add", total, term, out=virtual())
        graph.apply("relu", total, out=out)


def call_library(c: Context, conv: Conv) -> None:
    if _is_live(c, conv) and takes_epilogue(conv) and c.wants("epilogues", True):
        epilogue = epilogue_of(c, conv, bool(conv.bias))
        if epilogue.activation == "relu":
            c.note("convolution epilogue", conv)
            c.claimed.update(epilogue.steps)
            c.plan(epilogue.last, partial(_with_epilogue, c, conv, epilogue), origin=conv)
            return
    c.plan(conv, lambda: weight_prepack.convolution(c, conv) or _alone(c, conv))


def _channels_last_operands(c: Context, conv: Conv) -> list[Node]:
    images = c.inputs(conv)[:2]
    return [operands.stored(c.builder, x.value, operands.channels_last(x.shape)) for x in images]


def _with_epilogue(c: Context, conv: Conv, epilogue: Epilogue) -> Node:
    strides = operands.channels_last(conv.shape)
    bias = c[conv.bias] if conv.bias else epilogue.bias_vector(c, conv.dtype)
    added = epilogue.residual_memory(c, conv, strides), bias and operands.stored(c.builder, bias)
    target = Convolution(conv.window, bool(added[0]), bool(bias), has_relu=True)
    args = [*_channels_last_operands(c, conv), *filter(None, added)]
    return epilogue.viewed(c.builder, c.call(target, args, conv, strides))


def _alone(c: Context, conv: Conv) -> Node:
    builder, bias, strides = c.builder, conv.bias and c[conv.bias], conv.strides
    args = [x.memory for x in c.inputs(conv)[:2]]
    if not c.has_torch:
        args, strides = _channels_last_operands(c, conv), operands.channels_last(conv.shape)
    elif bias and conv.device != "cpu" and _is_live(c, conv) and c.wants("epilogues", True):
        c.note("bias moved to the next kernel", conv)  # torch adds it with a kernel of its own
    elif bias:
        args, bias = [*args, operands.stored(builder, bias)], None
    target = Convolution(conv.window, has_bias=len(args) > 2)
    return with_bias(builder, c.call(target, args, conv, strides), bias)
