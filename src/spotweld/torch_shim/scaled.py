"""The GEMM of 8-bit floats on a GPU's tensor cores."""

from torch import Tensor, _scaled_mm, dtype


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, result: dtype) -> Tensor:
    return _scaled_mm(a, b, a_scale, b_scale, out_dtype=result)
