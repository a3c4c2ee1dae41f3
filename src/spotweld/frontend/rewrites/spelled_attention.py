"""Turns `softmax(q @ k.T * scale + mask) @ v` into `scaled_dot_product_attention`.

It works on Dynamo's graph, so that torch picks the kernel and autograd supplies the gradient.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.editor import wanted
from spotweld.frontend.rewrites.splicing import Proxy, arguments, splice, traced
from spotweld.frontend.torch_private import graphs
from spotweld.frontend.translate import origin_of
from spotweld.ir.graph import Origin
from spotweld.options import Options

_MODULES = ("torch", "torch.nn.functional", "torch._C._nn", "_operator", "operator")
_SYNONYMS = {
    "bmm": "matmul", "iadd": "add", "add_": "add", "imul": "mul", "mul_": "mul", "truediv": "div",
    "itruediv": "div", "div_": "div", "masked_fill_": "masked_fill", "float": "to",
    "type_as": "to", "type": "to", "half": "to", "bfloat16": "to", "contiguous": "to",
}  # fmt: skip
_LEAST_SCORES = 1 << 12


@dataclass
class _Match:
    steps: list[fx.Node] = field(default_factory=list)  # from the last to the first
    scale: float = 1.0
    dropout: float = 0.0
    masks: list[tuple[str, fx.Node, float]] = field(default_factory=list)  # outermost first


def fuse_spelled_attention(module: fx.GraphModule, options: Options) -> list[Origin]:
    applied = []
    for node in list(module.graph.nodes):
        match = _match(node) if _name(node) == "matmul" else None
        if match and match.dropout and options.numerics.eager_rng:
            continue  # the fused kernels draw in another order
        if match and wanted(options.rewrite.attention, _gains(match)):
            applied.append(Origin("spelled-out attention", origin_of(node).line))
            splice(node, partial(_attention, match))
            for step in match.steps[1:]:
                module.graph.erase_node(step)
    if applied:
        module.recompile()
    return applied


def _name(node: Any) -> str:
    if not isinstance(node, fx.Node) or not isinstance(traced(node), Tensor):
        return ""
    is_ours = node.op == "call_function" and getattr(node.target, "__module__", "") in _MODULES
    name = node.target if node.op == "call_method" else node.target.__name__ if is_ours else ""
    return _SYNONYMS.get(name, name)


def _match(last: fx.Node) -> _Match | None:
    if len(last.args) != 2 or last.kwargs:
        return None
    match, node, passed_softmax = _Match([last]), last.args[0], False
    while (name := _name(node)) and len(node.users) == 1 and node.args:
        match.steps.append(node)
        if name == "matmul":
            is_whole = passed_softmax and len(node.args) == 2 and not node.kwargs
            return match if is_whole and _is_sound(match) else None
        source: Any = node.args[0]
        if name == "softmax" and not passed_softmax:
            passed_softmax = arguments(node, "input", "dim").get("dim") in (
                -1,
                traced(node).dim() - 1,
            )
            source = source if passed_softmax else None
        elif name == "dropout" and not passed_softmax and not match.dropout:
            named = arguments(node, "input", "p", "training")
            match.dropout = (
                named.get("p", 0.5) if named.get("training", named.get("train", True)) else 0.0
            )
        elif name != "to":
            source = _score_step(match, node, name) if passed_softmax else None
        node = source
    return None


def _score_step(match: _Match, node: fx.Node, name: str) -> Any:
    """Takes in one step between the product and the softmax, and returns the scores before it."""
    if node.kwargs or len(node.args) != (3 if name in ("masked_fill", "where") else 2):
        return None
    if name in ("mul", "div"):
        scores, factor = node.args if name == "div" or _name(node.args[0]) else node.args[::-1]
        if type(factor) not in (int, float) or not 0 < factor < math.inf:
            return None
        match.scale *= factor if name == "mul" else 1 / factor
        return scores
    if match.scale != 1:
        return None  # the mask would be scaled too
    if name == "add":
        scores, mask = node.args if _comes_from_a_product(node.args[0]) else node.args[::-1]
        if not isinstance(traced(mask), Tensor) or not traced(mask).is_floating_point():
            return None
        match.masks.append(("add", mask, 0.0))
        return scores
    if name == "masked_fill" or (name == "where" and node.op == "call_function"):
        scores, mask, fill = (
            node.args if name == "masked_fill" else operator.itemgetter(1, 0, 2)(node.args)
        )
        if type(fill) in (int, float) and fill <= -1e9 and not match.masks:
            match.masks.append((name, mask, float(fill)))
            return scores
    return None


def _comes_from_a_product(node: Any) -> bool:
    while _name(node) in ("to", "mul", "div", "add", "masked_fill") and node.args:
        node = node.args[0]
    return _name(node) == "matmul"


def _is_sound(match: _Match) -> bool:
    last, first = match.steps[0], match.steps[-1]
    q, k, v = map(traced, (*first.args, last.args[1]))
    scores = traced(first)
    if not all(graphs.is_ordinary(x) and not x.is_nested for x in (q, k, v)):
        return False
    if q.dim() not in (3, 4) or not all(nodes.equal(x.shape[:-2], q.shape[:-2]) for x in (k, v)):
        return False
    if any(x.dtype != q.dtype for x in (k, v, scores, traced(last))):
        return False  # as under autocast, which treats the two forms differently
    for step in map(traced, match.steps[1:]):
        is_as_wide = step.dtype == q.dtype or step.element_size() > q.element_size()
        if not (step.is_floating_point() and is_as_wide and step.device == q.device):
            return False
        if not nodes.equal(step.shape, scores.shape):
            return False
    if not isinstance(match.dropout, int | float) or not 0 <= match.dropout < 1:
        return False
    for kind, mask, fill in match.masks:
        # A row that an added mask drowns keeps a gradient, which the library would get wrong.
        if kind == "add" and traced(last).requires_grad:
            return False
        if not nodes.equal(traced(mask).shape[-1:], scores.shape[-1:]):
            return False
        if type(traced(mask)) is not type(q):
            return False
        if traced(mask).device != q.device or -math.inf < fill < torch.finfo(q.dtype).min:
            return False
    return _is_undisturbed(match)


def _is_undisturbed(match: _Match) -> bool:
    """The new call reads its operands where the last step was, so none may change on the way."""
    last, node = match.steps[0], match.steps[-1]
    operands = [*node.args, last.args[1], *(mask for _, mask, _ in match.masks)]
    if any(operand in match.steps for operand in operands):
        return False
    storages = [traced(operand).untyped_storage() for operand in operands]
    while (node := node.next) is not last:
        is_known = node.op == "call_method" or getattr(node.target, "__module__", "") in _MODULES
        if not is_known or "out" in node.kwargs:
            return False
        if _writes(node):
            written = traced(node.args[0]) if node.args else None
            if not isinstance(written, Tensor) or written.untyped_storage() in storages:
                return False
    return True


def _writes(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    is_augmented = name.startswith("i") and hasattr(operator, name) and hasattr(operator, name[1:])
    is_flagged = node.kwargs.get("inplace") or node.args[-1:] == (True,)
    return bool(name.endswith("_") or name == "setitem" or is_augmented or is_flagged)


def _gains(match: _Match) -> bool:
    """Whether torch has a fused kernel for it. Its other path is these same steps."""
    scores, (q, _), result = (
        traced(match.steps[-1]),
        map(traced, match.steps[-1].args),
        traced(match.steps[0]),
    )
    width = q.shape[-1]
    if not isinstance(width, int) or not nodes.equal([width], result.shape[-1:]):
        return False
    if nodes.hint(*scores.shape) < _LEAST_SCORES or q.dtype is torch.float64:
        return False
    return width % 8 == 0 and width <= 256 if q.is_cuda else not match.dropout


def _attention(match: _Match, proxy: Proxy) -> Any:
    q, k, v = map(proxy, (*match.steps[-1].args, match.steps[0].args[1]))
    k = k.transpose(-2, -1)
    scores = traced(match.steps[-1])
    mask, flat, undefined = _mask(match, proxy, scores) if match.masks else (None, None, None)
    if flat is not None:
        q = torch.where(flat, 0.0, q)
    # The fused kernels take four dimensions, of which the last is along memory.
    operands = [x if scores.dim() == 4 else x.unsqueeze(0) for x in (q, k, v)]
    transposed = (False, True, False)
    sources = (*match.steps[-1].args, match.steps[0].args[1])
    for at, (source, flipped) in enumerate(zip(sources, transposed, strict=True)):
        if not _suits_library(traced(source), -2 if flipped else -1):
            operands[at] = operands[at].clone(memory_format=torch.contiguous_format)
    if mask is not None and scores.dim() == 3:
        mask = mask.unsqueeze(0)
    q, k, v = operands
    result = F.scaled_dot_product_attention(q, k, v, mask, match.dropout, scale=match.scale)
    result = result if scores.dim() == 4 else result.squeeze(0)
    if undefined is not None:
        result = torch.where(undefined, math.nan, result)
    return result.contiguous()


def _suits_library(x: Tensor, along: int) -> bool:
    """On a GPU, each row must also start at a multiple of 16 bytes."""
    steps = [step for dim, step in enumerate(x.stride()) if dim != along % x.dim()]
    starts = [*steps, x.storage_offset()] if x.is_cuda else []
    remainders = [start * x.element_size() % 16 for start in starts]
    return nodes.equal([x.stride(along), *remainders], [1] + [0] * len(remainders))


def _mask(match: _Match, proxy: Proxy, scores: Tensor) -> tuple[Any, Any, Any]:
    """One mask to add; the rows in which it drowns the scores; and the rows that are NaN.

    Spelled out, a row that is masked everywhere is the mean of the values, or NaN with minus
    infinity. The library gives zeros for both, so those rows are put right around it.
    """
    total, dtype = None, scores.dtype
    wide = torch.promote_types(dtype, torch.float32)
    for kind, node, fill in reversed(match.masks):
        mask = proxy(node)[(None,) * (scores.dim() - traced(node).dim())]
        if kind == "add":
            total = mask.to(wide) if total is None else total + mask
        else:
            kept = mask if kind == "where" else torch.logical_not(mask)
            total = torch.where(
                kept, kept.new_zeros((), dtype=wide) if total is None else total, fill
            )
    assert total is not None
    top = total.amax(-1, keepdim=True)
    is_defined = torch.isfinite(top)
    mask = torch.where(is_defined, total - top, 0.0).to(dtype)
    kinds = {(kind == "add", fill == -math.inf) for kind, _, fill in match.masks}
    flat = undefined = None
    if kinds != {(False, True)}:
        flat = top < -min(1e8, 32 / torch.finfo(_softmax_input(match).dtype).eps)
    if kinds != {(False, False)}:
        undefined = torch.logical_not(is_defined)
    if kinds == {(False, False)} or kinds == {(False, True)}:
        mask = mask == 0
    return mask.contiguous(), flat, undefined


def _softmax_input(match: _Match) -> Tensor:
    """The scores just after the outermost mask."""
    masking = ("add", "masked_fill", "where")
    return traced(next(step for step in match.steps if _name(step) in masking))
