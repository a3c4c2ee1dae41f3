"""nvFuser's element types, and how they combine."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch

from spotweld.fusion.errors import NotSupported, WrongType
from spotweld.ir.dtypes import DType
from spotweld.torch_shim.dtypes import dtype_of


class DataType(Enum):
    Double = "float64"
    Float = "float32"
    Half = "float16"
    BFloat16 = "bfloat16"
    Int = "int64"
    Int32 = "int32"
    UInt64 = "uint64"
    Index = "index"
    Bool = "bool"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"
    Null = "null"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


_FP4 = (DataType.Float4_e2m1fn, DataType.Float4_e2m1fn_x2)
TORCH: dict[DataType, torch.dtype] = {
    dtype: getattr(torch, "int64" if dtype is DataType.Index else dtype.value)
    for dtype in DataType
    if dtype not in (*_FP4, DataType.Null)
}
FROM_TORCH = {theirs: ours for ours, theirs in TORCH.items() if ours is not DataType.Index}

# Kernels cannot hold these. A fusion that has one runs through torch, and the type on the right
# stands in for it while sizes are worked out and checked.
STAND_INS = {
    DataType.ComplexFloat: DType.F32,
    DataType.ComplexDouble: DType.F64,
    DataType.UInt64: DType.I64,
    DataType.Float8_e8m0fnu: DType.BF16,
}
BOOLEAN, INTEGER, FLOATING, COMPLEX = range(4)


def checked_dtype(dtype: Any, name: str) -> DataType:
    if dtype in _FP4:
        raise NotSupported(f"{name}: {dtype} is not supported")
    if not isinstance(dtype, DataType) or dtype is DataType.Null:
        raise WrongType(f"{name} must be a DataType other than Null, not {dtype!r}")
    return dtype


def kernel_type(dtype: DataType) -> DType:
    return STAND_INS.get(dtype) or dtype_of(TORCH[dtype])


def category(dtype: DataType) -> int:
    kind = TORCH[dtype]
    if kind.is_complex or kind.is_floating_point:
        return COMPLEX if kind.is_complex else FLOATING
    return BOOLEAN if kind is torch.bool else INTEGER


def number_type(number: Any) -> DataType:
    if isinstance(number, int):
        return DataType.Bool if isinstance(number, bool) else DataType.Int
    return DataType.ComplexDouble if isinstance(number, complex) else DataType.Double


def widened(dtype: DataType) -> DataType:
    return DataType.Float if kernel_type(dtype).is_narrow else dtype


def real_type(dtype: DataType) -> DataType:
    return FROM_TORCH[TORCH[dtype].to_real()] if category(dtype) == COMPLEX else dtype


def complex_type(dtype: DataType) -> DataType:
    return DataType.ComplexDouble if dtype is DataType.Double else DataType.ComplexFloat


def _joined(a: DataType, b: DataType) -> DataType:
    if a is b:
        return a
    try:
        return FROM_TORCH[torch.promote_types(TORCH[a], TORCH[b])]
    except RuntimeError:  # torch mixes neither 8-bit floats nor UInt64 with anything
        return max(widened(a), widened(b), key=lambda t: (category(t), TORCH[t].itemsize))


def common_type(operands: Iterable[tuple[DataType, int | None]]) -> DataType:
    """Of types with their ranks, where a scalar has none.

    As in torch, tensors outrank 0-d tensors, which outrank scalars, unless those are of a higher
    category.
    """
    tiers: list[list[DataType]] = [[], [], []]
    for dtype, rank in operands:
        tiers[2 if rank is None else 0 if rank else 1].append(dtype)
    if tiers[0] or tiers[1]:
        defaults = (DataType.Bool, DataType.Int, DataType.Float, DataType.ComplexFloat)
        tiers[2] = [defaults[category(dtype)] for dtype in tiers[2]]
    result, *weaker = (functools.reduce(_joined, tier) for tier in tiers if tier)
    for dtype in weaker:
        if category(dtype) > category(result):
            result = complex_type(result) if category(result) == FLOATING else dtype
    return result
