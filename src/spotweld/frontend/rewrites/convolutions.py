"""Convolutions as the rewrites see them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.nodes import aten, example

_FEW_PIXELS = 4  # output channels for each pixel, from which oneDNN's copy of the weights shows
_MOST_FUSED = 1 << 30  # elements: torch cuts only the plain call into pieces that cuDNN can index


@dataclass(frozen=True)
class Convolution:
    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @staticmethod
    def of(node: fx.Node) -> Convolution | None:
        """None for a transposed one, and whatever else these rewrites leave alone."""
        is_convolution = node.target is aten.convolution.default
        return Convolution._checked(node, *node.args) if is_convolution else None

    @staticmethod
    def behind(backward: fx.Node) -> Convolution | None:
        """The one whose gradients a call computes. The incoming gradient stands for its result."""
        gradient, x, weight, _, *rest, _ = backward.args
        return Convolution._checked(gradient, x, weight, None, *rest)

    @staticmethod
    def _checked(node: fx.Node, *args: Any) -> Convolution | None:
        x, weight, bias, *steps, transposed, _, groups = args
        if transposed or not all(nodes.is_tensor(t) for t in (node, x, weight, bias) if t):
            return None
        if not nodes.are_fixed([*example(weight).shape, groups, *(n for s in steps for n in s)]):
            return None
        result = example(node)
        if not result.is_floating_point() or not nodes.hint(*result.shape, *example(x).shape):
            return None
        rank = result.dim() - 2
        stride, padding, dilation = (list(s) * (rank // len(s)) for s in steps)
        return Convolution(node, x, weight, bias, stride, padding, dilation, groups)

    @property
    def result(self) -> torch.Tensor:
        return example(self.node)

    @property
    def is_pointwise(self) -> bool:
        is_1x1 = all(size == 1 for size in example(self.weight).shape[2:])
        return is_1x1 and self.groups == 1 and not any(self.padding)

    def emit(self, edit: Editor, strides: Sequence[Any] | None = None) -> fx.Node:
        """A new call with these operands. Its result has `strides`, or those of the old one."""
        result = edit.fake(self.result, strides or self.result.stride())
        steps = (self.stride, self.padding, self.dilation, False, [0] * len(self.stride))
        operands = (self.x, self.weight, self.bias)
        return edit.call_giving(result, aten.convolution.default, *operands, *steps, self.groups)


def live_convolutions(edit: Editor) -> Iterator[Convolution]:
    """As they are when their turn comes: a rewrite of one changes the operands of the next."""
    found = (Convolution.of(node) for node in edit.each(aten.convolution.default))
    return (c for c in found if c and not edit.is_frozen(c.node))


def has_few_pixels(edit: Editor, conv: Convolution) -> bool:
    """On the CPU, such a convolution spends much of its time rearranging its weights."""
    result, weight = conv.result, example(conv.weight)
    is_plain_cpu = result.is_cpu and result.element_size() == 4 and nodes.are_fixed(result.shape)
    if not is_plain_cpu or edit.is_frozen(conv.weight) or not nodes.is_channels_last(weight):
        return False
    return _FEW_PIXELS * result.numel() <= result.shape[1] ** 2 and weight.numel() >= 1 << 18


def has_epilogue(conv: Convolution) -> bool:
    """With few channels to a group, as in a depthwise one, cuDNN's fused form is far slower."""
    result = conv.result
    is_aligned = all(count % 8 == 0 for count in example(conv.weight).shape[:2])
    if max(nodes.hint(*x.shape) for x in (result, example(conv.x))) >= _MOST_FUSED:
        return False
    is_flat = result.dim() == 4 and nodes.is_channels_last(result)
    return is_flat and is_aligned and uses_tensor_cores(result)


def uses_tensor_cores(image: torch.Tensor) -> bool:
    is_tf32 = image.dtype is torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
    return (
        image.is_cuda and torch.backends.cudnn.enabled and (image.dtype in nodes.HALVES or is_tf32)
    )
