"""Turns a GPU's `sort` from a call of ATen into a SortKernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Call, Graph, Node, Operand, Result
from spotweld.ir.index import Axis
from spotweld.ir.kernel import Index, Load, Value, Write
from spotweld.ir.rewriter import Rewriter
from spotweld.ir.sorting import LONGEST_BITONIC, SortKernel, bits_in_use
from spotweld.ops import operands
from spotweld.passes.graph.called_kernels import kernel_call
from spotweld.torch_shim import running

_SORTS = (torch.ops.aten.sort.default, torch.ops.aten.sort.stable)
_UNSORTED = (DType.BOOL, DType.E4M3, DType.E5M2, DType.OPAQUE)
# ATen sorts a shorter row in one block. Of a longer one, each block would add up too many counts.
_LENGTHS = range(4097, (1 << 18) + 1)
_LEAST_BITONIC = 33  # shorter rows are ranked by counting
_MANY_ROWS = 128  # from which ATen sorts each row by itself


def is_quicker(x: Node, length: int) -> bool:
    has_many = x.numel.hint >= _MANY_ROWS * length
    is_short = _LEAST_BITONIC <= length <= (LONGEST_BITONIC if has_many else LONGEST_BITONIC // 4)
    suits = (is_short and x.dtype.size <= 4) or (length in _LENGTHS and not has_many)
    return x.device != "cpu" and suits


def generate_sorts(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for call in (x for x in graph.nodes if isinstance(x, Call) and x.target in _SORTS):
        named = dict(zip(running.argument_names(call.target), call.args, strict=False))
        named |= dict(call.kwargs)
        results = [x for x in rewriter.users[call] if isinstance(x, Result)]
        if results and _suits(call, named.get("dim", -1), results):
            descending = bool(named.get("descending"))
            rewriter.planned[call] = partial(_kernel_call, rewriter, call, results, descending)
    return rewriter.run() if rewriter.planned else graph


def _suits(call: Call, dim: Any, results: list[Result]) -> bool:
    """Rows must follow each other in memory, in the same order in the results."""
    x: Any = call.inputs[0]
    if not (isinstance(call.args[0], Operand) and isinstance(dim, int) and x.shape and x.strides):
        return False
    is_dense = x.strides[dim] == 1 and operands.is_dense(x.shape, x.strides)
    is_alike = all(operands.same_strides(x.shape, x.strides, y.strides or ()) for y in results)
    is_plain = is_dense and is_alike and x.dtype not in _UNSORTED
    return is_plain and is_quicker(x, x.shape[dim].constant or 0)


def _kernel_call(rewriter: Rewriter, call: Call, results: list[Result], descending: bool) -> Node:
    x: Any = rewriter[call.inputs[0]]
    length = next(n for n, step in zip(x.shape, x.strides, strict=True) if step == 1 and n != 1)
    row, column = Axis(x.numel // length), Axis(length)
    place = row.expr * length + column.expr
    sources: dict[tuple[int, ...], Value] = {
        (0,): Load(index=place, slot=0, dtype=x.dtype.compute),
        (1,): Index(index=column.expr, dtype=DType.I64),
    }
    writes = [
        Write(args=(sources[path],), index=place, slot=slot, dtype=sources[path].dtype)
        for slot, path in enumerate(sorted(result.path for result in results), 1)
    ]
    kernel = SortKernel(
        batch=(), rows=(row,), columns=(column,), body=(*sources.values(), *writes), buffers=(),
        origins=(call.origin,), descending=descending,
        digits=((bits_in_use(x) or 8 * x.dtype.size) + 7) // 8,
    )  # fmt: skip
    return kernel_call(rewriter.builder, kernel, [x], tuple(range(1 + len(writes))), ())
