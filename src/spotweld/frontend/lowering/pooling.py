"""Pooling and folding: reductions over a view of the windows.

On a GPU gradients gather, with no atomics.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from spotweld.frontend.lowering.context import Context, Size, Unsupported, aten, lowers
from spotweld.frontend.lowering.views import inside
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Lookup, Map, Node, Shape, dense_strides, positions
from spotweld.ir.index import (
    ONE,
    ZERO,
    DataAxis,
    Expr,
    as_expr,
    dot,
    maximum,
    minimum,
    nonnegative,
    product,
)
from spotweld.ir.terms import Term, where

Sizes = Size | Sequence[Size]
_TABLED, _MANY_PLANES = 1 << 20, 16  # from which the areas of cut-off windows are looked up
# On a CPU:
_LARGEST_WHOLE = 9  # window that is taken in one pass
_MOST_GATHERED = 4  # windows that an element asks whether it has won them


@dataclass(frozen=True)
class Window:
    """The windows along one dimension of `size` elements, of which there are `count`."""

    size: Expr
    count: Expr
    length: Expr
    stride: Expr
    padding: Expr = ZERO
    dilation: Expr = ONE

    def start(self, window: Expr) -> Expr:
        return window * self.stride - self.padding

    def end(self, window: Expr) -> Expr:
        """Past the last element, padding included."""
        last = self.start(window) + (self.length - 1) * self.dilation
        return minimum(last + 1, self.size + self.padding)

    def covering(self, element: Expr) -> tuple[Expr, Expr]:
        """The last window that may cover an element, and how many may."""
        reach = (self.length - 1) * self.dilation
        return (element + self.padding) // self.stride, reach // self.stride + 1


class AdaptiveWindow(Window):
    def start(self, window: Expr) -> Expr:
        return window * self.size // self.count

    def end(self, window: Expr) -> Expr:
        return ((window + 1) * self.size + self.count - 1) // self.count

    def covering(self, element: Expr) -> tuple[Expr, Expr]:
        return ((element + 1) * self.count - 1) // self.size, _longest(self.count, self.size)


Windows = dict[int, Window]  # by dimension


def _longest(size: Expr, count: Expr) -> Expr:
    return size // count + minimum(size % count, as_expr(1)) * 2


def _windows(
    rank: int, source: Shape, pooled: Shape, length: Sizes, stride: Sizes, *others: Sizes
) -> Windows:
    def each(sizes: Sizes) -> list[Expr]:
        given = list(sizes) if isinstance(sizes, Sequence) else [sizes]
        return [as_expr(size) for size in given * (rank // len(given))]

    settings = map(each, (length, stride or length, *others))
    rows = zip(source[-rank:], pooled[-rank:], *settings, strict=True)
    return dict(enumerate((Window(*row) for row in rows), start=len(source) - rank))


def _adaptive(rank: int, source: Shape, pooled: Shape) -> Windows:
    pairs = zip(source[-rank:], pooled[-rank:], strict=True)
    windows = (AdaptiveWindow(n, count, _longest(n, count), n // count) for n, count in pairs)
    return dict(enumerate(windows, start=len(source) - rank))


def _gathered(c: Context, x: Node, windows: Windows, fill: float) -> Node:
    """`x` with a further dimension for the position inside each window."""
    pooled = tuple(windows[dim].count if dim in windows else n for dim, n in enumerate(x.shape))
    shape = pooled + tuple(window.length for window in windows.values())
    own = positions(shape)
    index, mask = list(own[: len(pooled)]), []
    for (dim, window), step in zip(windows.items(), own[len(pooled) :], strict=True):
        index[dim] = window.start(own[dim]) + step * window.dilation
        if isinstance(window, AdaptiveWindow):
            mask.append(window.end(own[dim]) - 1 - index[dim])
    return c.builder.reindex(x, shape, index, mask + inside(index, x.shape), fill)


def _over_windows(c: Context, op: str, x: Node) -> Term:
    wide, rank = c.builder.cast(x, x.dtype.compute), len(c.shape)
    reduced = c.builder.reduce(op, wide, range(rank, len(x.shape)))
    return Term(c.builder, c.builder.reshape(reduced, x.shape[:rank]))


def _passes(c: Context, windows: Windows) -> list[Windows]:
    """A CPU takes large windows axis by axis, so that its vectors lie across whole rows."""
    is_adaptive = any(isinstance(window, AdaptiveWindow) for window in windows.values())
    is_large = product(window.length for window in windows.values()).hint > _LARGEST_WHOLE
    apart = c.device == "cpu" and (is_adaptive or is_large)
    return [{dim: window} for dim, window in windows.items()] if apart else [windows]


def _max_pool(c: Context, x: Node, windows: Windows) -> tuple[Term, Term]:
    rank = len(windows)
    own = positions(x.shape)[-rank:]
    flat = c.builder.iota(dot(own, dense_strides(x.shape[-rank:])), c.device, x.shape)
    none = 2**62
    if nonnegative(2**30 - product(x.shape[-rank:])):
        flat, none = c.builder.cast(flat, DType.I32), 2**30
    for some in _passes(c, windows):
        values = Term(c.builder, _gathered(c, x, some, x.dtype.lowest))
        x = _over_windows(c, "max", values.node).node
        spread = Term(c.builder, c.builder.spread(x, values.node.shape, range(len(x.shape))))
        is_best = values.apply("eq", spread)
        # Eager reports the first of equal maxima, but the last NaN.
        places = Term(c.builder, _gathered(c, flat, some, none))
        ranked = where(values.is_nan(), -1 - places, where(is_best, places, none))
        winner = _over_windows(c, "min", ranked.node)
        flat = where(winner < 0, -1 - winner, winner).node
    return Term(c.builder, x), Term(c.builder, flat).to(DType.I64)


def _area(c: Context, windows: Windows, at: Shape, shape: Shape, padded: bool) -> Term:
    def extent(window: Window, which: Expr) -> Expr:
        start, end = window.start(which), window.end(which)
        return end - start if padded else minimum(end, window.size) - maximum(start, ZERO)

    area, builder = product(map(extent, windows.values(), at)), c.builder
    plane = tuple(size if dim in windows else ONE for dim, size in enumerate(shape))
    if not area.axes or product(shape).hint < max(_TABLED, _MANY_PLANES * product(plane).hint):
        return Term(builder, builder.iota(area, c.device, shape)).to(c.dtype.compute)
    table = builder.cast(builder.iota(area, c.device, plane), c.dtype.compute)
    return Term(builder, builder.broadcast(c.in_memory(table), shape))


def _average(c: Context, x: Node, windows: Windows, padded: bool, divisor: Any) -> Term:
    if not x.dtype.is_float:
        raise Unsupported("an average of integers")
    for some in _passes(c, windows):
        x = _over_windows(c, "sum", _gathered(c, x, some, 0)).node
    at = positions(c.shape)[-len(windows) :]
    return Term(c.builder, x) / (divisor or _area(c, windows, at, c.shape, padded))


def _covering(c: Context, pooled: Node, windows: Windows, fill: float) -> Node:
    """For each source element, the entries of `pooled` whose windows hold it."""
    source = tuple(windows[dim].size if dim in windows else n for dim, n in enumerate(pooled.shape))
    index, mask = list(positions(source)), []
    lasts, counts = zip(*(w.covering(index[dim]) for dim, w in windows.items()), strict=True)
    backs = positions(source + counts)[len(source) :]
    for (dim, window), last, back in zip(windows.items(), lasts, backs, strict=True):
        mask.append(window.end(last - back) - 1 - index[dim])
        index[dim] = last - back
    mask += inside(index, pooled.shape)
    return c.builder.reindex(pooled, source + counts, index, mask, fill)


def _covering_positions(c: Context, argmax: Node, windows: Windows) -> Node:
    """Those that were saved in a narrow form are widened after they are read, and never stored."""
    if not (isinstance(argmax, Map) and argmax.op in ("cast", "add") and argmax.dtype.is_integer):
        return _covering(c, argmax, windows, 0)
    inputs = (_covering_positions(c, x, windows) for x in argmax.inputs)
    return c.builder.map(argmax.op, *inputs, dtype=argmax.dtype)


def _scattered(c: Context, grad: Node, argmax: Node, rank: int) -> Term:
    """Each gradient is added to its window's argmax, which a CPU does without atomics."""
    planes, place = c.shape[:-rank], DataAxis(product(c.shape[-rank:]))
    zeros = c.builder.constant(0, grad.dtype.compute, c.device, (*planes, place.extent))
    index = (*positions(grad.shape)[:-rank], place.expr)
    values, lookups = c.builder.cast(grad, zeros.dtype), [(Lookup(place), argmax)]
    total = c.builder.scatter(zeros, values, index, lookups, "sum")
    return Term(c.builder, c.builder.reshape(total, c.shape))


