"""Turns depthwise convolutions with large filters, and their gradients, into DepthwiseKernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from spotweld.ir.depthwise import DepthwiseKernel
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Call, Node, Operand, Result, Shape, Store, dense_strides
from spotweld.ir.index import Axis, dot, nonnegative
from spotweld.ir.kernel import Load, Write
from spotweld.ir.structured import Conv
from spotweld.ops import conv, depthwise, operands
from spotweld.ops.context import Context
from spotweld.passes.graph.called_kernels import kernel_call

_FILLING_THREADS, _SHORTEST_BAND = 48 << 10, 12


def call_depthwise_kernels(c: Context) -> None:
    if not c.wants("depthwise", True):
        return
    for node in conv.live_convolutions(c):
        window, x = node.window, node.inputs[0]
        steps = window.stride, window.padding, window.dilation, False, (), window.groups
        if _suits(x.memory, node.filter_shape, steps) and conv.is_channels_last(
            node.shape, node.strides
        ):
            c.note("depthwise convolution generated", node)
            c.plan(node, partial(_convolved, c, node))
    for call in c.each(Call):
        if call.target is torch.ops.aten.convolution_backward.default and not call.kwargs:
            *steps, wanted = call.args[4:]  # type: ignore[assignment]
            gradient, x, filters = (
                call.inputs[arg.position] for arg in call.args[:3] if isinstance(arg, Operand)
            )
            if list(wanted) == [False, True, False] and _suits(
                x, [n.constant for n in filters.shape], steps
            ):
                for result in c.users[call]:
                    c.plan(result, partial(_of_filters, c, result, gradient, x, tuple(steps[1])))


def _suits(x: Any, filters: list[Any], steps: Any) -> bool:
    if not depthwise.suits_kernel(x.device, x.dtype, filters, *steps) or len(x.shape) != 4:
        return False
    return conv.is_channels_last(x.shape, x.strides) and nonnegative(x.numel - 1)


def _convolved(c: Context, node: Conv) -> Node:
    builder, (x, filters, *bias) = c.builder, c.inputs(node)
    by_channel = operands.stored(builder, filters.value, dense_strides(filters.shape, [1, 2, 3, 0]))
    result = _call(
        c, node, node.shape, x.memory, by_channel, filters.shape[2:], node.window.padding
    )
    return conv.with_bias(builder, result, *bias or [None])


def _of_filters(c: Context, like: Any, gradient: Node, x: Node, padding: tuple[int, ...]) -> Node:
    builder = c.builder
    gradient = operands.stored(builder, c[gradient], operands.channels_last(gradient.shape))
    parts = _call(c, like, gradient.shape, c[x], gradient, like.shape[2:], padding, True)
    total = builder.permute(builder.reduce("sum", parts, [0]), (3, 0, 1, 2))
    total = builder.cast(total, like.dtype)
    return builder.derive(Store, total, inputs=(total,), strides=like.strides, fresh=True)


def _call(
    c: Context,
    like: Node,
    shape: Shape,
    x: Any,
    other: Any,
    taps: Shape,
    padding: tuple[int, ...],
    is_gradient: bool = False,
) -> Node:
    """`shape` is that of the convolution's result."""
    images, channels, lines, columns = shape
    strip = min((8, 7), key=lambda n: -columns.hint % n)
    # Twice as wide, a strip loads a fifth less. Only a small filter leaves the registers for that.
    is_small = not is_gradient and taps[0] * taps[1] == 25 and channels.hint % 32 == 0
    # Narrow strips of a low image are unrolled, which gains more if one wave holds them all.
    count = (images * columns * channels).hint
    is_low = lines.constant is not None and lines.hint <= 14 and count <= 7 * _FILLING_THREADS
    if is_small and not is_low and columns.hint % 14 == 0 and count <= 14 << 15:
        strip = 14
    strips = (columns + strip - 1) // strip
    bands = max(
        min(_FILLING_THREADS // (images * strips * channels).hint, lines.hint // _SHORTEST_BAND), 1
    )
    axes = tuple(map(Axis, (images, lines, columns, channels, *taps)))
    image, line, column, channel, down, across = (axis.expr for axis in axes)
    in_image = dot((image, channel, line + down, column + across), operands.channels_last(x.shape))
    by_pixel = dot((image, channel, line, column), operands.channels_last(shape))
    by_tap = (down * taps[1] + across) * channels + channel
    loads = [
        Load(index=index, slot=slot, dtype=DType.F32)
        for slot, index in enumerate((in_image, by_pixel if is_gradient else by_tap))
    ]
    write = Write(
        args=tuple(loads), index=by_tap if is_gradient else by_pixel, slot=2, dtype=DType.F32
    )
    kernel = DepthwiseKernel(
        batch=(), rows=axes[:4], columns=axes[4:], body=(*loads, write), buffers=(),
        origins=(like.origin,), padding=padding, strip=strip, bands=bands, is_gradient=is_gradient,
    )  # fmt: skip
    own: dict[str, Any] = {"shape": shape, "strides": operands.channels_last(shape)}
    if is_gradient:
        parts = (images * bands * strips, *taps, channels)
        own = {"shape": parts, "strides": dense_strides(parts), "dtype": DType.F32}
    call = kernel_call(c.builder, kernel, [x, other], (0, 1, 2), ())
    c.results.add(result := c.builder.derive(Result, like, inputs=(call,), **own))
    return result
