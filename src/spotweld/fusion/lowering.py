"""What an operation is given to turn itself into Graph nodes.

Each operation is lowered twice. The draft, made as it is defined, knows only the declared sizes: it
gives the result's type and rank, and raises what is wrong at any size. The lowering for a call has
the real sizes as its symbols' hints, and notes each fact that it relies on as a guard.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from spotweld.frontend.lowering import Context, Layout, Unsupported
from spotweld.frontend.lowering.context import Emitter
from spotweld.fusion.datatypes import (
    COMPLEX,
    FLOATING,
    INTEGER,
    DataType,
    category,
    checked_dtype,
    kernel_type,
    number_type,
)
from spotweld.fusion.errors import FusionError, WrongType
from spotweld.fusion.rng import Draws
from spotweld.ir.dtypes import DType
from spotweld.ir.evaluate import evaluate_node
from spotweld.ir.graph import (
    CallKind,
    Constant,
    Input,
    Iota,
    Map,
    Node,
    Result,
    Scalar,
    Shape,
    Store,
    dense_strides,
    reachable,
)
from spotweld.ir.index import ONE, Expr, Symbol, as_expr, minimum, nonnegative
from spotweld.ir.structured import Placed
from spotweld.ir.terms import Term
from spotweld.ops import operands
from spotweld.options import Options

Problem = Callable[[], str]
_POLYNOMIAL = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


@dataclass(frozen=True)
class Value:
    """A tensor, or a scalar as a 0-d node."""

    node: Node
    dtype: DataType
    is_tensor: bool = True
    order: tuple[int, ...] | None = None  # in memory, slowest first, should it be an output

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int | None:
        return len(self.shape) if self.is_tensor else None

    def __repr__(self) -> str:
        return (
            f"a {self.dtype.name} {f'tensor of rank {self.rank}' if self.is_tensor else 'scalar'}"
        )


def variables(scalar: Node) -> set[Symbol | Node]:
    """The symbols, arguments and results of calls that a scalar is computed from."""
    found: set[Symbol | Node] = set()
    for node in reachable([scalar], lambda node: node.inputs):
        if isinstance(node, Iota):
            found |= node.value.symbols
        elif not isinstance(node, Constant | Map | Scalar):
            found.add(node)
    return found


def computed_size(
    scalar: Node, numbers: Mapping[Input, Any], sizes: Mapping[Symbol, int]
) -> int | None:
    """A scalar's value, rounded towards zero, if 64 bits hold that."""
    value: Any = evaluate_node(scalar, {node: x.real for node, x in numbers.items()}, sizes)
    return int(value) if math.isfinite(value) and abs(int(value)) < 2**63 else None


