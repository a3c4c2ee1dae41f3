"""Inlines the calls of `torch.compiler.nested_compile_region`, which would run through ATen."""

from __future__ import annotations

import operator

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.torch_shim import graphs


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    """Not those with sizes that depend on data, which two copies would take for the same."""
    target = torch.ops.higher_order.invoke_subgraph
    return [
        call
        for call in module.graph.find_nodes(op="call_function", target=target)
        if not any(map(torch_shim.makes_sizes, graphs.all_nodes(_body(module, call))))
    ]


def _body(module: fx.GraphModule, call: fx.Node) -> fx.GraphModule:
    return module.get_submodule(call.args[0].target)


def region_bodies(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Each once, though Dynamo shares a body among its calls."""
    parts = graphs.all_graphs(module)
    return list(dict.fromkeys(_body(part, call) for part in parts for call in _calls(part)))


def inline_regions(module: fx.GraphModule) -> None:
    for part in filter(_calls, graphs.all_graphs(module)):
        while calls := _calls(part):  # a body may call further regions
            for call in calls:
                _inline(part, call)
        part.recompile()


def _inline(module: fx.GraphModule, call: fx.Node) -> None:
    graph, (name, _, *operands) = module.graph, call.args
    body = _body(module, call).graph
    copies = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        results = graph.graph_copy(body, copies)
    for attribute in body.find_nodes(op="get_attr"):
        copies[attribute].target = f"{name.target}.{attribute.target}"
    for user in list(call.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(call)
    if not name.users:
        graph.erase_node(name)
