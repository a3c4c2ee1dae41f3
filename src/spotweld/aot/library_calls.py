"""Rewrites products, convolutions and attention into the forms that a package's libraries run.

What cuDNN does not take, and all of it on the CPU, becomes matrix products and our own kernels.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.aot.attention import ATTENTION, use_native_attention
from spotweld.aot.operands import dense, permuted, shape_of
from spotweld.frontend import operators
from spotweld.frontend.products import is_generated
from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.nodes import aten, example

_PLAIN = (aten.mm.default, aten.bmm.default)
_ADDING = {aten.addmm.default: aten.mm.default, aten.baddbmm.default: aten.bmm.default}


def use_native_calls(edit: Editor) -> None:
    def rewrite_each(rewrite: Any, *targets: Any) -> None:
        for node in edit.each(*targets):
            if nodes.is_tensor(node) and not is_generated(node, edit.options):
                with edit.before(node):
                    if made := rewrite(edit, node):
                        edit.replace(node, made)

    use_native_attention(edit)
    rewrite_each(_convolution, aten.convolution.default)
    rewrite_each(_vector_product, aten.mv.default, aten.addmv.default)
    rewrite_each(_summed_products, aten.addbmm.default)
    rewrite_each(_epilogue, operators.matmul_epilogue)
    rewrite_each(_siblings, operators.sibling_matmuls)
    rewrite_each(_adding_product, *_ADDING)
    rewrite_each(_product, *_PLAIN)


def drop_empty_calls(edit: Editor) -> None:
    """A sum of no terms is zero. Neither cuBLASLt nor cuDNN takes an empty operand."""
    adding = *_ADDING, aten.addmv.default, aten.addbmm.default

    def is_empty(*operands: fx.Node) -> bool:
        return any(nodes.equal([example(x).numel()], [0]) for x in operands)

    def zeros(like: fx.Node) -> fx.Node:
        kind = {"dtype": example(like).dtype, "device": example(like).device}
        return edit.call(aten.full.default, shape_of(like), 0, **kind)

    for node in edit.each(*_PLAIN, aten.mv.default, *adding, aten.convolution.default, ATTENTION):
        first = int(node.target in adding)
        if not is_empty(node, *node.args[first : first + 2]):
            continue
        with edit.before(node):
            made, beta = zeros(node), node.kwargs.get("beta", 1)
            if node.target in adding and beta:
                made = edit.call(aten.add.Tensor, made, node.args[0], alpha=beta)
            elif node.target is aten.convolution.default and node.args[2] and not is_empty(node):
                bias = edit.reshaped(node.args[2], [-1] + [1] * (example(node).dim() - 2))
                made = edit.call(aten.add.Tensor, made, bias)
            edit.replace(node, made)


# Matrix products


def _needs_widening(node: fx.Node) -> bool:
    return example(node).is_cpu and example(node).dtype in nodes.HALVES


def _matrix(edit: Editor, x: fx.Node) -> fx.Node:
    """The same values, in rows or in columns that do not overlap."""
    (rows, columns), (down, across) = shape_of(x)[-2:], example(x).stride()[-2:]
    for step, length, lead in ((across, columns, down), (down, rows, across)):
        if nodes.equal([step], [1]) and statically_known_true(lead >= length):
            return x
    return edit.copy(x, nodes.dense_strides(shape_of(x)))


def _as_matrices(edit: Editor, node: fx.Node, *positions: int) -> None:
    for at in positions:
        node.update_arg(at, _matrix(edit, node.args[at]))


def _product(edit: Editor, node: fx.Node) -> fx.Node | None:
    if not _needs_widening(node):
        _as_matrices(edit, node, 0, 1)
        return None
    wide = [_matrix(edit, edit.cast(x, torch.float32)) for x in node.args]
    return edit.cast(edit.call(node.target, *wide), example(node).dtype)


def _scaled_sum(edit: Editor, node: fx.Node, multiply: Any) -> fx.Node:
    """`beta * first + alpha * multiply(others)`. With a beta of 0, a NaN in `first` is ignored."""
    dtype = torch.float32 if _needs_widening(node) else example(node).dtype
    first, *others = (edit.cast(x, dtype) for x in node.args)
    total, alpha, beta = multiply(*others), node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    total = total if alpha == 1 else edit.call(aten.mul.Tensor, total, alpha)
    total = edit.call(aten.add.Tensor, total, first, alpha=beta) if beta else total
    return edit.cast(total, example(node).dtype)


def _adding_product(edit: Editor, node: fx.Node) -> fx.Node | None:
    added = example(node.args[0])
    is_bias = node.target is aten.addmm.default and nodes.equal(added.shape, shape_of(node)[1:])
    if is_bias and added.stride() == (1,) and not node.kwargs and not _needs_widening(node):
        _as_matrices(edit, node, 1, 2)
        return None
    return _scaled_sum(edit, node, lambda a, b: edit.call(_ADDING[node.target], a, b))


def _vector_product(edit: Editor, node: fx.Node) -> fx.Node:
    def multiply(a: fx.Node, b: fx.Node) -> fx.Node:
        column = edit.call(aten.mm.default, a, edit.call(aten.unsqueeze.default, b, 1))
        return edit.reshaped(column, shape_of(node))

    return multiply(*node.args) if len(node.args) == 2 else _scaled_sum(edit, node, multiply)


def _summed_products(edit: Editor, node: fx.Node) -> fx.Node:
    def multiply(a: fx.Node, b: fx.Node) -> fx.Node:
        (batch, m, k), n = shape_of(a), shape_of(b)[2]
        rows = edit.reshaped(permuted(edit, a, 1, 0, 2), [m, batch * k])
        return edit.call(aten.mm.default, rows, edit.reshaped(b, [batch * k, n]))

    return _scaled_sum(edit, node, multiply)


def _epilogue(edit: Editor, node: fx.Node) -> fx.Node | None:
    if not _needs_widening(node):
        _as_matrices(edit, node, 0, 1)
        return None
    a, b, *added = (x and edit.cast(x, torch.float32) for x in node.args[:4])
    wide = edit.call(node.target, _matrix(edit, a), _matrix(edit, b), *added, node.args[4])
    return edit.cast(wide, example(node).dtype)


def _siblings(edit: Editor, node: fx.Node) -> fx.Node | None:
    dtype = torch.float32 if _needs_widening(node) else example(node).dtype
    a, bs, biases = fx.node.map_arg(node.args, lambda x: edit.cast(x, dtype))
    made = edit.call(node.target, _matrix(edit, a), [_matrix(edit, b) for b in bs], list(biases))
    return edit.cast(made, example(node).dtype)


# Convolutions


def _convolution(edit: Editor, node: fx.Node) -> fx.Node | None:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = node.args
    rank, result = example(node).dim() - 2, example(node)
    stride, padding, dilation, extra = (
        (list(s) * rank)[:rank] for s in (stride, padding, dilation, extra)
    )
    if not nodes.are_fixed([*shape_of(weight), *stride, *padding, *dilation, *extra]):
        return None
    if transposed:
        x, weight = _untransposed(edit, x, weight, stride, padding, dilation, extra, groups)
        stride, padding = [1] * rank, [0] * rank
    is_for_cudnn = result.is_cuda and result.dtype in (*nodes.HALVES, torch.float32)
    convolve = _through_cudnn if is_for_cudnn else _over_windows
    made = convolve(edit, result, x, weight, stride, padding, dilation, groups)
    if bias is None:
        return edit.cast(made, result.dtype)
    bias = edit.reshaped(bias, [result.shape[1]] + [1] * rank)
    return edit.cast(edit.call(aten.add.Tensor, made, bias), result.dtype)


def _untransposed(edit: Editor, x: fx.Node, weight: fx.Node, *steps: Any) -> tuple[Any, Any]:
    """The operands of a plain convolution with the same result: zeros between, a flipped filter."""
    stride, padding, dilation, extra, groups = steps
    channels, filters, *taps = shape_of(weight)
    borders = []
    for at in reversed(range(len(taps))):
        if stride[at] > 1:
            shape, inner = shape_of(x), [0, 0] * (len(taps) - 1 - at)
            x = edit.call(aten.unsqueeze.default, x, 3 + at)
            x = edit.call(aten.constant_pad_nd.default, x, [*inner, 0, stride[at] - 1])
            x = edit.reshaped(x, [*shape[: 2 + at], shape[2 + at] * stride[at], *shape[3 + at :]])
        reach = dilation[at] * (taps[at] - 1) - padding[at]
        borders += [reach, reach + extra[at] - (stride[at] - 1)]
    weight = edit.call(aten.flip.default, weight, list(range(2, 2 + len(taps))))
    weight = edit.reshaped(weight, [groups, channels // groups, filters, *taps])
    weight = permuted(edit, weight, 0, 2, 1, *range(3, 3 + len(taps)))
    weight = edit.reshaped(weight, [groups * filters, channels // groups, *taps])
    return edit.call(aten.constant_pad_nd.default, x, borders), weight


def _through_cudnn(edit: Editor, result: Any, x: fx.Node, weight: fx.Node, *steps: Any) -> fx.Node:
    """It has no convolution in one dimension."""
    stride, padding, dilation, groups = steps
    if len(stride) == 1:
        x, weight = (edit.call(aten.unsqueeze.default, t, 2) for t in (x, weight))
        with edit.faking():
            flat = aten.unsqueeze.default(result, 2)
        steps = [1, *stride], [0, *padding], [1, *dilation], groups
        return edit.call(aten.squeeze.dim, _through_cudnn(edit, flat, x, weight, *steps), 2)
    x, weight = (dense(edit, t, nodes.channels_last_strides(shape_of(t))) for t in (x, weight))
    made = edit.fake(result, nodes.channels_last_strides(result.shape))
    args = x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups
    return edit.call_giving(made, aten.convolution.default, *args)


def _over_windows(edit: Editor, result: Any, x: fx.Node, weight: fx.Node, *steps: Any) -> fx.Node:
    """Each window of the input, copied into a row, times the filters. Halves give float32."""
    stride, padding, dilation, groups = steps
    (filters, channels, *taps), (batch, _, *area) = shape_of(weight), result.shape
    rank, dtype = len(taps), torch.promote_types(result.dtype, torch.float32)
    x, weight = edit.cast(x, dtype), edit.cast(weight, dtype)
    if any(padding):
        x = edit.call(aten.constant_pad_nd.default, x, [n for n in padding[::-1] for _ in "ab"])
    for at in range(rank):
        x = edit.call(aten.unfold.default, x, 2 + at, dilation[at] * (taps[at] - 1) + 1, stride[at])
        if dilation[at] > 1:
            x = edit.call(aten.slice.Tensor, x, -1, None, None, dilation[at])
    pixels, depth, each = batch * math.prod(area), channels * math.prod(taps), filters // groups
    # (batch, *area, *taps, group, channel) and (filter, *taps, channel)
    x = permuted(edit, x, 0, *range(2, 2 + 2 * rank), 1)
    weight = permuted(edit, weight, 0, *range(2, 2 + rank), 1)
    if groups == 1:
        weight = edit.call(aten.t.default, edit.reshaped(weight, [filters, depth]))
        made = edit.call(aten.mm.default, edit.reshaped(x, [pixels, depth]), weight)
    elif channels == each == 1:  # depthwise: a sum over the taps, with no copy
        weight = permuted(edit, edit.reshaped(weight, [filters, *taps]), *range(1, 1 + rank), 0)
        terms = edit.call(aten.mul.Tensor, x, weight)
        made = edit.call(aten.sum.dim_IntList, terms, list(range(1 + rank, 1 + 2 * rank)))
    else:
        x = edit.reshaped(x, [pixels, math.prod(taps), groups, channels])
        x = edit.reshaped(permuted(edit, x, 2, 0, 1, 3), [groups, pixels, depth])
        weight = permuted(edit, edit.reshaped(weight, [groups, each, depth]), 0, 2, 1)
        made = permuted(edit, edit.call(aten.bmm.default, x, weight), 1, 0, 2)
    made = edit.reshaped(made, [batch, *area, filters])
    return permuted(edit, made, 0, rank + 1, *range(1, rank + 1))
