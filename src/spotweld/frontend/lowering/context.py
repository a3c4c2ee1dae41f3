"""The table of lowerings, and what each of them is given to work with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Binding,
    Call,
    CallKind,
    Constant,
    External,
    Node,
    Result,
    Scalar,
    Shape,
    Store,
    as_template,
    dense_strides,
)
from spotweld.ir.index import Expr, as_expr, maximum, minimum, nonnegative
from spotweld.ir.terms import Term
from spotweld.torch_shim.dtypes import TORCH_DTYPES, dtype_of

aten, prims = torch.ops.aten, torch.ops.prims
F = TypeVar("F", bound=Callable[..., Any])
Size = int | Expr
SEED_RANGE = (-(2**63), 2**63 - 1)
LOWERINGS: dict[Any, Callable[..., Any]] = {}
# For a result whose length depends on data: that length, from the same arguments.
LENGTHS: dict[Any, Callable[..., Term]] = {}


class Unsupported(Exception):
    """This use of an operation is left to ATen."""


class Transfer(Unsupported):
    """The operation moves data between devices."""


def lowers(*ops: Any) -> Callable[[F], F]:
    """Register a lowering for overloads, or for each functional overload of a family."""

    def register(lowering: F) -> F:
        for op in ops:
            if isinstance(op, torch_shim.Operator):
                LOWERINGS[op] = lowering
                continue
            for overload in (getattr(op, name) for name in op.overloads()):
                if not torch_shim.writes_arguments(overload):
                    LOWERINGS[overload] = lowering
        return lowering

    return register


@dataclass(frozen=True)
class Layout:
    shape: Shape
    dtype: DType
    device: str


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and value.dtype is not DType.OPAQUE


def normalized(dim: int, x: Node | Layout) -> int:
    return dim % max(len(x.shape), 1)


def from_the_end(position: Size, size: Expr) -> Expr:
    """A position where negative ones count back from `size`."""
    position = as_expr(position)
    if nonnegative(position):
        return position
    return position + size * minimum(maximum(-position, as_expr(0)), as_expr(1))


class Emitter:
    """A Graph under construction, and what lowerings ask of it. It needs no FX."""

    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.draws: dict[str, tuple[Node, int]] = {}

    def call(
        self,
        target: Callable[..., Any],
        kind: CallKind,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        ordered: bool = False,
    ) -> Call:
        args, named, inputs = as_template(args, kwargs or {})
        call = Call(
            target=target, kind=kind, args=args, kwargs=named, inputs=inputs, ordered=ordered,
            origin=self.builder.origin,
        )  # fmt: skip
        return self.builder.add(call)

    def in_kernels(self, number: Node, device: str) -> Node | None:
        """A 0-d tensor that stands for one of the host's numbers, where kernels compute those."""
        return None

    def item(self, tensor: Node, bindings: tuple[Binding, ...] = ()) -> Node:
        """The Python number in a 0-d tensor."""
        if not isinstance(tensor, External):
            tensor = self.builder.derive(Store, tensor, inputs=(tensor,), strides=(), fresh=False)
        call = self.call(torch.Tensor.item, CallKind.HOST, (tensor,))
        return self.builder.add(
            Result(inputs=(call,), bindings=bindings, origin=self.builder.origin)
        )

    def _seed(self, call: Call, device: str, path: tuple[int, ...] = ()) -> Node:
        seed = Result(inputs=(call,), path=path, dtype=DType.I64, device=device, strides=())
        return self.builder.add(seed)

    def next_seed(self, device: str) -> Node:
        """A seed for one draw. Each call of the graph takes one number from torch's generator."""
        if device not in self.draws:
            kwargs = {"dtype": torch.int64, "device": torch.device(device)}
            call = self.call(torch.randint, CallKind.HOST, (*SEED_RANGE, ()), kwargs, True)
            self.draws[device] = self._seed(call, device), 0
        first, count = self.draws[device]
        self.draws[device] = first, count + 1
        return self.builder.map("add", first, self.builder.full_like(first, count))


