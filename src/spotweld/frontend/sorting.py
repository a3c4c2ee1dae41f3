"""`sort`, `topk` and `median` as a ranking and a gather, where ATen is slower or absent."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import operators
from spotweld.ir.sorting import LONGEST_BITONIC
from spotweld.torch_shim.dtypes import is_plain
from spotweld.torch_shim.graphs import size_hint

aten = torch.ops.aten
_SHORT_SORT = 32
_BITONIC = 32  # the longest row that a GPU sorts by comparisons, if it need not be stable
_FEW, _SHORT_TOPK = 8, 512
_MOST_SELECTED, _LONG_TOPK = 128, 1 << 14
_MOST_SEARCHED, _MOST_FOUND = 1 << 23, 1 << 11  # in all long rows together


def is_quicker(x: Tensor, length: Any, count: Any) -> bool:
    if not (isinstance(length, int) and isinstance(count, int)):
        return False
    if length >= _LONG_TOPK:
        size = size_hint(x.numel())
        is_small = size <= _MOST_SEARCHED and size // length * count <= _MOST_FOUND
        return is_small and not x.is_cpu and count <= _MOST_SELECTED and x.element_size() < 8
    has_few = count <= _FEW and x.element_size() < 8
    return length <= (_SHORT_TOPK if has_few else _SHORT_SORT)


def takes_first_of_ties(x: Tensor) -> bool:
    """On the CPU, eager's `topk` picks among equal values as `std::nth_element` happens to."""
    return not x.is_cpu


def sorts_by_bits(x: Tensor) -> bool:
    """A GPU's radix sort puts a NaN with its sign set first, where the CPU's puts each last."""
    return not x.is_cpu


def _ordered_bits(x: Tensor) -> Tensor:
    """The two zeros are equal. A GPU's conversion of float16 clears the sign of a NaN."""
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    bits = wide.view(torch.int64 if wide.element_size() == 8 else torch.int32)
    keys = torch.where(bits < 0, torch.iinfo(bits.dtype).min - bits, bits)
    return (keys >> 16).short() if x.dtype is torch.bfloat16 else keys


def _first(
    always: bool, x: Tensor, count: Any, dim: int, descending: bool, stable: bool | None = None
) -> Any:
    """`stable` is None for `topk`, to which each NaN is the largest value."""
    is_float8 = x.is_floating_point() and x.element_size() == 1
    if is_float8 or not is_plain(x) or not -max(x.dim(), 1) <= dim < max(x.dim(), 1):
        return NotImplemented
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    dim, length = dim % x.dim(), x.shape[dim]
    count = length if count is None else count
    if statically_known_true(count < 0) or statically_known_true(count > length):
        return NotImplemented
    if not (always or is_quicker(x, length, count)):
        return NotImplemented
    is_radix = stable is not None and (stable or not statically_known_true(length <= _BITONIC))
    is_by_bits = is_radix and x.is_floating_point() and sorts_by_bits(x)
    if is_by_bits and x.dtype is torch.float16 and not always:
        return NotImplemented
    places = operators.ranked(_ordered_bits(x) if is_by_bits else x, count, dim, descending)
    return x.gather(dim, places), places


def _sort(
    always: bool, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Any:
    if (found := _first(always, x, None, dim, descending, bool(stable))) is NotImplemented:
        return found
    return tuple(aten.copy(torch.empty_like(x, dtype=part.dtype), part) for part in found)


def _topk(always: bool, x: Tensor, k: Any, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    if x.dtype is torch.bool or not (x.dim() or k == 1) or not (always or takes_first_of_ties(x)):
        return NotImplemented
    return _first(always, x, k, dim, largest)


def _median(always: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The lower of the middle two, in a stable order, or else the first NaN."""
    is_plain_float = is_plain(x) and x.is_floating_point() and x.element_size() > 1
    if not (is_plain_float and -x.dim() <= dim < x.dim() and isinstance(x.shape[dim], int)):
        return NotImplemented
    rows, middle = x.movedim(dim, -1), (x.shape[dim] - 1) // 2
    if 0 < (length := x.shape[dim]) <= _SHORT_SORT:
        steps = torch.arange(length, device=x.device)
        own, other = rows[..., None], rows[..., None, :]
        is_before = torch.where(steps < steps[:, None], other <= own, other < own)
        is_middle = is_before.sum(-1, dtype=torch.int32) == middle
        places = torch.where(rows.isnan(), 2, is_middle.int()).argmax(-1, keepdim=True)
    elif length and (always or (length <= LONGEST_BITONIC and x.element_size() < 8 and x.is_cuda)):
        is_nan, first_nan = rows.isnan().int().max(-1, keepdim=True)
        order = rows.contiguous().sort(stable=True).indices
        places = torch.where(is_nan > 0, first_nan, order[..., middle : middle + 1])
    else:
        return NotImplemented
    found = (
        y.movedim(-1, dim) if keepdim else y[..., 0] for y in (rows.gather(-1, places), places)
    )
    return tuple(y.clone(memory_format=torch.contiguous_format) for y in found)


def definitions(for_export: bool) -> dict[Any, Callable[..., Any]]:
    sort = partial(_sort, for_export)
    return {
        aten.sort.default: sort,
        aten.sort.stable: sort,
        aten.median.dim: partial(_median, for_export),
        aten.topk.default: partial(_topk, for_export),
    }
