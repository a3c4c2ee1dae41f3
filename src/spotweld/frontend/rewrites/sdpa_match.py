"""Turns `softmax(q @ k.T * scale + mask) @ v` into `scaled_dot_product_attention`.

It works on Dynamo's graph, so that torch picks the kernel and autograd supplies the gradient.
A library can only add a mask. That is not the same as replacing scores, which may be NaN or huge,
so a mask that replaces is taken only where the keys that it hides can be zeroed first.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spotweld.frontend.rewrites import nodes, nonfinite
from spotweld.frontend.rewrites.splicing import Proxy, arguments, splice, traced
from spotweld.ir.graph import Origin
from spotweld.options import Options
from spotweld.torch_shim import graphs

_MODULES = ("torch", "torch.nn.functional", "torch._C._nn", "_operator", "operator")
_SYNONYMS = {
    "bmm": "matmul", "iadd": "add", "add_": "add", "imul": "mul", "mul_": "mul", "truediv": "div",
    "itruediv": "div", "div_": "div", "masked_fill_": "masked_fill", "float": "to",
    "type_as": "to", "type": "to", "half": "to", "bfloat16": "to", "contiguous": "to",
}  # fmt: skip
_LEAST_SCORES = 1 << 12
_DROWNING = 1e38


@dataclass
class _Match:
    steps: list[fx.Node] = field(default_factory=list)  # from the last to the first
    scale: float = 1.0
    dropout: float = 0.0
    mask: fx.Node | None = None
    masking: str = ""  # "add", or how it sets scores to minus infinity: "masked_fill" or "where"

    @property
    def operands(self) -> tuple[fx.Node, ...]:
        """The queries, the transposed keys and the values."""
        return *self.steps[-1].args, self.steps[0].args[1]


def match_sdpa(module: fx.GraphModule, options: Options) -> Iterator[Origin]:
    for node in list(module.graph.nodes):
        match = _match(node) if _name(node) == "matmul" else None
        if match and match.dropout and options.numerics.eager_rng:
            continue  # the fused kernels draw in another order
        if match and options.wants_rewrite("attention", _gains(match)):
            yield splice("spelled-out attention", node, partial(_attention, match))
            for step in match.steps[1:]:
                module.graph.erase_node(step)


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
            dim = arguments(node, "input", "dim").get("dim")
            passed_softmax = dim in (-1, traced(node).dim() - 1)
            source = source if passed_softmax else None
        elif name == "dropout" and not passed_softmax and not match.dropout:
            named = arguments(node, "input", "p", "training")
            is_training = named.get("training", named.get("train", True))
            match.dropout = named.get("p", 0.5) if is_training else 0.0
        elif name != "to":
            source = _score_step(match, node, name) if passed_softmax else None
        node = source
    return None


def _score_step(match: _Match, node: fx.Node, name: str) -> Any:
    """Takes in one step between the GEMM and the softmax, and returns the scores before it."""
    if node.kwargs or len(node.args) != (3 if name in ("masked_fill", "where") else 2):
        return None
    if name in ("mul", "div"):
        scores, factor = node.args if name == "div" or _name(node.args[0]) else node.args[::-1]
        if type(factor) not in (int, float) or not 0 < factor < math.inf:
            return None
        match.scale *= factor if name == "mul" else 1 / factor
        return scores
    if match.scale != 1 or match.mask:
        return None  # the mask would be scaled or masked too
    match.masking = name
    if name == "add":
        scores, match.mask = node.args if _comes_from_a_gemm(node.args[0]) else node.args[::-1]
        mask = traced(match.mask)
        return scores if isinstance(mask, Tensor) and mask.is_floating_point() else None
    if name == "masked_fill" or (name == "where" and node.op == "call_function"):
        scores, match.mask, fill = (
            node.args if name == "masked_fill" else operator.itemgetter(1, 0, 2)(node.args)
        )
        hides_whole_keys = all(nodes.equal([n], [1]) for n in traced(match.mask).shape[-2:-1])
        return scores if type(fill) is float and fill == -math.inf and hides_whole_keys else None
    return None


def _comes_from_a_gemm(node: Any) -> bool:
    while _name(node) in ("to", "mul", "div", "add", "masked_fill") and node.args:
        node = node.args[0]
    return _name(node) == "matmul"


def _is_sound(match: _Match) -> bool:
    last, scores = match.steps[0], traced(match.steps[-1])
    q, k, v = map(traced, match.operands)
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
    if q.is_cuda and (q.dtype not in nodes.HALVES or traced(last).requires_grad):
        return False  # those kernels turn an infinite key into NaN, or lose one in a gradient
    if match.mask:
        # The library's gradient is wrong for a row that a mask drowns, and for a zeroed NaN.
        mask = traced(match.mask)
        if traced(last).requires_grad or not nodes.equal(mask.shape[-1:], scores.shape[-1:]):
            return False
        if type(mask) is not type(q) or mask.device != q.device:
            return False
        if match.masking == "add" and mask.dtype != q.dtype:
            return False  # the library would round it
    return _is_undisturbed(match)


def _is_undisturbed(match: _Match) -> bool:
    """The new call reads its operands where the last step was, so none may change on the way."""
    last, node = match.steps[0], match.steps[-1]
    operands = [*match.operands, *([match.mask] if match.mask else [])]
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
    q, scores, result = map(traced, (match.operands[0], match.steps[-1], match.steps[0]))
    width = q.shape[-1]
    if not isinstance(width, int) or not nodes.equal([width], result.shape[-1:]):
        return False
    if nodes.hint(*scores.shape) < _LEAST_SCORES or q.dtype is torch.float64:
        return False
    return width % 8 == 0 and width <= 256 if q.is_cuda else not match.dropout


def _attention(match: _Match, proxy: Proxy) -> Any:
    q, k, v = map(proxy, match.operands)
    k = k.transpose(-2, -1)
    scores = traced(match.steps[-1])
    mask = undefined = None
    if match.mask:
        k, mask, undefined = _masked(match, k, proxy(match.mask), scores)
    # The fused kernels take four dimensions, of which the last is along memory.
    operands = [x if scores.dim() == 4 else x.unsqueeze(0) for x in (q, k, v)]
    for at, (source, along) in enumerate(zip(match.operands, (-1, -2, -1), strict=True)):
        if not _suits_library(traced(source), along):
            operands[at] = operands[at].clone(memory_format=torch.contiguous_format)
    if mask is not None and scores.dim() == 3:
        mask = mask.unsqueeze(0)
    query, key, value = operands
    result = F.scaled_dot_product_attention(
        query, key, value, mask, match.dropout, scale=match.scale
    )
    result = result if scores.dim() == 4 else result.squeeze(0)
    # A factor, and not a term, so that the gradients of such a row are NaN too.
    factor = 1 + _poison(q.detach(), k.detach(), result.detach(), scores.dtype)
    factor = factor if undefined is None else factor + undefined
    return (result * factor.to(scores.dtype)).contiguous()


def _poison(q: Any, k: Any, result: Any, dtype: torch.dtype) -> Any:
    """Softmax is NaN with a score of NaN or infinity, and if all are minus infinity."""
    bounds = nonfinite.key_bounds(operator.call, k, dtype)
    above, below = (nonfinite.poison_of_scores(operator.call, q, bounds, s) for s in (1, -1))
    return above + torch.where((result == 0).all(-1, keepdim=True), below, 0.0)


def _suits_library(x: Tensor, along: int) -> bool:
    """On a GPU, each row must also start at a multiple of 16 bytes."""
    steps = [step for dim, step in enumerate(x.stride()) if dim != along % x.dim()]
    starts = [*steps, x.storage_offset()] if x.is_cuda else []
    remainders = [start * x.element_size() % 16 for start in starts]
    return nodes.equal([x.stride(along), *remainders], [1] + [0] * len(remainders))


def _masked(match: _Match, k: Any, mask: Any, scores: Tensor) -> tuple[Any, Any, Any]:
    """The keys, a mask to add, and a poison for the rows that the mask itself leaves undefined."""
    mask = mask[(None,) * (scores.dim() - traced(match.mask).dim())]
    if match.masking != "add":
        kept = mask if match.masking == "where" else torch.logical_not(mask)
        k = torch.where(kept.transpose(-2, -1), k, 0.0)
        mask = torch.where(kept, kept.new_zeros((), dtype=scores.dtype), -math.inf)
    top = mask.amax(-1, keepdim=True)
    if torch.finfo(scores.dtype).max > _DROWNING:
        # A GPU's kernels multiply by log2(e), which would take the lowest number to infinity.
        mask = torch.where(top < -_DROWNING, mask / 2, mask)
    return k, mask.contiguous(), top - top
