"""Interpolation and its gradient as lookups, at the very places that eager's kernels read.

Those differ by device, rank and size, and between the two passes. torch's own decompositions follow
none of them. They also look up every corner of each point, and scatter its gradient element by
element. Going axis by axis, only the pass along memory does so, and the others move whole rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from spotweld import torch_shim
from spotweld.frontend import linear_upsampling
from spotweld.torch_shim.graphs import size_hint

aten = torch.ops.aten
_CUBIC_SLOPE = -0.75  # of eager's kernel, at a distance of one
_FRACTION_BITS = 15
_MOST_SUMMED, _FAR = 36, 1 << 30
_SMALL_IMAGE = 128  # height plus width, up to which eager on a CPU takes its channels-last kernel

# A condition on sizes is an integer that is zero where it holds. Kernels test it, and not guards.
_Gap = Any


def _where_zero(gap: _Gap, yes: Tensor, no: Tensor) -> Tensor:
    if statically_known_true(gap == 0):
        return yes
    if statically_known_true(gap != 0):
        return no
    return torch.where(no.new_full((), gap, dtype=torch.int64) == 0, yes, no)


@dataclass(frozen=True)
class _Axis:
    dim: int
    before: Any
    after: Any
    factor: float | None  # if it, and not the sizes, sets the scale

    @property
    def scale(self) -> Any:
        return 1 / self.factor if self.factor else self.before / self.after

    @property
    def growth(self) -> _Gap:
        return self.after - self.before

    @property
    def magnification(self) -> Any:
        return self.factor or self.after / self.before

    @property
    def longest_range(self) -> int:
        """The most points that are nearest to one pixel, for fixed sizes, and one for rounding."""
        return math.ceil(self.magnification) + 1

    @property
    def whole(self) -> torch.dtype:
        """For places. 32 bits double the lanes of a vector, and halve the checks of a lookup."""
        fits = all(statically_known_true(size < _FAR) for size in (self.before, self.after))
        return torch.int32 if fits else torch.int64

    @property
    def whole_factor(self) -> int:
        """Zero unless a stencil can enlarge it."""
        factors = (n for n in linear_upsampling.FACTORS if self.factor in (None, n))
        return next((n for n in factors if statically_known_true(self.after == n * self.before)), 0)


@dataclass(frozen=True)
class _Resize:
    x: Tensor  # the source, or the gradient of the result
    axes: Sequence[_Axis]
    taps: int  # along each axis
    is_centred: bool  # whether a pixel stands for its middle
    is_backward: bool

    @property
    def is_on_cpu(self) -> bool:
        return self.x.is_cpu

    @property
    def is_in_bytes(self) -> bool:
        return self.x.dtype is torch.uint8 and self.taps > 1

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    @property
    def is_supported(self) -> bool:
        """Eager is left to refuse the rest."""
        sizes = (self.x.shape[1], *(size for a in self.axes for size in (a.before, a.after)))
        if self.x.dim() != len(self.axes) + 2 or any(guard_or_false(size <= 0) for size in sizes):
            return False
        if self.is_in_bytes:
            return self.is_on_cpu and len(self.axes) == 2
        return self.x.is_floating_point() or self.x.dtype is torch.uint8

    @property
    def is_stencil(self) -> bool:
        is_linear = self.taps == 2 and self.is_centred and not self.is_in_bytes
        return is_linear and all(axis.whole_factor for axis in self.axes)

    def forward(self) -> Tensor:
        if self.is_stencil:
            return self._by_axes(self.x.to(self.wide), self.axes[::-1], self._upsampled)
        if not (self.is_on_cpu or self._goes_by_axes_on_a_gpu()):
            x = self._by_corners([]).to(self.x.dtype)
            return x.clone(memory_format=torch_shim.nearest_format(self.x))
        x = self.x if self.is_in_bytes or self.taps == 1 else self.x.to(self.wide)
        return self._by_axes(x, sorted(self.axes, key=self._pass_order), self._gathered)

    def backward(self) -> Tensor:
        if self.is_stencil:
            return self._by_axes(self.x.to(self.wide), self.axes, self._summed)
        axes = sorted(self.axes, key=self._pass_order)[::-1]
        step = self._collected if self._has_short_ranges() else self._scattered
        return self._by_axes(self.x.to(self.wide), axes, step)

    # The passes

    def _goes_by_axes_on_a_gpu(self) -> bool:
        """The image between the passes must be small, or cost less than the corners do."""
        growth = 1.0
        for axis in self.axes:
            growth *= size_hint(axis.after) / max(size_hint(axis.before), 1)
        return self.taps > 2 or (self.taps == 2 and growth > 4)

    def _has_short_ranges(self) -> bool:
        """Whether on a GPU each pixel's gradient sums a few neighbours, which needs no atomics."""
        sizes = [size for axis in self.axes for size in (axis.before, axis.after, axis.factor or 1)]
        if self.taps > 1 or self.is_on_cpu or not all(isinstance(n, int | float) for n in sizes):
            return False
        is_resized = any(axis.growth for axis in self.axes)
        return is_resized and math.prod(axis.longest_range for axis in self.axes) <= _MOST_SUMMED

    def _by_corners(self, chosen: list[Tensor]) -> Tensor:
        if len(chosen) == len(self.axes):
            places = (x.to(axis.whole) for x, axis in zip(chosen, self.axes, strict=True))
            corner = aten.index(self.x, [None, None, *places])
            return corner if self.taps == 1 else corner.to(self.wide)
        axis = self.axes[len(chosen)]
        shape = [-1] + [1] * (self.x.dim() - axis.dim - 1)
        if self.taps == 1:
            return self._by_corners([*chosen, self._nearest(axis).view(shape)])
        first, second = (
            self._by_corners([*chosen, picks.view(shape)]) * weights.view(shape)
            for picks, weights in (self._taps(axis, offset) for offset in (0, 1))
        )
        return first + second

    def _by_axes(self, x: Tensor, axes: Sequence[_Axis], step: Callable[..., Tensor]) -> Tensor:
        layout, rank = torch_shim.nearest_format(self.x), x.dim()
        # In the order of memory, for the results of lookups are contiguous.
        order = list(range(rank)) if layout is torch.contiguous_format else [0, *range(2, rank), 1]
        x = x.permute(order)
        for axis in axes:
            if not statically_known_true(self._change(axis) == 0):
                x = step(x, order.index(axis.dim), axis)
        x = x.permute([order.index(dim) for dim in range(rank)]).to(self.x.dtype)
        return x.clone(memory_format=layout)

    def _pass_order(self, axis: _Axis) -> int:
        """Axes that shrink go before the last one, and those that grow after it.

        Bytes round after each axis, so they keep eager's order.
        """
        if axis is self.axes[-1]:
            return 1
        return 2 * (self.is_in_bytes or size_hint(axis.after) > size_hint(axis.before))

    def _upsampled(self, x: Tensor, at: int, axis: _Axis) -> Tensor:
        return linear_upsampling.upsampled(x, at, axis.whole_factor)

    def _summed(self, grad: Tensor, at: int, axis: _Axis) -> Tensor:
        return linear_upsampling.gradient(grad, at, axis.whole_factor)

    def _gathered(self, x: Tensor, at: int, axis: _Axis) -> Tensor:
        if self.taps == 1:
            return x.index_select(at, self._nearest(axis).to(axis.whole))
        picks, weights = self._table(at, axis)
        terms = x.index_select(at, picks).unflatten(at, (self.taps, axis.after)) * weights
        if not self.is_in_bytes:
            return terms.sum(at)
        total = terms.sum(at, dtype=torch.int32) + (1 << _FRACTION_BITS - 1)
        return (total >> _FRACTION_BITS).clamp(0, 255).to(torch.uint8)

    def _scattered(self, grad: Tensor, at: int, axis: _Axis) -> Tensor:
        if self.taps == 1:
            picks = self._owners(axis).to(axis.whole)
        else:
            picks, weights = self._table(at, axis)
            grad = (grad.unsqueeze(at) * weights).flatten(at, at + 1)
        shape = [axis.before if dim == at else size for dim, size in enumerate(grad.shape)]
        return grad.new_zeros(shape).index_add(at, picks, grad)

    def _collected(self, grad: Tensor, at: int, axis: _Axis) -> Tensor:
        pixels, steps = (
            torch.arange(count, device=grad.device, dtype=axis.whole)
            for count in (axis.before, axis.longest_range)
        )
        start, end = (
            self._first_points(axis, pixels + n).clamp(0, axis.after).to(axis.whole) for n in (0, 1)
        )
        points = start + steps[:, None]
        terms = grad.index_select(at, points.clamp(0, axis.after - 1).flatten())
        is_own = (points < end).view(*points.shape, *[1] * (grad.dim() - at - 1))
        return torch.where(is_own, terms.unflatten(at, points.shape), 0).sum(at)

    # Linear and cubic places

    def _steps(self, axis: _Axis) -> Tensor:
        return torch.arange(axis.after, device=self.x.device)

    def _change(self, axis: _Axis) -> _Gap:
        """Zero where eager copies along this axis. A weight of zero would still spread a NaN."""
        if self.taps == 1:
            return axis.growth if axis.factor in (None, 1) else 1
        if not self.is_on_cpu or (self.taps == 4 and self.is_backward):
            return self._total_change()
        return axis.growth if self.taps == 2 or self.is_in_bytes else 1

    def _total_change(self) -> _Gap:
        return sum(torch.sym_max(axis.growth, -axis.growth) for axis in self.axes)

    def _taps(self, axis: _Axis, offsets: Any) -> tuple[Tensor, Tensor]:
        """The places so far from the last one before each point, and their weights."""
        steps = self._steps(axis)
        positions = steps.to(torch.float64 if self.is_in_bytes else self.wide)
        if self.is_centred:
            middles, is_double = positions + 0.5, positions.dtype is torch.float64
            positions = (
                _fma_minus_half(middles, axis.scale) if is_double else middles * axis.scale - 0.5
            )
            positions = positions.clamp(min=0) if self.taps == 2 else positions
        else:
            positions = positions * ((axis.before - 1) / torch.sym_max(axis.after - 1, 1))
        positions = _where_zero(self._change(axis), steps.to(positions.dtype), positions)
        start = positions.floor()
        if self.is_on_cpu and positions.dtype is torch.float64:  # eager rounds down in float32
            start = positions.float().floor().double()
            positions = positions.maximum(start)
        picks = (start.long() + offsets).clamp(0, axis.before - 1)
        distances = (positions - start - offsets).abs()
        weights = 1 - distances if self.taps == 2 else cubic_weights(distances)
        return _where_zero(self._change(axis), steps.expand_as(picks), picks), weights

    def _table(self, at: int, axis: _Axis) -> tuple[Tensor, Tensor]:
        offsets = torch.arange(self.taps, device=self.x.device)[:, None] - (self.taps - 1) // 2
        picks, weights = self._taps(axis, offsets)
        picks = picks.to(axis.whole)
        weights = _in_fixed_point(weights, picks, offsets) if self.is_in_bytes else weights
        return picks.flatten(), weights.view(self.taps, axis.after, *[1] * (self.x.dim() - at - 1))

    # Nearest places

    def _scaled(self, axis: _Axis, dtype: torch.dtype = torch.float32) -> Tensor:
        steps = self._steps(axis).to(dtype)
        places = (steps + 0.5 if self.is_centred else steps) * axis.scale
        places = places.float().clamp(max=_FAR) if axis.whole is torch.int32 else places.float()
        return places.to(axis.whole).clamp(0, axis.before - 1)

    def _nearest(self, axis: _Axis) -> Tensor:
        if not self.is_on_cpu:
            gap = axis.growth if len(self.axes) == 2 and axis.factor else 1
            return _where_zero(gap, self._steps(axis), self._scaled(axis))
        if self.is_centred:  # this kernel goes by way of the pixel's edge
            middles = self._steps(axis).to(self.wide) + 0.5
            edges = _fma_minus_half(middles, axis.scale).clamp(min=0)
            general = (edges + 0.5).float().long().clamp(max=axis.before - 1)
        else:
            general = self._scaled(axis, self.wide)
            if self.wide is torch.float32 and not axis.factor:
                return general
        return _where_zero(self._general_kernel(), self._with_shortcuts(axis), general)

    def _general_kernel(self) -> _Gap:
        """Zero where eager on a CPU takes its channels-last kernel instead."""
        gap = torch.sym_max(4 - self.x.shape[1], 0) if torch_shim.is_channels_last(self.x) else 1
        if len(self.axes) == 2:
            excess = sum(axis.after for axis in self.axes) - _SMALL_IMAGE
            gap = torch.sym_min(gap, torch.sym_max(excess, 0))
        return gap

    def _with_shortcuts(self, axis: _Axis) -> Tensor:
        """A factor that leaves the size as it is, or doubles it, counts as one or two."""
        steps, places = self._steps(axis), self._scaled(axis)
        if self.is_centred or not axis.factor:
            return places
        places = _where_zero(axis.growth - axis.before, steps >> 1, places)
        return _where_zero(axis.growth, steps, places)

    def _owners(self, axis: _Axis) -> Tensor:
        """Where the gradient of each point goes, which is not always where it was read."""
        if self.is_on_cpu:
            return self._with_shortcuts(axis)
        # Rounding moves the ends of a range by at most one pixel.
        steps, guess = self._steps(axis), self._scaled(axis)
        owners = guess + (self._first_points(axis, guess + 1) <= steps).int()
        owners = owners - (self._first_points(axis, guess) > steps).int()
        owners = owners.clamp(0, axis.before - 1)
        return _where_zero(self._total_change() if len(self.axes) == 2 else 1, steps, owners)

    def _first_points(self, axis: _Axis, pixels: Tensor) -> Tensor:
        """Eager on a GPU gives each pixel a range of points, which starts here."""
        places, factor = pixels.float(), axis.magnification
        return (_fma_minus_half(places, factor) if self.is_centred else places * factor).ceil()


