"""Eager leaves the order of equal values open. For generated sorts, the reference keeps it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend import sorting
from spotweld.tools.verification.reference import example_of


def _sort(input: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return input.sort(dim=dim, descending=descending, stable=True)


def _argsort(*args: Any, **kwargs: Any) -> Tensor:
    return _sort(*args, **kwargs).indices


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any) -> Any:
    return torch.return_types.topk([x.narrow(dim, 0, k) for x in _sort(input, dim, largest)])


_STABLE: dict[Any, Any] = {"sort": _sort, "argsort": _argsort, "topk": _topk}
_STABLE |= {getattr(torch, name): function for name, function in _STABLE.items()}


def _is_generated(x: Tensor, k: Any = None, dim: int = -1, *_: Any, **__: Any) -> bool:
    if k is not None and not sorting.takes_first_of_ties(x):
        return False
    return x.dim() > 0 and sorting.is_quicker(x, x.shape[dim], x.shape[dim] if k is None else k)


def with_ties_in_order(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.nodes:
        stable = _STABLE.get(node.target) if node.op in ("call_function", "call_method") else None
        if stable and node.args and "out" not in node.kwargs:
            (x, *args), kwargs = fx.node.map_arg((node.args, node.kwargs), example_of)
            if _is_generated(x, *(args if stable is _topk else [None, *args]), **kwargs):
                node.op, node.target = "call_function", stable
    module.recompile()
    return module
