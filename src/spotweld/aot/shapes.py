"""The declared ranges of a program's sizes, and all else that tracing assumed of them."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from spotweld import torch_shim
from spotweld.aot.formulas import Range, least, most
from spotweld.aot.tracing import Traced
from spotweld.errors import ExportError
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.sizes import Sizes
from spotweld.ir.graph import reachable
from spotweld.ir.index import ZERO, Expr, as_expr
from spotweld.torch_shim import exporting

_ASSERTS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
_READS = aten._local_scalar_dense.default, aten.nonzero.default
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.Pow: operator.pow,
    ast.FloorDiv: torch_shim.FLOOR_DIVISIONS[0], ast.Mod: torch_shim.REMAINDERS[1],
    ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge, ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not,
}  # fmt: skip
_FUNCTIONS = {"min": torch_shim.MINIMUM, "max": torch_shim.MAXIMUM}


def expression(size: int | torch.SymInt) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else torch_shim.sympy_of(size)


def value_at(expr: Any, point: dict[Any, Any]) -> Any:
    """With numbers for some of its symbols. NaN if it then divides by zero."""
    try:
        return expr.xreplace(point)
    except ZeroDivisionError:
        return sympy.nan


def margin(relation: Any, sizes: Sizes, text: Callable[[Any], str]) -> Expr:
    """A size that is negative unless the relation holds."""
    if isinstance(relation, sympy.And | sympy.Or):
        parts = (margin(part, sizes, text) for part in relation.args)
        return functools.reduce(least if isinstance(relation, sympy.And) else most, parts)
    if isinstance(relation, sympy.Not):
        return -1 - margin(relation.args[0], sizes, text)
    if not relation.is_Relational or not all(side.is_integer for side in relation.args):
        raise ExportError(f"tracing assumed {text(relation)}, which a package cannot check")
    gap = sizes.of_sympy(relation.lhs) - sizes.of_sympy(relation.rhs)
    margins = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
    margins |= {"==": least(gap, -gap), "!=": most(gap, -gap) - 1}
    return as_expr(margins[relation.rel_op])


def _is_from_data(number: fx.Node) -> bool:
    """By the graph, since torch rewrites such a number by what is asserted of it."""
    sources = reachable(
        [number], lambda x: () if torch.is_tensor(example(x)) else x.all_input_nodes
    )
    return any(x.target in _READS or torch_shim.makes_sizes(x) for x in sources)


class Shapes:
    """Takes the asserts on input sizes out of the graph: a package checks them before it runs."""

    def __init__(self, traced: Traced) -> None:
        examples = [example(node) for node in traced.inputs.values()]
        self.environment = exporting.shape_environment(examples)
        self.declared = traced.ranges
        self.labels: dict[Any, Any] = {}
        for name, node in traced.inputs.items():
            for dim, size in enumerate(map(expression, example(node).shape)):
                if size.free_symbols:
                    self.labels.setdefault(size, sympy.Symbol(f"{name}.shape[{dim}]"))
        self.symbols = {symbol for size in self.labels for symbol in size.free_symbols}
        self.assumed = [*self._asserted(traced.module.graph), *_saved_guards(traced)]
        self.excluded: list[tuple[Any, str]] = []
        written = map(example, (*traced.outputs.values(), *traced.updates))
        counts = [expression(x.numel() if isinstance(x, torch.Tensor) else 1) for x in written]
        self.lows = {symbol: self._least_served(symbol, counts) for symbol in self.symbols}

    def _least_served(self, symbol: Any, counts: list[Any]) -> int:
        """Kernels need not serve an empty size that leaves nothing to write."""
        zero = {symbol: sympy.Integer(0)}
        is_idle = self.is_empty(zero) and all(value_at(count, zero) == 0 for count in counts)
        return max(int(self.declared[symbol].lower), int(is_idle))

    def is_empty(self, point: dict[Any, Any]) -> bool:
        return any(value_at(size, point) == 0 for size in self.labels)

    def allows(self, point: dict[Any, Any]) -> bool:
        """Whether a call with these values of the symbols passes the checks."""
        sizes = ((value_at(size, point), self.range_of(size).low) for size in self.labels)
        return all(size.is_Integer and size >= low for size, low in sizes) and all(
            value_at(relation, point) != sympy.false for relation in self._relations()
        )

    def point_text(self, point: dict[Any, Any]) -> str:
        sizes = (next(x for x in self.labels if symbol in x.free_symbols) for symbol in point)
        return " and ".join(f"{self.labels[x]} is {self.text(x.xreplace(point))}" for x in sizes)

    def exclude(self, point: dict[Any, Any], reason: str) -> None:
        """Makes the package refuse calls in which these symbols have these values."""
        self.excluded.append((point, f"other sizes: where {self.point_text(point)}, {reason}"))
        if len(point) == 1:
            self.lows |= {symbol: 1 for symbol in point if not self.lows[symbol]}

    def _relations(self) -> list[Any]:
        known = dict.fromkeys([*self.assumed, *exporting.guards_of(self.environment)])
        return [x for x in known if x.free_symbols and x.free_symbols <= self.symbols]

    def range_of(self, size: Any) -> Range:
        """Of a size of an input, which grows with its symbol."""
        ends = [
            size.xreplace({s: getattr(self.declared[s], end) for s in size.free_symbols})
            for end in ("lower", "upper")
        ]
        if size in self.declared:
            ends = [self.declared[size].lower, self.declared[size].upper]
        low = max(int(ends[0]), 0) if size.free_symbols else int(size)
        return Range(low, int(ends[1]) if ends[1].is_Integer and ends[1] < 2**62 else None)

    def text(self, expr: Any) -> str:
        if expr.is_Relational:
            return f"{self.text(expr.lhs)} {expr.rel_op} {self.text(expr.rhs)}"
        return str(expr.xreplace(self.labels)).replace("PythonMod", "Mod")

    def checks(self, sizes: Sizes) -> Iterator[tuple[Expr, str]]:
        """Sizes that must not be negative, each with what that means."""
        for point, text in self.excluded:
            gaps = (sizes.of_sympy(symbol) - int(value) for symbol, value in point.items())
            yield functools.reduce(most, (most(gap, -gap) for gap in gaps)) - 1, text
        for relation in self._relations():
            yield margin(relation, sizes, self.text), self.text(relation)
        for size in self.labels:
            if size.is_Add:  # such as 2*s + 1, which must be odd
                whole, parts = sizes.of_sympy(size), sum(map(sizes.of_sympy, size.args), start=ZERO)
                yield parts - whole, f"{self.labels[size]} to have the form {size}"

    def _asserted(self, graph: fx.Graph) -> Iterator[Any]:
        for node in list(graph.nodes):
            if node.target not in _ASSERTS or _is_from_data(node):
                continue
            claim = example(node.args[0])
            if isinstance(claim, torch.SymBool):
                if not expression(claim).free_symbols <= self.symbols:
                    continue
                yield expression(claim)
            if isinstance(claim, torch.SymBool) or claim is True:
                graph.erase_node(node)
        for node in reversed(graph.nodes):
            is_number = isinstance(example(node), torch.SymBool | torch.SymInt | bool)
            if is_number and node.op == "call_function" and not node.users:
                graph.erase_node(node)


def _saved_guards(traced: Traced) -> Iterator[Any]:
    """Texts such as `L['x'].size()[0] % 2 == 0`. Those on anything but sizes are left out."""
    for text in (text for text in traced.guards if ".size()" in text):
        try:
            yield _parsed(ast.parse(text, mode="eval").body, traced)
        except (KeyError, SyntaxError):
            raise ExportError(f"tracing assumed {text}, which a package cannot check") from None


def _parsed(tree: Any, traced: Traced) -> Any:
    def each(*trees: Any) -> list[Any]:
        return [_parsed(part, traced) for part in trees]

    match tree:
        case ast.Constant(int(number)):
            return sympy.Integer(number)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](*each(left, right))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](*each(operand))
        case ast.BoolOp(op, values):
            return _OPERATORS[type(op)](*each(*values))
        case ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](*each(left, right))
        case ast.Call(ast.Name(name), args):
            return _FUNCTIONS[name](*each(*args))
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(dim))):
            return expression(example(_input_named(_input_name(source), traced)).shape[dim])
    raise KeyError(ast.dump(tree))


def _input_named(name: str, traced: Traced) -> fx.Node:
    """torch may go by a position among all leaves, or by way of `*args` or `**kwargs`."""
    owner, _, rest = name.partition(".")
    if owner == "flat_args" and rest.isdigit():
        return traced.leaves[int(rest)]
    return traced.inputs.get(name) or traced.inputs.get(f"{owner}_{rest}") or traced.inputs[rest]


def _input_name(tree: Any) -> str:
    match tree:
        case ast.Subscript(ast.Name("L"), ast.Constant(name)):
            return str(name)
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return f"{_input_name(owner)}.{key!s}"
    raise KeyError(ast.dump(tree))
