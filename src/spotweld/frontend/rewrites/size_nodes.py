"""Symbolic sizes as nodes, which is how a graph must hold them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend.nodes import aten, example

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "Max": torch.sym_max, "Min": torch.sym_min,
}  # fmt: skip


def size_node(size: Any, graph: fx.Graph, add: Callable[..., fx.Node]) -> Any:
    """`add(result, op, *args)` makes a node. A size that cannot be spelled out stays as it is."""

    def spelled(expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return _read(expr, graph, add)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            function, operands = operator.mul, [spelled(expr.base)] * int(expr.exp)
        else:
            function, operands = _FUNCTIONS[type(expr).__name__], list(map(spelled, expr.args))
        return functools.reduce(
            lambda a, b: add(function(example(a), example(b)), function, a, b), operands
        )

    try:
        return spelled(torch_shim.sympy_of(size))
    except KeyError:
        return size


def _read(symbol: Any, graph: fx.Graph, add: Callable[..., fx.Node]) -> fx.Node:
    def matches(size: Any) -> bool:
        return isinstance(size, torch.SymInt) and torch_shim.sympy_of(size) == symbol

    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        if matches(example(node)):
            return node
    for node in (*inputs, *filter(torch_shim.makes_sizes, graph.nodes)):
        if matches(example(node)):
            return node
        for dim, size in enumerate(getattr(example(node), "shape", ())):
            if matches(size):
                return add(size, aten.sym_size.int, node, dim)
    raise KeyError(symbol)
