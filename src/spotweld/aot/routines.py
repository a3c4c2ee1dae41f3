"""Writes a Plan as a routine of program.json: the engine's words, and what each step runs."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

from spotweld.aot.formulas import THREADS, Ranges
from spotweld.aot.lowering import refusal
from spotweld.aot.machines import Machine
from spotweld.aot.records import Numbering, Record, without_folders
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Binding, CallKind
from spotweld.ir.index import Expr, as_expr, product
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
)
from spotweld.ir.structured import LibraryOp
from spotweld.ir.tiles import TileKernel
from spotweld.ops.cudnn import CudnnGraph, CudnnOp
from spotweld.runtime.encoding import LARGEST_PACKED, Encoding
from spotweld.targets.interface import Build

_THREADS_INPUT = Receive(Buffer(DType.OPAQUE, "cpu", (), None), (), (Binding(THREADS, "value"),))


class Source(IntEnum):
    """Whose memory a slot outside the arena is."""

    INPUT = 0
    OUTPUT = 1
    WEIGHT = 2
    FOLDED = 3
    STATE = 4


def check_exportable(plan: Plan) -> None:
    for step in plan.work:
        on_gpu = step.parts if isinstance(step, Launch) and step.device != "cpu" else ()
        for origin in (x.kernel.origins[0] for x in on_gpu if isinstance(x.kernel, TileKernel)):
            raise refusal(origin.op, origin.line, "a GPU's package has only cuDNN's attention")
        if isinstance(step, Launch) or isinstance((call := step.call).target, LibraryOp):
            continue
        reason = "only torch can run it"
        if call.kind is CallKind.HOST:
            reason = "it needs Python, as checks of data and sizes rounded from fractions do"
        elif call.kind is CallKind.LIBRARY and step.operands:
            reason = (
                f"no library of a package runs it on {buffer_of(step.operands[0]).dtype.torch_name}"
            )
        raise refusal(call.origin.op or str(call.target), call.origin.line, reason)


def read_inputs(plan: Plan) -> set[int]:
    """The positions of those whose memory it uses."""
    used = {buffer for step in plan.work for buffer in buffers_used(step)}
    return {received.path[0] for received in plan.inputs if received.buffer in used}


class Routine:
    def __init__(self, plan: Plan, machine: Machine, binary: Callable[[Build], int]) -> None:
        self.plan, self.machine = plan, machine
        self.encoding = Encoding(
            replace(plan, inputs=(*plan.inputs, _THREADS_INPUT)), lambda _: True
        )
        self.numbers = Numbering(self.size, binary)
        self.libraries: set[str] = set()

    def size(self, size: Expr | int) -> int:
        return self.encoding.size(as_expr(size))

    def record(
        self, inputs: Mapping[int, tuple[Source, int]], results: Source, ranges: Ranges
    ) -> Record:
        """Call it once every size has been asked for. `inputs` go by position."""
        slot, read = self.encoding.slot, read_inputs(self.plan)
        given = (received for received in self.plan.inputs if received.path[0] in read)
        places = [[slot(received.buffer), *inputs[received.path[0]]] for received in given]
        returned = _own_buffers(self.plan.outputs, self.encoding.allocated)
        places += [[slot(buffer), results, at] for at, buffer in enumerate(returned)]
        launches: dict[Any, tuple[int, Any]] = {}
        graphs: dict[str, int] = {}
        steps = [self._step(step, ranges, launches, graphs) for _, step, _ in self.encoding.steps]
        code = self.encoding.code(self.encoding.allocated - set(returned), LARGEST_PACKED["all"])
        return {
            "code": [word for (word,) in struct.iter_unpack("q", code)],
            "places": places,
            "steps": steps,
            "launches": [tables for _, tables in launches.values()],
            "graphs": list(map(json.loads, graphs)),
        }

    def _step(self, step: Step, ranges: Ranges, launches: Any, graphs: Any) -> Any:
        if isinstance(step, Launch):
            key = tuple(part.kernel for part in step.parts)
            if key not in launches:
                launches[key] = len(launches), self.machine.tabulate(step, ranges, self.numbers)
            return launches[key][0]
        if not isinstance(step, Invoke):
            return 0
        origin = {"origin": f"{step.call.origin.op} at {without_folders(step.call.origin.line)}"}
        target: Any = step.call.target
        is_cublas = target.library == "blas" and self.machine.device.type == "cuda"
        self.libraries.add("cublasLt" if is_cublas else target.library)
        if not isinstance(target, CudnnOp):
            return origin
        graph = CudnnGraph(self.size)
        target.describe(graph, as_view(step.results[0].buffer), list(map(as_view, step.operands)))
        views = graph.views
        operands = [
            [self.encoding.slot(view.buffer), self.size(view.offset * view.buffer.dtype.size)]
            for view in views
        ]
        number = graphs.setdefault(json.dumps(graph.record()), len(graphs))
        elements = self.size(product(views[0].shape))  # of the result: cuDNN refuses an empty one
        return origin | {"graph": number, "operands": operands, "elements": elements}


def _own_buffers(outputs: Sequence[Any], allocated: set[Buffer]) -> list[Buffer]:
    buffers = list(map(buffer_of, outputs))
    assert len(set(buffers)) == len(buffers) and allocated.issuperset(buffers), outputs
    for view in (out for out in outputs if isinstance(out, View)):
        assert view.offset == 0 and product(view.shape).hint >= view.buffer.span.hint, view
    return buffers
