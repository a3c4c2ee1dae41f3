"""Cuts a part out of an ATen graph, and shrinks it for as long as it shows a fault."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from spotweld import torch_shim

_SECONDS_TO_SHRINK = 20


@dataclass(frozen=True)
class Excerpt:
    module: fx.GraphModule
    inputs: list[fx.Node]  # of the whole graph, for each placeholder


def operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def cut(nodes: Sequence[fx.Node]) -> Excerpt:
    """These nodes, in order. What they read comes in, and what others read goes out."""
    whole, graph, kept = nodes[0].graph, fx.Graph(), set(nodes)
    # An operation with several results stays together with their `getitem`s.
    kept |= {u for n in nodes for u in n.users if u.target is operator.getitem}
    kept -= {n for n in kept if n.target is operator.getitem and n.args[0] not in kept}
    # An update overwrites an argument, and nothing else.
    kept -= {n for n in kept if torch_shim.writes_arguments(n.target) and n.args[0] in kept}
    read = {source for node in kept for source in node.all_input_nodes} - kept
    read |= {n for n in whole.find_nodes(op="placeholder") if _is_size(n)}
    inputs = [node for node in whole.nodes if node in read]
    copies = {node: graph.placeholder(f"x{at}") for at, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta = {"val": node.meta.get("val")}
    for node in (node for node in whole.nodes if node in kept):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [
        copies[node]
        for node in whole.nodes
        if node in kept
        and isinstance(node.meta.get("val"), torch.Tensor)
        and (node.users.keys() - kept or not node.users)
    ]
    graph.output(tuple(outputs))
    return Excerpt(fx.GraphModule(torch.nn.Module(), graph), inputs)


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def shrink(nodes: Sequence[fx.Node], fails: Callable[[Excerpt], bool]) -> list[fx.Node]:
    """Drop runs of nodes, ever shorter ones, until each that is left is needed or time is up."""
    kept, deadline = list(nodes), time.monotonic() + _SECONDS_TO_SHRINK
    length = len(kept)
    while length > 1:
        length, start = (length + 1) // 2, 0
        while start < len(kept) and time.monotonic() < deadline:
            rest = kept[:start] + kept[start + length :]
            if rest and fails(cut(rest)):
                kept = rest
            else:
                start += length
    return kept
