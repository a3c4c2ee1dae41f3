"""Linear upsampling by a power of two, and its gradient, as stencils.

The pixels that meet then follow from the position alone, so nothing is looked up or scattered.
Their weights are exact, and so the same as eager's.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

FACTORS = (2, 4)


def upsampled(x: Tensor, dim: int, factor: int) -> Tensor:
    if dim == x.dim() - 1:
        return _upsampled_along_memory(x, dim, factor)
    size = x.shape[dim]
    steps = (torch.arange(size * factor, device=x.device) - factor // 2).clamp(min=0)
    first = (steps // factor).clamp(max=size - 1)
    second = (first + 1).clamp(max=size - 1)
    places = _steps(x, dim, size * factor)
    weight = ((places + factor // 2) % factor + 0.5).to(x.dtype) / factor
    weight = torch.where(places < factor // 2, 0.0, weight)
    return x.index_select(dim, first) * (1 - weight) + x.index_select(dim, second) * weight


def _upsampled_along_memory(x: Tensor, dim: int, factor: int) -> Tensor:
    """Clamped positions would load lane by lane, so this chooses among whole shifted vectors."""
    size, x = x.shape[dim], x.unsqueeze(dim + 1)
    place, phase = _steps(x, dim, size), _steps(x, dim + 1, factor)
    after = torch.where(place == size - 1, x, _shifted(x, dim, 1))
    # Before the first middle, eager still reads the second pixel, and gives it a weight of zero.
    is_first, is_early = place == 0, phase < factor // 2
    other = torch.where(is_early & ~is_first, _shifted(x, dim, -1), after)
    distance = ((phase.to(x.dtype) + 0.5) / factor - 0.5).abs()
    weight = torch.where(is_early & is_first, 0.0, distance)
    return (x * (1 - weight) + other * weight).flatten(dim, dim + 1)


def gradient(grad: Tensor, dim: int, factor: int) -> Tensor:
    """Each pixel takes from its own points, and from the nearer half of each neighbour's."""
    half, size = factor // 2, grad.shape[dim] // factor
    # The second pixel's weight of zero spreads a NaN.
    spread = (grad.narrow(dim, 0, half) * 0.0).sum(dim, keepdim=True)
    total = torch.where(_steps(grad, dim, size) == 1, spread, 0.0)
    for tap in range(-half, factor + half):
        weight = 1 - abs((tap + 0.5) / factor - 0.5)
        total = total + _mirrored_taps(grad, dim, factor, tap) * weight
    return total


def _mirrored_taps(grad: Tensor, dim: int, factor: int, tap: int) -> Tensor:
    """A point of each pixel. The points at an edge give it the weight of the missing neighbour."""
    length, points = grad.shape[dim], grad.unflatten(dim, (-1, factor))
    own, by = points.select(dim + 1, tap % factor), tap // factor
    if not by:
        return own
    if dim == grad.dim() - 1:
        is_at_edge = _steps(own, dim, own.shape[dim]) == (0 if by < 0 else own.shape[dim] - 1)
        return torch.where(is_at_edge, points[..., (-1 - tap) % factor], _shifted(own, dim, by))
    places = torch.arange(own.shape[dim], device=grad.device) * factor + tap
    ends = (-1 - tap, length - 1) if by < 0 else (0, length + factor - 1 - tap)
    return grad.index_select(dim, places.clamp(*ends))


def _steps(x: Tensor, dim: int, count: int) -> Tensor:
    return torch.arange(count, device=x.device).view(-1, *[1] * (x.dim() - dim - 1))


def _shifted(x: Tensor, dim: int, by: int) -> Tensor:
    """Position `i` has what was at `i + by`, or zero."""
    return F.pad(x, [0, 0] * (x.dim() - dim - 1) + [-by, by])
