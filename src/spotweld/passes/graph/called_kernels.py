"""Kernels that are built whole, without fusion. Until the Plan is made, each travels as a call."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from spotweld.ir import graph
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Call, CallKind, Node, Shape, as_template
from spotweld.ir.kernel import Access, Kernel, Slot, Value
from spotweld.ir.plan import BoundKernel, Buffer, Invoke, Launch, Plan, Work, as_view, buffer_of
from spotweld.ops import operands
from spotweld.ops.context import Context
from spotweld.passes.fuse.body import BodyBuilder, Mask
from spotweld.passes.fuse.stage import Home
from spotweld.passes.memory.liveness import with_lifetimes


@dataclass(frozen=True, eq=False)
class KernelCall:
    """Numbers the kernel's buffers and arguments among the call's operands, then its results."""

    kernel: Kernel
    buffers: tuple[int, ...]
    arguments: tuple[int, ...]


def kernel_call(
    builder: GraphBuilder,
    kernel: Kernel,
    memory: list[Node],
    buffers: tuple[int, ...],
    arguments: tuple[int, ...],
) -> Node:
    sizes = (symbol.expr for symbol in kernel.symbols)  # so that it waits for them
    args, _, inputs = as_template((*memory, *sizes), {})
    target = KernelCall(kernel, buffers, arguments)
    call: Any = {"target": target, "kind": CallKind.LIBRARY, "args": args, "inputs": inputs}
    return builder.add(Call(**call, origin=kernel.origins[0]))


class CalledBody(BodyBuilder):
    """Whatever cannot be inlined is put into memory, and becomes an operand."""

    def __init__(self, c: Context) -> None:
        self.known: dict[Node, Home] = {}
        super().__init__(self.known)
        self.c, self.memory = c, dict[Buffer, Node]()

    def call_of(self, kernel: Kernel, results: list[Buffer]) -> Node:
        order = [*self.memory, *results]
        buffers = tuple(map(order.index, self.buffers))
        arguments = tuple(order.index(buffer) for buffer, _ in self.arguments)
        return kernel_call(self.c.builder, kernel, [*self.memory.values()], buffers, arguments)

    def _inlines(self, node: Node) -> bool:
        raise NotImplementedError

    def _home(self, node: Node) -> Home:
        if node not in self.known:
            is_there = isinstance(node, graph.External | graph.Store | graph.Strided)
            memory: Any = node if is_there else operands.stored(self.c.builder, node)
            buffer = Buffer(node.dtype, node.device, node.shape, memory.strides)
            self.known[node], self.memory[buffer] = Home(buffer, memory.strides or ()), memory
        return self.known[node]

    def _inline(self, node: Node, index: Shape, mask: Mask) -> Value:
        if not self._inlines(node):
            self._home(node)
        elif isinstance(node, graph.Scalar):
            self._home(node.inputs[0])
        return super()._inline(node, index, mask)

    def _compute(self, node: Node, index: Shape, mask: Mask) -> Value:
        value = super()._compute(node, index, mask)
        # The pass that decides where halves are rounded will not see these.
        return self._cast(value, node.dtype) if isinstance(node, graph.Map) else value


def launch_called_kernels(plan: Plan) -> Plan:
    work = list(map(_launched, plan.work))
    is_same = all(new is old for new, old in zip(work, plan.work, strict=True))
    return plan if is_same else with_lifetimes(plan, work)


def _launched(step: Work) -> Work:
    if not (isinstance(step, Invoke) and isinstance(target := step.call.target, KernelCall)):
        return step
    results = sorted(step.results, key=lambda result: result.path)
    given = [*step.operands, *(result.buffer for result in results)]
    views = [as_view(given[at]) for at in target.buffers]
    kernel = target.kernel.rewritten(
        lambda v: replace(v, index=v.index + views[v.slot].offset) if isinstance(v, Access) else v
    )
    buffers = tuple(view.buffer for view in views)
    kernel = replace(kernel, buffers=tuple(Slot(x.dtype, x.span) for x in buffers))
    arguments = tuple(buffer_of(given[at]) for at in target.arguments)
    return Launch(results[0].buffer.device, (BoundKernel(kernel, buffers, arguments),))
