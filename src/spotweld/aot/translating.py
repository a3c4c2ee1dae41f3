"""Fractions of sizes, such as `x.shape[1] ** -0.5`. Without Python, the kernels compute them."""

from __future__ import annotations

from typing import Any

from torch import fx

from spotweld.frontend.translate import Translator
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node
from spotweld.ir.index import Expr

# By the names of Python's and torch's functions on numbers.
_PRIMITIVES = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "neg": "neg",
    "sym_max": "max", "sym_min": "min", "sqrt": "sqrt", "_sym_sqrt": "sqrt",
}  # fmt: skip


class TranslatorWithFractions(Translator):
    def in_kernels(self, number: Node, device: str) -> Node | None:
        source = next((node for node, value in self.values.items() if value is number), None)
        return source and self._computed(source, device)

    def _computed(self, source: Any, device: str) -> Node | None:
        value = self.values[source] if isinstance(source, fx.Node) else source
        if isinstance(value, int | float):
            return self.builder.constant(float(value), DType.F64, device, ())
        if isinstance(value, Expr):
            return self.builder.cast(self.builder.iota(value, device), DType.F64)
        name = getattr(source.target, "__name__", "")
        if name == "sym_float":
            return self._computed(source.args[0], device)
        if name not in _PRIMITIVES:
            return None
        operands: list[Any] = [self._computed(operand, device) for operand in source.args]
        return None if None in operands else self.builder.map(_PRIMITIVES[name], *operands)