def _fma_minus_half(x: Tensor, factor: Any) -> Tensor:
    """`x * factor - 0.5`, rounded once, as by the multiply-add in eager's kernels."""
    if x.dtype is torch.float64:
        return torch.add(x.new_full((), -0.5), x, alpha=factor)
    return (x.double() * (x.new_ones(()) * factor).double() - 0.5).float()


def _in_fixed_point(weights: Tensor, picks: Tensor, offsets: Tensor) -> Tensor:
    """Rounded as eager's for bytes, which first adds up the taps that a border folds together."""
    is_same, is_later = picks[:, None] == picks, offsets[:, None] < offsets
    so_far = (weights * (is_same & ~is_later)).sum(1)
    merged = so_far * ~(is_same & is_later).any(1)
    one = 1 << _FRACTION_BITS
    step = 1 + (so_far.amax() * one + 0.5 >= one)  # coarser if the largest would overflow an int16
    return (merged * one / step + 0.5 * merged.sign()).int() * step.int()


def cubic_weights(distances: Tensor) -> Tensor:
    a, d = _CUBIC_SLOPE, distances
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return torch.where(d <= 1, near, far)


def _resize(
    op: Any, taps: int, x: Tensor, before: Sequence[Any], after: Sequence[Any], settings: Any
) -> _Resize:
    """`settings` are `align_corners`, unless the mode is a nearest one, and then the factors."""
    factors = settings[taps > 1 :]
    axes = [
        _Axis(dim, old, new, factor if factor and factor > 0 else None)
        for dim, (old, new, factor) in enumerate(zip(before, after, factors, strict=False), start=2)
    ]
    is_centred = not settings[0] if taps > 1 else "exact" in op.name()
    return _Resize(x, axes, taps, is_centred, "backward" in op.name())


