"""Turns a CPU's GEMM with few rows into a SkinnyKernel, which decodes its weights as it goes."""

from __future__ import annotations

import itertools
from functools import partial

from spotweld.ir import graph
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Map, Node, Result, Shape, dense_strides, positions
from spotweld.ir.index import ZERO, Axis, Expr, product
from spotweld.ir.kernel import Guard, Level, Load, Random, Reduction, Value, Write
from spotweld.ir.plan import Buffer
from spotweld.ir.skinny import SkinnyKernel
from spotweld.ir.structured import Dot, Placed
from spotweld.ir.terms import Term
from spotweld.ops import gemm, operands
from spotweld.ops.context import Context
from spotweld.ops.frozen import is_worth_keeping
from spotweld.passes.fuse.body import Mask
from spotweld.passes.graph.called_kernels import CalledBody
from spotweld.torch_shim import cpu_libraries
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_FEW_ROWS = 16  # up to which the kernel beats a library
_HANDICAP = 4  # by which that moves with each thing that slows the library, or speeds it up
_LEAST_SIDE, _LEAST_WEIGHTS = 64, 1 << 16
_LEAST_DEPTH_FOR_MANY = 256  # with less, adding up the lanes of each sum costs too much
_LANES = 16  # of the widest vectors


def call_skinny_kernel(c: Context, dot: Dot) -> bool:
    """Says whether it has taken the GEMM."""
    choice = c.options.fusion.matmul is not False and c.options.cpu.matmul
    is_plain = dot.alpha and dot.dtype in (DType.F32, *HALVES) and _has_one_matrix(dot)
    if not (choice and is_plain and dot.device == "cpu") or dot in c.frozen:
        return False
    m, (_, n, k) = product(dot.shape[:-1]), dot.sizes
    is_turned = n.constant is not None and n.constant <= _FEW_ROWS < m.hint
    m, n, weights = (n, m, dot.inputs[0]) if is_turned else (m, n, dot.inputs[1])
    if choice == "auto" and (min(n.hint, k.hint) < _LEAST_SIDE or (n * k).hint < _LEAST_WEIGHTS):
        return False
    # Folding a conversion into frozen weights is better, if it leaves fewer bytes to read.
    is_quantised, memory = gemm.is_dequantised(weights.value), operands.base_of(weights.memory)
    is_folded = memory in c.frozen and is_worth_keeping(memory) and not is_quantised
    decodes = operands.is_cheap(weights.value) and not is_folded
    is_copied = decodes and isinstance(memory, graph.Store)
    if is_taken := _beats_library(c, dot, m, is_copied, is_copied and is_quantised):
        c.plan(dot, partial(_multiply, c, dot, is_turned, decodes))
    return is_taken


def _beats_library(c: Context, dot: Dot, rows: Expr, is_copied: bool, is_quantised: bool) -> bool:
    """`is_copied` says that a library would need a copy of the weights."""
    is_copied |= dot.dtype in HALVES and not c.has_torch
    is_quick = c.has_torch and cpu_libraries.may_use_matrix_units(TORCH_DTYPES[dot.dtype])
    is_deep = dot.sizes[2].hint >= _LEAST_DEPTH_FOR_MANY
    handicaps = is_deep * (is_copied + (not c.has_torch)) - is_quick  # BLAS packs the weights
    most = _FEW_ROWS * _HANDICAP**handicaps
    if rows.constant is not None:
        return rows.constant <= most
    if is_quick:  # with many rows the kernel would be far slower
        return is_quantised and rows.hint <= most
    # With many rows the kernel loses little, and with few rows these would lose much without it.
    must_serve_few = is_deep and (is_quantised or not c.has_torch)
    return (rows.evaluate(dict.fromkeys(rows.symbols, 1)) if must_serve_few else rows.hint) <= most


def _has_one_matrix(dot: Dot) -> bool:
    """torch makes a batch of a linear layer whose input it cannot view as a matrix."""
    b = dot.inputs[1].value
    if len(b.shape) == 2 or b.shape[0] == 1:
        return True
    return operands.is_view(b) and all(positions(b.shape)[0].atom not in x.axes for x in b.index)


def _multiply(c: Context, dot: Dot, is_turned: bool, decodes: bool) -> Node:
    builder, (a, b, *added) = c.builder, c.inputs(dot)
    if len(dot.shape) > 2:
        rows, matrix = (product(a.shape[:2]), a.shape[2]), b.shape[1:]
        a = operands.viewed(builder, a, partial(builder.reshape, shape=rows))
        b = operands.placed(builder, builder.reindex(b.value, matrix, (ZERO, *positions(matrix))))
    if is_turned:
        a, b = (operands.viewed(builder, x, builder.transpose) for x in (b, a))
    forms = [b.value] if decodes else []
    forms += [b.memory, operands.stored(builder, b.value)]
    result = next(filter(None, (_Body(c, a, weights).result(dot) for weights in forms)))
    result = builder.reshape(builder.transpose(result) if is_turned else result, dot.shape)
    total = Term(builder, result) * dot.alpha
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

    def _compute(self, node: Node, index: Shape, mask: Mask) -> Value:
        if isinstance(node, Map) and node.op == "cast":  # a byte needs no rounding
            return self._cast(self._inline(node.inputs[0], index, mask), node.dtype)
        return super()._compute(node, index, mask)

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