def _max_pool_backward(c: Context, grad: Node, argmax: Node, windows: Windows) -> Term:
    rank = len(windows)
    overlap = product(window.covering(ZERO)[1] for window in windows.values())
    if c.device == "cpu" and overlap.hint > _MOST_GATHERED:
        return _scattered(c, grad, argmax, rank)
    grads = Term(c.builder, _covering(c, grad, windows, 0))
    own = dot(positions(c.shape)[-rank:], dense_strides(c.shape[-rank:]))
    place = c.builder.iota(own, c.device, grads.node.shape)
    won = Term(c.builder, c.builder.map("eq", _covering_positions(c, argmax, windows), place))
    return _over_windows(c, "sum", where(won, grads, 0).node)


def _average_backward(c: Context, grad: Node, windows: Windows, padded: bool, divisor: Any) -> Term:
    at = positions(grad.shape)[-len(windows) :]
    share = Term(c.builder, grad) / (divisor or _area(c, windows, at, grad.shape, padded))
    for some in reversed(_passes(c, windows)):
        share = _over_windows(c, "sum", _covering(c, share.node, some, 0))
    return share


def _overlapped(c: Context, patches: Node, windows: Windows) -> Term:
    """Adds up what windows hold of each element. Their taps are the last dimensions."""
    rank = len(c.shape)
    bounds = ((w.covering(ZERO)[1], w.length, w.count) for w in windows.values())
    reach = [min(own, key=lambda size: size.hint) for own in bounds]
    own = positions(shape := (*c.shape, *reach))
    index, mask = list(own), []
    for (dim, window), step, count in zip(windows.items(), own[rank:], reach, strict=True):
        place = own[dim] + window.padding
        if count == window.length:  # each tap looks for its window
            start = place - step * window.dilation
            which, tap, rest = start // window.stride, step, start % window.stride
        else:
            if count == window.count:  # each window looks for its tap
                which, offset = step, place - step * window.stride
            else:  # only those that can reach it do
                which = place // window.stride - step
                offset = place % window.stride + step * window.stride
            tap, rest = offset // window.dilation, offset % window.dilation
        index[dim], index[rank + list(windows).index(dim)] = which, tap
        mask.append(-rest)
    terms = c.builder.reindex(patches, shape, index, mask + inside(index, patches.shape))
    return _over_windows(c, "max" if patches.dtype is DType.BOOL else "sum", terms)


