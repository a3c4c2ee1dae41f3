"""Spells out complex arithmetic between real tensors, such as a rotary embedding, in real numbers.

It then fuses with its neighbours. Whatever else is complex stays with ATen.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor

Parts = tuple[fx.Node, fx.Node]  # real and imaginary

_MAKERS = (aten.view_as_complex, aten.complex, aten.polar)
_ARITHMETIC = (aten.mul, aten.add, aten.sub)
_COPIES = (aten.clone, aten.alias, aten.detach)
_RESHAPES = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_MOVES = (aten.expand, aten.permute, aten.transpose, aten.slice, aten.select)
_MOST_STEPS = 32  # in depth


def spell_out_complex_arithmetic(edit: Editor) -> None:
    for node in edit.each(aten.view_as_real.default):
        source = node.args[0]
        # A view of memory that others can see must stay one.
        is_private = len(source.users) == 1 and not nodes.is_view(source)
        if not nodes.is_tensor(node) or (nodes.escapes(node) and not is_private):
            continue
        if _is_computed(source) and _has_parts(source):
            edit.note("complex arithmetic", node)
            with edit.before(node):
                real, imaginary = _Speller(edit).parts(source)
                stacked = edit.call(aten.stack.default, [real, imaginary], -1)
                edit.replace(node, stacked)


def _is_complex(value: Any) -> bool:
    return isinstance(example(value), torch.Tensor) and example(value).is_complex()


def _is_computed(node: fx.Node) -> bool:
    """Whether we can compute it from its operands. Otherwise it is read from memory."""
    family, result = torch_shim.family(node.target), example(node)
    if result.dtype not in (torch.complex64, torch.complex128):
        return False
    if family in _MAKERS or family is aten._conj:
        return True
    if family in _ARITHMETIC:
        alike = all(
            _is_complex(x)
            and (example(x).dtype, example(x).device) == (result.dtype, result.device)
            for x in node.args
        )
        return alike and not node.kwargs
    is_move = family in (*_COPIES, *_RESHAPES, *_MOVES) and _is_complex(node.args[0])
    return is_move and example(node.args[0]).dtype == result.dtype and _is_computed(node.args[0])


def _has_parts(root: fx.Node) -> bool:
    level = {root}
    for _ in range(_MOST_STEPS):
        tensors = [example(node) for node in level]
        if any(torch_shim.makes_sizes(node) for node in level):
            return False
        computed = set(filter(_is_computed, level))
        for node, tensor in zip(level, tensors, strict=True):
            if node not in computed and (tensor.is_conj() or tensor.layout is not torch.strided):
                return False
        level = {x for node in computed for x in node.all_input_nodes if _is_complex(x)}
    return not level


class _Speller:
    def __init__(self, edit: Editor) -> None:
        self.edit = edit
        self.parts = functools.cache(self._parts)

    def _parts(self, node: fx.Node) -> Parts:
        call, family = self.edit.call, torch_shim.family(node.target)
        if not _is_computed(node):
            return self._unpacked(call(aten.view_as_real.default, node))
        if family is aten.view_as_complex:
            return self._unpacked(node.args[0])
        if family in _MAKERS:
            a, b = (call(aten.expand.default, x, example(node).shape) for x in node.args)
            if family is aten.complex:
                return a, b
            cos, sin = call(aten.cos.default, b), call(aten.sin.default, b)
            return call(aten.mul.Tensor, a, cos), call(aten.mul.Tensor, a, sin)
        a, b = self.parts(node.args[0])
        if family is aten._conj:
            return a, call(aten.neg.default, b)
        if family in _COPIES:
            return a, b
        if family in _RESHAPES:
            shape = example(node).shape
            return self.edit.reshaped(a, shape), self.edit.reshaped(b, shape)
        if family in _MOVES:
            a, b = (call(node.target, x, *node.args[1:], **node.kwargs) for x in (a, b))
            return a, b
        c, d = self.parts(node.args[1])
        if family is not aten.mul:
            return call(node.target, a, c), call(node.target, b, d)
        ac, bd, ad, bc = (call(aten.mul.Tensor, *two) for two in ((a, c), (b, d), (a, d), (b, c)))
        return call(aten.sub.Tensor, ac, bd), call(aten.add.Tensor, ad, bc)

    def _unpacked(self, pairs: fx.Node) -> Parts:
        real, imaginary = (self.edit.call(aten.select.int, pairs, -1, at) for at in (0, 1))
        return real, imaginary
