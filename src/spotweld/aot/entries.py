"""One entry point of a package, as its two JSON files describe it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from spotweld.aot.formulas import Range, Ranges, bounds
from spotweld.aot.interface import MAX_RANK
from spotweld.aot.lowering import Lowered, memory_order
from spotweld.aot.records import Record
from spotweld.aot.routines import Routine, Source, check_exportable, read_inputs
from spotweld.aot.shapes import Shapes, expression
from spotweld.aot.tracing import Traced
from spotweld.errors import ExportError
from spotweld.frontend.nodes import example
from spotweld.ir.plan import Plan

Place = tuple[Source, int]


def tensor_record(name: str, tensor: torch.Tensor) -> Record:
    """Of a row-major tensor with a fixed shape."""
    if tensor.dim() > MAX_RANK:
        raise ExportError(f"{name} has more than {MAX_RANK} dimensions")
    sizes = {key: list(tensor.shape) for key in ("shape", "smallest", "largest")}
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"name": name, "dtype": dtype, **sizes, "order": list(range(tensor.dim()))}


class Entry:
    def __init__(self, name: str, traced: Traced, shapes: Shapes, lowered: Lowered) -> None:
        self.name, self.traced, self.shapes, self.lowered = name, traced, shapes, lowered
        check_exportable(lowered.calls)
        used = read_inputs(lowered.calls) | read_inputs(lowered.index_plan)
        self.read = {node for at, node in enumerate(lowered.placeholders) if at in used}
        self.symbols, self.ranges = self._symbols(traced.examples)
        # By kernels. The library runs none where an empty size leaves nothing to write.
        self.served = {s: Range(max(r.low, s.low or 0), r.high) for s, r in self.ranges.items()}

    def _symbols(self, examples: list[torch.Tensor]) -> tuple[list[list[int]], Ranges]:
        """Where each is read, and its range. Its hint becomes its value in the examples."""
        places, ranges, inputs = [], {}, list(self.traced.inputs.values())
        for received in self.lowered.calls.inputs:
            for binding in received.bindings:
                node = self.lowered.placeholders[received.path[0]]
                if binding.source != "size":
                    raise ExportError(f"the strides of {node.name} do not follow from its sizes")
                size = self.shapes.range_of(expression(example(node).shape[binding.dim]))
                at, symbol, unit = inputs.index(node), binding.symbol, binding.divisor
                low, high = -(-size.low // unit), size.high and size.high // unit
                hint = examples[at].shape[binding.dim] // unit if examples else symbol.hint
                symbol.hint = max(low, 1, min(hint, high or hint))
                ranges[symbol] = Range(low, high)
                places.append([at, binding.dim, unit])
        return places, ranges

    def program(
        self,
        routine: Callable[[Plan], Routine],
        stored: Mapping[Hashable, Place],
        folded: Sequence[int],
    ) -> Record:
        """`stored` has the places of weights and state, and `folded` its constants' numbers."""
        traced, lowered = self.traced, self.lowered
        places = {x: (Source.INPUT, n) for n, x in enumerate(traced.inputs.values())}
        places |= {w.node: stored[w.key] for w in traced.weights if w.node in self.read}
        inputs = {at: places[x] for at, x in enumerate(lowered.placeholders) if x in places}
        inputs |= {at: (Source.FOLDED, n) for at, n in enumerate(folded, len(lowered.placeholders))}
        calls = routine(lowered.calls)

        def shapes(tensors: Any) -> list[list[int]]:
            return [[calls.size(lowered.sizes(n)) for n in tensor.shape] for tensor in tensors]

        checks = self.shapes.checks(lowered.sizes)
        program = {
            "symbols": self.symbols,
            "example": [symbol.hint for symbol in self.ranges],
            "input_shapes": shapes(map(example, traced.inputs.values())),
            "output_shapes": shapes(lowered.outputs),
            "checks": [
                [calls.size(n), text] for n, text in checks if bounds(n, self.ranges)[0] < 0
            ],
            "writes_state": bool(traced.changed),
        }
        if lowered.index_checks:
            program["indices"] = [
                {"size": calls.size(check.size), "wraps": check.wraps, "text": check.text}
                for check in lowered.index_checks
            ]
            checking = routine(lowered.index_plan)
            assert checking.encoding.symbols == calls.encoding.symbols
            program["index_checks"] = checking.record(inputs, Source.OUTPUT, self.served)
        return program | {"calls": calls.record(inputs, Source.OUTPUT, self.served)}

    def manifest(self) -> Record:
        traced = self.traced
        inputs = [self._tensor(name, example(node), True) for name, node in traced.inputs.items()]
        for record, node in zip(inputs, traced.inputs.values(), strict=True):
            record |= {"is_overwritten": True} if node in traced.updates else {}
        outputs = zip(traced.outputs, self.lowered.outputs, strict=True)
        return {
            "name": self.name,
            "needs_session": any(w.is_state and w.node in self.read for w in traced.weights),
            "inputs": inputs,
            "outputs": [self._tensor(name, tensor, False) for name, tensor in outputs],
            "arguments": traced.arguments,
            "results": traced.results,
        }

    def _tensor(self, name: str, tensor: torch.Tensor, is_input: bool) -> Record:
        sizes = list(map(expression, tensor.shape))
        ends: list[Any] = [bounds(self.lowered.sizes(n), self.ranges) for n in tensor.shape]
        if is_input:
            ends = [
                (r.low, math.inf if r.high is None else r.high)
                for r in map(self.shapes.range_of, sizes)
            ]
        return tensor_record(name, tensor) | {
            "shape": [int(n) if n.is_Integer else self.shapes.text(n) for n in sizes],
            "smallest": [int(max(low, 0)) for low, _ in ends],
            "largest": [int(high) if high < 2**62 else -1 for _, high in ends],
            "order": memory_order(tensor),
        }
