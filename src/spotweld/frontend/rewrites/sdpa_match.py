"""Turns written-out attention into `scaled_dot_product_attention`, so that torch picks the kernel.

A library can only add a mask. That is not the same as replacing scores, which may be NaN or huge,
so a mask that replaces is taken only where the keys that it hides can be zeroed first.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spotweld.frontend import nodes
from spotweld.frontend.rewrites import nonfinite
from spotweld.frontend.rewrites.attention_match import Match
from spotweld.frontend.rewrites.calls import name_of
from spotweld.frontend.rewrites.splicing import Proxy, traced
from spotweld.options import Options

_LEAST_SCORES = 1 << 12
_DROWNING = 1e38


def for_match(match: Match, options: Options) -> Callable[[Proxy], Any] | None:
    masks = [mask for mask, _ in match.masks]
    if not all(nodes.equal([n], [1]) for mask in masks for n in traced(mask).shape[-2:-1]):
        return None
    for step in match.function:
        added = [x for x in step.args if x not in match.steps]
        if name_of(step) != "add" or step.kwargs or len(added) != 1:
            return None
        if getattr(traced(added[0]), "dtype", None) != match.scores.dtype:
            return None  # the library would round it
        masks += added
    if len(masks) > 1 or match.sinks or not _is_sound(match, masks):
        return None
    wanted = options.wants_rewrite("attention", _gains(match))
    return partial(_attention, match, next(iter(masks), None)) if wanted else None


def _is_sound(match: Match, masks: list[fx.Node]) -> bool:
    scores, (q, k, v) = match.scores, (x.example for x in (match.query, match.key, match.value))
    if q.dim() < 3 or not all(nodes.equal(x.shape[:-2], q.shape[:-2]) for x in (k, v)):
        return False
    if any(x.dtype != scores.dtype for x in (q, k, v)) or not match.result.is_contiguous():
        return False  # as under autocast, which treats the two forms differently
    if q.is_cuda and (q.dtype not in nodes.HALVES or match.result.requires_grad):
        return False  # those kernels turn an infinite key into NaN, or lose one in a gradient
    # The library's gradient is wrong for a row that a mask drowns, and for a zeroed NaN.
    return all(
        nodes.equal(traced(mask).shape[-1:], scores.shape[-1:]) and not match.result.requires_grad
        for mask in masks
    )


def _gains(match: Match) -> bool:
    """Whether torch has a fused kernel for it. Its other path is these same steps."""
    q = match.query.example
    width = q.shape[-1]
    if not isinstance(width, int) or not nodes.equal([width], match.value.example.shape[-1:]):
        return False
    if nodes.hint(*match.scores.shape) < _LEAST_SCORES or q.dtype is torch.float64:
        return False
    return width % 8 == 0 and width <= 256 if q.is_cuda else not match.dropout


def _attention(match: Match, given: fx.Node | None, proxy: Proxy) -> Any:
    sources, scores = (match.query, match.key, match.value), match.scores
    q, k, v = (proxy(x.node).permute(x.order) for x in sources)
    mask = undefined = None
    if given:
        k, mask, undefined = _masked(match, k, proxy(given), traced(given).dim())
    # The fused kernels take four dimensions, of which the last is along memory.
    operands = [x if scores.dim() == 4 else x.unsqueeze(0) for x in (q, k, v)]
    for at, source in enumerate(sources):
        if not _suits_library(source.example):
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
    return (result * factor.to(scores.dtype)).permute(match.order).contiguous()


def _poison(q: Any, k: Any, result: Any, dtype: torch.dtype) -> Any:
    """Softmax is NaN with a score of NaN or infinity, and if all are minus infinity."""
    bounds = nonfinite.key_bounds(operator.call, k, dtype)
    above, below = (nonfinite.poison_of_scores(operator.call, q, bounds, s) for s in (1, -1))
    return above + torch.where((result == 0).all(-1, keepdim=True), below, 0.0)


def _suits_library(x: Tensor) -> bool:
    """On a GPU, each row must also start at a multiple of 16 bytes."""
    starts = [*x.stride()[:-1], x.storage_offset()] if x.is_cuda else []
    remainders = [start * x.element_size() % 16 for start in starts]
    return nodes.equal([x.stride(-1), *remainders], [1] + [0] * len(remainders))


def _masked(match: Match, k: Any, mask: Any, rank: int) -> tuple[Any, Any, Any]:
    """The keys, a mask to add, and a poison for the rows that the mask itself leaves undefined."""
    scores = match.scores
    mask = mask[(None,) * (scores.dim() - rank)]
    if match.masks:
        kept = mask if match.masks[0][1] else torch.logical_not(mask)
        k = torch.where(kept.transpose(-2, -1), k, 0.0)
        mask = torch.where(kept, kept.new_zeros((), dtype=scores.dtype), -math.inf)
    top = mask.amax(-1, keepdim=True)
    if torch.finfo(scores.dtype).max > _DROWNING:
        # A GPU's kernels multiply by log2(e), which would take the lowest number to infinity.
        mask = torch.where(top < -_DROWNING, mask / 2, mask)
    return k, mask.contiguous(), top - top