@lowers(aten.col2im.default)
def col2im(
    c: Context, x: Node, _: Sizes, length: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Term:
    found, windows = _windows(2, c.shape, c.shape, length, stride, padding, dilation), {}
    for dim, w in found.items():
        count = (w.size + 2 * w.padding - (w.length - 1) * w.dilation - 1) // w.stride + 1
        windows[dim] = replace(w, count=count)
    lengths, counts = zip(*((w.length, w.count) for w in windows.values()), strict=True)
    patches, outer = c.builder.reshape(x, (*c.shape[:-2], *lengths, *counts)), len(c.shape) - 2
    order = [*range(outer), outer + 2, outer + 3, outer, outer + 1]
    return _overlapped(c, c.builder.permute(patches, order), windows)


@lowers(aten.unfold_backward.default)
def unfold_backward(c: Context, x: Node, _: Sizes, dim: int, length: Size, stride: Size) -> Term:
    if not c.shape:  # one window, of one element or none
        return _over_windows(c, "sum", x)
    dim %= len(c.shape)
    window = Window(c.shape[dim], x.shape[dim], as_expr(length), as_expr(stride))
    return _overlapped(c, x, {dim: window})


def max_pool(
    rank: int, c: Context, x: Node, length: Sizes, stride: Sizes = (), padding: Sizes = 0,
    dilation: Sizes = 1, ceil_mode: bool = False,
) -> tuple[Term, Term]:  # fmt: skip
    return _max_pool(c, x, _windows(rank, x.shape, c.shape, length, stride, padding, dilation))


def max_pool_backward(rank: int, c: Context, grad: Node, x: Node, *settings: Any) -> Term:
    *geometry, _ceil_mode, argmax = settings
    return _max_pool_backward(c, grad, argmax, _windows(rank, x.shape, grad.shape, *geometry))


def avg_pool(
    rank: int, c: Context, x: Node, length: Sizes, stride: Sizes = (), padding: Sizes = 0,
    ceil_mode: bool = False, padded: bool = True, divisor: int | None = None,
) -> Term:  # fmt: skip
    windows = _windows(rank, x.shape, c.shape, length, stride, padding)
    return _average(c, x, windows, padded, divisor)


def avg_pool_backward(rank: int, c: Context, grad: Node, x: Node, *settings: Any) -> Term:
    *geometry, _ceil_mode, padded, divisor = settings
    windows = _windows(rank, x.shape, grad.shape, *geometry)
    return _average_backward(c, grad, windows, padded, divisor)


def adaptive_max_pool(rank: int, c: Context, x: Node, _: Sizes) -> tuple[Term, Term]:
    return _max_pool(c, x, _adaptive(rank, x.shape, c.shape))


def adaptive_max_pool_backward(rank: int, c: Context, grad: Node, x: Node, argmax: Node) -> Term:
    return _max_pool_backward(c, grad, argmax, _adaptive(rank, x.shape, grad.shape))


def adaptive_avg_pool(rank: int, c: Context, x: Node, _: Sizes) -> Term:
    return _average(c, x, _adaptive(rank, x.shape, c.shape), True, None)


def adaptive_avg_pool_backward(rank: int, c: Context, grad: Node, x: Node) -> Term:
    return _average_backward(c, grad, _adaptive(rank, x.shape, grad.shape), True, None)


_BY_NAME: dict[str, Any] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "avg_pool{}d": avg_pool,
    "avg_pool{}d_backward": avg_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": adaptive_max_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_avg_pool_backward,
}
for _name, _lowering in _BY_NAME.items():
    for _rank in (2, 3):
        lowers(getattr(aten, _name.format(_rank)))(functools.partial(_lowering, _rank))
