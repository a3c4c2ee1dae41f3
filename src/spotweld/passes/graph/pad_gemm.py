"""Pads GEMMs with zeros, so that their rows start where tensor cores can load them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from spotweld.ir.dtypes import HALVES
from spotweld.ir.graph import Graph, Node, Store, dense_strides
from spotweld.ir.index import ZERO
from spotweld.ir.structured import Dot, Placed
from spotweld.ops import gemm, gemm_cost, hopper_gemm, operands
from spotweld.ops.context import Context

_LEAST_WORK = 1 << 28  # multiply-adds, below which the copies' launches cost more
_LEAST_DEPTH = 512  # of `k`, behind which shifting a result's rows into place hides
_HUGE = 256 << 20  # bytes of a result, whose second copy would set the peak of memory
_LEAST_REUSE = 96  # multiply-adds for each element that is copied


def _is_column_major(matrix: Placed) -> bool:
    return matrix.memory.strides[0] == 1 != matrix.memory.strides[1]


def pad_gemms(c: Context) -> Graph:
    for dot in filter(partial(gemm.is_linear, c), c.each(Dot)):
        (a, b, *_), step = dot.inputs, operands.ALIGNMENT // dot.dtype.size
        # Only a size that lies along memory matters.
        matters = _is_column_major(a), True, not _is_column_major(a) or _is_column_major(b)
        more_m, more_n, more_k = (
            -(size.constant or 0) % step * counts
            for size, counts in zip(dot.sizes, matters, strict=True)
        )
        m, n, k = (size.hint for size in dot.sizes)
        copied = m * k * bool(more_m or more_k) * (a not in c.frozen)
        copied += k * n * bool(more_k or more_n) * (b not in c.frozen)
        copied += m * n * bool(more_m or more_n) * (not c.is_fused_onward(dot))
        is_worth = m * n * k >= max(_LEAST_WORK, _LEAST_REUSE * copied)
        gains = dot.device != "cpu" and dot.dtype in HALVES and is_worth
        if not ((more_m or more_n or more_k) and c.wants("pad_matmul", gains)):
            continue
        if more_m == more_k == 0 and _is_better_generated(c, dot):
            c.plan(dot, partial(_generated, c, dot))
        else:
            c.note("matmul padded", dot)
            c.plan(dot, partial(_padded, c, dot, more_m, more_n, more_k))
    return c.finish()


def _is_better_generated(c: Context, dot: Dot) -> bool:
    """Our Hopper kernel writes rows of any length. That saves a copy, unless a reader makes it."""
    if not (all(isinstance(x, Store) for x in c.readers(dot)) and hopper_gemm.accepts(c, dot)):
        return False
    tiles = dot.numel.hint // gemm_cost.TILE_ROWS**2
    gains = dot.sizes[2].hint >= _LEAST_DEPTH or dot.likely_bytes >= _HUGE
    return gains and tiles >= gemm_cost.hopper_multiprocessors(dot.device)


def _generated(c: Context, dot: Dot) -> Node:
    return c.builder.add(replace(dot, inputs=tuple(c.inputs(dot)), is_generated=True))


def _padded(c: Context, dot: Dot, more_m: int, more_n: int, more_k: int) -> Node:
    builder = c.builder

    def widened(matrix: Placed, *extra: int) -> Placed:
        """It keeps its orientation, so that the copy transposes nothing."""
        if not any(extra):
            return matrix
        if not _is_column_major(matrix):
            return operands.placed(builder, operands.padded(builder, matrix.value, extra))
        flipped = operands.padded(builder, builder.transpose(matrix.value), extra[::-1])
        return operands.viewed(builder, operands.placed(builder, flipped), builder.transpose)

    a, b, *_ = c.inputs(dot)
    shape, bias = (dot.shape[0] + more_m, dot.shape[1] + more_n), gemm.bias_of(c, dot)
    inputs: list[Node] = [widened(a, more_m, more_k), widened(b, more_k, more_n)]
    if bias:
        row = operands.stored(builder, operands.padded(builder, bias, [more_n])) if more_n else bias
        inputs.append(builder.broadcast(row, shape))
    made: Node = replace(dot, inputs=tuple(inputs), shape=shape, strides=dense_strides(shape))
    made = builder.add(made)
    for dim, size in enumerate(dot.shape):
        made = builder.slice(made, dim, ZERO, size)
    return made
