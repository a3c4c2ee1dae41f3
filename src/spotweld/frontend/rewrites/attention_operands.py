"""Lets attention read its operands where they are, instead of copies of them."""

from __future__ import annotations

import torch
from torch import fx

from spotweld.frontend import library, operators
from spotweld.frontend.products import is_generated
from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.nodes import aten, example
from spotweld.ir.graph import slowest_first

_GROUPING = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_ALIGNMENT = 16  # bytes, which the attention kernels ask of each row


def share_heads(edit: Editor) -> None:
    """Keys and values that are repeated for each group of queries need not be, for inference."""
    for node in edit.each(*_GROUPING):
        is_for_backward = any(item.args[1] != 0 and item.users for item in node.users)
        if is_for_backward or is_generated(node, edit.options):
            continue
        key, value = map(before_repeating, node.args[1:3])
        if not (key and value and nodes.equal(example(key).shape[:2], example(value).shape[:2])):
            continue
        edit.note("repeated heads shared", node)
        for at, shared in enumerate((key, value), start=1):
            repeated, like = node.args[at], example(shared)
            with edit.before(node):
                shared = (
                    shared
                    if _is_ours(shared) and _is_aligned(like)
                    else edit.copy(shared, nodes.dense_strides(like.shape))
                )
            node.update_arg(at, shared)
            edit.erase(repeated)


def before_repeating(repeated: fx.Node) -> fx.Node | None:
    """`x`, if this is `x[:, :, None].expand(batch, heads, group, length, width)` reshaped."""
    expanded = nodes.before_reshapes(repeated)
    if expanded.target is not aten.expand.default or example(expanded).dim() != 5:
        return None
    batch, heads, group, *rest = example(expanded).shape
    if not nodes.equal(example(repeated).shape, [batch, heads * group, *rest]):
        return None
    source = expanded.args[0]
    if not nodes.equal(example(source).shape, [batch, heads, 1, *rest]):
        return None
    while example(source).dim() == 5 and (nodes.is_reshape(source) or _is_whole_slice(source)):
        source = source.args[0]
    return source if nodes.equal(example(source).shape, [batch, heads, *rest]) else None


def _is_ours(node: fx.Node) -> bool:
    """The caller's tensors may lie at any address."""
    return nodes.base_of(node).op != "placeholder" or example(node).is_cpu


def _is_whole_slice(node: fx.Node) -> bool:
    is_slice = node.target is aten.slice.Tensor
    return is_slice and nodes.equal(example(node).shape, example(node.args[0]).shape)


def read_slices_in_place(edit: Editor) -> None:
    """Of the one result that frozen siblings have."""
    for node in edit.each():
        if library.is_attention(node.target) and "backward" not in node.target.__name__:
            for at in range(3):
                _read_in_place(edit, node, at)


def _read_in_place(edit: Editor, node: fx.Node, at: int) -> None:
    operand = node.args[at]
    copy = nodes.before_views(operand)
    if copy.target is not operators.laid_out or copy.args[0].target is not aten.slice.Tensor:
        return
    with edit.before(node):
        direct = edit.viewed_alike(operand, copy.args[0])
    if direct and _is_as_good(example(direct), example(operand)):
        node.update_arg(at, direct)
        edit.erase(operand)
    elif direct:
        edit.erase(direct)


def _is_as_good(new: torch.Tensor, old: torch.Tensor) -> bool:
    """Aligned, and in the same order, from which the result takes its own."""

    def order(x: torch.Tensor) -> list[int]:
        dims = slowest_first([nodes.hint(step) for step in x.stride()])
        return [dim for dim in dims if nodes.hint(x.shape[dim]) != 1]

    return _is_aligned(new) and order(new) == order(old)


def _is_aligned(x: torch.Tensor) -> bool:
    step = _ALIGNMENT // x.element_size()
    remainders = [size % step for size in (*x.stride()[:-1], x.storage_offset())]
    return nodes.equal([*remainders, x.stride(-1)], [0] * x.dim() + [1])
