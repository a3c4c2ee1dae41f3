"""Python operators over Graph nodes, so that formulas read as formulas."""

from __future__ import annotations

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Map, Node
from spotweld.ir.ops import PRIMITIVES


class Term:
    """A node in arithmetic. Halves give float32 results, and numbers take the other's type."""

    def __init__(self, builder: GraphBuilder, node: Node) -> None:
        self.builder, self.node = builder, node

    def like(self, value: Term | float) -> Term:
        if isinstance(value, Term):
            return value
        return Term(self.builder, self.builder.full_like(self.node, value, self.node.dtype.compute))

    def apply(self, op: str, *others: Term | float) -> Term:
        inputs = [self.node, *(self.like(other).node for other in others)]
        dtype = DType.BOOL if PRIMITIVES[op].predicate else inputs[-1].dtype.compute
        return Term(self.builder, self.builder.map(op, *inputs, dtype=dtype))

    def to(self, dtype: DType) -> Term:
        return Term(self.builder, self.builder.cast(self.node, dtype))

    def bitcast(self, dtype: DType) -> Term:
        return Term(self.builder, self.builder.map("bitcast", self.node, dtype=dtype))

    def rounded_lazily(self, dtype: DType) -> Node:
        """In this type. Arithmetic gives a half that nobody has asked to round yet."""
        node = self.node
        is_arithmetic = isinstance(node, Map) and node.op != "cast" and node.dtype is DType.F32
        if isinstance(node, Map) and is_arithmetic and dtype.is_narrow:
            return self.builder.map(node.op, *node.inputs, dtype=dtype)
        return self.builder.cast(node, dtype)

    def __add__(self, other: Term | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self if other == 1 else self.apply("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply("div", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __and__(self, other: Term | int) -> Term:
        return self.apply("bit_and", other)

    def __or__(self, other: Term) -> Term:
        return self.apply("bit_or", other)

    def __invert__(self) -> Term:
        return self.apply("bit_not")

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("lt", other)

    def __le__(self, other: Term | float) -> Term:
        return self.apply("le", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Term | float) -> Term:
        return self.like(other) <= self

    def is_nan(self) -> Term:
        return self.apply("ne", self)


def where(condition: Term, yes: Term | float, no: Term | float) -> Term:
    typed = yes if isinstance(yes, Term) else no
    assert isinstance(typed, Term)
    return condition.apply("where", typed.like(yes), typed.like(no))
