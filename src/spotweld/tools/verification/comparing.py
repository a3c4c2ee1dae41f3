"""Decides whether rounding can explain a difference."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Verdict = Literal["equal", "rounding", "unchecked", "wrong"]
SEVERITY: tuple[Verdict, ...] = ("equal", "rounding", "unchecked", "wrong")


@dataclass(frozen=True)
class Difference:
    verdict: Verdict
    detail: str = ""
    # Root mean squares of the distance from float64, relative to the values' size. With no
    # wider reference, the first is the distance from eager, and the second is NaN.
    error: float = 0.0
    eager_error: float = 0.0

    @property
    def rank(self) -> tuple[int, float]:
        return SEVERITY.index(self.verdict), self.error


def _numbers(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero where both are the same infinity or NaN, and infinite where only one is."""
    if not a.is_floating_point():
        return (a != b).double()
    a, b = a.double(), b.double()
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def compare(
    ours: Any,
    eager: Any,
    exact: Any,
    trials: Iterable[Any] = (),
    *,
    least_error: float = 0,
    each_element: bool = True,
) -> Difference:
    """`exact` is float64's result, or None. `trials` are those of other roundings, made on demand.

    After many kernels a value may have crossed a threshold, so there only the whole is judged.
    """
    if not isinstance(eager, Tensor) or not isinstance(ours, Tensor):
        return _compare_plain(ours, eager)
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        kinds = [f"{x.dtype}{list(x.shape)}" for x in (ours, eager)]
        return Difference("wrong", "it is {}, and eager's {}".format(*kinds), torch.inf)
    ours, eager = _numbers(ours), _numbers(eager)
    from_eager = _distance(ours, eager)
    if not from_eager.any():
        return Difference("equal")
    has_exact = isinstance(exact, Tensor) and _numbers(exact).shape == eager.shape
    exact = _numbers(exact) if has_exact else eager
    scale, floor = torch.ones_like(from_eager), 0.0
    if ours.is_floating_point():
        facts, size = torch.finfo(ours.dtype), _finite(exact.double().abs())
        typical = size[size > 0].median().nan_to_num(0).item()
        scale = size + max(typical, facts.smallest_normal)
        floor = max(facts.eps * (1 if ours.itemsize <= 2 else 8), least_error)
        floor = floor if has_exact else 2 * floor**0.5
    off, eager_off = _distance(ours, exact) / scale, _finite(_distance(eager, exact)) / scale
    gap = torch.minimum(
        torch.minimum(from_eager, _distance(ours, exact.to(ours.dtype))) / scale, off
    )
    is_wider, eager_error = has_exact and eager.dtype is not torch.float64, _rms(eager_off)
    errors = _rms(_finite(off)), eager_error if is_wider else math.nan

    # The mean of a few errors is itself a matter of luck.
    luck = 1 + 6 / gap.numel() ** 0.5
    usual = floor / 4 if ours.itemsize <= 2 and has_exact else floor
    spread, noise, remaining = torch.zeros_like(gap), 0.0, iter(trials if has_exact else ())
    while True:
        # Where a rounding can overflow, anything goes.
        gap = gap.masked_fill(spread.isinf(), 0)
        excess = gap - 4 * (floor + eager_off + _finite(spread))
        at_threshold = (spread > 16 * floor) & (excess <= 0)
        is_close = _rms(gap.masked_fill(at_threshold, 0)) <= luck * (
            usual + 2 * eager_error + noise
        )
        if is_close and not (each_element and (excess > 0).any()):
            return Difference("rounding", "", *errors)
        if (trial := next(remaining, None)) is None:
            break
        if _numbers(trial).shape == exact.shape:
            moved = _distance(_numbers(trial), exact) / scale
            spread, noise = torch.maximum(spread, moved), max(noise, _rms(_finite(moved)))
    worst = torch.unravel_index((excess if (excess > 0).any() else gap).argmax(), gap.shape)
    values = [
        x[worst].item() if x.itemsize > 1 else x[worst].double().item()
        for x in (ours, eager, exact)
    ]
    detail = f"at {[int(i) for i in worst]} it gives {values[0]:.8g}, eager {values[1]:.8g}"
    return Difference("wrong", detail + f", float64 {values[2]:.8g}" * is_wider, *errors)


def _compare_plain(ours: Any, eager: Any) -> Difference:
    """Python values, and gradients, for which None means zero."""
    if isinstance(ours, float) and isinstance(eager, float):
        return compare(torch.tensor(ours).float(), torch.tensor(eager).float(), None)
    tensors = [x for x in (ours, eager) if isinstance(x, Tensor)]
    if tensors:
        is_same = (ours is None or eager is None) and not _numbers(tensors[0]).any()
    else:
        is_same = not isinstance(eager, int | str | None) or ours == eager
    return Difference("equal") if is_same else Difference("wrong", f"{ours!r}, eager {eager!r}")