class Lowering(Emitter):
    """The lowerings of ATen operations serve here too, through `lowered`."""

    def __init__(
        self, device: str = "cpu", is_draft: bool = False, options: Options | None = None
    ) -> None:
        super().__init__()
        self.options = options or Options()
        self.device, self.is_draft = device, is_draft
        self.guards: set[Expr] = set()  # each is at least zero
        self.equalities: list[Expr] = []  # each is zero
        self.multiples: dict[Symbol, int] = {}  # sizes that a reshape divides
        self.steering: set[Symbol | Node] = set()  # what sizes are computed from
        self.numbers: dict[Input, Any] = {}  # the call's scalar arguments
        self.computed: dict[Node, int] = {}  # each scalar must keep this value
        self._stateful: tuple[Draws, Value] | None = None

    # Facts about sizes

    def fail(self, problem: str, error: type[FusionError] = FusionError) -> NoReturn:
        origin = self.builder.origin
        where = f" (defined at {origin.line})" if origin.line and not self.is_draft else ""
        raise error(f"{origin.op}: {problem}{where}")

    def show(self, sizes: Sequence[Expr] | Expr) -> Any:
        if not isinstance(sizes, Expr):
            return [self.show(size) for size in sizes]
        return -1 if self.is_draft and sizes.constant is None else sizes.hint

    def require(self, value: Expr, problem: Problem) -> None:
        """That `value` is not negative."""
        if nonnegative(-1 - value) if self.is_draft else value.hint < 0:
            self.fail(problem())
        if not nonnegative(value):
            self.guards.add(value)

    def equal(self, a: Expr, b: Expr, problem: Problem) -> Expr:
        if a != b:
            self.require(a - b, problem)
            self.require(b - a, problem)
            self.equalities.append(a - b)
        return a if b.constant is None else b

    def equal_shapes(self, a: Sequence[Expr], b: Sequence[Expr], problem: Problem) -> None:
        if len(a) != len(b):
            self.fail(problem())
        for own, other in zip(a, b, strict=True):
            self.equal(own, other, problem)

    def require_shape(self, name: str, x: Value, shape: Sequence[Expr], what: str = "have") -> None:
        self.equal_shapes(
            x.shape,
            shape,
            lambda: f"{name} must {what} the shape {self.show(shape)}, not {self.show(x.shape)}",
        )

    def is_negative(self, value: Expr) -> bool:
        """A draft takes what it cannot know to be false."""
        if self.is_draft:
            return nonnegative(-1 - value)
        self.guards.add(-1 - value if value.hint < 0 else value)
        return value.hint < 0

    def smaller(self, a: Expr, b: Expr) -> Expr:
        if self.is_draft:
            return minimum(a, b)
        return b if self.is_negative(b - a) else a

    def larger(self, a: Expr, b: Expr) -> Expr:
        return -self.smaller(-a, -b)

    def size(self, value: Expr, name: str) -> Expr:
        """A computed size. The Graph treats 0 and 1 apart, so those become constants."""
        self.require(value, lambda: f"{name} gives the negative size {value.hint}")
        if not self.is_draft and self.is_negative(value - 2):
            return self.equal(value, as_expr(value.hint), str)
        return value

    def broadcast_shape(self, shapes: Sequence[Shape]) -> Shape:
        def problem() -> str:
            shown = " and ".join(str(self.show(shape)) for shape in shapes if shape)
            return f"the operands must have shapes that broadcast, not {shown}"

        rank = max(map(len, shapes))
        result = [ONE] * rank
        for shape in shapes:
            for dim, size in enumerate(shape, start=rank - len(shape)):
                if size != 1:
                    result[dim] = (
                        size if result[dim] == 1 else self.equal(result[dim], size, problem)
                    )
        return tuple(result)

    # Arguments of operations

    def tensor(self, value: Any, name: str) -> Value:
        if not (isinstance(value, Value) and value.is_tensor):
            self.fail(f"{name} must be a tensor, not {value!r}", WrongType)
        return value

    def operand(self, value: Any, name: str) -> Value:
        if isinstance(value, Value):
            return value
        if not isinstance(value, int | float | complex):
            self.fail(f"{name} must be a tensor, a scalar or a number, not {value!r}", WrongType)
        dtype = number_type(value)
        return Value(
            self.builder.constant(value.real, kernel_type(dtype), self.device), dtype, False
        )

    def scalar(self, value: Any, name: str) -> Value:
        value = self.operand(value, name)
        if value.shape:
            self.fail(f"{name} must be a scalar, not {value!r}")
        return value

    def real(self, value: Any, name: str) -> Value:
        value = self.scalar(value, name)
        if category(value.dtype) == COMPLEX:
            self.fail(f"{name} must be real, not {value!r}")
        return value

    def dtype(self, value: Any) -> DataType:
        return checked_dtype(value, f"{self.builder.origin.op}: dtype")

    def flag(self, value: Any, name: str) -> bool:
        if isinstance(value, Value) and isinstance(value.node, Constant) and not value.is_tensor:
            value = value.node.value
        if value not in (True, False):
            self.fail(f"{name} must be True or False, not {value!r}", WrongType)
        return bool(value)

    def items(self, value: Any, name: str, length: int | None = None) -> list[Any]:
        if not isinstance(value, list):
            self.fail(f"{name} must be a list, not {value!r}", WrongType)
        if length is not None and len(value) != length:
            self.fail(f"{name} must have {length} entries, not {len(value)}")
        return value

    def dim(self, value: Any, rank: int, name: str = "dim") -> int:
        if type(value) is not int:
            self.fail(f"{name} must be an integer, not {value!r}", WrongType)
        if not -rank <= value < rank:
            self.fail(f"{name} must be a dimension of a tensor of rank {rank}, not {value!r}")
        return value % rank

    def dims(self, value: Any, rank: int, name: str, length: int | None = None) -> list[int]:
        dims = [self.dim(dim, rank, f"each of {name}") for dim in self.items(value, name, length)]
        if len(set(dims)) != len(dims):
            self.fail(f"{name} must not repeat a dimension, as {value} does")
        return dims

    def integer(self, value: Any, name: str, may_round: bool = False) -> Expr:
        """A number that sizes or positions depend on."""
        if type(value) is int:
            return as_expr(value)
        kind = category(value.dtype) if isinstance(value, Value) and not value.is_tensor else None
        if kind != INTEGER and not (may_round and kind == FLOATING):
            self.fail(f"{name} must be an integer, not {value!r}", WrongType)
        self.steering |= variables(value.node)
        found = self._expression(value.node)
        return self._computed(value.node, name) if found is None else found

    def integers(self, value: Any, name: str, length: int | None = None) -> list[Expr]:
        """As in nvFuser, a floating-point scalar in a list is rounded towards zero."""
        items = self.items(value, name, length)
        return [self.integer(item, f"each of {name}", may_round=True) for item in items]

    def _computed(self, node: Node, name: str) -> Expr:
        """What the index algebra cannot express, the host computes. A plan serves one value."""
        needed = variables(node)
        if not all(isinstance(x, Symbol | Input) for x in needed):
            self.fail(f"{name} must not depend on an operation that torch runs")
        if self.is_draft and needed:
            return Symbol("computed", None).expr
        hints = {x: x.hint for x in needed if isinstance(x, Symbol)}
        if (number := computed_size(node, self.numbers, hints)) is None:
            self.fail(f"{name} must be finite, and fit 64 bits")
        self.computed[node] = number
        return as_expr(number)

    def _expression(self, node: Node) -> Expr | None:
        if not node.dtype.is_integer or not isinstance(node, Constant | Iota | Map):
            return None
        if not isinstance(node, Map):
            return node.value if isinstance(node, Iota) else as_expr(int(node.value))
        args = [arg for arg in map(self._expression, node.inputs) if arg is not None]
        if len(args) != len(node.inputs):
            return None
        if node.op == "cast":
            return args[0]
        if node.op in _POLYNOMIAL:
            return _POLYNOMIAL[node.op](*args)  # type: ignore[operator]
        if node.op in ("min", "max"):
            return (self.smaller if node.op == "min" else self.larger)(*args)
        if node.op not in ("floordiv", "truncdiv", "remainder", "fmod"):
            return None
        a, b = args
        self.require(b - 1, lambda: f"a size must be divided by a positive number, not {b.hint}")
        sign = -1 if node.op in ("truncdiv", "fmod") and self.is_negative(a) else 1
        return sign * (sign * a // b if node.op.endswith("div") else sign * a % b)

    # Nodes

    def lowered(
        self, lowering: Callable[..., Any], shape: Shape, dtype: DataType, *args: Any
    ) -> Value:
        """What the lowering of an ATen operation gives for a result of this shape and type."""
        context = Context(self, None, [Layout(shape, kernel_type(dtype), self.device)])
        try:
            node = context.conformed(lowering(context, *args))
        except Unsupported as refusal:
            self.fail(str(refusal))
        if isinstance(node, Constant) and node.dtype is DType.F32:
            # The builder keeps all of a number's digits, which a later cast to Double would show.
            node = self.builder.full_like(node, ctypes.c_float(node.value).value)
        return Value(node, dtype)

    def converted(self, value: Value, dtype: DataType, shape: Shape | None = None) -> Value:
        shape = value.shape if shape is None else shape
        return self.lowered(Context.tensor, shape, dtype, value.node)

    def term(self, value: Value, dtype: DataType, shape: Shape | None = None) -> Term:
        return Term(self.builder, self.converted(value, dtype, shape).node)

    def index(self, size: Expr) -> Value:
        return Value(self.builder.iota(size, self.device), DataType.Index, False)

    def next_draw(self) -> tuple[Value, int]:
        """The key of the call's first draw from torch's generator, and this draw's number."""
        if self._stateful is None:
            call = self.call(draws := Draws(self.device), CallKind.HOST, (), ordered=True)
            self._stateful = draws, self.result(call, (), DataType.Int)
        draws, key = self._stateful
        draws.count += 1
        return key, draws.count - 1

    def stored(self, value: Value, fresh: bool) -> Node:
        strides = dense_strides(value.shape, list(value.order or ()))
        return self.builder.derive(
            Store, value.node, inputs=(value.node,), strides=strides, fresh=fresh
        )

    def in_memory(self, value: Value) -> Node:
        """For a library to read. A view of what is in memory already is not copied."""
        return operands.in_place(self.builder, value.node) or self.stored(value, fresh=False)

    def placed(self, value: Value) -> Placed:
        """For a structured op to read."""
        memory = None if operands.is_view(value.node) else self.in_memory(value)
        return operands.placed(self.builder, value.node, memory)

    def on_host(self, scalar: Value) -> Any:
        """A scalar for a library to read, with no kernel if it is a constant or an argument."""
        node = scalar.node
        if isinstance(node, Map) and node.op == "cast" and scalar.dtype is DataType.Bool:
            node = node.inputs[0]
        if isinstance(node, Constant | Iota):
            return node.value
        return node.inputs[0] if isinstance(node, Scalar) else scalar

    def library(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        results: Sequence[tuple[Shape, DataType]],
    ) -> list[Value]:
        """Calls torch. With several results, `function` returns a tuple."""
        given = tuple(self.in_memory(x) if isinstance(x, Value) else x for x in args)
        call = self.call(function, CallKind.LIBRARY, given)
        return [
            self.result(call, shape, dtype, (i,) if len(results) > 1 else ())
            for i, (shape, dtype) in enumerate(results)
        ]

    def result(
        self,
        call: Node,
        shape: Shape,
        dtype: DataType,
        path: tuple[int, ...] = (),
        order: tuple[int, ...] | None = None,
    ) -> Value:
        node = Result(
            inputs=(call,), path=path, shape=shape, strides=dense_strides(shape, list(order or ())),
            dtype=kernel_type(dtype), device=self.device, origin=self.builder.origin,
        )  # fmt: skip
        return Value(self.builder.add(node), dtype, order=order)
