"""Runs convolutions channels-last, and keeps the values between them that way."""

from __future__ import annotations

import operator

import torch
from torch import fx

from spotweld.frontend import nodes, operators
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ops.conv import uses_tensor_cores
from spotweld.torch_shim.dtypes import dtype_of

_ALIASES = (aten.alias.default, aten.detach.default)
# How many of their first arguments are images or filters.
_CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}


def use_channels_last(edit: Editor) -> None:
    calls = [
        node
        for node in edit.each(*_CONVOLUTIONS)
        if all(map(_is_image, _operands(node)))
        and not _trips_onednn(node)
        and not all(
            nodes.is_channels_last(example(x)) for x in (*_operands(node), node) if _is_image(x)
        )
    ]
    if not calls or not edit.options.wants_rewrite("layout", _gains(calls)):
        return
    chosen, converted = set(calls), dict[fx.Node, fx.Node]()
    moved: set[fx.Node] = set()
    for node in edit.each():
        if node in chosen:
            if node.target is aten.convolution.default:
                edit.note("channels last", node)
            for at, operand in enumerate(_operands(node)):
                if operand not in converted:
                    strides = nodes.channels_last_strides(example(operand).shape)
                    with edit.before(node):
                        converted[operand] = edit.laid_out(operand, strides)
                node.update_arg(at, converted[operand])
            _keep_from_saving(edit, _operands(node)[-1])
        producer = node.args[0] if node.target is operator.getitem else node
        follows = _ignores_layout(node) and not moved.isdisjoint(producer.all_input_nodes)
        starts_at_zero = _is_image(node) and nodes.equal([example(node).storage_offset()], [0])
        if starts_at_zero and (producer in chosen or follows):
            _move(edit, node)
            moved.add(node)
        elif producer.target in _CONVOLUTIONS and _is_channels_last_image(node):
            moved.add(node)  # it needed no move


def _keep_from_saving(edit: Editor, node: fx.Node) -> None:
    """A filter that is an argument stays anyway, so the backward pass converts it anew."""
    source = node.args[0] if node.target is operators.laid_out else None
    if source and source.op == "placeholder" and source not in edit.overwritten:
        nodes.never_save(node)


def _operands(node: fx.Node) -> tuple[fx.Node, ...]:
    return node.args[: _CONVOLUTIONS[node.target]]


def _is_image(node: fx.Node) -> bool:
    shape = example(node).shape if nodes.is_tensor(node) else ()
    return len(shape) == 4 and nodes.hint(*shape) > 0


def _is_channels_last_image(node: fx.Node) -> bool:
    return _is_image(node) and nodes.is_channels_last(example(node))


def _trips_onednn(node: fx.Node) -> bool:
    """In channels-last bfloat16, it gives a filter a wrong gradient if the image is one wide."""
    image = example(_operands(node)[-2])
    is_affected = image.device.type == "cpu" and image.dtype is torch.bfloat16
    return is_affected and nodes.equal(image.shape[-1:], [1])


def _ignores_layout(node: fx.Node) -> bool:
    is_kernel = nodes.is_generated(node) and not nodes.is_view(node)
    if node.target in _ALIASES:
        return not nodes.escapes(node)
    return is_kernel and node.target is not operators.laid_out


def _gains(calls: list[fx.Node]) -> bool:
    """Tensor cores and oneDNN read channels last, and otherwise convert around each call."""
    result = example(_operands(calls[0])[0])
    if result.is_cuda:
        return uses_tensor_cores(str(result.device), dtype_of(result.dtype))
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return has_onednn and result.dtype is torch.float32 and len(calls) > 1


def _move(edit: Editor, node: fx.Node) -> None:
    """Makes a value channels-last. Whoever could tell gets a copy with the strides that it had."""
    was = example(node)
    edit.restride(node, nodes.channels_last_strides(was.shape))
    particular = {user for user in node.users if not _ignores_layout(user)}
    if particular and not nodes.can_stand_in(example(node), was, particular):
        with edit.before(node.next, like=node):
            restored = edit.copy(node, was.stride())
        node.replace_all_uses_with(restored, particular.__contains__)
