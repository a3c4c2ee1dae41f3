"""GEMMs, and the operations that torch's libraries run between our kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from spotweld.fusion.datatypes import COMPLEX, FLOATING, INTEGER, DataType, category
from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import recorded
from spotweld.ir.graph import Shape
from spotweld.ops import gemm, operands


def _factors(c: Lowering, **arguments: Any) -> list[Value]:
    tensors = [c.tensor(x, name) for name, x in arguments.items()]
    first = tensors[0].dtype
    for name, x in zip(arguments, tensors, strict=True):
        if category(x.dtype) < FLOATING or not x.shape:
            c.fail(f"{name} must be floating-point or complex, and not 0-d, not {x!r}")
        if x.dtype is not first:
            c.fail(f"{name} must be {first.name}, as the first operand is, not {x.dtype.name}")
    return tensors


def _is_for_gemm(x: Value) -> bool:
    return category(x.dtype) == FLOATING and x.node.dtype in gemm.TYPES


def _check_inner(c: Lowering, a: Value, b: Value, dim: int) -> None:
    c.equal(
        a.shape[-1],
        b.shape[dim],
        lambda: f"the inner sizes must be equal, not those of {c.show(a.shape)}, {c.show(b.shape)}",
    )


@recorded
def matmul(c: Lowering, arg1: Any, arg2: Any) -> Value:
    a, b = _factors(c, arg1=arg1, arg2=arg2)
    _check_inner(c, a, b, -2 if len(b.shape) > 1 else -1)
    columns: Shape = b.shape[-1:] if len(b.shape) > 1 else ()
    batch = c.broadcast_shape([a.shape[:-2], b.shape[:-2]])
    if not _is_for_gemm(a):
        return c.library(torch.matmul, [a, b], [((*batch, *a.shape[-2:-1], *columns), a.dtype)])[0]
    factors = [c.placed(a), c.placed(b)]
    if a.shape[:-2] and b.shape[:-2]:
        shapes = ((*batch, *x.shape[-2:]) for x in factors)
        views = (partial(c.builder.broadcast, shape=shape) for shape in shapes)
        factors = list(map(partial(operands.viewed, c.builder), factors, views))
    return Value(gemm.matmul(c.builder, *factors), a.dtype)


@recorded
def linear(c: Lowering, arg1: Any, arg2: Any, bias: Any = None) -> Value:
    x, weight, *rest = _factors(c, arg1=arg1, arg2=arg2, **({} if bias is None else {"bias": bias}))
    if len(weight.shape) > 2:
        c.fail(f"arg2 must have rank 1 or 2, not {weight.rank}")
    _check_inner(c, x, weight, -1)
    if rest:

        def problem() -> str:
            return f"bias must have the shape {c.show(weight.shape[:-1])}, not {c.show(bias.shape)}"

        if bias.rank != 1 or weight.rank != 2:
            c.fail(problem())
        c.equal(bias.shape[0], weight.shape[0], problem)
    shape = (*x.shape[:-1], *weight.shape[:-1])
    if not _is_for_gemm(x):
        return c.library(torch.nn.functional.linear, [x, weight, *rest], [(shape, x.dtype)])[0]
    b = c.placed(weight)
    b = operands.viewed(c.builder, b, c.builder.transpose) if len(b.shape) > 1 else b
    return Value(gemm.matmul(c.builder, c.placed(x), b, *(term.node for term in rest)), x.dtype)


def multiply_groups(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    length = b.size(1) if a.dim() == 3 else a.size(0 if b.dim() == 3 else 1)
    ends = [0, *offsets.tolist(), length]
    if ends != sorted(ends):
        raise FusionError(f"ops.grouped_mm: offsets must ascend within {length}, not {ends[1:-1]}")
    is_stacked = a.dim() == b.dim()
    result = a.new_zeros((len(offsets),) * is_stacked + (a.size(-2), b.size(-1)))
    for group, part in enumerate(map(slice, ends, ends[1:-1])):
        if is_stacked:
            result[group] = a[:, part] @ b[part]
        elif b.dim() == 3:
            result[part] = a[part] @ b[group]
        else:
            result[:, part] = a[group] @ b[:, part]
    return result


@recorded
def grouped_mm(
    c: Lowering, mat1: Any, mat2: Any, offsets: Any, scale1: Any = None, scale2: Any = None,
    alpha: Any = None, bias: Any = None, beta: Any = None, dtype: Any = None,
    output_block_scale_size: Any = None, output_block_scale_dtype: Any = None,
    output_gamma: Any = None,
) -> Value:  # fmt: skip
    """`offsets` has where each group ends: along the 2-d operand or, with two, the inner size."""
    of_output = output_block_scale_size, output_block_scale_dtype, output_gamma
    if any(x is not None for x in (scale1, scale2, alpha, bias, beta, dtype, *of_output)):
        raise NotSupported("ops.grouped_mm: block scales, and what follows them, are not supported")
    (a, b), ends = _factors(c, mat1=mat1, mat2=mat2), c.tensor(offsets, "offsets")
    if (a.rank, b.rank) not in ((2, 2), (2, 3), (3, 2)):
        c.fail(f"mat1 and mat2 must have rank 2, or one of them 3, not {a.rank} and {b.rank}")
    if ends.rank != 1 or category(ends.dtype) != INTEGER:
        c.fail(f"offsets must be a vector of integers, not {ends!r}")
    _check_inner(c, a, b, -2)
    if a.rank != b.rank:
        groups, count = (a if a.rank == 3 else b).shape[0], ends.shape[0]
        c.equal(groups, count, lambda: f"offsets must have {groups.hint} entries, not {count.hint}")
    shape = (*(ends.shape if a.rank == b.rank else ()), a.shape[-2], b.shape[-1])
    return c.library(multiply_groups, [a, b, ends], [(shape, a.dtype)])[0]


def _sortable(c: Lowering, arg: Any, dim: Any) -> tuple[Value, int]:
    x = c.tensor(arg, "arg")
    if category(x.dtype) == COMPLEX:
        c.fail(f"arg must be real, not {x.dtype.name}")
    return x, c.dim(dim, len(x.shape))


@recorded
def topk(
    c: Lowering, arg: Any, k: Any, dim: Any = -1, largest: Any = True, sorted: Any = False
) -> tuple[Value, Value]:
    (x, dim), count = _sortable(c, arg, dim), c.size(c.integer(k, "k"), "k")
    if x.dtype is DataType.Bool:
        c.fail("arg must hold numbers, not Bool")
    length = x.shape[dim]
    c.require(length - count, lambda: f"k must be at most {c.show(length)}, not {c.show(count)}")
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    args = [x, count, dim, c.flag(largest, "largest"), c.flag(sorted, "sorted")]
    values, indices = c.library(torch.topk, args, [(shape, x.dtype), (shape, DataType.Int)])
    return values, indices


def _argsort(x: torch.Tensor, dim: int, descending: bool, stable: bool) -> torch.Tensor:
    return torch.argsort(x, dim=dim, descending=descending, stable=stable)


@recorded
def argsort(c: Lowering, arg: Any, dim: Any, descending: Any = False, stable: Any = False) -> Value:
    x, dim = _sortable(c, arg, dim)
    args = [x, dim, c.flag(descending, "descending"), c.flag(stable, "stable")]
    return c.library(_argsort, args, [(x.shape, DataType.Int)])[0]


def _block_scaled(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotSupported(f"ops.{name}: the block-scaled fp4 operations are not supported")

    return refuse


nv_block_quantize = _block_scaled("nv_block_quantize")
nv_grouped_block_quantize = _block_scaled("nv_grouped_block_quantize")
cutlass_nvfp4_grouped_mm = _block_scaled("cutlass_nvfp4_grouped_mm")
preprocess_grouped_matmul_input_sf = _block_scaled("preprocess_grouped_matmul_input_sf")
