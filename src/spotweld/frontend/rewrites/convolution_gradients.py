"""Takes from a GPU's `convolution_backward` the gradients that have a better way.

The bias's is a sum, which then fuses. A depthwise convolution's input gradient is a convolution,
and both gradients of a 1x1 convolution are GEMMs, which cost the host far less than cuDNN does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ir.dtypes import HALVES
from spotweld.ops import depthwise
from spotweld.torch_shim.dtypes import dtype_of

_INPUT, _FILTERS, _BIAS = range(3)


def split_convolution_gradients(edit: Editor) -> None:
    for node in edit.each(aten.convolution_backward.default):
        gradient, x, filters, _, *steps, _ = node.args
        is_plain = all(map(nodes.is_tensor, (gradient, x, filters))) and all(
            user.target is operator.getitem for user in node.users
        )
        device = str(example(gradient).device)
        if not (is_plain and example(x).is_floating_point() and depthwise.is_on_gpu(device)):
            continue
        suits = depthwise.suits_kernel(
            device, dtype_of(example(x).dtype), example(filters).shape, *steps
        )
        if (
            suits
            and nodes.is_channels_last(example(x))
            and edit.options.wants_rewrite("depthwise", True)
        ):
            _take(edit, node, _INPUT, _of_input)
        if _is_pointwise(filters, *steps) and edit.options.wants_rewrite(
            "conv_as_matmul", _suits_gemms(x, filters)
        ):
            _take(edit, node, _INPUT, _of_pointwise_input)
            _take(edit, node, _FILTERS, _of_pointwise_filters)
        _take(edit, node, _BIAS, _of_bias)


def _is_pointwise(filters: fx.Node, *steps: Any) -> bool:
    stride, padding, _, is_transposed, _, groups = steps
    ones = (*example(filters).shape[2:], *stride, groups)
    numbers = (*example(filters).shape, *ones, *padding)
    is_fixed = all(isinstance(n, int) for n in numbers)
    return is_fixed and set(ones) == {1} and not (any(padding) or is_transposed)


def _suits_gemms(x: fx.Node, filters: fx.Node) -> bool:
    is_aligned = all(count % 8 == 0 for count in example(filters).shape[:2])
    is_half = dtype_of(example(x).dtype) in HALVES
    return is_aligned and is_half and nodes.is_channels_last(example(x))


def _as_matrix(edit: Editor, image: fx.Node) -> fx.Node:
    """A row for each pixel, or for each filter."""
    moved = edit.call(aten.permute.default, image, [0, *range(2, example(image).dim()), 1])
    *outer, channels = example(moved).shape
    return edit.reshaped(moved, (math.prod(outer), channels))


def _as_image(edit: Editor, matrix: fx.Node, like: fx.Node) -> fx.Node:
    batch, channels, *area = example(like).shape
    moved = edit.reshaped(matrix, (batch, *area, channels))
    return edit.call(aten.permute.default, moved, [0, len(area) + 1, *range(1, len(area) + 1)])


def _of_pointwise_input(
    edit: Editor, gradient: fx.Node, x: fx.Node, filters: fx.Node, *_: Any
) -> fx.Node:
    rows = edit.call(aten.mm.default, _as_matrix(edit, gradient), _as_matrix(edit, filters))
    return _as_image(edit, rows, x)


def _of_pointwise_filters(
    edit: Editor, gradient: fx.Node, x: fx.Node, filters: fx.Node, *_: Any
) -> fx.Node:
    columns = edit.call(aten.permute.default, _as_matrix(edit, gradient), [1, 0])
    return _as_image(edit, edit.call(aten.mm.default, columns, _as_matrix(edit, x)), filters)


def _of_bias(edit: Editor, gradient: fx.Node, *_: Any) -> fx.Node:
    return edit.call(aten.sum.dim_IntList, gradient, [0, *range(2, example(gradient).dim())])


def _of_input(edit: Editor, gradient: fx.Node, x: fx.Node, filters: fx.Node, *rest: Any) -> fx.Node:
    _, stride, padding, *others, _ = rest
    back = [n - 1 - margin for n, margin in zip(example(filters).shape[2:], padding, strict=True)]
    strides = nodes.channels_last_strides(example(gradient).shape)
    given = edit.laid_out(gradient, strides), edit.call(aten.flip.default, filters, [2, 3])
    like = edit.fake(example(x), example(x).stride())
    return edit.call_giving(like, aten.convolution.default, *given, None, stride, back, *others)


def _take(edit: Editor, node: Any, position: int, compute: Callable[..., fx.Node]) -> None:
    users = [user for user in node.users if user.args[1] == position and user.users]
    if not users or not node.args[-1][position]:
        return
    with edit.before(node):
        made = edit.cast(compute(edit, *node.args), example(users[0]).dtype)
    node.update_arg(
        len(node.args) - 1, [x and at != position for at, x in enumerate(node.args[-1])]
    )
    node.meta["val"] = tuple(None if at == position else x for at, x in enumerate(example(node)))
    for user in users:
        edit.replace(user, made)
