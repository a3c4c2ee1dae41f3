"""What the tests of the CPU's vector functions share."""

import pytest
import torch

WIDTHS = pytest.mark.parametrize("simd", [128, 256, 512])


BOUNDS = {
    "exp": 1.5, "exp2": 1.5, "expm1": 2, "log": 1.5, "log2": 2, "log10": 2.5, "log1p": 2,
    "sin": 2, "cos": 2, "tanh": 3, "sigmoid": 3, "erf": 2, "sqrt": 0.5, "rsqrt": 1.5,
    "tan": 4, "sinh": 3, "cosh": 3, "asinh": 3, "acosh": 3, "atanh": 3, "asin": 4, "acos": 4,
    "atan": 3, "erfc": 5, "lgamma": 7,
    "floor": 0, "ceil": 0, "trunc": 0, "round": 0, "abs": 0,
}  # fmt: skip


def compiled(fn, simd):
    options = {"cpu.simd": simd, "compile.fallback": False}
    return torch.compile(fn, backend="spotweld", fullgraph=True, dynamic=False, options=options)


def one_by_one(fn, *args):
    """Eager's scalar code, which it runs on strided tensors. Its vector code overflows sooner."""
    return fn(*(x.repeat_interleave(2)[::2] for x in args))


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    if expected.is_floating_point():
        got, expected = got.double(), expected.double()
        assert torch.equal(got.signbit()[expected == 0], expected.signbit()[expected == 0])
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