class Context:
    """One operation that is being lowered. `shape`, `dtype` and `device` are its first result's."""

    def __init__(self, translator: Emitter, node: fx.Node, results: list[Layout]) -> None:
        if not results:
            raise Unsupported("no tensor result")
        self.translator: Any = translator  # with an FX node, it is a Translator
        self.builder, self.node, self.results = translator.builder, node, results
        self.shape, self.dtype, self.device = results[0].shape, results[0].dtype, results[0].device

    def conformed(self, value: Any) -> Any:
        """What a lowering returned, with the types and shapes that torch says it has."""
        if isinstance(value, list | tuple):
            return [self._conformed(*pair) for pair in zip(value, self.results, strict=True)]
        return self._conformed(value, self.results[0])

    def _conformed(self, value: Node | Term, layout: Layout) -> Node:
        node = value.node if isinstance(value, Term) else value
        if node.device != layout.device:
            raise Unsupported("operands on several devices")
        if isinstance(value, Term):
            node = value.rounded_lazily(layout.dtype)
        node = self.builder.cast(node, layout.dtype)
        return node if node.shape == layout.shape else self.builder.reshape(node, layout.shape)

    def constant(self, value: Any, dtype: DType, shape: Shape = ()) -> Node:
        if isinstance(value, complex):
            raise Unsupported("a complex scalar")
        if dtype.is_narrow:
            value = torch.tensor(value, dtype=torch.float64).to(TORCH_DTYPES[dtype]).item()
        elif dtype.is_integer and isinstance(value, float) and not abs(value) < 2.0**63:
            raise Unsupported(f"{value} does not fit {dtype.torch_name}")
        return self.builder.constant(value, dtype, self.device, shape)

    def tensor(self, value: Any, dtype: DType | None = None, shape: Shape | None = None) -> Node:
        """A tensor or a number, on this operation's device, with the given type and shape."""
        dtype, shape = dtype or self.dtype, self.shape if shape is None else shape
        if isinstance(value, Constant) and (value.device != self.device or not value.shape):
            value = value.value
        if isinstance(value, Expr):
            value = self.builder.iota(value, self.device)
        elif not isinstance(value, Node):
            return self.constant(value, dtype, shape)
        elif not is_tensor(value):
            computed = self.translator.in_kernels(value, self.device)
            value = computed or self._scalar(value, DType.F64 if dtype.is_float else DType.I64)
        elif value.device != self.device:
            if value.shape or value.device != "cpu":
                raise Unsupported("operands on several devices")
            wide = DType.F64 if value.dtype.is_float else DType.I64
            value = self._scalar(self.translator.item(value), wide)
        return self.builder.broadcast(self.builder.cast(value, dtype), shape)

    def _scalar(self, number: Node, dtype: DType) -> Node:
        return self.builder.derive(
            Scalar, number, inputs=(number,), dtype=dtype, device=self.device
        )

    def term(self, value: Any, dtype: DType | None = None) -> Term:
        """An operand of arithmetic. As in eager, numbers beside halves keep float32's precision."""
        dtype = dtype or self.dtype
        is_number = not is_tensor(value) or (
            value.device == "cpu" and not value.shape and value.dtype is not dtype
        )
        return Term(self.builder, self.tensor(value, dtype.compute if is_number else dtype))

    def in_memory(self, x: Node) -> Node:
        """The value in row-major memory, for a kernel that reads each element many times."""
        if isinstance(x, External) and x.strides == dense_strides(x.shape):
            return x
        return self.builder.derive(
            Store, x, inputs=(x,), strides=dense_strides(x.shape), fresh=False
        )

    def terms(self, *values: Any) -> list[Term]:
        return [self.term(value) for value in values]

    def promoted(self, values: Sequence[Any]) -> DType:
        """torch's common type: tensors outrank 0-d tensors, which outrank numbers of their kind."""
        ranks: list[list[torch.dtype]] = [[], [], []]
        for value, argument in zip(values, self.node.args, strict=False):
            if is_tensor(value):
                ranks[0 if value.shape else 1].append(TORCH_DTYPES[value.dtype])
                continue
            number = argument.meta["val"] if isinstance(argument, fx.Node) else argument
            if isinstance(number, float | torch.SymFloat):
                ranks[2].append(torch.get_default_dtype())
            else:
                ranks[2].append(torch.bool if isinstance(number, bool) else torch.int64)

        def kind(dtype: torch.dtype) -> int:
            return 2 if dtype.is_floating_point else dtype is not torch.bool

        winners = [functools.reduce(torch.promote_types, rank) for rank in ranks if rank]
        return dtype_of(max(winners, key=kind))


def bind_length(translator: Any, node: fx.Node, args: Any, kwargs: Any) -> None:
    """Has kernels compute the length of a result that depends on data, and the host read it."""
    result = node.meta["val"]
    if node.target not in LENGTHS or not isinstance(result.shape[0], torch.SymInt):
        raise Unsupported("its size depends on data")
    c = Context(translator, node, [Layout((), DType.I64, str(result.device))])
    if not (bindings := translator.sizes.bind(result.shape[0])):
        raise Unsupported("an assert has claimed its size, which only ATen's result would check")
    translator.item(LENGTHS[node.target](c, *args, **kwargs).node, bindings)
