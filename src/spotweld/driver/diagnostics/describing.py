"""Reads a GraphReport off a Compilation. Sizes are those that the graph was traced with."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from spotweld.autotune.timing import copy_bandwidth
from spotweld.driver.compilation import Compilation
from spotweld.ir.graph import Node, Reindex, Store, Update
from spotweld.ir.index import Expr, product
from spotweld.ir.plan import Buffer, Invoke, Launch, View, Work, buffer_of, buffers_written
from spotweld.passes.fuse.stage import Stage
from spotweld.passes.memory.memory_reorder import live_bytes
from spotweld.runtime.executor import Executable
from spotweld.runtime.nvtx import name_of
from spotweld.targets.interface import Sizes
from spotweld.torch_shim.graphs import size_hint


@dataclass(frozen=True)
class KernelReport:
    """A generated kernel. Small independent ones that share a launch count as one."""

    device: str
    schedule: str  # "tile", "row" or "column"
    ops: tuple[str, ...]
    lines: tuple[str, ...]  # of the user's program, as "path:number"
    source: str = field(repr=False)
    name: str = field(default="", compare=False)  # as profilers show it
    bytes: int = field(default=0, compare=False)  # the least that it must read and write
    # With profiling: its time, and the time of a copy of as many bytes as a share of that.
    seconds: float | None = field(default=None, compare=False)
    share_of_floor: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class CallReport:
    op: str
    line: str
    # Of a call: the types and shapes of its tensors and, with profiling, its time.
    operands: tuple[str, ...] = field(default=(), compare=False)
    results: tuple[str, ...] = field(default=(), compare=False)
    seconds: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Unfused:
    """Two operations that share memory traffic, and run in different kernels."""

    first: CallReport
    second: CallReport
    reason: str


@dataclass(frozen=True)
class StepReport:
    kind: str  # "kernel", or the kind of a call: "library", "fallback", "collective", ...
    ops: tuple[CallReport, ...]
    after: tuple[int, ...]  # the steps whose results it reads
    results: tuple[str, ...]  # types and shapes
    live_bytes: int  # of the graph's own tensors while it runs
    seconds: float | None = None
    kernel: KernelReport | None = None
    number: int | None = None  # the kernel's place in `Report.kernels`


@dataclass
class GraphReport:
    name: str
    steps: list[StepReport]
    unfused: list[Unfused]
    rewrites: list[CallReport]
    notes: list[str]
    body_steps: list[StepReport]  # of its control flow, which is timed as a whole
    calls: int = 0


def written_by(step: Work) -> list[Buffer]:
    return list(dict.fromkeys(buffers_written(step)))


def read_by(step: Work) -> list[Buffer]:
    if isinstance(step, Invoke):
        return list(map(buffer_of, step.operands))
    return [
        buffer
        for part in step.parts
        for slot, buffer in enumerate(part.buffers + part.arguments)
        if slot in part.kernel.overwritten or all(slot != w.slot for w in part.kernel.writes)
    ]


def operations_of(step: Work) -> tuple[CallReport, ...]:
    if isinstance(step, Invoke):
        return (CallReport(name_of(step), step.call.origin.line),)
    origins = (origin for part in step.parts for origin in part.kernel.origins)
    return tuple(dict.fromkeys(CallReport(origin.op, origin.line) for origin in origins))


def traffic_of(launch: Launch, sizes: Sizes | None = None) -> int:
    """The bytes of each element that it touches, read once or written once."""

    def value(size: Expr) -> int:
        return size.hint if sizes is None else size.evaluate(sizes)

    total = 0
    for kernel in (part.kernel for part in launch.parts):
        touched: Counter[tuple[int, bool]] = Counter()
        for access in kernel.accesses:
            points = product(axis.extent for axis in kernel.varies_with[access])
            touched[access.slot, access in kernel.writes] += value(points)
        for (number, _), count in touched.items():
            slot = kernel.buffers[number]
            total += max(min(count, value(slot.span)), 0) * slot.dtype.size
    return total


def _distinct(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for item in items if item))


def _operation(node: Node) -> CallReport:
    """A store or a view has the origin of its user, or none."""
    while isinstance(node, Store | Update) or (isinstance(node, Reindex) and not node.lookups):
        if not (inner := node.inputs[isinstance(node, Update)]).origin.op:
            break
        node = inner
    return CallReport(node.origin.op, node.origin.line)


def _unfused(compilation: Compilation) -> Iterator[Unfused]:
    stages = {s.node: s for s in compilation.made["staging"].work if isinstance(s, Stage)}
    for unit in compilation.made["grouping"]:
        for first, second, reason in unit.refusals:
            feeds = any(buffer is stages[first].target.buffer for buffer, _ in stages[second].reads)
            # Distant readers of one tensor, such as a residual, are nothing to wonder about.
            if feeds or "between" not in reason:
                yield Unfused(_operation(first), _operation(second), reason)


def _typed(operands: Iterable[Buffer | View], others: Mapping[Buffer, Any]) -> tuple[str, ...]:
    """The type and shape of each tensor. `others` has those that no kernel takes, as fakes."""
    found = []
    for x in operands:
        if (buffer := buffer_of(x)).strides is not None:
            found.append(f"{buffer.dtype.torch_name}{[size.hint for size in x.shape]}")
        elif isinstance(fake := others.get(buffer), torch.Tensor):
            found.append(f"{fake.dtype}{list(map(size_hint, fake.shape))}".removeprefix("torch."))
    return tuple(found)


def describe(
    compilation: Compilation,
    first_number: int = 0,
    seconds: Mapping[int, float] | None = None,
) -> GraphReport:
    """`seconds` has times by place in `Compilation.work`."""
    executable, numbers = compilation.executable, itertools.count(first_number)
    homes, names = compilation.made["staging"].homes, compilation.made["simplifying"].names
    named = (
        (names.get(node.name), node.meta.get("val")) for node in compilation.module.graph.nodes
    )
    fakes = {homes[value].buffer: fake for value, fake in named if value in homes}
    steps = _steps(executable, compilation.work, numbers, seconds or {}, fakes)
    nested = [
        x for body in _bodies(executable) for x in _steps(body, body.plan.work, numbers, {}, {})
    ]
    unfused = dict.fromkeys(_unfused(compilation))
    notes = list(executable.notes)
    rewrites = [CallReport(rewrite.op, rewrite.line) for rewrite in compilation.rewrites]
    return GraphReport(compilation.name, steps, list(unfused), rewrites, notes, nested)


def _bodies(executable: Executable) -> list[Executable]:
    return [x for body in executable.bodies for x in (body, *_bodies(body))]


def _steps(
    executable: Executable, work: list[Work], numbers: Iterator[int], seconds: Mapping[int, float],
    fakes: Mapping[Buffer, Any],
) -> list[StepReport]:  # fmt: skip
    plan, launchers, steps = executable.plan, iter(executable.launchers), []
    writers: dict[Buffer, list[int]] = {}
    inputs = {received.buffer for received in plan.inputs}
    for at, live in enumerate(live_bytes(plan.work, inputs, inputs.union(plan.returned))):
        step, time, kernel, number = work[at], seconds.get(at), None, None
        ops = operations_of(step)
        if isinstance(step, Launch):
            number, launcher, size = next(numbers), next(launchers), traffic_of(step)
            kernel = KernelReport(
                device=step.device,
                schedule="+".join(_distinct(part.kernel.schedule for part in step.parts)),
                ops=_distinct(op.op for op in ops),
                lines=_distinct(op.line for op in ops),
                source="\n".join(launcher.likely.sources),
                name=name_of(step),
                bytes=size,
                seconds=time,
                share_of_floor=size / copy_bandwidth(step.device) / time if time else None,
            )
        after = sorted({writer for buffer in read_by(step) for writer in writers.get(buffer, ())})
        results = _typed(written_by(step), fakes)
        if isinstance(step, Invoke):
            operands = _typed(step.operands, fakes)
            ops = (replace(ops[0], operands=operands, results=results, seconds=time),)
        for buffer in written_by(step):
            writers.setdefault(buffer, []).append(at)
        kind = "kernel" if isinstance(step, Launch) else step.call.kind.value
        steps.append(StepReport(kind, ops, tuple(after), results, live, time, kernel, number))
    return steps
