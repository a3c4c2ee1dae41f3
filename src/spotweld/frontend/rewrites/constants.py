"""Constant folding: computes, while compiling, what depends on no input."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import attention_op, nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ir.graph import leaves, reachable

_MOST_COMPUTED = 1 << 26  # elements in one step
_MOST_KEPT = 1 << 16  # elements of a folded constant, which lives as long as the graph
_SCANS = (aten.cumsum, aten.cumprod)


class Constants:
    """The values of a graph's constant nodes, computed on the CPU when they are asked for."""

    def __init__(self, edit: Editor) -> None:
        self.module = edit.module
        self.nodes: set[fx.Node] = set()
        self._values: dict[fx.Node, Any] = {}
        self._small: dict[fx.Node, Any] = {}  # steps on the way, so that a chain is computed once
        for node in edit.each():
            if self._is_constant(node):
                self.nodes.add(node)

    def _is_constant(self, node: fx.Node) -> bool:
        # Any other attribute may be a tensor that its owner goes on to change.
        is_literal = node.target is aten.lift_fresh_copy.default and node.args[0].op == "get_attr"
        if not (is_literal or self.nodes.issuperset(node.all_input_nodes)):
            return False
        return nodes.is_pure(node) and all(
            isinstance(x, torch.Tensor)
            and nodes.is_plain(x)
            and nodes.are_fixed(x.shape)
            and (x.numel() <= _MOST_COMPUTED or nodes.is_view(node))
            for x in leaves(example(node))
        )

    def steps(self, node: fx.Node, known: Container[fx.Node] = ()) -> list[fx.Node]:
        """A constant node and all that it is computed from, in order, back to the known ones."""
        return sorted(reachable([node], lambda y: (x for x in y.all_input_nodes if x not in known)))

    def recipe(self, node: fx.Node) -> Any:
        """Equal for constants that are computed in the same way."""
        steps = self.steps(node)
        numbers = {step: [at] for at, step in enumerate(steps)}
        arguments = (fx.node.map_arg((x.args, x.kwargs), numbers.__getitem__) for x in steps)
        return tuple(step.target for step in steps), repr(list(arguments))

    def value(self, node: Any) -> torch.Tensor | None:
        """None for what is not constant, or raises an error that belongs to the real call."""
        if not isinstance(node, fx.Node) or node not in self.nodes:
            return None
        if node not in self._values:
            try:
                self._values[node] = self._compute(node)
            except (RuntimeError, IndexError):
                self._values[node] = None
        return self._values[node]

    def _compute(self, node: fx.Node) -> Any:
        values = ChainMap[fx.Node, Any]({}, self._small)
        for step in self.steps(node, self._small):
            if step.op == "get_attr":
                values[step] = operator.attrgetter(step.target)(self.module).cpu()
                continue
            args, kwargs = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
            on_host = {"device": torch.device("cpu"), "pin_memory": False}
            kwargs = {name: on_host.get(name, given) for name, given in kwargs.items()}
            with torch.autocast("cpu", enabled=False):
                values[step] = step.target(*args, **kwargs)
            if isinstance(values[step], torch.Tensor) and values[step].numel() <= _MOST_KEPT:
                self._small[step] = values[step]
        return values[node] if values[node].dtype == example(node).dtype else None


def choose_constant_branches(edit: Editor) -> None:
    """A `where` whose condition is the same everywhere is one of its branches."""
    constants = Constants(edit)
    for node in edit.each(aten.where.self):
        if node in constants.nodes or not nodes.is_tensor(node):
            continue
        condition = constants.value(node.args[0])
        if condition is None or (condition.any() and not condition.all()):
            continue
        chosen = node.args[1 if condition.all() else 2]
        if nodes.is_tensor(chosen) and nodes.are_alike(example(chosen), example(node)):
            edit.note("constant folding", node)
            with edit.before(node):
                edit.replace(node, edit.copy(chosen, example(node).stride()))


def fold_constants(edit: Editor) -> None:
    """Only where it saves a launch. Elsewhere a kernel computes a constant faster than it reads."""
    constants = Constants(edit)
    for node in sorted(constants.nodes):
        if not isinstance(example(node), torch.Tensor) or nodes.is_view(node):
            continue
        users = [user for user in nodes.readers(node) if user not in constants.nodes]
        if not users or not 1 <= example(node).numel() <= _MOST_KEPT:
            continue
        # Generated attention computes its mask in place.
        readers = (
            x for x in users if x.target not in (attention_op.forward, attention_op.backward)
        )
        is_stored = example(node).numel() > 1 and any(map(nodes.is_library_call, readers))
        if not (is_stored or any(map(_needs_a_launch, constants.steps(node)))):
            continue
        if (value := constants.value(node)) is not None:
            edit.note("constant folding", node)
            folded = _attribute(edit, node, value)
            constants.nodes.add(folded)
            edit.replace(node, folded, shared=True)


def _needs_a_launch(node: fx.Node) -> bool:
    if node.op == "get_attr" or nodes.is_view(node) or node.target is operator.getitem:
        return False
    if not nodes.is_generated(node) or torch_shim.family(node.target) in _SCANS:
        return True
    result, source = next(leaves(example(node))), example(node.args[0]) if node.args else None
    if isinstance(source, torch.Tensor) and source.device != result.device:
        return True
    is_picking = torch_shim.family(node.target) in (aten.index, aten.gather, aten.embedding)
    return isinstance(source, torch.Tensor) and result.numel() < source.numel() and not is_picking


def _attribute(edit: Editor, node: fx.Node, value: torch.Tensor) -> fx.Node:
    like, name = example(node), f"_folded_{node.name}"
    device = like.device if torch.cuda.is_available() else "cpu"  # export needs no GPU
    stored = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    edit.module.register_buffer(name, stored.copy_(value))
    with edit.graph.inserting_before(node):
        attribute = edit.graph.get_attr(name)
    attribute.meta["val"] = edit.fake(like, like.stride())
    return attribute
