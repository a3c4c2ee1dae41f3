"""The multi-class hinge losses. As in eager, a margin that is just met, or NaN, has no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend.checks import checked_indices

aten = torch.ops.aten


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


def _one_label(
    x: Tensor, labels: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:  # fmt: skip
    scores, right = torch.atleast_2d(x), labels.reshape(-1, 1)
    is_wrong = torch.arange(scores.shape[1], device=x.device) != right
    lack = margin - scores.gather(1, right) + scores
    losses = torch.where(is_wrong & (lack > 0), lack, 0).pow(p).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).index_select(0, labels.reshape(-1))
    return _reduced(losses.view(labels.shape), reduction)


def _several_labels(x: Tensor, labels: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    scores, listed = torch.atleast_2d(x), torch.atleast_2d(labels)
    classes = torch.arange(scores.shape[1], device=x.device)
    if x.is_cpu:  # eager there also checks those after the first -1, which ends the list
        listed = checked_indices(listed + 1, scores.shape[1] + 1) - 1
    counts = ((listed == -1).cumsum(1) == 0)[..., None]
    is_right = (counts & (listed[..., None] == classes)).any(1)
    right = scores.gather(1, torch.where(counts[..., 0], listed, 0))
    lack = 1 - right[..., None] + scores[:, None]
    losses = torch.where(counts & ~is_right[:, None] & (lack > 0), lack, 0).sum(1).mean(1)
    return _reduced(losses.view(x.shape[:-1]), reduction), is_right.to(x.dtype).view(labels.shape)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.multi_margin_loss.default: _one_label,
    aten.multilabel_margin_loss_forward.default: _several_labels,
}
