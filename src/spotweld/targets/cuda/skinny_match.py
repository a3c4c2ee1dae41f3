"""A GEMM seen as weights, which are read once, and the few lines that they are multiplied by."""

from __future__ import annotations

from dataclasses import dataclass, replace

from spotweld.ir.index import Axis
from spotweld.ir.kernel import Load, stride_along
from spotweld.targets.cuda.gemm_match import Axes, Gemm, Operand
from spotweld.targets.cuda.operand_runs import Runs, runs_of
from spotweld.targets.cuda.vectorization import FlatKernel

_RUN_LENGTHS = (8, 16, 32)
_RUN_BYTES = 16


@dataclass(frozen=True, eq=False)
class SkinnyGemm:
    gemm: Gemm
    is_turned: bool  # the weights are on the left
    summed: Axes  # in the order that they have in memory
    run: int  # steps of the sum that a thread takes at once
    result: FlatKernel  # its rows are the few

    @property
    def is_quantised(self) -> bool:
        return self.run > _RUN_LENGTHS[0]

    def is_weights(self, operand: Operand) -> bool:
        return operand.is_left == self.is_turned

    def runs(self, depth: int) -> list[Runs]:
        return [runs_of(operand, self.summed, self.run, depth) for operand in self.gemm.operands]


def match_skinny(gemm: Gemm) -> SkinnyGemm | None:
    """None unless all operands are contiguous along the sum."""
    result = gemm.result.kernel
    is_turned = result.extents[1].hint > result.extents[2].hint
    weights = [operand for operand in gemm.operands if operand.is_left == is_turned]
    summed = _in_memory_order(gemm.summed, next(x for x in gemm.operands if x not in weights))
    lengths = [_run_length(operand, summed) for operand in weights]
    if not all(lengths):
        return None
    if is_turned:
        result = replace(result, rows=result.columns, columns=result.rows)
    return SkinnyGemm(gemm, is_turned, summed, max(lengths), FlatKernel(result))


def _in_memory_order(summed: Axes, operand: Operand) -> Axes:
    kernel = operand.flat.kernel
    loads = [value for value in kernel.body if isinstance(value, Load)]
    largest = max(loads, key=kernel.footprint, default=None)

    def step(axis: Axis) -> int:
        stride = largest and stride_along(largest.index, axis)
        return abs(stride.hint) if stride else 0

    return tuple(sorted(summed, key=step, reverse=True))


def _run_length(operand: Operand, summed: Axes) -> int:
    """The shortest run that fills a vector with weights, or zero if none does."""
    for length in _RUN_LENGTHS:
        runs = runs_of(operand, summed, length, 8 * length)
        if any(own.piece * runs.element_bytes(own) == _RUN_BYTES for own in runs.streams):
            return length
    return 0
