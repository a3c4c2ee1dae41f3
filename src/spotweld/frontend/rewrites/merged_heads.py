"""Respells attention whose heads are merged with its batch, so that it can be matched.

Such code calls `bmm` or `baddbmm`, and may view the scores in four dimensions to add a mask. A twin
of its steps, with plain GEMMs and no views, is put beside them. Only one of the two stays.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend import nodes
from spotweld.frontend.rewrites import calls
from spotweld.frontend.rewrites.calls import name_of
from spotweld.frontend.rewrites.splicing import arguments, traced
from spotweld.torch_shim import graphs

_VIEWS = ("view", "reshape", "flatten", "unflatten")
_MOST_STEPS = 24


class Twin:
    def __init__(self, steps: list[fx.Node], heads: int | None) -> None:
        """Without `heads`, the scores keep three dimensions."""
        self.steps, self.heads, self.made = steps, heads, list[fx.Node]()
        scores = self._scores(steps[0])
        for before, step in pairwise(steps):
            if name_of(step) not in _VIEWS:
                scores = self._copy(step, before, scores)
        self.last = scores
        dims = (0, 1 if heads else 0)
        self.result = self._add(steps[-1], traced(steps[-1]), torch.flatten, scores, *dims)
        steps[-1].replace_all_uses_with(self.result)

    def adopt(self) -> None:
        self._erase(self.steps)

    def discard(self) -> None:
        self.result.replace_all_uses_with(self.steps[-1])
        self._erase(self.made)

    def _erase(self, own: list[fx.Node]) -> None:
        for node in reversed(own):
            node.graph.erase_node(node)

    def _add(self, step: fx.Node, example: Tensor, target: Any, *args: Any, **kwargs: Any) -> Any:
        kind = "call_method" if isinstance(target, str) else "call_function"
        with step.graph.inserting_before(step):
            self.made.append(node := step.graph.create_node(kind, target, args, kwargs))
        node.meta = step.meta | {"example_value": example}
        return node

    def _example(self, node: fx.Node) -> Tensor:
        x = traced(node)
        with torch.enable_grad():
            return x.unflatten(0, (-1, self.heads)) if self.heads and x.dim() == 3 else x

    def _operand(self, step: fx.Node, x: Any) -> Any:
        """One of a step with three dimensions."""
        is_merged = isinstance(traced(x), Tensor) and traced(x).dim() == 3
        if not (self.heads and is_merged) or nodes.equal(traced(x).shape[:1], [1]):
            return x
        return self._add(step, self._example(x), "unflatten", x, 0, (-1, self.heads))

    def _scores(self, step: fx.Node) -> fx.Node:
        named, example = _factors(step), self._example(step)
        factors = (self._operand(step, named[name]) for name in ("batch1", "batch2"))
        scores = self._add(step, example, torch.matmul, *factors)
        if (alpha := named.get("alpha", 1)) != 1:
            scores = self._add(step, example, torch.mul, scores, alpha)
        if "input" not in named or (beta := named.get("beta", 1)) == 0:
            return scores
        bias = self._operand(step, named["input"])
        bias = self._add(step, traced(bias), torch.mul, bias, beta) if beta != 1 else bias
        return self._add(step, example, torch.add, scores, bias)

    def _copy(self, step: fx.Node, before: fx.Node, scores: fx.Node) -> fx.Node:
        def operand(x: fx.Node) -> Any:
            is_spread = traced(step).dim() == 3 and name_of(step) != "to"
            return scores if x is before else self._operand(step, x) if is_spread else x

        args, kwargs = fx.node.map_arg((step.args, step.kwargs), operand)
        if name_of(step) == "softmax" and traced(step).dim() == 3:  # its dimensions have moved
            args = args[0], *(-1 if x == 2 else x for x in args[1:])
            kwargs = {key: -1 if key == "dim" and x == 2 else x for key, x in kwargs.items()}
        target = torch.matmul if step is self.steps[-1] else step.target
        return self._add(step, self._example(step), target, *args, **kwargs)


def twins(graph: fx.Graph) -> Iterator[Twin]:
    """The caller adopts or discards each."""
    for last in list(graph.nodes):
        if graphs.is_erased(last) or name_of(last) != "matmul" or not _factors(last):
            continue
        if not (steps := _steps_to(last.args[0], traced(last.args[0]).shape, _MOST_STEPS)):
            continue
        heads = [traced(x).shape[1] for x in steps if traced(x).dim() == 4]
        is_needed = heads or name_of(steps[0]) == "baddbmm"
        is_regular = all(type(n) is int and n == heads[0] for n in heads)
        if is_needed and is_regular and "softmax" in map(name_of, steps):
            yield Twin([*steps, last], heads[0] if heads else None)


def _factors(node: fx.Node) -> dict[str, Any]:
    """The arguments of a GEMM of two batches of one size, as `baddbmm` calls them."""
    named: dict[str, Any] = {}
    if name_of(node) == "baddbmm" and len(node.args) <= 3 and not calls.writes(node):
        named = arguments(node, "input", "batch1", "batch2")
    elif name_of(node) == "matmul" and len(node.args) == 2 and not node.kwargs:
        named = arguments(node, "batch1", "batch2")
    a, b = (traced(named.get(name)) for name in ("batch1", "batch2"))
    if not all(graphs.is_ordinary(x) and x.dim() == 3 for x in (a, b)):
        return {}
    others = named.keys() - {"input", "batch1", "batch2"}
    are_numbers = all(x in ("alpha", "beta") and type(named[x]) in (int, float) for x in others)
    is_plain = are_numbers and named.get("alpha", 1) != 0
    return named if is_plain and nodes.equal(a.shape[:1], b.shape[:1]) else {}


def _steps_to(node: Any, shape: torch.Size, most: int) -> list[fx.Node]:
    """From a GEMM to this node, each with one user and with the elements of `shape`."""
    if not (most and (name := name_of(node))) or len(node.users) != 1:
        return []
    own = traced(node).shape
    if not nodes.equal([own[0] * own[1], *own[2:]] if len(own) == 4 else own, shape):
        return []
    if _factors(node):
        return [node]
    sources = node.all_input_nodes if calls.is_pointwise(node) else []
    sources = node.args[:1] if name in ("softmax", "dropout", "to", *_VIEWS) else sources
    for source in sources:
        is_cast = name in _VIEWS and traced(source).dtype != traced(node).dtype
        if not is_cast and (steps := _steps_to(source, shape, most - 1)):
            return [*steps, node]
    return []
