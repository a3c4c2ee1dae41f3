"""`grid_sample` as lookups and arithmetic."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import nodes
from spotweld.frontend.resizing import cubic_weights

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_FEWEST_CHANNELS = 8  # that are read as a row, and not gathered one by one

_Tap = tuple[Tensor, Any]  # a place along one axis, which may lie outside, and its weight


def grid_sample(image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    if mode != _BICUBIC and padding != _ZEROS:
        # Eager's clamp sends a NaN to the first pixel, and the reflection of an infinity is one.
        grid = torch.where(grid.isnan() if padding == _BORDER else ~grid.isfinite(), -1, grid)
    batch, channels, height, width = image.shape
    wide = torch.promote_types(image.dtype, torch.float32)
    # 32 bits double the lanes of a vector.
    whole = torch.int32 if statically_known_true(height * width < 1 << 31) else torch.int64
    points = grid.flatten(1, 2)[:, None].to(wide)
    across, down = (
        [
            (at.to(whole).clamp(0, size - 1), (at > -1) & (at < size), weight)
            for at, weight in _taps(points[..., axis], size, mode, padding, aligned)
        ]
        for axis, size in enumerate((width, height))
    )
    by_rows = image.is_cpu and _gains_from_rows(image, points.shape[2], len(across) * len(down))
    pixels, terms = image.flatten(2), []
    if by_rows and not nodes.is_channels_last(image):
        pixels = _materialized(pixels.mT).mT
    for (y, y_inside, y_weight), (x, x_inside, x_weight) in itertools.product(down, across):
        place, weight, inside = y * width + x, y_weight * x_weight, y_inside & x_inside
        if padding == _ZEROS and not image.is_cpu:
            place = torch.where(inside, place, 0)  # a warp's taps outside then share one access
        value = pixels.gather(2, place.expand(-1, channels, -1)).to(wide)
        if padding != _ZEROS:
            terms.append(value * weight)
        elif image.is_cpu or mode == _BICUBIC:
            terms.append(torch.where(inside, value, 0) * weight)
        else:  # eager on a GPU skips the tap, whose weight may be a NaN
            terms.append(torch.where(inside, value * weight, 0))
    result = sum(terms[1:], start=terms[0]).to(image.dtype)
    result = _materialized(result.mT).mT if by_rows else result
    return result.contiguous().view(batch, channels, *grid.shape[1:3])


def _gains_from_rows(image: Tensor, points: Any, taps: int) -> bool:
    """Whether reading rows makes up for transposing the result and, if need be, the image."""
    is_read_often = nodes.hint(points, taps) >= 2 * nodes.hint(*image.shape[2:])
    has_rows = nodes.hint(image.shape[1]) >= _FEWEST_CHANNELS
    return has_rows and (nodes.is_channels_last(image) or (taps > 1 and is_read_often))


def _materialized(x: Tensor) -> Tensor:
    """A view by strides needs its source in memory, so this layout is not fused away."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def _taps(coordinates: Tensor, size: Any, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    middle = (size - 1) / 2
    position = (coordinates + 1) * middle if aligned else (coordinates + 1) * (size / 2) - 0.5
    if mode != _BICUBIC:
        position = _padded(position, size, padding, aligned)
    start = position.round() if mode == _NEAREST else position.floor()
    beyond = position - start
    if mode == _BICUBIC:
        return [
            (_padded(start + step, size, padding, aligned), cubic_weights((beyond - step).abs()))
            for step in (-1, 0, 1, 2)
        ]
    return [(start, 1)] if mode == _NEAREST else [(start, 1 - beyond), (start + 1, beyond)]


def _padded(position: Tensor, size: Any, padding: int, aligned: bool) -> Tensor:
    if padding == _REFLECTION:
        low, period = (0, 2 * torch.sym_max(size - 1, 1)) if aligned else (-0.5, 2 * size)
        phase = (position - low).abs() % period
        position = torch.minimum(phase, period - phase) + low
    return position if padding == _ZEROS else position.clamp(0, size - 1)
