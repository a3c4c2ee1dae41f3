"""Which GEMMs our Hopper kernel can run."""

from __future__ import annotations

from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES
from spotweld.ir.graph import Node
from spotweld.ir.index import nonnegative
from spotweld.ir.structured import Dot, GroupedDot, QuantizedDot
from spotweld.ops import gemm_cost, operands
from spotweld.ops.context import AtenCall, Context
from spotweld.options import Options

FEWEST_ROWS = 65  # and columns. With fewer, a GEMM is bound by memory.


def node(
    builder: GraphBuilder, like: AtenCall, kind: type[Node], inputs: tuple[Node, ...], **own: Any
) -> Node | None:
    """For an operator that stays a plain call on every other device."""
    if not gemm_cost.hopper_multiprocessors(inputs[0].device):
        return None
    fields = {"shape": like.shape, "dtype": like.dtype, "strides": like.strides, "name": like.name}
    return builder.derive(kind, inputs[0], inputs=inputs, **fields | own)


def accepts(c: Context, dot: Node) -> bool:
    if not isinstance(dot, Dot | QuantizedDot | GroupedDot):
        return False
    return can_run(dot, c.options) and not (dot in c.frozen and has_library(c, dot))


def has_library(c: Context, dot: Node) -> bool:
    return c.has_torch or isinstance(dot, Dot)


def can_run(dot: Dot | QuantizedDot | GroupedDot, options: Options) -> bool:
    if isinstance(dot, Dot) and not (dot.dtype in HALVES and dot.alpha):
        return False
    a, b, *_ = dot.inputs
    is_filled = all(size != 1 and nonnegative(size - 1) for size in (*a.shape[-2:], b.shape[-1]))
    is_filled &= all(nonnegative(size - 1) for size in dot.shape + b.shape)
    is_wanted = options.fusion.matmul is not False and options.build.arch in (None, 90)
    if not (is_filled and is_wanted and gemm_cost.hopper_multiprocessors(dot.device)):
        return False
    return is_loadable(dot, a.memory, -1) and is_loadable(dot, b.memory, -2)


def is_loadable(dot: Any, memory: Any, k: int) -> bool:
    """Whether TMA and wgmma can take an operand, whose dimension `k` is summed over."""
    along_k, along_other = memory.strides[k], memory.strides[-3 - k]
    if not operands.has_aligned_rows(memory) or 0 in (along_k, along_other):
        return False
    if (along_k == 1) == (along_other == 1) or (1 in memory.strides[:-2] and memory.shape[0] != 1):
        return False
    if memory.dtype.size == 1:  # wgmma cannot transpose bytes, and TMA takes them in pairs
        return along_k == 1 and memory.shape[k] % 2 == 0
    if divides_k(dot):  # a group may start anywhere, but a box only at a multiple of 16 bytes
        return along_k != 1
    return along_k == 1 or not (isinstance(dot, GroupedDot) and k == -1)


def divides_k(dot: Node) -> bool:
    return isinstance(dot, GroupedDot) and len(dot.shape) == 3