def _forward(op: Any, taps: int, *args: Any, **kwargs: Any) -> Any:
    x, sizes, *settings = torch_shim.all_arguments(op, args, kwargs)
    resize = _resize(op, taps, x, x.shape[2:], sizes, settings)
    return resize.forward() if resize.is_supported else NotImplemented


def _backward(op: Any, taps: int, *args: Any, **kwargs: Any) -> Any:
    grad, sizes, shape, *settings = torch_shim.all_arguments(op, args, kwargs)
    resize = _resize(op, taps, grad, shape[2:], sizes, settings)
    return resize.backward() if resize.is_supported else NotImplemented


def _with_sizes(op: Any, x: Tensor, sizes: Sequence[Any] | None, *settings: Any) -> Tensor:
    *alignment, factors = settings
    if sizes is None:
        sizes = [
            size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)
            for size, factor in zip(x.shape[2:], factors, strict=True)
        ]
    return op(x, sizes, *alignment, *(factors or ()))


_TAPS = {
    **{f"upsample_nearest{rank}d": 1 for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": 1 for rank in (1, 2, 3)},
    "upsample_linear1d": 2, "upsample_bilinear2d": 2, "upsample_trilinear3d": 2,
    "upsample_bicubic2d": 4,
}  # fmt: skip


def definitions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, taps in _TAPS.items():
        family, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
        table[family.vec] = functools.partial(_with_sizes, family.default)
        table[family.default] = functools.partial(_forward, family.default, taps)
        table[backward] = functools.partial(_backward, backward, taps)
    return table
