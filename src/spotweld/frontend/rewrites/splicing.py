"""Reads and edits Dynamo's graph, whose calls are those that the user wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.frontend.translate import origin_of
from spotweld.ir.graph import Origin
from spotweld.torch_shim import graphs

Proxy = Callable[[fx.Node], Any]  # lets a node be used as a tensor


def traced(value: Any) -> Any:
    """The fake value of a node. Anything else stands for itself."""
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def arguments(node: fx.Node, *names: str) -> dict[str, Any]:
    """Those that were given, by name."""
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def may_choose_kernels(module: fx.GraphModule) -> bool:
    """Whether attention may go to torch's fused kernels, which have only a first derivative."""
    cuda = torch.backends.cuda
    enabled = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled
    return all(flag() for flag in enabled) and not graphs.steers_attention(module)


def splice(rewrite: str, old: fx.Node, compute: Callable[[Proxy], Any]) -> Origin:
    """Puts what `compute` returns in a node's place. The module must then be recompiled.

    If it is a tuple, the node's users must each pick an item.
    """
    graph, previous = old.graph, old.prev
    tracer = fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(old):
        computed = compute(lambda node: fx.Proxy(node, tracer))
    while (previous := previous.next) is not old:
        previous.meta = {key: old.meta[key] for key in ("stack_trace",) if key in old.meta}
    for item in [*old.users, old] if isinstance(computed, tuple) else [old]:
        if item.users:
            result = (computed if item is old else computed[item.args[1]]).node
            result.meta = item.meta
            item.replace_all_uses_with(result)
        graph.erase_node(item)
    return Origin(rewrite, origin_of(old).line)
