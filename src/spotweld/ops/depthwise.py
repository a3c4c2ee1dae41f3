"""Which depthwise convolutions have a kernel of their own on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from spotweld.ir.dtypes import HALVES, DType

_TAPS = range(25, 50)  # with fewer, memory binds, and cuDNN's wider loads win
_MOST_ACROSS, _FEWEST_CHANNELS = 7, 32


def is_on_gpu(device: str) -> bool:
    return device != "cpu"


def suits_kernel(device: str, dtype: DType, filters: Sequence[Any], *steps: Any) -> bool:
    """`filters` is their shape, and `steps` are the rest of `aten.convolution`'s arguments."""
    stride, padding, dilation, is_transposed, _, groups = steps
    if not all(isinstance(n, int) for n in (*filters, *stride, *padding, *dilation, groups)):
        return False
    count, members, *taps = filters
    is_depthwise = (count, members) == (groups, 1) and count >= _FEWEST_CHANNELS
    is_plain = {*stride, *dilation} == {1} and not is_transposed and len(padding) == len(taps) == 2
    fits = math.prod(taps) in _TAPS and max(taps) <= _MOST_ACROSS
    fits &= all(margin < n for margin, n in zip(padding, taps, strict=False))
    return is_on_gpu(device) and dtype in HALVES and is_depthwise and is_plain and fits
