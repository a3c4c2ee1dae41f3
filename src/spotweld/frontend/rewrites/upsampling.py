"""Makes nearest upsampling a broadcast, which torch would make a lookup. Before autograd.

Its loads then stay wide, and its gradient is a sum and not a scatter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.rewrites.splicing import Proxy, arguments, splice, traced
from spotweld.ir.graph import Origin
from spotweld.torch_shim import graphs

_FACTORS = (1, 2, 4, 8, 16)  # whose inverses are exact, so that eager finds the same positions
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def broadcast_upsampling(module: fx.GraphModule) -> Iterator[Origin]:
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        named = arguments(node, "input", "size", "scale_factor", "mode")
        source, result = traced(named["input"]), traced(node)
        is_plain = graphs.is_ordinary(source) and graphs.is_ordinary(result)
        if not is_plain or named.get("mode", "nearest") not in ("nearest", "nearest-exact"):
            continue
        if factors := _factors(source.shape[2:], result.shape[2:], named.get("scale_factor")):
            broadcast = partial(_broadcast, named["input"], result, factors)
            yield splice("upsampling as a broadcast", node, broadcast)


def _factors(before: Sequence[Any], after: Sequence[Any], given: Any) -> list[int] | None:
    sizes = zip(before, after, strict=True)
    found = [next((n for n in _FACTORS if nodes.equal([n * a], [b])), 0) for a, b in sizes]
    scales = list(given) if isinstance(given, Sequence) else [given] * len(found)
    return found if all(found) and (given is None or scales == found) else None


def _is_plainly_channels_last(x: torch.Tensor) -> bool:
    if not nodes.is_channels_last(x) or nodes.has_strides(x, nodes.dense_strides(x.shape)):
        return False
    # To eager, even the stride of a dimension of size one must span the faster ones.
    order = [1, *range(x.dim() - 1, 1, -1), 0]
    return all(
        nodes.hint(x.stride(slow)) >= nodes.hint(x.stride(fast), x.shape[fast])
        for fast, slow in itertools.pairwise(order)
    )


def interpolated_layout(source: torch.Tensor, result: torch.Tensor) -> torch.memory_format:
    """Eager keeps the source's layout, which the fake result does not always do."""
    keeps = _is_plainly_channels_last(source) or _is_plainly_channels_last(result)
    return (keeps and _CHANNELS_LAST.get(result.dim())) or torch.contiguous_format


def _broadcast(source: fx.Node, like: torch.Tensor, factors: list[int], proxy: Proxy) -> Any:
    x = proxy(source).to(like.dtype)  # under autocast
    for dim in range(len(factors)):
        x = x.unsqueeze(3 + 2 * dim)
    x = x.expand(-1, -1, *(size for factor in factors for size in (-1, factor)))
    for dim in range(len(factors)):
        x = x.flatten(2 + dim, 3 + dim)
    return x.clone(memory_format=interpolated_layout(traced(source), like))
