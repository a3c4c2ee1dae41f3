"""Plan: the flat list of steps that one call of a compiled graph takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Binding, Call, Shape, leaves
from spotweld.ir.index import ZERO, Expr, Symbol
from spotweld.ir.kernel import Kernel


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor that exists at run time or, with no strides, any other Python value."""

    dtype: DType
    device: str
    shape: Shape
    strides: Shape | None

    @property
    def span(self) -> Expr:
        """Elements from the first to past the last, if there are any."""
        steps = zip(self.shape, self.strides or (), strict=True)
        return sum(((size - 1) * stride for size, stride in steps), start=ZERO) + 1

    @property
    def likely_bytes(self) -> int:
        return 0 if self.strides is None else max(self.span.hint, 0) * self.dtype.size

    def layout_at(self, sizes: Mapping[Symbol, int]) -> list[tuple[int, ...]]:
        """Its shape and its strides."""
        return [tuple(n.evaluate(sizes) for n in x or ()) for x in (self.shape, self.strides)]


@dataclass(frozen=True)
class View:
    """Another tensor on a buffer's memory."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Expr


@dataclass(frozen=True)
class Receive:
    """Names an argument of the graph, or a part of a call's result, and reads sizes off it."""

    buffer: Buffer
    path: tuple[int, ...]
    bindings: tuple[Binding, ...]
    is_donated: bool = False  # as for an Input


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer


@dataclass(frozen=True)
class BoundKernel:
    kernel: Kernel
    buffers: tuple[Buffer, ...]
    arguments: tuple[Buffer, ...]
    offsets: tuple[int, ...] = ()  # if any: the byte of each buffer at which the kernel's starts


@dataclass(frozen=True)
class Launch:
    """Runs kernels that do not depend on each other, in as few launches as the target can."""

    device: str
    parts: tuple[BoundKernel, ...]


@dataclass(frozen=True)
class Invoke:
    call: Call
    operands: tuple[Buffer | View, ...]
    results: tuple[Receive, ...]
    overwrites: tuple[Buffer, ...] = ()  # of its operands


@dataclass(frozen=True)
class Release:
    buffers: tuple[Buffer, ...]


Work = Launch | Invoke
Step = Allocate | Launch | Invoke | Release
Run = Callable[[list[Any]], Any]  # a Plan made runnable, which clears its list of inputs


@dataclass(frozen=True)
class Alternative:
    """A Plan with the same inputs and outputs, which is quicker once any test is negative."""

    tests: tuple[Expr, ...]
    plan: Plan


@dataclass(frozen=True)
class Plan:
    arity: int
    inputs: tuple[Receive, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]  # buffers, views, sizes and Python constants
    alternative: Alternative | None = None

    @property
    def work(self) -> list[Work]:
        return [step for step in self.steps if isinstance(step, Launch | Invoke)]

    @property
    def returned(self) -> list[Buffer]:
        return [buffer_of(out) for out in leaves(self.outputs) if isinstance(out, Buffer | View)]


def buffer_of(operand: Buffer | View) -> Buffer:
    return operand.buffer if isinstance(operand, View) else operand


def as_view(operand: Buffer | View) -> View:
    if isinstance(operand, View):
        return operand
    return View(operand, operand.shape, operand.strides or (), ZERO)


def buffers_used(step: Step) -> list[Buffer]:
    """The buffers that must exist while a step runs, or that it makes."""
    if isinstance(step, Launch):
        return [buffer for part in step.parts for buffer in part.buffers + part.arguments]
    if isinstance(step, Invoke):
        return [*map(buffer_of, step.operands), *(result.buffer for result in step.results)]
    return [step.buffer] if isinstance(step, Allocate) else list(step.buffers)


def buffers_written(step: Work) -> list[Buffer]:
    if isinstance(step, Invoke):
        return [*(result.buffer for result in step.results), *step.overwrites]
    return [part.buffers[write.slot] for part in step.parts for write in part.kernel.writes]


def symbols_in(value: Any) -> set[Symbol]:
    """Those of sizes, buffers, views and steps, also inside lists."""
    found: set[Symbol] = set()
    for item in leaves(value):
        if isinstance(item, Expr):
            found |= item.symbols
        elif isinstance(item, Buffer):
            found |= symbols_in((item.shape, item.strides))
        elif isinstance(item, View):
            found |= symbols_in((item.buffer, item.shape, item.strides, item.offset))
        elif isinstance(item, Launch):
            found.update(symbols_in(buffers_used(item)), *(p.kernel.symbols for p in item.parts))
        elif isinstance(item, Invoke):
            made = [result.buffer for result in item.results if not result.bindings]
            own = {binding.symbol for result in item.results for binding in result.bindings}
            found |= symbols_in((item.call.args, item.call.kwargs, item.operands, made)) - own
    return found
