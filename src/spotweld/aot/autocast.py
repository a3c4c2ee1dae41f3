"""Makes the casts of autocast explicit, since torch forgets them when it decomposes an operator."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

from spotweld.aot.attention import ATTENTION
from spotweld.errors import ExportError
from spotweld.frontend.nodes import HALVES, aten
from spotweld.frontend.translate import origin_of
from spotweld.torch_shim import exporting, graphs

State = Mapping[str, torch.dtype]  # of each kind of device on which autocast is on
_DEVICES = "cpu", "cuda"


def current() -> State:
    return {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}


@contextmanager
def set_to(state: State) -> Iterator[None]:
    with ExitStack() as stack:
        for device in {*state, *current()}:
            stack.enter_context(torch.autocast(device, state.get(device), device in state, False))
        yield


def with_explicit_casts(program: Any, around: State) -> tuple[Any, bool]:
    """An ExportedProgram that needs no autocast to do what this one does under `around`.

    With it comes whether autocast was on anywhere.
    """
    around = around or _traced_under(program.graph)
    blocks = map(exporting.autocast_of, graphs.all_nodes(program.graph_module))
    if not around and not any(dtype for block in blocks for dtype in block.values()):
        return program, False
    copier = _Copier(graphs.faking(program.graph))
    inputs = [copier.graph.node_copy(x) for x in program.graph.find_nodes(op="placeholder")]
    copier.graph.output(copier.inline(program.graph_module, inputs, around))
    return exporting.with_graph(program, copier.graph), True


def _values(arguments: Any) -> Any:
    return fx.node.map_arg(arguments, lambda node: node.meta.get("val"))


def _types(values: Any) -> list[torch.dtype]:
    return [x.dtype for x in exporting.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _traced_under(graph: fx.Graph) -> State:
    """torch does not record the autocast around its own export, but the traced types show it."""
    faking = graphs.faking(graph)
    for node in graph.nodes:
        result, (args, kwargs) = node.meta.get("val"), _values((node.args, node.kwargs))
        if not (exporting.may_autocast(node.target) and isinstance(result, torch.Tensor)):
            continue
        types = {dtype for dtype in _types((args, kwargs, result)) if dtype.is_floating_point}
        if len(types) < 2 or not (halves := types.intersection(HALVES)):
            continue
        try:
            with faking():
                if node.target(*args, **kwargs).dtype is result.dtype:
                    continue
        except RuntimeError:  # it takes mixed types only under autocast
            pass
        return {result.device.type: result.dtype if result.dtype in halves else halves.pop()}
    return {}


class _Copier:
    """Makes one graph of a graph and its blocks."""

    def __init__(self, faking: Any) -> None:
        self.graph, self.faking = fx.Graph(), faking

    def inline(self, module: fx.GraphModule, inputs: Any, state: State) -> Any:
        copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "get_attr":
                is_block = all(exporting.block_of(user) for user in node.users)
                copies[node] = None if is_block else self.graph.node_copy(node)
            elif at := exporting.block_of(node):
                changed = {**state, **exporting.autocast_of(node)}
                inner = {device: dtype for device, dtype in changed.items() if dtype}
                block = module.get_submodule(node.args[at].target)
                copies[node] = self.inline(block, args[at + 1 :], inner)
            elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
                copies[node] = args[0][args[1]]
            elif node.target is not aten._assert_tensor_metadata.default:
                copies[node] = self._call(node, args, kwargs, state)
        return fx.node.map_arg(module.graph.output_node().args[0], copies.__getitem__)

    def _call(self, node: fx.Node, args: Any, kwargs: Any, state: State) -> Any:
        if node.target is ATTENTION:  # which must stay whole
            args, kwargs = fx.node.map_arg((args, kwargs), lambda x: self._narrowed(x, state))
        elif state and exporting.may_autocast(node.target):
            with self.faking(), set_to(state):
                casts = exporting.makes_casts(node.target, *_values((args, kwargs)))
            if casts:
                return self._taken_apart(node, args, kwargs, state)
        made = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
        made.meta = dict(node.meta)
        if _types(_values((args, kwargs))) != _types(_values((node.args, node.kwargs))):
            with self.faking():
                made.meta["val"] = node.target(*_values(args), **_values(kwargs))
        return made

    def _narrowed(self, node: fx.Node, state: State) -> fx.Node:
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor) or value.dtype not in (torch.float32, *HALVES):
            return node
        if (dtype := state.get(value.device.type, value.dtype)) is value.dtype:
            return node
        cast = self.graph.call_function(aten._to_copy.default, (node,), {"dtype": dtype})
        with self.faking():
            cast.meta = node.meta | {"val": value.to(dtype)}
        return cast

    def _taken_apart(self, node: fx.Node, args: Any, kwargs: Any, state: State) -> Any:
        with self.faking(), set_to(state):
            parts, sources = exporting.traced_call(node.target, args, kwargs, {})
        if parts.find_nodes(op="get_attr"):
            origin = origin_of(node)
            raise ExportError(f"{origin.op}, from {origin.line}, cannot be exported under autocast")
        return exporting.paste(self.graph, parts, sources, node)
