"""GEMM: the `Dot` node, when we generate it, and its call to BLAS or cuBLASLt."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Input, Map, Node, Reindex, Store, dense_strides, positions
from spotweld.ir.index import ONE, ZERO, Expr, nonnegative, product
from spotweld.ir.structured import Dot, LibraryOp, Placed
from spotweld.ir.terms import Term
from spotweld.ops import hopper_gemm, operands, skinny, weight_prepack
from spotweld.ops.context import AtenCall, Context
from spotweld.ops.epilogue_match import Epilogue, is_along, match_epilogue, vector_of
from spotweld.options import Options

aten = torch.ops.aten
NODE = Dot
TYPES = (DType.F32, DType.F64, DType.F16, DType.BF16)  # in the order of native/run.h
ACTIVATIONS = {  # likewise
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
}
_USUAL = Options()
_FEW_ROWS = 2  # up to which a GEMV kernel beats the library
_MOST_ROWS = 8  # that a team of threads takes at once
_ONE_TILE = 16  # rows, up to which our tensor cores' kernel does


# Building


def matmul(
    builder: GraphBuilder, a: Placed, b: Placed, added: Node | None = None, **fields: Any
) -> Node:
    """As `torch.matmul`, but where both have batch dimensions, they must be equal."""
    shape = (*(a.shape[:-2] or b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    k, n = a.shape[-1], b.shape[-1] if len(b.shape) > 1 else ONE
    batch = b.shape[:-2] and (product(b.shape[:-2]),)
    m = product(a.shape[-2:-1] if batch else a.shape[:-1])
    if batch and len(a.shape) < 3:
        a = operands.viewed(builder, a, partial(builder.broadcast, shape=(*b.shape[:-2], m, k)))
    inputs: list[Node] = [
        x if x.shape == own else operands.viewed(builder, x, partial(builder.reshape, shape=own))
        for x, own in ((a, (*batch, m, k)), (b, (*batch, k, n)))
    ]
    flat = (*batch, m, n)
    inputs += [builder.reshape(builder.broadcast(added, shape), flat)] if added else []
    fields = {"shape": flat, "strides": dense_strides(flat)} | fields
    return builder.reshape(builder.derive(Dot, a, inputs=tuple(inputs), **fields), shape)


def _from_aten(
    builder: GraphBuilder, like: AtenCall, *tensors: Placed, alpha: Any = 1, beta: Any = 1
) -> Node | None:
    *added, a, b = tensors
    if like.dtype not in TYPES or not all(isinstance(n, int | float) for n in (alpha, beta)):
        return None
    fields = {"alpha": alpha, "beta": beta, "name": like.name, "is_generated": like.is_generated}
    term = added[0].value if added and beta else None  # with zero, a NaN in it is ignored
    if len(b.shape) > len(like.shape) > 1:  # `addbmm` is one GEMM over all of the batch
        (count, m, k), n = a.shape, b.shape[2]
        a = operands.viewed(
            builder, a, lambda x: builder.reshape(builder.permute(x, (1, 0, 2)), (m, count * k))
        )
        b = operands.viewed(builder, b, partial(builder.reshape, shape=(count * k, n)))
    if len(b.shape) == 1:
        return matmul(builder, a, b, term, **fields)
    inputs = (a, b, builder.broadcast(term, like.shape)) if term else (a, b)
    return builder.derive(Dot, a, inputs=inputs, shape=like.shape, strides=like.strides, **fields)


def _from_int8_weights(
    builder: GraphBuilder, like: AtenCall, x: Placed, weights: Placed, scales: Placed
) -> Node | None:
    """The sums are scaled before they round. Bad arguments are left for eager to refuse."""
    fits = x.shape[1] == weights.shape[1] and scales.shape == weights.shape[:1]
    if x.device != "cpu" or not fits or scales.dtype is not x.dtype:
        return None
    a, b = (operands.placed(builder, builder.cast(y.value, DType.F32)) for y in (x, weights))
    sums = matmul(builder, a, operands.viewed(builder, b, builder.transpose), name=like.name)
    scale = Term(builder, builder.broadcast(scales.value, like.shape))
    return (Term(builder, sums) * scale).rounded_lazily(like.dtype)


FROM_ATEN: dict[Any, Any] = {
    getattr(aten, name).default: _from_aten
    for name in ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "addbmm")
}
FROM_ATEN[aten._weight_int8pack_mm.default] = _from_int8_weights


# Generating


def is_generated(dot: Dot, options: Options) -> bool:
    """Whether it becomes part of our kernels, where it fuses with its neighbours."""
    choice, (a, b, *_) = options.fusion.matmul, dot.inputs
    if dot.dtype.is_integer:  # from a package's convolution: BLAS has no integers
        return True
    # With an alpha of zero, libraries ignore a NaN in the factors.
    if choice is False or not dot.alpha or dot.dtype is DType.F64:
        return False
    is_half = dot.dtype in HALVES
    if dot.is_generated or (choice and is_half):
        return True
    if choice is None and dot.device == "cpu":
        return False
    m, n, k = map(_bound, dot.sizes)
    if 1 in (m, k, n) or (choice and min(m, n) <= _MOST_ROWS):
        return True
    if min(m, n) <= skinny.MOST_ROWS and skinny.suits(dot):
        return True
    if is_dequantised((b if m < n else a).value):  # a library would need it in memory first
        return min(m, n) <= (_ONE_TILE if is_half else _MOST_ROWS)
    if (b.memory.strides[-2] if m < n else a.memory.strides[-1]) != 1:
        return False
    # Tiles need long aligned rows, and have no split-K.
    suits_tiles = is_half and len(a.shape) == 2 and k % 8 == 0 and k >= 256
    suits_tiles &= max(m, n) >= min(k / 4, 2048)
    return min(m, n) <= (_ONE_TILE if suits_tiles else _FEW_ROWS)


def _bound(size: Expr) -> float:
    """A size that may grow counts as large, whatever it is now."""
    return math.inf if size.constant is None else size.constant


def is_dequantised(value: Node, depth: int = 24) -> bool:
    """Whether the largest tensor that a few pointwise steps make it from has bytes."""
    sources = {value}
    for _ in range(depth):
        steps = {x for x in sources if isinstance(x, Map | Reindex) and not vars(x).get("lookups")}
        sources = (sources - steps).union(*(step.inputs for step in steps))
    tensors = [x for x in sources if x.inputs or isinstance(x, Input)]
    largest = max(tensors, key=lambda x: (x.numel.hint, -x.dtype.size), default=value)
    return isinstance(largest, Input) and largest.dtype.size == 1 and largest.dtype != DType.BOOL


def sum_of_products(builder: GraphBuilder, a: Node, b: Node) -> Node:
    """`a @ b`, halves in float32. The casts round them, as their way through memory would."""
    shape = (*a.shape[:-1], b.shape[-1], a.shape[-1])
    *batch, m, n, k = positions(shape)
    left = builder.cast(builder.reindex(a, shape, (*batch, m, k)), a.dtype.compute)
    right = builder.cast(builder.reindex(b, shape, (*batch, k, n)), b.dtype.compute)
    total = builder.reduce("sum", builder.map("mul", left, right), [len(shape) - 1])
    return builder.reshape(total, shape[:-1])


def expand(c: Context, dot: Dot) -> Node | None:
    """A reduction over a broadcast multiplication, which groups like any other."""
    is_empty = ZERO in dot.sizes  # no library of a package takes that
    is_few = skinny.assumes_few_rows(c, dot)
    if not (is_empty or is_few or is_generated(dot, c.options)):
        return None
    is_small = _bound(dot.shape[-2]) < hopper_gemm.FEWEST_ROWS
    is_usual = is_few or is_small or is_generated(replace(dot, is_generated=False), _USUAL)
    if hopper_gemm.accepts(c, dot) and not is_usual:
        return None  # it was asked for, and gets the better kernel
    builder, (a, b, *added), (m, n, k) = c.builder, c.inputs(dot), map(_bound, dot.sizes)
    # An operand that many tiles of the result read is computed once, into memory.
    is_tiled = k != 1 and min(m, n) > _FEW_ROWS
    left, right = (
        x.memory if is_tiled and uses > _ONE_TILE else x.value for x, uses in ((a, n), (b, m))
    )
    left, right = skinny.with_decoded_weights(c, dot, left, right)
    zeros = builder.full_like(dot, 0, dot.dtype.compute)
    total = Term(builder, zeros if is_empty else sum_of_products(builder, left, right)) * dot.alpha
    for term in added:
        total += Term(builder, term) * dot.beta
    return total.rounded_lazily(dot.dtype)


# Calling a library


@dataclass(frozen=True)
class Gemm(LibraryOp):
    """`activation(alpha * a @ b + beta * c + bias)`. Siblings share `a`, and are stacked."""

    alpha: float = 1
    beta: float = 1
    activation: str = "none"
    siblings: int = 1
    has_bias: bool = False
    has_c: bool = False
    library = "blas"

    def unpacked(self, given: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any], Any]:
        """`a`, each `b`, each bias or None, and `c` or None."""
        count = self.siblings
        biases = given[1 + count : 1 + 2 * count] if self.has_bias else [None] * count
        return given[0], given[1 : 1 + count], biases, given[-1] if self.has_c else None

    def terms(self, operands: Sequence[Any]) -> int:
        return operands[0].shape[-1].hint

    def __call__(self, *given: Tensor) -> Tensor:
        a, bs, biases, c = self.unpacked(given)
        results = [self._multiply(a, *own, c) for own in zip(bs, biases, strict=True)]
        return ACTIVATIONS[self.activation](torch.stack(results) if results[1:] else results[0])

    def _multiply(self, a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None) -> Tensor:
        add = torch.addmm if a.dim() == 2 else torch.baddbmm
        if c is not None:
            return add(c if bias is None else c + bias, a, b, beta=self.beta, alpha=self.alpha)
        if bias is not None:
            return add(bias, a, b, alpha=self.alpha)
        if self.alpha != 1:
            return add(a.new_empty(()), a, b, beta=0, alpha=self.alpha)
        return torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)


def has_bias(dot: Dot) -> bool:
    """Whether what it adds is one row."""
    return bool(dot.added and len(dot.shape) == 2 and dot.beta == 1 and is_along(dot.added, 1))


def bias_of(c: Context, dot: Dot) -> Node | None:
    return vector_of(c.builder, c[dot.inputs[2]], 1) if has_bias(dot) else None


def is_linear(c: Context, dot: Dot) -> bool:
    """Whether it is `a @ b + bias` of matrices, on each call. Rewrites leave others alone."""
    is_plain = len(dot.shape) == 2 and dot.alpha == 1 and (has_bias(dot) or not dot.added)
    return is_plain and dot not in c.frozen and all(size.hint for size in dot.sizes)


def epilogue_of(c: Context, dot: Dot) -> Epilogue | None:
    if not is_linear(c, dot) or dot.dtype is DType.F64:  # activations are good to float32 only
        return None
    found = match_epilogue(c, dot, dense_strides(dot.shape), 1, has_bias(dot))
    # Where a kernel of ours follows anyway, it does the same work for nothing.
    gains = dot.device != "cpu" and not c.is_fused_onward(found.last)
    return found if found.last is not dot and c.wants("epilogues", gains) else None


def call_library(c: Context, dot: Dot) -> None:
    if epilogue := epilogue_of(c, dot):
        c.note("matmul epilogue", dot)
        c.claimed.update(epilogue.steps)
        c.plan(epilogue.last, partial(_with_epilogue, c, dot, epilogue), origin=dot)
    else:
        c.plan(dot, partial(_alone, c, dot))


def _with_epilogue(c: Context, dot: Dot, epilogue: Epilogue) -> Node:
    a, b, *_ = c.inputs(dot)
    bias = bias_of(c, dot) or epilogue.bias_vector(c, dot.dtype)
    residual = epilogue.residual_memory(c, dot, dense_strides(dot.shape))
    added = operands.placed(c.builder, residual, residual) if residual else None
    result = multiply(c, dot, a, [b], [bias] if bias else [], added, epilogue.activation)
    return epilogue.viewed(c.builder, result)


def _alone(c: Context, dot: Dot) -> Node:
    builder, (a, b, *added), bias = c.builder, c.inputs(dot), bias_of(c, dot)
    if not added and c.options.rewrite.patterns and _is_stored_transposed(c, dot):
        c.note("transpose absorbed", dot)
        a, b = (operands.viewed(builder, x, builder.transpose) for x in (b, a))
        shape = (*a.shape[:-1], b.shape[-1])
        flipped = replace(dot, shape=shape, strides=dense_strides(shape))
        return builder.transpose(multiply(c, flipped, a, [b]))
    if not is_linear(c, dot):
        term = operands.placed(builder, added[0]) if added and not bias else None
        return multiply(c, dot, a, [b], [bias] if bias else [], term)
    # On the CPU, a library first copies its bias into every row of the result.
    is_later = bool(bias) and dot.device == "cpu" and dot.dtype is DType.F32
    if is_later := is_later and c.is_fused_onward(dot) and c.wants("epilogues", True):
        c.note("bias moved to the next kernel", dot)
    own = None if is_later else bias
    result = weight_prepack.linear(c, dot, own) or multiply(c, dot, a, [b], [own] if own else [])
    return builder.map("add", result, added[0]) if is_later else result


def _is_stored_transposed(c: Context, dot: Dot) -> bool:
    """`(a @ b).mT.contiguous()` is `b.mT @ a.mT`."""
    *batch, m, n = range(len(dot.shape))
    view = c.sole_user(dot)
    found = operands.through(view, dense_strides(dot.shape, [*batch, n, m]))
    if not (view and found) or ONE in dot.shape[-2:] or view.numel != dot.numel:
        return False
    stores = (user for user in c.users[view] if isinstance(user, Store))
    return any(operands.same_strides(view.shape, x.strides, found[0]) for x in stores)


def multiply(
    c: Context,
    dot: Dot,
    a: Placed,
    bs: Sequence[Placed],
    biases: Sequence[Node] = (),
    added: Placed | None = None,
    activation: str = "none",
) -> Node:
    """The library's call, in `dot`'s place. Several `bs` have one layout, and give a stack."""
    builder, dtype = c.builder, dot.dtype
    if dot.device == "cpu" and not c.has_torch:
        dtype = dtype.compute  # BLAS has no halves

    def matrix(x: Placed, is_added: bool = False) -> Node:
        def accepts(memory: Any) -> bool:
            # Where a stride is only known at run time, the engine leaves a bad one to torch.
            return _is_matrix(memory, is_added, is_checked=not c.has_torch or is_added)

        def may_differ(view: Any) -> bool:
            is_tidy = operands.is_dense(view.shape, view.strides) or operands.has_aligned_rows(view)
            return is_tidy and _is_matrix(view) and (x is a or len(bs) == 1)

        if x.dtype is not dtype:
            x = operands.converted(builder, x, builder.cast(x.value, dtype))
        return c.operand(x, accepts, may_differ)

    args = [*map(matrix, (a, *bs)), *(_vector(builder, builder.cast(x, dtype)) for x in biases)]
    args += [matrix(added, is_added=True)] if added else []
    beta = dot.beta if added and dot.added and not biases else 1
    gemm = Gemm(dot.alpha, beta, activation, len(bs), bool(biases), bool(added))
    shape = (ONE * len(bs), *dot.shape) if bs[1:] else dot.shape
    strides = dense_strides(shape) if bs[1:] else dot.strides
    return builder.cast(c.call(gemm, args, dot, strides, shape=shape, dtype=dtype), dot.dtype)


def _vector(builder: GraphBuilder, value: Node) -> Node:
    """A bias may start anywhere."""
    view = operands.in_place(builder, value)
    return view if view and view.strides == (1,) else operands.stored(builder, value)


def _is_matrix(memory: Any, by_rows: bool = False, is_checked: bool = True) -> bool:
    """Whether its rows, or else its columns, are contiguous and do not overlap."""
    (rows, columns), (down, across) = memory.shape[-2:], memory.strides[-2:]
    ways = [(columns, across, rows, down), (rows, down, columns, across)]
    return any(
        (length == 1 or step == 1) and (count == 1 or not is_checked or nonnegative(lead - length))
        for length, step, count, lead in ways[: 1 if by_rows else 2]
    )
