"""Finds where attention must give NaN, in time that is linear in its length.

A library kernel can lose a NaN: it skips hidden blocks, and takes some rows of NaN for hidden ones.
These functions return a *poison*, which is NaN there and zero elsewhere, to add to its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
Call = Callable[..., Any]  # applies an ATen operator to the nodes or proxies of a graph


def poison_along(call: Call, x: Any, *dims: int) -> Any:
    """NaN for each line of `x` that holds a NaN or an infinity."""
    return call(aten.sum.dim_IntList, call(aten.sub.Tensor, x, x), list(dims), True)


def key_bounds(call: Call, keys: Any, dtype: torch.dtype) -> list[Any]:
    """The least and the greatest of each feature, in the type of the scores' sums."""
    wide = torch.promote_types(dtype, torch.float32)
    extremes = (call(op, keys, [-2], True) for op in (aten.amin.default, aten.amax.default))
    return [call(aten._to_copy.default, extreme, dtype=wide) for extreme in extremes]


def poison_of_scores(call: Call, queries: Any, bounds: list[Any], sign: int = 1) -> Any:
    """NaN for each query that has a score of NaN, or of infinity with this sign.

    A term of a score is largest with the least or the greatest key, so those two tell.
    """
    low, high = (call(aten.mul.Tensor, queries, bound) for bound in bounds)
    if sign > 0:
        furthest = call(aten.clamp_min.default, call(aten.maximum.default, low, high), 0)
    else:
        furthest = call(aten.clamp_max.default, call(aten.minimum.default, low, high), 0)
    return poison_along(call, furthest, -1)
