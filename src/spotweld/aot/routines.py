"""Writes a Plan as a routine of program.json: the engine's words, and what each step runs."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from spotweld.aot import steps
from spotweld.aot.formulas import THREADS, Ranges
from spotweld.aot.machines import Machine
from spotweld.aot.records import Numbering, Record, without_folders
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Binding
from spotweld.ir.index import Expr, Symbol, as_expr, product
from spotweld.ir.plan import (
    Buffer,
    Invoke,
    Launch,
    Plan,
    Receive,
    Step,
    View,
    as_view,
    buffer_of,
    buffers_used,
    buffers_written,
    symbols_in,
)
from spotweld.ops.cudnn import CudnnGraph, CudnnOp
from spotweld.ops.gemm import TYPES
from spotweld.runtime.encoding import LARGEST_PACKED, Encoding
from spotweld.targets.interface import Build


class Source(IntEnum):
    """Whose memory a slot outside the arena is."""

    INPUT = 0
    OUTPUT = 1
    WEIGHT = 2
    FOLDED = 3
    STATE = 4


def read_inputs(plan: Plan) -> set[int]:
    """The positions of those whose memory it uses."""
    used = {buffer for step in plan.work for buffer in buffers_used(step)}
    return {received.path[0] for received in plan.inputs if received.buffer in used}


@dataclass(frozen=True)
class Site:
    """Where a routine runs. All those of an entry point number their symbols alike."""

    machine: Machine
    binary: Callable[[Build], int]
    libraries: set[str]  # to which each routine adds
    symbols: Sequence[Symbol] = (THREADS,)  # after that one come those that are read from data
    ranges: Ranges = field(default_factory=dict)


class Routine:
    def __init__(self, plan: Plan, site: Site) -> None:
        self.plan, self.site, self.machine = plan, site, site.machine
        bindings = tuple(Binding(symbol, "value") for symbol in site.symbols)
        sizes = Receive(Buffer(DType.OPAQUE, "cpu", (), None), (), bindings)
        self.encoding = Encoding(replace(plan, inputs=(sizes,)), _fills_buffers)
        self.numbers = Numbering(self.size, site.binary)

    def size(self, size: Expr | int) -> int:
        return self.encoding.size(as_expr(size))

    def record(self, inputs: Mapping[int, tuple[Source, int]], results: Source) -> Record:
        """Call it once every size has been asked for. `inputs` go by position."""
        slot, read, symbols = self.encoding.slot, read_inputs(self.plan), self.site.symbols
        given = {x.buffer: inputs[x.path[0]] for x in self.plan.inputs if x.path[0] in read}
        returned = _own_buffers(self.plan.outputs, self.encoding.allocated)
        places = [[slot(buffer), *place] for buffer, place in given.items()]
        places += [[slot(buffer), results, at] for at, buffer in enumerate(returned)]
        launches: dict[Any, tuple[int, Any]] = {}
        graphs: dict[str, int] = {}
        records = [self._step(step, launches, graphs) for _, step, _ in self.encoding.steps]
        writes = (
            at for at, (_, step, _) in enumerate(self.encoding.steps)
            if isinstance(step, Launch | Invoke) and given.keys() & buffers_written(step)
        )  # fmt: skip
        unknown, own = set(symbols[symbols.index(THREADS) + 1 :]), self.encoding.allocated
        late = [x for x in self.encoding.slots if x in own and symbols_in(x) & unknown]
        late = [x for x in late if x not in returned]
        sized_late = [[slot(x), self.size(x.span * x.dtype.size)] for x in late]
        code = self.encoding.code(own - {*returned, *late}, LARGEST_PACKED["all"])
        return {
            "code": [word for (word,) in struct.iter_unpack("q", code)],
            "places": places,
            "sized_late": sized_late,
            "first_write": next(writes, len(records)),
            "steps": records,
            "launches": [tables for _, tables in launches.values()],
            "graphs": list(map(json.loads, graphs)),
        }

    def _place(self, operand: Buffer | View) -> list[int]:
        view = as_view(operand)
        return [self.encoding.slot(view.buffer), self.size(view.offset * view.buffer.dtype.size)]

    def _own_step(self, step: Invoke) -> Record:
        """One of aot/steps.py."""
        target: Any = step.call.target
        tensors = [result.buffer for result in step.results if result.buffer.strides is not None]
        sizes = [n for n in step.call.args if isinstance(n, Expr)]
        record = {
            "kind": type(target).__name__,
            "operands": list(map(self._place, step.operands)),
            "results": list(map(self._place, tensors)),
            "text": getattr(target, "text", ""),
        }
        for binding in (binding for result in step.results for binding in result.bindings):
            record["binds"] = [self.site.symbols.index(binding.symbol), binding.divisor]
        if isinstance(target, steps.GroupedGemm):
            a, b, _ = map(as_view, step.operands)
            sizes = [as_expr(TYPES.index(a.buffer.dtype)), a.shape[0], *b.shape, *b.strides]
        elif isinstance(target, steps.Fourier):
            *batch, length, _ = tensors[0].shape
            flags = tensors[0].dtype is DType.F64, target.is_forward
            sizes = [*(as_expr(int(flag)) for flag in flags), product(batch), length]
        if bodies := getattr(target, "bodies", ()):
            inputs = {at: (Source.INPUT, at) for at in range(len(step.operands))}
            record["bodies"] = [Routine(x, self.site).record(inputs, Source.OUTPUT) for x in bodies]
            # A result that nothing reads has no buffer.
            made = {result.path[0]: self.encoding.slot(result.buffer) for result in step.results}
            record["results"] = [
                [made.get(at, -1), self.size(product(x.shape) * buffer_of(x).dtype.size)]
                for at, x in enumerate(bodies[-1].outputs)
            ]
        return record | {"sizes": list(map(self.size, sizes))}

    def _step(self, step: Step, launches: Any, graphs: Any) -> Any:
        if isinstance(step, Launch):
            key = tuple(part.kernel for part in step.parts)
            if key not in launches:
                launches[key] = (
                    len(launches),
                    self.machine.tabulate(step, self.site.ranges, self.numbers),
                )
            return launches[key][0]
        if not isinstance(step, Invoke):
            return 0
        origin = {"origin": f"{step.call.origin.op} at {without_folders(step.call.origin.line)}"}
        target: Any = step.call.target
        is_cublas = target.library == "blas" and self.machine.device.type == "cuda"
        self.site.libraries.update(filter(None, ["cublasLt" if is_cublas else target.library]))
        if type(target).__module__ == steps.__name__:
            return origin | self._own_step(step)
        if not isinstance(target, CudnnOp):
            return origin
        graph = CudnnGraph(self.size)
        target.describe(graph, as_view(step.results[0].buffer), list(map(as_view, step.operands)))
        views = graph.views
        operands = list(map(self._place, views))
        number = graphs.setdefault(json.dumps(graph.record()), len(graphs))
        elements = self.size(product(views[0].shape))  # of the result: cuDNN refuses an empty one
        return origin | {"graph": number, "operands": operands, "elements": elements}


def _fills_buffers(step: Invoke) -> bool:
    return not isinstance(step.call.target, steps.Read | steps.Check)


def _own_buffers(outputs: Sequence[Any], allocated: set[Buffer]) -> list[Buffer]:
    buffers = list(map(buffer_of, outputs))
    assert len(set(buffers)) == len(buffers) and allocated.issuperset(buffers), outputs
    for view in (out for out in outputs if isinstance(out, View)):
        assert view.offset == 0 and product(view.shape).hint >= view.buffer.span.hint, view
    return buffers
