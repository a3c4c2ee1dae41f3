"""Eager runs an in-place foreach entry by entry. AOTAutograd reads every entry, and then writes."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.torch_shim import dynamo, graphs


def sequence_foreach_entries(module: fx.GraphModule) -> None:
    """Splits each call in which an entry reads or writes what an earlier one wrote."""
    for part in graphs.all_graphs(module):
        calls = [
            node
            for node in part.graph.nodes
            if _name(node).startswith("_foreach_") and _name(node).endswith("_")
            if _depends_on_order(node, _operands(node)[0])
        ]
        for node in calls:
            _split(node)
        if calls:
            part.recompile()


def skip_reordered_lerp(module: fx.GraphModule) -> None:
    """Dynamo takes `_foreach_lerp_` apart, and starts with the differences of all entries."""
    if any(code.co_name == "foreach_lerp_inplace" for code in dynamo.traced_code()):
        for node in graphs.all_nodes(module):
            if _name(node) == "_foreach_sub" and _depends_on_order(node, _operands(node)[1]):
                dynamo.skip_frame("an entry of _foreach_lerp_ reads an earlier one's result")


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _operands(node: fx.Node) -> list[Any]:
    return [*node.args, *node.kwargs.values()]


def _example(value: Any) -> torch.Tensor | None:
    meta = value.meta if isinstance(value, fx.Node) else {}
    example: Any = meta.get("example_value", meta.get("val"))
    is_strided = isinstance(example, torch.Tensor) and example.layout is torch.strided
    return example if is_strided and not example.is_nested else None


def _depends_on_order(node: fx.Node, targets: Any) -> bool:
    written = defaultdict[int, list[torch.Tensor]](list)
    for at, target in enumerate(targets if isinstance(targets, list | tuple) else ()):
        for operand in _operands(node):
            x = _example(operand[at] if isinstance(operand, list | tuple) else operand)
            if x is not None and any(_may_overlap(x, y) for y in written[graphs.storage_key(x)]):
                return True
        if (x := _example(target)) is not None:
            written[graphs.storage_key(x)].append(x)
    return False


def _may_overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    def precedes(first: torch.Tensor, second: torch.Tensor) -> bool:
        steps = zip(first.shape, first.stride(), strict=True)
        end = first.storage_offset() + 1 + sum((size - 1) * step for size, step in steps)
        start = second.storage_offset() * second.element_size()
        return statically_known_true(end * first.element_size() <= start)

    return not (precedes(x, y) or precedes(y, x))


def _split(node: fx.Node) -> None:
    graph, targets = node.graph, _operands(node)[0]

    def entry(operand: Any, at: int) -> Any:
        if isinstance(operand, list | tuple):
            return [operand[at]]
        if (example := _example(operand)) is not None and example.dim() == 1 and "addc" in name:
            return graph.call_function(torch.ops.aten.slice.Tensor, (operand, 0, at, at + 1))
        return operand

    name = _name(node)
    with graph.inserting_before(node):
        for at in range(len(targets)):
            args = tuple(entry(operand, at) for operand in node.args)
            kwargs = {key: entry(operand, at) for key, operand in node.kwargs.items()}
            single = graph.call_function(node.target, args, kwargs)
            single.meta = dict(node.meta)
    for user in list(node.users):  # the call returns its targets
        user.replace_all_uses_with(targets[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(node)
