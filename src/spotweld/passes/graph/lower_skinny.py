"""Turns a CPU's GEMM with few rows into a SkinnyKernel, which decodes its weights as it goes."""

from __future__ import annotations

import itertools
from functools import partial

from spotweld.ir import graph
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Map, Node, Result, dense_strides
from spotweld.ir.index import Axis, nonnegative
from spotweld.ir.kernel import Guard, Level, Load, Random, Reduction, Value, Write
from spotweld.ir.plan import Buffer
from spotweld.ir.skinny import SkinnyKernel
from spotweld.ir.structured import Dot, Placed
from spotweld.ir.terms import Term
from spotweld.ops import gemm, operands
from spotweld.ops.context import Context
from spotweld.ops.frozen import is_worth_keeping
from spotweld.passes.graph.called_kernels import CalledBody
from spotweld.torch_shim import cpu_libraries

_FEW_ROWS = 16  # up to which the kernel beats a library
_FEW_ROWS_TO_DECODE = 64  # the same, where the weights would first be converted for the library
_AMX_GAIN = 4  # by which AMX lowers both
_LEAST_SIDE, _LEAST_WEIGHTS = 64, 1 << 16
_LANES = 16  # of the widest vectors


def call_skinny_kernel(c: Context, dot: Dot) -> bool:
    """Says whether it has taken the GEMM."""
    choice = c.options.fusion.matmul is not False and c.options.cpu.matmul
    is_plain = len(dot.shape) == 2 and dot.alpha and dot.dtype in (DType.F32, *HALVES)
    if not (choice and is_plain and dot.device == "cpu") or dot in c.frozen:
        return False
    m, n, k = dot.sizes
    is_turned = n.constant is not None and n.constant <= _FEW_ROWS < m.hint
    m, n, weights = (n, m, dot.inputs[0]) if is_turned else (m, n, dot.inputs[1])
    if choice == "auto" and (min(n.hint, k.hint) < _LEAST_SIDE or (n * k).hint < _LEAST_WEIGHTS):
        return False
    # Folding a conversion into frozen weights is better, if it leaves fewer bytes to read.
    is_quantised = gemm.is_dequantised(weights.value)
    memory = operands.base_of(weights.memory)
    is_folded = memory in c.frozen and is_worth_keeping(memory) and not is_quantised
    decodes = operands.is_cheap(weights.value) and not is_folded
    is_half = dot.dtype in HALVES
    is_copied = (decodes and isinstance(memory, graph.Store)) or (is_half and not c.has_torch)
    has_amx = c.has_torch and is_half and cpu_libraries.has_amx()
    most = (_FEW_ROWS_TO_DECODE if is_copied else _FEW_ROWS) // (_AMX_GAIN if has_amx else 1)
    # The kernel is not much slower with many rows, but without it these are much slower with few.
    loses_much = (is_quantised or not c.has_torch) and not has_amx
    if m.hint > most and (not loses_much or nonnegative(m - most - 1)):
        return False
    c.plan(dot, partial(_multiply, c, dot, is_turned, decodes))
    return True


def _multiply(c: Context, dot: Dot, is_turned: bool, decodes: bool) -> Node:
    builder, (a, b, *added) = c.builder, c.inputs(dot)
    if is_turned:
        a, b = (operands.viewed(builder, x, builder.transpose) for x in (b, a))
    forms = [b.value] if decodes else []
    forms += [b.memory, operands.stored(builder, b.value)]
    result = next(filter(None, (_Body(c, a, weights).result(dot) for weights in forms)))
    total = Term(builder, builder.transpose(result) if is_turned else result) * dot.alpha
    for term in added:
        total += Term(builder, term) * dot.beta
    return total.rounded_lazily(dot.dtype)


class _Body(CalledBody):
    def __init__(self, c: Context, x: Placed, weights: Node) -> None:
        super().__init__(c)
        self.x, self.weights = x, weights
        self.m, self.k, self.n = map(Axis, (*x.shape, weights.shape[1]))

    def result(self, dot: Dot) -> Node | None:
        """None if the weights cannot be computed in whole vectors."""
        m, n, k = self.m, self.n, self.k
        right = self._inline(self.weights, (k.expr, n.expr), None)
        values = list(self.values.values())
        along = next((axis for axis in (k, n) if _runs_along(values, axis)), None)
        if along is None or any(isinstance(x, Guard | Random) or x.dtype.size > 4 for x in values):
            return None
        x = self._rows()
        self._home(x)
        terms = self._op("mul", DType.F32, self._inline(x, (m.expr, k.expr), None), right)
        total = self._add(Reduction, op="sum", args=(terms,), dtype=DType.F32, level=Level.ROW)
        shape = m.extent, n.extent
        made = Buffer(DType.F32, dot.device, shape, dense_strides(shape))
        place = {"slot": self._slot(made), "dtype": DType.F32, "level": Level.ROW}
        self._indexed(Write, m.expr * n.extent + n.expr, (total,), **place)
        kernel = SkinnyKernel(
            batch=(), rows=(m, n), columns=(k,), body=tuple(self.values.values()), buffers=(),
            arguments=tuple(dtype for _, dtype in self.arguments), origins=(dot.origin,),
            is_along_k=along is k,
        )  # fmt: skip
        fields = {"shape": shape, "dtype": DType.F32, "strides": made.strides}
        result = self.c.builder.derive(
            Result, dot, inputs=(self.call_of(kernel, [made]),), **fields
        )
        self.c.results.add(result)
        return result

    def _rows(self) -> Node:
        """In memory, where halves stay halves."""
        x, builder = self.x, self.c.builder
        if isinstance(x.value, Map) and x.value.op == "cast" and x.dtype is DType.F32:
            (source,) = x.value.inputs
            x = operands.placed(builder, source) if source.dtype in HALVES else x
        view = x.memory
        return view if view.strides[1] == 1 else operands.stored(builder, x.value)

    def _inlines(self, node: Node) -> bool:
        """What is smaller than the weights, as their scales are, is computed once."""
        if isinstance(node, Map):
            return node.numel.hint >= self.weights.numel.hint
        return operands.is_view(node) or isinstance(node, graph.Constant | graph.Scalar)


def _runs_along(values: list[Value], axis: Axis) -> bool:
    """Whether, at the traced sizes, some loads are contiguous and the rest uniform in a vector."""
    steps = set[frozenset[int]]()
    for index in (x.index for x in values if isinstance(x, Load)):
        point = dict.fromkeys(index.axes, 0) | {s: s.hint for s in index.symbols}
        places = [index.evaluate(point | {axis: at}) for at in range(3 * _LANES)]
        pairs = enumerate(itertools.pairwise(places), 1)
        steps.add(frozenset(after - before for at, (before, after) in pairs if at % _LANES))
    return steps - {frozenset({0})} == {frozenset({1})}
