"""Spells out a short depthwise convolution as a sum of shifted tensors, which then fuses."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor

_MOST_TAPS = 9
_GAINFUL_TAPS = 4


def spell_out_depthwise(edit: Editor) -> None:
    for node in edit.each(aten.convolution.default, aten.convolution_backward.default):
        is_forward = node.target is aten.convolution.default
        x, weight, _, *steps = node.args if is_forward else node.args[1:-1]
        if not _is_short_depthwise(x, weight, *steps):
            continue
        conv = _Depthwise(edit, x, weight, *steps)
        if not edit.options.wants_rewrite("depthwise", conv.taps.numel() <= _GAINFUL_TAPS):
            continue
        if is_forward:
            edit.note("depthwise convolution generated", node)
            with edit.before(node):
                _replace(edit, node, conv.result(node.args[2]))
        elif all(user.target is operator.getitem for user in node.users):
            gradients = conv.input_gradient, conv.weight_gradient, conv.bias_gradient
            for user in list(node.users):
                if example(user) is not None:
                    with edit.before(user, like=node):
                        _replace(edit, user, gradients[user.args[1]](node.args[0]))
            for unused in [*node.users, node]:
                edit.erase(unused)


def _replace(edit: Editor, old: fx.Node, wide: fx.Node) -> None:
    edit.replace(old, edit.cast(wide, example(old).dtype))


def _is_short_depthwise(x: fx.Node, weight: fx.Node, *steps: Any) -> bool:
    """One filter for each channel, and no stride."""
    stride, padding, dilation, is_transposed, _, groups = steps
    if is_transposed or not (nodes.is_tensor(x) and nodes.is_tensor(weight)):
        return False
    filters, members, *taps = shape = example(weight).shape
    if not nodes.are_fixed([*shape, *stride, *padding, *dilation, groups]):
        return False
    is_depthwise = filters == groups and members == 1 and set(stride) == {1}
    is_short = 0 < nodes.hint(*taps) <= _MOST_TAPS and nodes.hint(*example(x).shape) > 0
    return is_depthwise and is_short and example(x).is_floating_point()


class _Depthwise:
    """Results are in the type that sums use."""

    def __init__(self, edit: Editor, x: fx.Node, weight: fx.Node, *steps: Sequence[int]) -> None:
        self.edit, self.x, self.weight = edit, x, weight
        self.taps = taps = example(weight).shape[2:]
        self.padding, self.dilation = (list(s) * (len(taps) // len(s)) for s in steps[1:3])
        self.reach = [(n - 1) * step for n, step in zip(taps, self.dilation, strict=True)]
        # With this, the gradient meets the taps in reverse order.
        self.padding_back = list(map(operator.sub, self.reach, self.padding))

    def result(self, bias: fx.Node | None) -> fx.Node:
        terms = self._terms(self.x, self.padding, self._weights())
        return self._total([*terms, self._by_channel(bias)] if bias else terms)

    def input_gradient(self, grad: fx.Node) -> fx.Node:
        return self._total(self._terms(grad, self.padding_back, self._weights()[::-1])[::-1])

    def weight_gradient(self, grad: fx.Node) -> fx.Node:
        """Summed over the image where each tap meets all of it, as in a causal convolution."""
        call, grows = self.edit.call, all(map(operator.ge, self.padding, self.reach))
        still = [self._widened(self.x if grows else grad)] * self.taps.numel()
        if grows:
            terms = self._terms(grad, self.padding_back, still)[::-1]
        else:
            terms = self._terms(self.x, self.padding, still)
        sums = list(map(self.bias_gradient, terms))
        columns = [call(aten.unsqueeze.default, total, 1) for total in sums]
        return self.edit.reshaped(call(aten.cat.default, columns, 1), example(self.weight).shape)

    def bias_gradient(self, grad: fx.Node) -> fx.Node:
        dims = [0, *range(2, example(grad).dim())]
        return self.edit.call(aten.sum.dim_IntList, self._widened(grad), dims)

    def _terms(self, x: fx.Node, padding: list[int], factors: list[fx.Node]) -> list[fx.Node]:
        """Each tap's product. Eager's kernels skip the padding, so no infinity meets its zeros."""
        call, like = self.edit.call, example(x)
        ones = call(aten.full.default, like.shape[2:], True, dtype=torch.bool, device=like.device)
        taps = zip(self._shifted(x, padding), self._shifted(ones, padding), factors, strict=True)
        wide = example(factors[0]).dtype
        zero = call(aten.scalar_tensor.default, 0, dtype=wide, device=like.device)
        return [
            call(aten.where.self, inside, call(aten.mul.Tensor, self._widened(tap), factor), zero)
            for tap, inside, factor in taps
        ]

    def _shifted(self, x: fx.Node, padding: list[int]) -> Iterator[fx.Node]:
        """What each tap meets."""
        call = self.edit.call
        for tap in itertools.product(*map(range, self.taps)):
            starts = map(operator.mul, tap, self.dilation)
            sides = [
                (margin - start, margin + start - reach)
                for margin, start, reach in zip(padding, starts, self.reach, strict=True)
            ]
            # Widening comes first, since a side cannot lose more than the tensor has.
            amounts = [amount for pair in reversed(sides) for amount in pair]
            shifted = x
            for bound in (max, min):
                if any(part := [bound(amount, 0) for amount in amounts]):
                    shifted = call(aten.constant_pad_nd.default, shifted, part)
            yield shifted

    def _weights(self) -> list[fx.Node]:
        flat = self.edit.reshaped(self.weight, [len(example(self.weight)), self.taps.numel()])
        taps = (self.edit.call(aten.select.int, flat, 1, n) for n in range(self.taps.numel()))
        return list(map(self._by_channel, taps))

    def _by_channel(self, values: fx.Node) -> fx.Node:
        for _ in self.taps:
            values = self.edit.call(aten.unsqueeze.default, values, 1)
        return self._widened(values)

    def _widened(self, x: fx.Node) -> fx.Node:
        return self.edit.cast(x, torch.promote_types(example(x).dtype, torch.float32))

    def _total(self, terms: Iterable[fx.Node]) -> fx.Node:
        return functools.reduce(functools.partial(self.edit.call, aten.add.Tensor), terms)
