"""The cheap functions that the CUDA target uses, against exact values."""

import pytest
import torch
import torch.nn.functional as F
from shim import Shim

FUNCTIONS = (
    torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.sigmoid, torch.tanh, F.silu,
    F.gelu, lambda x: 3 / x,
)  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_input_is_within_one_unit(gpu_platform, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(gpu_platform.device)
    results = gpu_platform.compile(lambda x: [f(x) for f in FUNCTIONS])(x)
    for f, result in zip(FUNCTIONS, results, strict=True):
        # Eager's GELU cancels in its left tail, so that is only good to an absolute error.
        atol = 1e-6 if f is F.gelu else 1e-35 if dtype is torch.bfloat16 else 2**-24
        exact = f(x.double()).to(dtype)
        rtol = torch.finfo(dtype).eps
        torch.testing.assert_close(result, exact, rtol=rtol, atol=atol, equal_nan=True)


def test_division_by_a_shared_value_is_exact(gpu_platform):
    special = torch.tensor([0.0, -0.0, 1e-42, -3e-39, 1e-30, 3e38, float("inf"), float("nan")])
    x, y = (
        torch.cat([special, -special, torch.randn(n)]).to(gpu_platform.device) for n in (496, 48)
    )
    got, want = gpu_platform.compile(torch.div)(x, y[:, None]), x / y[:, None]
    torch.testing.assert_close(got[16:, 16:], want[16:, 16:], rtol=0, atol=0)
    torch.testing.assert_close(got, want, rtol=2**-23, atol=2**-148, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@pytest.mark.parametrize(
    ("option", "fn", "tolerance"),
    [
        ("numerics.fast_math", lambda x: (x.abs() + 2).log().exp().sqrt() / x.sigmoid(), 1e-5),
        ("numerics.tanh_sigmoid", torch.sigmoid, 1e-3),
    ],
)
@pytest.mark.option("numerics.fast_math", "numerics.tanh_sigmoid")
def test_options_for_cheaper_math(gpu_platform, option, fn, tolerance):
    x = gpu_platform.randn(1000)
    gpu_platform.check(fn, x, options={option: True}, tolerance=(tolerance, tolerance))
    for chosen in (False, True):
        shim = Shim()
        torch.compile(fn, backend=shim.backend, options={option: chosen})(x.cpu())
        assert ("sw::fast::" in shim.launched[0].source) is chosen


def test_zeros_divide_as_in_eager(gpu_platform):
    sizes = [0.0, 1e-45, 1e-38, 1e-20, 3.0, 3e38, float("inf"), float("nan")]
    values = gpu_platform.tensor([*sizes, *(-x for x in sizes)], torch.float32)
    x, y = (own.contiguous() for own in torch.meshgrid(values, values, indexing="ij"))
    ours, eager = gpu_platform.compile(lambda x, y: x / y)(x, y), x / y
    assert torch.equal(ours.isnan(), eager.isnan())
    assert torch.equal(*(own.nan_to_num(7.0).view(torch.int32) for own in (ours, eager)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_maxima_of_packed_halves(gpu_platform, dtype):
    """Each special value comes in each lane. The last sites lie past the end of the row."""
    x = -gpu_platform.randn(40, 1000, dtype=dtype).abs()
    for row, special in enumerate([torch.nan, torch.inf, -torch.inf, 7.0] * 8):
        x[row, 8 * row + row // 4] = special
    x[-1] = -torch.finfo(dtype).smallest_normal / 4
    gpu_platform.check(lambda x: (x.amax(1), x.abs().amax(1)), x, tolerance=(0, 0))
