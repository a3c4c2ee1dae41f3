"""Folds a batch norm in eval mode, or any scale for each channel, into a convolution."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.convolutions import (
    Convolution,
    has_epilogue,
    live_convolutions,
)
from spotweld.frontend.rewrites.editor import Editor, wanted
from spotweld.frontend.rewrites.nodes import aten, example
from spotweld.frontend.rewrites.tails import is_along, tail_of

_AFFINE = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_LAUNCH = 1 << 21  # elements that a GPU copies in the time of one more launch


def fold_batch_norms(edit: Editor) -> None:
    """Scales the weights instead of the result. Unless frozen, they are scaled on every call."""
    for conv in live_convolutions(edit):
        steps = _affine_steps(conv)
        if not any(step.target in (aten.mul.Tensor, aten.div.Tensor) for step in steps):
            continue
        if conv.result.dtype is torch.float16:
            continue  # scaled weights can leave its narrow range, though the results do not
        if wanted(edit.options.rewrite.fold_batch_norm, _folding_gains(edit, conv, steps)):
            edit.note("batch norm folded", conv.node)
            with edit.before(steps[-1], like=conv.node):
                edit.replace(steps[-1], _folded(edit, conv, steps).emit(edit))


def _affine_steps(conv: Convolution) -> list[fx.Node]:
    """The steps after it that scale or shift each channel, up to the last one of its own type."""
    steps, value, dtype = [], conv.node, conv.result.dtype
    while (user := nodes.sole_user(value)) and nodes.is_tensor(user):
        is_cast = user.target in nodes.CASTS and example(user).device == conv.result.device
        is_affine = user.target in _AFFINE and not user.kwargs and _operand(user, value) is not None
        if not (is_cast or is_affine) or example(user).dtype not in (dtype, _wide(conv)):
            break
        steps.append(value := user)
    while steps and example(steps[-1]).dtype != dtype:
        steps.pop()
    return steps


def _operand(step: fx.Node, value: fx.Node) -> fx.Node | None:
    commutes = step.target in (aten.add.Tensor, aten.mul.Tensor)
    other = step.args[1] if step.args[0] is value else step.args[0] if commutes else None
    return other if other is not value and is_along(other, value, 1) else None


def _wide(conv: Convolution) -> torch.dtype:
    return torch.promote_types(conv.result.dtype, torch.float32)


def _folding_gains(edit: Editor, conv: Convolution, steps: list[fx.Node]) -> bool:
    own = {conv.node, *steps}
    operands = [x for step in steps for x in step.all_input_nodes if x not in own]
    if all(map(edit.is_frozen, (conv.weight, *operands))):
        return True
    if not conv.result.is_cuda or not has_epilogue(conv):
        return False
    if tail_of(steps[-1], conv.node, 1).activation != "relu":
        return False  # a kernel of ours follows in any case
    return example(conv.weight).numel() <= nodes.hint(*conv.result.shape) + _LAUNCH


def _folded(edit: Editor, conv: Convolution, steps: list[fx.Node]) -> Convolution:
    weight, wide = example(conv.weight), _wide(conv)
    scale, shift = None, conv.bias and edit.cast(conv.bias, wide)
    for value, step in zip([conv.node, *steps], steps, strict=False):
        if step.target in nodes.CASTS:
            continue
        operand = _operand(step, value)
        assert operand
        term = edit.cast(edit.reshaped(operand, weight.shape[:1]), wide)
        if step.target in (aten.mul.Tensor, aten.div.Tensor):
            term = (
                term if step.target is aten.mul.Tensor else edit.call(aten.reciprocal.default, term)
            )
            scale = edit.call(aten.mul.Tensor, scale, term) if scale else term
            shift = shift and edit.call(aten.mul.Tensor, shift, term)
        elif shift:
            shift = edit.call(step.target, shift, term)
        else:
            shift = term if step.target is aten.add.Tensor else edit.call(aten.neg.default, term)
    assert scale
    scale = edit.reshaped(scale, [weight.shape[0]] + [1] * (weight.dim() - 1))
    scaled = edit.cast(edit.call(aten.mul.Tensor, conv.weight, scale), weight.dtype)
    bias = shift and edit.cast(shift, weight.dtype)
    return replace(conv, weight=edit.laid_out(scaled, weight.stride()), bias=bias)
