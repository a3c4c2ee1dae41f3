"""Converts torch's symbolic integers to our index algebra, once, at the boundary."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from spotweld import torch_shim
from spotweld.errors import SpotweldError
from spotweld.ir.graph import Binding
from spotweld.ir.index import ZERO, Expr, Symbol, as_expr, maximum, minimum, nonnegative, product

# Makes the host compute a function of sizes, and bind the result.
HostEvaluator = Callable[[Callable[..., int], list[Expr], Binding], None]
_SHORT_FRACTION = 1 << 12  # its numerator times its denominator


class Sizes:
    def __init__(self, evaluate_on_host: HostEvaluator) -> None:
        self._known: dict[Any, Expr] = {}
        self._symbols = 0
        self._evaluate_on_host = evaluate_on_host

    def __call__(self, value: int | torch.SymInt) -> Expr:
        if isinstance(value, int):
            return as_expr(value)
        return self._convert(torch_shim.sympy_of(value))

    def of_sympy(self, expr: Any) -> Expr:
        return self._convert(expr)

    def knows(self, value: torch.SymInt) -> bool:
        expr = torch_shim.sympy_of(value)
        return expr in self._known or all(symbol in self._known for symbol in expr.free_symbols)

    def define(self, value: torch.SymInt, size: Expr) -> None:
        """Gives a formula for a size that torch only knows by name."""
        self._known[torch_shim.sympy_of(value)] = size

    def prepare(self, values: Iterable[int | torch.SymInt]) -> None:
        """Have the host compute, from here on, whichever of these it already can."""
        for value in values:
            if isinstance(value, torch.SymInt) and self.knows(value):
                self(value)

    def bind(self, example: Any) -> tuple[Binding, ...]:
        """Bindings for the symbols that first appear in an input or a call's result."""
        found: list[tuple[Any, str, int]] = []
        if isinstance(example, torch.SymInt):
            found.append((example, "value", 0))
        elif isinstance(example, torch.Tensor) and example.layout is torch.strided:
            found += [(size, "size", dim) for dim, size in enumerate(example.shape)]
            found += [(step, "stride", dim) for dim, step in enumerate(example.stride())]
            found.append((example.storage_offset(), "offset", 0))
        bindings = []
        for value, source, dim in found:
            if isinstance(value, torch.SymInt) and not self.knows(value):
                bindings.append(self._bind(value, source, dim))
        return tuple(bindings)

    def _bind(self, value: torch.SymInt, source: str, dim: int) -> Binding:
        expr = torch_shim.sympy_of(value)
        factor, symbol = expr.as_coeff_Mul()
        if not symbol.is_Symbol or factor < 1:
            # Its parts may never be seen alone, so the whole expression gets the name.
            name = self._fresh(None if source == "value" else 0, torch_shim.traced_value(value))
            self._known[expr] = name.expr
            return Binding(name, source, dim)
        low, hint, multiples = torch_shim.symbol_facts(value, symbol)
        if source != "value":
            low = max(low or 0, 0)
        # Naming s/k, where k is known to divide s, keeps reshaped sizes polynomial.
        unit = 1
        for remainder in multiples if hint is not None else ():
            if remainder.args[0] == symbol and remainder.args[1].is_Integer:
                unit = int(sympy.ilcm(unit, abs(remainder.args[1])))
        name = self._fresh(low and -(-low // unit), hint and hint // unit)
        self._known[symbol] = name.expr * unit
        return Binding(name, source, dim, int(factor) * unit)

    def _fresh(self, low: int | None, hint: int | None) -> Symbol:
        self._symbols += 1
        name = f"s{self._symbols - 1}"
        return Symbol(name, low) if hint is None else Symbol(name, low, hint)

    def _convert(self, expr: Any) -> Expr:
        if expr.is_Integer:
            return as_expr(int(expr))
        if expr not in self._known:
            self._known[expr] = self._structural(expr) or self._opaque(expr)
        return self._known[expr]

    def _structural(self, expr: Any) -> Expr | None:
        if expr.is_Symbol:
            return self._solved(expr)
        if isinstance(expr, torch_shim.ROUNDINGS_DOWN):
            return self._scaled(*expr.args[0].as_coeff_Mul())
        if not all(arg.is_integer for arg in expr.args):
            return None
        if expr.is_Pow and not (expr.exp.is_Integer and expr.exp >= 0):
            return None
        args = [self._convert(arg) for arg in expr.args]
        if expr.is_Add:
            return sum(args, start=ZERO)
        if expr.is_Mul:
            return product(args)
        if expr.is_Pow:
            return product([args[0]] * int(expr.exp))
        if isinstance(expr, torch_shim.IDENTITY):
            return args[0]
        if isinstance(expr, torch_shim.MINIMUM | sympy.Min):
            return functools.reduce(minimum, args)
        if isinstance(expr, torch_shim.MAXIMUM | sympy.Max):
            return functools.reduce(maximum, args)
        if isinstance(expr, torch_shim.FLOOR_DIVISIONS) and nonnegative(args[1]):
            return args[0] // args[1]
        if isinstance(expr, torch_shim.REMAINDERS) and nonnegative(args[1]):
            return args[0] % args[1]
        return None

    def _scaled(self, factor: Any, size: Any) -> Expr | None:
        """`int(size * 1.5)` and the like, where the factor has so few bits that nothing rounds."""
        above, below = float(factor).as_integer_ratio()
        if not isinstance(size, torch_shim.TO_FLOAT) or not 0 < above * below <= _SHORT_FRACTION:
            return None
        whole = self._convert(size.args[0])
        return whole * above // below if nonnegative(whole) else None

    def _solved(self, symbol: Any) -> Expr:
        """A symbol that came only inside a size, as when backward gets just the padded length."""
        for whole, name in list(self._known.items()):
            others = whole.free_symbols - {symbol}
            if symbol in whole.free_symbols and all(other in self._known for other in others):
                line = whole.as_poly(symbol)
                if line is not None and line.degree() == 1:
                    factor, rest = map(self._convert, line.all_coeffs())
                    if nonnegative(factor):
                        return (name - rest) // factor
        raise SpotweldError(f"no input of the graph gives the size {symbol}")

    def _opaque(self, expr: Any) -> Expr:
        """A fresh symbol for what our algebra cannot say, such as a size scaled by 0.7."""
        symbols = list(expr.free_symbols)
        values = [self._convert(symbol) for symbol in symbols]

        @functools.lru_cache(maxsize=256)
        def evaluate(*numbers: int) -> int:
            return int(expr.xreplace(dict(zip(symbols, map(sympy.Integer, numbers), strict=True))))

        name = self._fresh(None, evaluate(*(value.hint for value in values)))
        self._evaluate_on_host(evaluate, values, Binding(name, "value"))
        return name.expr
