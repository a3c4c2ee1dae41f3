"""Interpolates along one axis after the other. Before autograd.

torch looks up every corner of each point, and scatters their gradients element by element. Here
only the pass along memory does so, on the smaller image. The others move whole rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.splicing import Proxy, arguments, splice, traced
from spotweld.frontend.rewrites.upsampling import interpolated_layout
from spotweld.frontend.torch_private import graphs
from spotweld.frontend.translate import origin_of
from spotweld.ir.graph import Origin

_PARAMETERS = (
    "input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias",
)  # fmt: skip
_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}
_CUBIC_SLOPE = -0.75  # of eager's kernel, at a distance of one
_FRACTION_BITS = 15


def resample_by_axes(module: fx.GraphModule) -> list[Origin]:
    applied = []
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        if call := _read(node):
            applied.append(Origin("interpolation axis by axis", origin_of(node).line))
            splice(node, call.spell_out)
    if applied:
        module.recompile()
    return applied


def _read(node: fx.Node) -> _Interpolation | None:
    named = arguments(node, *_PARAMETERS)
    source, result, mode = traced(named["input"]), traced(node), named.get("mode", "nearest")
    if not (graphs.is_ordinary(source) and graphs.is_ordinary(result) and mode in _TAPS):
        return None
    if named.get("antialias") or has_free_unbacked_symbols([source, result]):
        return None
    given = None if named.get("recompute_scale_factor") else named.get("scale_factor")
    factors = list(given) if isinstance(given, Sequence) else [given] * (source.dim() - 2)
    is_picture = source.dtype is torch.uint8 and mode in ("bilinear", "bicubic")
    gains = source.is_cpu or _gains_on_a_gpu(source, result, _TAPS[mode])
    is_plain = gains and (source.is_floating_point() or is_picture) and source.numel() > 0
    if not is_plain or any(isinstance(factor, fx.Node) for factor in factors):
        return None
    return _Interpolation(named, source, result, mode, dict(enumerate(factors, start=2)))


def _gains_on_a_gpu(source: torch.Tensor, result: torch.Tensor, taps: int) -> bool:
    """The image between the passes must be small, or cost less than the corners do."""
    before, after = nodes.hint(*source.shape), nodes.hint(*result.shape)
    pays = result.requires_grad or taps > 2 or after > 4 * before or after == before
    return pays and taps > 1 and source.is_floating_point()


@dataclass(frozen=True)
class _Interpolation:
    named: dict[str, Any]
    source: torch.Tensor  # as traced
    result: torch.Tensor
    mode: str
    factors: dict[int, float | None]  # by dimension, where they and not the sizes set the scale

    @property
    def _is_in_bytes(self) -> bool:
        return self.result.dtype is torch.uint8

    def spell_out(self, proxy: Proxy) -> Any:
        x, rank = proxy(self.named["input"]), self.source.dim()
        sizes = {name: self.named.get(name) for name in ("size", "scale_factor")}
        shaped = F.interpolate(x.detach(), **fx.map_arg(sizes, proxy))  # only its sizes are used
        layout = interpolated_layout(self.source, self.result)
        # In the order of memory, for autograd makes the gradients of lookups contiguous.
        order = list(range(rank)) if layout is torch.contiguous_format else [0, *range(2, rank), 1]
        wide = torch.promote_types(self.result.dtype, torch.float32)
        x, wide = (x, torch.float64) if self._is_in_bytes else (x.to(wide), wide)
        x = x.permute(order)
        for dim in sorted(self.factors, key=self._turn):
            if not self._is_left_alone(dim):
                x = self._along(x, order.index(dim), dim, shaped.size(dim), wide)
        x = x.permute([order.index(dim) for dim in range(rank)]).to(self.result.dtype)
        return x.clone(memory_format=layout)

    def _turn(self, dim: int) -> int:
        """Axes that shrink go before the last one, and those that grow after it.

        Bytes round after each axis, so they keep eager's order.
        """
        if dim == self.source.dim() - 1:
            return 1
        if self._is_in_bytes:
            return 2
        return 2 * (nodes.hint(self.result.shape[dim]) > nodes.hint(self.source.shape[dim]))

    def _is_left_alone(self, dim: int) -> bool:
        """Eager may ignore a factor that is too close to one to change the size."""
        before, after, factor = self.source.shape[dim], self.result.shape[dim], self.factors[dim]
        if factor is not None and 1 <= factor < 2:
            if self.source.is_cuda:
                return factor == 1 or self.source.shape == self.result.shape
            if _TAPS[self.mode] == 2 or self._is_in_bytes:
                return bool(before == after)
        return factor in (None, 1) and nodes.equal([before], [after])

    def _positions(self, dim: int, before: Any, after: Any, dtype: torch.dtype) -> Any:
        """Where in the source each point of the result lies, rounded as in eager."""
        steps, factor = torch.arange(after, device=self.source.device).to(dtype), self.factors[dim]
        if self.named.get("align_corners"):
            return steps * ((before - 1) / (after - 1) if self.result.shape[dim] > 1 else 0)
        scale = before / after if factor is None else 1 / factor
        if _TAPS[self.mode] == 1:
            return (steps if self.mode == "nearest" else steps + 0.5) * scale
        positions = (steps + 0.5) * scale - 0.5
        return positions.clamp(min=0) if _TAPS[self.mode] == 2 else positions

    def _along(self, x: Any, at: int, dim: int, after: Any, dtype: torch.dtype) -> Any:
        taps, before = _TAPS[self.mode], x.size(at)
        positions = self._positions(dim, before, after, dtype if taps > 1 else torch.float32)
        offsets = _traced_range(x, taps, self.source.device)[:, None] - (taps - 1) // 2
        picks = (positions.floor().long() + offsets).clamp(0, before - 1)
        if statically_known_true(self.source.shape[dim] < 1 << 31):
            picks = picks.int()  # which doubles the lanes of a vector
        taken = x.index_select(at, picks.flatten())
        if taps == 1:
            return taken
        distances = (positions - positions.floor() - offsets).abs()
        weights = 1 - distances if taps == 2 else cubic_weights(distances)
        weights = _in_fixed_point(weights, picks, offsets) if self._is_in_bytes else weights
        weights = weights.view(taps, after, *[1] * (self.source.dim() - at - 1))
        terms = taken.unflatten(at, (taps, after)) * weights
        if not self._is_in_bytes:
            return terms.sum(at)
        total = terms.sum(at, dtype=torch.int32) + (1 << _FRACTION_BITS - 1)
        return (total >> _FRACTION_BITS).clamp(0, 255).to(torch.uint8)


def _in_fixed_point(weights: Any, picks: Any, offsets: Any) -> Any:
    """Rounded as eager's for bytes, which first adds up the taps that a border folds together."""
    is_same, is_later = picks[:, None] == picks, offsets[:, None] < offsets
    so_far = (weights * (is_same & ~is_later)).sum(1)
    merged = so_far * ~(is_same & is_later).any(1)
    one = 1 << _FRACTION_BITS
    step = 1 + (so_far.amax() * one + 0.5 >= one)  # coarser if the largest would overflow an int16
    return (merged * one / step + 0.5 * merged.sign()).int() * step.int()


def _traced_range(x: Any, count: int, device: torch.device) -> Any:
    """With no proxy among its arguments, `arange` would make a real tensor."""
    return x.tracer.create_proxy("call_function", torch.arange, (count,), {"device": device})


def cubic_weights(distances: Any) -> Any:
    a, d = _CUBIC_SLOPE, distances
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return torch.where(d <= 1, near, far)
