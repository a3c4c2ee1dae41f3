"""Element types."""

import ctypes
import sys
from enum import Enum


class DType(Enum):
    """An element type, under torch's name for it."""

    BOOL = ("bool", 1, "bool")
    U8 = ("uint8", 1, "unsigned")
    I8 = ("int8", 1, "signed")
    I16 = ("int16", 2, "signed")
    I32 = ("int32", 4, "signed")
    I64 = ("int64", 8, "signed")
    E4M3 = ("float8_e4m3fn", 1, "float")
    E5M2 = ("float8_e5m2", 1, "float")
    F16 = ("float16", 2, "float")
    BF16 = ("bfloat16", 2, "float")
    F32 = ("float32", 4, "float")
    F64 = ("float64", 8, "float")
    OPAQUE = ("opaque", 0, "opaque")  # anything that only calls can handle

    def __init__(self, torch_name: str, size: int, kind: str) -> None:
        self.torch_name = torch_name
        self.size = size
        self.is_float = kind == "float"
        self.is_integer = kind in ("signed", "unsigned")
        self.is_signed = kind in ("signed", "float")
        self.is_narrow = self.is_float and size < 4

    @property
    def compute(self) -> "DType":
        """The type that holds this one in registers."""
        return DType.F32 if self.is_narrow else self

    @property
    def lowest(self) -> float:
        if self.is_float:
            return float("-inf")
        return -(1 << (8 * self.size - 1)) if self.is_signed else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return float("inf")
        return 1 if self is DType.BOOL else (1 << (8 * self.size - self.is_signed)) - 1

    @property
    def largest(self) -> float:
        """The highest finite value."""
        return _LARGEST_FLOATS.get(self, self.highest)

    def convert(self, value: float) -> float:
        """A Python number in this type's domain. Integers wrap; narrow floats do not round."""
        if self is DType.BOOL:
            return bool(value)
        if self.is_float:
            return ctypes.c_float(value).value if self is DType.F32 else float(value)
        low = int(self.lowest)
        return (int(value) - low) % (1 << (8 * self.size)) + low

    def __str__(self) -> str:
        return self.name.lower()


HALVES = (DType.F16, DType.BF16)
_LARGEST_FLOATS = {
    DType.E4M3: 448.0,
    DType.E5M2: 57344.0,
    DType.F16: 65504.0,
    DType.BF16: (2 - 2**-7) * 2.0**127,
    DType.F32: (2 - 2**-23) * 2.0**127,
    DType.F64: sys.float_info.max,
}
