"""Graph: a tensor program in functional SSA form.

Most nodes are values with a shape and no layout. Memory appears only at the edges: `Input` and
`Result` bring tensors in, `Store` and `Update` put values into memory, and `Strided` views it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, TypeVar

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ONE, ZERO, Axis, DataAxis, Expr, Symbol, dot, product

Shape = tuple[Expr, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """The user's operation and source line that a node came from."""

    op: str = ""
    line: str = ""


@dataclass(frozen=True)
class Binding:
    """Gives a symbol its value: a tensor's "size", "stride" or "offset", or an integer "value"."""

    symbol: Symbol
    source: str
    dim: int = 0
    divisor: int = 1


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Node:
    shape: Shape = ()
    dtype: DType = DType.OPAQUE
    device: str = "cpu"
    inputs: tuple[Node, ...] = ()
    origin: Origin = Origin()

    @property
    def numel(self) -> Expr:
        return product(self.shape)

    @property
    def likely_bytes(self) -> int:
        return self.numel.hint * self.dtype.size


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class External(Node):
    """Something made outside our kernels: a tensor, or with no strides any Python value."""

    strides: Shape | None = None
    bindings: tuple[Binding, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Input(External):
    """An argument of the graph."""

    position: int
    is_donated: bool = False  # the caller is likely to keep no reference to it


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Result(External):
    """The part, found by indexing with `path`, of what the call `inputs[0]` returned."""

    path: tuple[int, ...] = ()

    @property
    def call(self) -> Any:
        return self.inputs[0]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Donated(Node):
    """`inputs[0]`, if any, in memory that one call overwrites. Nothing else reads that memory.

    A dead value needs no copy. That goes for a fallback's result only if `may_be_foreign`.
    """

    strides: Shape
    may_be_foreign: bool = False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Overwritten(External):
    """The memory of the `Donated` `inputs[1]`, after the call `inputs[0]`."""


class CallKind(Enum):
    LIBRARY = "library"  # matmul, convolution, attention and the like
    FALLBACK = "fallback"  # an operation that we do not generate
    USER_KERNEL = "user kernel"  # a launch of the user's own Triton kernel
    HOST = "host"  # bookkeeping: scalars, asserts, seeds, transfers
    CONTROL_FLOW = "control flow"  # runs sub-graphs
    COLLECTIVE = "collective"  # starts a transfer among ranks
    WAIT = "wait"  # ends one; its first input is what the start returned


@dataclass(frozen=True)
class Operand:
    """Stands for `inputs[position]` among a call's arguments."""

    position: int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Call(Node):
    """Runs `target`. Its arguments may hold `Operand` and `Expr`, also inside lists."""

    target: Callable[..., Any]
    kind: CallKind
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    ordered: bool = False  # has effects, so it stays, and keeps its place among such calls


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ControlFlow(Call):
    """A call that holds sub-graphs. Its target gets them, as functions, before its arguments."""

    bodies: tuple[Any, ...]  # Graphs, until the pipeline makes each a Plan


class Cond(ControlFlow):
    """Of a predicate and a list of operands, for which it runs the first body or the second."""


class While(ControlFlow):
    """Of a list of carried values and one of fixed values. Its bodies are a test and a step.

    The step may return the next test's result too, after the carried values.
    """


class For(ControlFlow):
    """A loop whose number of steps follows from sizes, so that the host never waits for data."""


class Pattern(Enum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BROADCAST = "broadcast"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Collective(Call):
    """A call of kind COLLECTIVE. `pattern` and `ranks` only tell what it costs."""

    pattern: Pattern
    ranks: tuple[int, ...]  # empty if unknown
    in_place: Callable[..., Any] | None = None  # a target that may overwrite the first input


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Constant(Node):
    value: float


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scalar(Node):
    """The Python number `inputs[0]`, as a 0-d tensor."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Iota(Node):
    """An int64 function of the position."""

    value: Expr


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Map(Node):
    """A primitive over inputs of this shape. Of narrow floats, only `cast` is sure to round."""

    op: str


@dataclass(frozen=True)
class Lookup:
    """Binds `axis` to the values of an integer tensor. With `wraps`, negatives count back."""

    axis: DataAxis
    wraps: bool = False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Reindex(Node):
    """`inputs[0][index]` where every entry of `mask` is >= 0, and `fill` elsewhere.

    Each further input has this shape, and feeds one of `lookups`.
    """

    index: Shape
    mask: Shape = ()
    fill: float = 0
    lookups: tuple[Lookup, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Concat(Node):
    dim: int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Reduce(Node):
    """Reduced dimensions stay, with size one."""

    op: str
    dims: tuple[int, ...]
    vector: int = 0  # for a CPU norm's statistics, the elements in eager's: see overflow.py

    def place(self, index: Shape) -> Expr:
        """The position of an element of the input, among those that are reduced with it."""
        strides = dense_strides(tuple(self.inputs[0].shape[dim] for dim in self.dims))
        return dot((index[dim] for dim in self.dims), strides)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scan(Node):
    op: str
    dim: int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Search(Node):
    """Where a binary search puts each of `inputs[0]` in its row of `inputs[1]`.

    Those rows are dense in memory. With `right`, it goes after the elements that equal it.
    """

    right: bool


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scatter(Node):
    """`inputs[0]`, with each element of `inputs[1]` written to, or combined into, `index`.

    The index is a function of the position in `inputs[1]`; further inputs feed `lookups`.
    """

    index: Shape
    lookups: tuple[Lookup, ...] = ()
    combine: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Store(Node):
    """`inputs[0]` in memory. Unless `fresh`, any memory with this value and layout will do."""

    strides: Shape
    fresh: bool


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Transposed(Store):
    """A copy in another layout, which no kernel both writes and reads."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Strided(Node):
    """A view of the memory of an `External` or a `Store`; `offset` counts from its start.

    An output of the graph may also view an `Update`.
    """

    strides: Shape
    offset: Expr


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Update(Node):
    """Overwrites the `Input` `inputs[0]` with the `Store` `inputs[1]`, after all reads of it."""


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # inputs before their users
    outputs: tuple[Any, ...]  # nodes, sizes and Python constants
    arity: int
    # What the nodes are called in the program that this graph came from. Not all are still in use.
    names: Mapping[str, Node] = field(default_factory=dict, compare=False, repr=False)

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users


class Position(Axis):
    """A node's own position along dimension `dim`."""

    def __init__(self, dim: int, extent: Expr) -> None:
        super().__init__(extent, f"d{dim}")
        self.dim = dim


_position = lru_cache(maxsize=1 << 14)(Position)


def positions(shape: Shape) -> Shape:
    """The variables in which a node of this shape writes its index expressions."""
    return tuple(ZERO if size == 1 else _position(d, size).expr for d, size in enumerate(shape))


def at(expr: Expr, index: Shape, lookups: dict[Axis, Expr] | None = None) -> Expr:
    """One of a node's index expressions, at a given position of that node."""
    values = dict(lookups or {})
    values.update((axis, index[axis.dim]) for axis in expr.axes if isinstance(axis, Position))
    return expr.substitute(values)


def dense_strides(shape: Shape, order: list[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from slowest to fastest."""
    strides, step = [ONE] * len(shape), ONE
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def slowest_first(strides: Sequence[float]) -> list[int]:
    """Dimensions in the order that they have in memory."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def reachable(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots, and all that any number of steps lead to."""
    found = set(pending := list(roots))
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested lists and tuples."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def as_template(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...], tuple[Node, ...]]:
    """A Call's `args`, `kwargs` and `inputs`: an Operand stands for each node."""
    inputs: list[Node] = []

    def template(value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        inputs.append(value)
        return Operand(len(inputs) - 1)

    args = map_leaves(template, args)
    named = tuple((key, map_leaves(template, value)) for key, value in kwargs.items())
    return args, named, tuple(inputs)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)
