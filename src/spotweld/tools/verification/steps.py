"""Checks each kernel against the ATen operations that it stands for, on the inputs that it got.

So no error is handed on from one kernel to the next, and the first wrong one is the culprit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.describing import read_by, written_by
from spotweld.driver.diagnostics.replaying import is_strided, relaid
from spotweld.driver.diagnostics.stepping import Follower
from spotweld.ir.evaluate import evaluate_node
from spotweld.ir.graph import (
    CallKind,
    Input,
    Node,
    Result,
    Shape,
    Store,
    Strided,
    Update,
    slowest_first,
)
from spotweld.ir.index import Expr
from spotweld.ir.plan import Buffer, Invoke, Launch, Work
from spotweld.ops import operands
from spotweld.ops.conv import Convolution
from spotweld.ops.gemm import Gemm
from spotweld.options import NumericsOptions
from spotweld.targets.interface import Sizes
from spotweld.tools.verification.comparing import Difference, compare
from spotweld.tools.verification.reference import Eager, Exact, Jittered, ancestry
from spotweld.torch_shim import dynamo

_TRIALS = 16


def least_error(numerics: NumericsOptions) -> float:
    """Of an operation, as these options allow it."""
    return 1e-3 if numerics.tanh_sigmoid else 1e-5 if numerics.fast_math else 0


@dataclass(frozen=True)
class Fault:
    """ATen nodes whose last has a wrong value, and the values that they read."""

    nodes: list[fx.Node]
    known: dict[fx.Node, Any]


@dataclass
class _Content:
    """What a buffer held after a step."""

    value: Any
    known: dict[fx.Node, Any] = field(default_factory=dict)  # it, or what it was computed from
    pending: list[_Run] = field(default_factory=list)  # the unchecked steps that led to it


@dataclass(eq=False)
class _Run:
    at: int
    read: dict[Buffer, Any]
    written: dict[Buffer, Any]


class StepChecker(Follower):
    def __init__(self, compilation: Compilation) -> None:
        self.module = compilation.module
        self.least_error = least_error(compilation.options.numerics)
        self.homes, graph = compilation.made["staging"].homes, compilation.made["simplifying"]
        self.work = compilation.work
        self.last_writer = {b: at for at, step in enumerate(self.work) for b in written_by(step)}
        self.last_reader = {b: at for at, step in enumerate(self.work) for b in read_by(step)}
        self.inputs = {r.path[0]: r.buffer for r in compilation.executable.plan.inputs}
        self.final: dict[Buffer, Node] = {}  # the value that each buffer ends up with
        for node in graph.nodes:
            if isinstance(node, Update):
                self.final[self.homes[node.inputs[0]].buffer] = node.inputs[1].inputs[0]
            elif node in self.homes and not isinstance(node, Strided | Input):
                self.final[self.homes[node].buffer] = (
                    node.inputs[0] if isinstance(node, Store) else node
                )
        self.names: dict[Node, list[fx.Node]] = defaultdict(list)
        for node in self.module.graph.nodes:
            is_update = node.target is torch.ops.aten.copy_.default
            if node.name in graph.names and not is_update:
                self.names[graph.names[node.name]].append(node)
        # A library's result that a rewrite has padded, stacked or flattened is named by its views.
        self.views: dict[Buffer, list[Any]] = defaultdict(list)
        for view, nodes in self.names.items():
            source = view.inputs[0] if view.inputs else None
            is_rewritten = isinstance(source, Result) and source.call.kind is CallKind.LIBRARY
            if is_rewritten and source in self.homes and source not in self.names:
                home = self.homes[source]
                if layout := operands.through(view, home.strides):
                    self.views[home.buffer].append((nodes[0], (view.shape, *layout)))
        self.differences: dict[int, Difference] = {}  # the worst so far, by step
        self.faults: dict[int, Fault] = {}
        self.contents: dict[Buffer, _Content] = {}
        self.external: dict[fx.Node, Any] = {}

    def begin(self, args: list[Any]) -> None:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        written = {at for at, buffer in self.inputs.items() if buffer in self.last_writer}
        values = [relaid(x) if at in written else x for at, x in enumerate(args)]
        self.external = dict(zip(placeholders, values, strict=False))  # frozen values follow
        self.contents = {buffer: _Content(values[at]) for at, buffer in self.inputs.items()}

    def end(self) -> None:
        self.contents, self.external = {}, {}

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        # A buffer that several kernels fill is checked when the last of them has run.
        touched = [b for b in (*read_by(step), *written_by(step)) if b in self.contents]
        read = {buffer: self.contents[buffer] for buffer in touched}
        known = {node: x for content in read.values() for node, x in content.known.items()}
        written = {
            b: relaid(values[b]) if is_strided(values[b]) else values[b] for b in written_by(step)
        }
        run = _Run(at, {buffer: content.value for buffer, content in read.items()}, written)
        suspects = list(dict.fromkeys(r for content in read.values() for r in content.pending))
        named = {
            buffer: self.names.get(self.final[buffer], [])
            for buffer in written
            if buffer in self.final and self.last_writer[buffer] == at
        }
        results = {nodes[0]: written[buffer] for buffer, nodes in named.items() if nodes}
        viewed = {
            node: _taken(written[buffer], layout, sizes)
            for buffer in written
            for node, layout in self.views[buffer]
            if not named.get(buffer)
        }
        # The executor has its own ways to run a GEMM, and an epilogue changes what a call means.
        if isinstance(step, Launch) or isinstance(step.call.target, Gemm | Convolution):
            results |= viewed
            self._check([*suspects, run], results, self.external | known, sizes)
        for buffer, value in written.items():
            if isinstance(step, Invoke):
                self.external |= {n: _as_eager_has_it(x, n) for n, x in viewed.items()}
                self.external |= {n: _as_eager_has_it(value, n) for n in named.get(buffer, ())}
                self.contents[buffer] = _Content(value)
            elif nodes := named.get(buffer):
                self.contents[buffer] = _Content(
                    value, {n: _as_eager_has_it(value, n) for n in nodes}
                )
            else:
                self.contents[buffer] = _Content(value, known, [*suspects, run])
        for buffer in (*read, *written):
            if max(self.last_reader.get(buffer, 0), self.last_writer.get(buffer, 0)) <= at:
                self.contents.pop(buffer, None)

    def _check(
        self,
        runs: list[_Run],
        results: dict[fx.Node, Tensor],
        known: dict[fx.Node, Any],
        sizes: Sizes,
    ) -> None:
        for root, ours in results.items():
            nodes = [root] if root.op == "placeholder" else ancestry([root], known)
            difference = self._compare(nodes, ours, known)
            blamed = runs
            if difference.verdict == "wrong":
                blamed = [next((r for r in runs[:-1] if self._deviates(r, sizes)), runs[-1])]
                read = {source for node in nodes for source in node.all_input_nodes} - set(nodes)
                self.faults.setdefault(blamed[0].at, Fault(nodes, {n: known[n] for n in read}))
                if blamed[0] is not runs[-1]:
                    spoiled = Difference("unchecked", "it reads a wrong result")
                    self.differences.setdefault(runs[-1].at, spoiled)
            for run in blamed:
                if difference.rank > self.differences.setdefault(run.at, difference).rank:
                    self.differences[run.at] = difference

    def _compare(self, nodes: list[fx.Node], ours: Tensor, known: dict[fx.Node, Any]) -> Difference:
        root = nodes[-1]
        if root in known:  # the kernel only copies it
            return compare(ours, known[root], known[root])

        def trials() -> Iterator[Any]:
            for trial in range(_TRIALS):
                yield Jittered(self.module, trial, self.least_error).values(nodes, known)[root]

        try:
            eager = Eager(self.module).values(nodes, known)[root]
        except Exception as error:
            return Difference("unchecked", f"eager cannot compute it: {error}")
        try:
            exact = Exact(self.module).values(nodes, known)[root]
        except RuntimeError:  # an operation has no float64 version
            exact = None
        return compare(ours, eager, exact, trials(), least_error=self.least_error)

    def _deviates(self, run: _Run, sizes: Sizes) -> bool:
        """Whether a kernel is wrong in a result that has no name in ATen, like a partial sum."""

        def array(node: Node, memory: Mapping[Buffer, Any]) -> Any:
            home = self.homes[node]
            if not is_strided(tensor := memory[home.buffer]):
                return tensor
            view = _taken(tensor, (node.shape, home.strides, home.offset), sizes).cpu()
            return (view.float() if node.dtype.is_narrow else view).numpy()

        for buffer, tensor in run.written.items():
            if self.last_writer[buffer] != run.at or self.names.get(node := self.final[buffer]):
                continue
            given = {
                n: array(n, run.read)
                for n, home in self.homes.items()
                if home.buffer in run.read and n is not node
            }
            if (expected := evaluate_node(node, given, sizes)) is not None:
                wanted = torch.tensor(expected).to(tensor.device, tensor.dtype)
                if compare(tensor, wanted, None).verdict == "wrong":
                    return True
        return False


def _taken(tensor: Tensor, view: tuple[Shape, Shape, Expr], sizes: Sizes) -> Tensor:
    shape, strides, offset = view
    layout = ([size.evaluate(sizes) for size in x] for x in (shape, strides))
    return tensor.detach().as_strided(*layout, tensor.storage_offset() + offset.evaluate(sizes))


def _as_eager_has_it(value: Any, node: fx.Node) -> Any:
    """A kernel's result may have any layout, but the views that follow rely on eager's."""
    if not is_strided(value):
        return value
    order = slowest_first([dynamo.example_of(stride) for stride in node.meta["val"].stride()])
    places = [order.index(dim) for dim in range(len(order))]
    return value.permute(order).contiguous().permute(places)
