"""Rewrites that turn a convolution into a cheaper one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Graph, Map, Node
from spotweld.ir.structured import Conv
from spotweld.ir.terms import Term
from spotweld.ops import im2col, operands
from spotweld.ops.context import Context
from spotweld.ops.conv import epilogue_of, has_few_pixels, live_convolutions, takes_epilogue
from spotweld.ops.epilogue_match import is_along, vector_of

_LEAST_GPU_WORK = 1 << 27  # multiply-adds, below which one more launch costs more
_CUDNN_STEP = 32  # channels: with 24, its kernels take longer than with 32
_GPU_CHANNELS = 8  # which tensor cores load at once
_LAUNCH = 1 << 21  # elements that a GPU copies in the time of one more launch


def _with_inputs(c: Context, conv: Conv, *last: Node) -> Conv:
    """With these in the place of its filters and its bias."""
    return c.builder.add(replace(conv, inputs=(c[conv.inputs[0]], *last)))


# im2col


def apply_im2col(c: Context) -> Graph:
    for conv in live_convolutions(c):
        taps, window = conv.filter_shape[2:], conv.window
        if window.groups == 1 and set(window.dilation) == {1} != set(taps):
            dims = _im2col_dims(c, conv)
            if c.wants("conv_patches", bool(dims)):
                c.note("convolution over patches", conv)
                c.plan(conv, partial(_over_patches, c, conv, dims or range(len(taps))))
    return c.finish()


def _im2col_dims(c: Context, conv: Conv) -> Sequence[int]:
    """On a GPU: the three channels of an image leave tensor cores idle."""
    filters, channels, *taps = conv.filter_shape
    if has_few_pixels(c, conv):
        return range(len(taps))
    depth = channels * math.prod(taps)
    if conv.device == "cpu" or conv.dtype not in HALVES or channels >= _GPU_CHANNELS:
        return []
    if conv.numel.hint * depth < _LEAST_GPU_WORK or filters % 8:
        return []
    if depth <= max(filters, 2 * channels * math.prod(conv.window.stride)):
        return range(len(taps))
    return [len(taps) - 1]  # whole windows would be too much to copy


def _over_patches(c: Context, conv: Conv, dims: Sequence[int]) -> Node:
    unit = _CUDNN_STEP if len(dims) < len(conv.window.stride) else _GPU_CHANNELS
    new = replace(conv, inputs=tuple(c.inputs(conv)))
    return im2col.over_patches(c.builder, new, dims, 1 if conv.device == "cpu" else unit)


# Batch norm folding


def fold_batch_norms(c: Context) -> Graph:
    """Scales the weights instead of the result, for any scale by channel.

    Unless frozen, they are scaled on every call. Those of float16 are left, since they can leave
    its narrow range where the results do not.
    """
    for conv in live_convolutions(c):
        steps = _affine_steps(c, conv) if conv.dtype is not DType.F16 else []
        scales = any(step.op in ("mul", "div") for step, _ in steps)
        if scales and c.wants("fold_batch_norm", _folding_gains(c, conv, steps)):
            c.note("batch norm folded", conv)
            c.plan(steps[-1][0], partial(_folded, c, conv, steps), origin=conv)
    return c.finish()


Steps = list[tuple[Map, Node | None]]  # each with its other operand, unless it is a cast


def _affine_steps(c: Context, conv: Conv) -> Steps:
    """The steps after it that scale or shift each channel, up to the last one of its own type."""
    steps: Steps = []
    value: Node = conv
    while isinstance(user := c.sole_user(value), Map):
        other = user.inputs[user.inputs[0] is value] if len(user.inputs) == 2 else None
        is_affine = user.op in ("add", "mul") or (
            user.op in ("sub", "div") and other is user.inputs[1]
        )
        is_affine = is_affine and other not in (None, value) and is_along(other or value, 1)
        keeps_type = user.dtype in (conv.dtype, conv.dtype.compute)
        if not (keeps_type and (is_affine or user.op == "cast")):
            break
        steps.append((user, other))
        value = user
    while steps and steps[-1][0].dtype is not conv.dtype:
        steps.pop()
    return steps


def _folding_gains(c: Context, conv: Conv, steps: Steps) -> bool:
    if c.is_frozen(conv.inputs[1], *(term for _, term in steps if term)):
        return True
    # Without a ReLU in the library's call, a kernel of ours follows in any case.
    if not takes_epilogue(conv) or epilogue_of(c, steps[-1][0], True).activation != "relu":
        return False
    return conv.inputs[1].numel.hint <= conv.numel.hint + _LAUNCH


def _folded(c: Context, conv: Conv, steps: Steps) -> Node:
    builder, (_, weight, *bias), wide = c.builder, c.inputs(conv), conv.dtype.compute
    scale, shift = None, Term(builder, bias[0]).to(wide) if bias else None
    for op, other in ((step.op, other) for step, other in steps if other):
        term = Term(builder, vector_of(builder, c[other], 1)).to(wide)
        if op in ("mul", "div"):
            term = term if op == "mul" else 1 / term
            scale, shift = scale * term if scale else term, shift and shift * term
        else:
            term = term if op == "add" else -term
            shift = shift + term if shift else term
    assert scale
    factors = Term(builder, builder.spread(scale.node, weight.shape, [0]))
    scaled = (Term(builder, weight.value) * factors).to(conv.dtype).node
    added = [shift.to(conv.dtype).node] if shift else []
    return _with_inputs(c, conv, operands.converted(builder, weight, scaled), *added)


# Shortcuts


def join_biases(c: Context) -> Graph:
    """Of two convolutions that are added, one takes both biases. The other needs no epilogue."""
    for conv in live_convolutions(c):
        if not (conv.bias and c.wants("epilogues", conv.device != "cpu")) or conv in c.planned:
            continue
        other, _ = epilogue_of(c, conv, True).residual or (None, None)
        if not (isinstance(other, Conv) and other.bias and c.sole_user(other)):
            continue
        if other not in c.planned and c.can_move(other.inputs[2:], conv):
            c.plan(conv, partial(_with_both_biases, c, conv, other))
            c.plan(other, partial(lambda x: _with_inputs(c, x, c[x.inputs[1]]), other))
    return c.finish()


def _with_both_biases(c: Context, conv: Conv, other: Conv) -> Node:
    own, theirs = (Term(c.builder, c[x.inputs[2]]) for x in (conv, other))
    return _with_inputs(c, conv, c[conv.inputs[1]], (own + theirs).rounded_lazily(conv.dtype))
