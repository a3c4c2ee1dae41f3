"""The GEMM of scaled 8-bit floats."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from spotweld.fusion.datatypes import FLOATING, TORCH, DataType, category
from spotweld.fusion.errors import NotSupported
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.ops.pointwise import apply
from spotweld.fusion.recording import recorded
from spotweld.ir.index import ONE
from spotweld.torch_shim import scaled

_FP8 = (DataType.Float8_e4m3fn, DataType.Float8_e5m2)
_LIBRARY_RESULTS = (DataType.Float, DataType.BFloat16, DataType.Half)


def _suits_tensor_cores(a: Tensor, b: Tensor) -> bool:
    return (
        a.is_cuda
        and torch.cuda.get_device_capability(a.device) >= (8, 9)
        and torch.float8_e4m3fn in (a.dtype, b.dtype)
        and bool(a.numel() and b.numel())
        and not (b.size(0) % 16 or b.size(1) % 16)
    )


def _aligned_rows(x: Tensor) -> Tensor:
    is_ready = x.stride() == (x.size(1), 1) and not x.data_ptr() % 16
    return x if is_ready else x.new_empty(x.shape).copy_(x)


def multiply_scaled(a: Tensor, b: Tensor, left: Tensor, right: Tensor, to: torch.dtype) -> Tensor:
    if not _suits_tensor_cores(a, b):
        return (a.float() @ b.float() * left * right).to(to)
    a, b = _aligned_rows(a), _aligned_rows(b.T).T
    if left.numel() == right.numel() == 1:
        return scaled.scaled_mm(a, b, left.reshape(()).clone(), right.reshape(()).clone(), to)
    one = left.new_ones(())
    return (scaled.scaled_mm(a, b, one, one, torch.float32) * left * right).to(to)


def _scale(c: Lowering, given: Any, name: str, matrix: Value, dim: int) -> Value:
    """One number for the matrix, or one for each index of its dimension `dim`."""
    x, wanted = c.operand(given, name), [ONE, ONE]
    wanted[dim] = matrix.shape[dim]

    def problem() -> str:
        return (
            f"{name} must be one number or have the shape {c.show(wanted)}, not {c.show(x.shape)}"
        )

    if x.is_tensor and TORCH[x.dtype].itemsize == 1:
        raise NotSupported(
            f"ops.scaled_mm: {name} is {x.dtype.name}; block scales are not supported"
        )
    if category(x.dtype) > FLOATING:
        c.fail(f"{name} must be real, not {x.dtype.name}")
    if any(size != 1 for size in x.shape):
        if x.rank != 2:
            c.fail(problem())
        for own, other in zip(x.shape, wanted, strict=True):
            c.equal(own, other, problem)
    node = c.converted(x, DataType.Float)
    return Value(c.builder.reshape(node, ()) if node.numel == 1 else node, DataType.Float)


@recorded
def scaled_mm(
    c: Lowering,
    mat1: Any,
    mat2: Any,
    scale1: Any,
    scale2: Any,
    alpha: Any = None,
    bias: Any = None,
    beta: Any = None,
    dtype: Any = DataType.BFloat16,
    output_block_scale_size: Any = 0,
    output_block_scale_dtype: Any = DataType.BFloat16,
    output_gamma: Any = False,
) -> tuple[Value, None, None]:
    """`alpha * (mat1 * scale1) @ (mat2 * scale2) + beta * bias`, and no scales of the result."""
    a, b, dtype = c.tensor(mat1, "mat1"), c.tensor(mat2, "mat2"), c.dtype(dtype)
    if output_block_scale_size != 0 or c.flag(output_gamma, "output_gamma"):
        raise NotSupported("ops.scaled_mm: a block-scaled result is not supported")
    for name, x in (("mat1", a), ("mat2", b)):
        if x.rank != 2 or x.dtype not in _FP8:
            c.fail(f"{name} must be a matrix of Float8_e4m3fn or Float8_e5m2, not {x!r}")
    if category(dtype) != FLOATING:
        c.fail(f"dtype must be floating-point, not {dtype.name}")
    c.equal(
        a.shape[1],
        b.shape[0],
        lambda: f"the inner sizes must be equal, not those of {c.show(a.shape)}, {c.show(b.shape)}",
    )
    shape = (a.shape[0], b.shape[1])
    left, right = _scale(c, scale1, "scale1", a, 0), _scale(c, scale2, "scale2", b, 1)
    if alpha is not None:
        left = apply(c, "mul", scale1=left, alpha=c.real(alpha, "alpha"))
        left = Value(c.converted(left, DataType.Float), DataType.Float)
    beta = None if beta is None else c.real(beta, "beta")
    own = dtype if bias is None and dtype in _LIBRARY_RESULTS else DataType.Float
    (result,) = c.library(multiply_scaled, [a, b, left, right, TORCH[own]], [(shape, own)])
    if bias is not None:
        term = c.tensor(bias, "bias")
        if len(term.shape) > 2:
            c.fail(f"bias must have a rank of at most 2, not {term.rank}")
        if beta is not None:
            term = apply(c, "mul", bias=term, beta=beta)
        result = apply(c, "add", product=result, bias=term)
        for size, wanted in zip(result.shape, shape, strict=True):
            c.equal(size, wanted, lambda: f"bias must broadcast to the shape {c.show(shape)}")
    return Value(c.converted(result, dtype), dtype), None, None
