"""Lets the gradient of a transposed output with symbolic sizes come in that output's layout.

AOTAutograd would first copy it to be contiguous. So the graph returns such an output with its
dimensions in memory order, and they are put back outside.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.torch_shim import graphs
from spotweld.torch_shim.dtypes import is_plain

_FEWEST_ELEMENTS = 1 << 20  # from which the copy costs more than a step of autograd

Orders = dict[int, list[int]]  # of dimensions, slowest first, by the output's position


class _PutBack(torch.autograd.Function):
    """A permutation whose result is no view, as the output is none in eager."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, order: list[int]) -> torch.Tensor:
        ctx.order = order
        return x.permute([order.index(dim) for dim in range(len(order))]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.permute(ctx.order), None


def return_in_memory_order(module: fx.GraphModule) -> Orders:
    """Edits one of Dynamo's graphs. Its results must then go through `with_dimensions_put_back`."""
    graph, output = module.graph, module.graph.output_node()
    if not torch.is_grad_enabled() or graphs.switches_autograd(graph):
        return {}
    results = list(output.args[0])
    examples = [
        x.meta.get("example_value") if isinstance(x, fx.Node) else None
        for x in (*results, *graph.find_nodes(op="placeholder"))
    ]
    if not all(graphs.is_ordinary(x) for x in examples if isinstance(x, torch.Tensor)):
        return {}
    owners = Counter(graphs.storage_key(x) for x in examples if isinstance(x, torch.Tensor))
    orders: Orders = {}
    for position, example in enumerate(examples[: len(results)]):
        is_own = isinstance(example, torch.Tensor) and owners[graphs.storage_key(example)] == 1
        if is_own and (order := _transposition(example)):
            orders[position] = order
            with graph.inserting_before(output):
                permuted = graph.call_method("permute", (results[position], order))
                results[position] = graph.call_method("clone", (permuted,))
    if orders:
        output.args = (tuple(results),)
        module.recompile()
    return orders


def _transposition(x: Any) -> list[int] | None:
    if not (x.requires_grad and is_plain(x)) or nodes.are_fixed(x.shape) or graphs.is_unbacked(x):
        return None
    order = sorted(range(x.dim()), key=lambda dim: -nodes.hint(x.stride(dim)))
    strides = nodes.dense_strides(x.shape, order)
    if nodes.hint(*x.shape) < _FEWEST_ELEMENTS or not nodes.equal(x.stride(), strides):
        return None
    is_known = nodes.has_strides(x, nodes.dense_strides(x.shape))
    return None if is_known or (x.dim() in (4, 5) and nodes.is_channels_last(x)) else order


def with_dimensions_put_back(
    compiled: Callable[..., Sequence[Any]], orders: Orders
) -> Callable[..., Sequence[Any]]:
    def run(*args: Any) -> Sequence[Any]:
        results = list(compiled(*args))
        for position, order in orders.items():
            results[position] = _PutBack.apply(results[position], order)
        return results

    return run if orders else compiled
