"""The CPU target's vector primitives, at each width of vector.

Every function is in one kernel, so that each width costs one build.
"""

import functools
import math

import pytest
import torch
from cpu_math import BOUNDS, WIDTHS, assert_same_bits, compiled, one_by_one

import spotweld

SPECIAL = [0.0, math.inf, math.nan, 1.0, 1e-45, 1.1754944e-38, 3.4028235e38, 0.5, 2.0**20, 2.0**23]
SPECIAL += [89.41598, 89.41599, 20.0, 2.0**30, 1.0000001, 0.99999994, 10.05, 10.06]
SPECIAL += [88.72283, 88.72284, 87.33655, 103.97, 104.0, 127.99999, 128.0, 149.0, 150.0, 0.875]

# The largest error, in units in the last place. docs/cpu.md has the same table.


def floats_from_everywhere(step=4099):
    """Every `step`th bit pattern, the range where most functions bend, and special values."""
    patterns = torch.arange(-(2**31), 2**31, step).to(torch.int32).view(torch.float32)
    special = torch.tensor(SPECIAL)
    quarter_turns = (torch.arange(0, 2**19, 7, dtype=torch.float64) * math.pi / 2).float()
    halves = torch.arange(-20, 20) / 2
    near = torch.linspace(-12, 12, 200_001)
    return torch.cat([patterns, near, quarter_turns, halves, special, -special])


def units_in_last_place(got, exact):
    """A result that must be infinite or NaN is right, or infinitely wrong."""
    rounded = exact.float()
    unit = torch.ldexp(torch.ones_like(exact), torch.frexp(exact).exponent - 24)
    error = (got.double() - exact).abs() / torch.where(exact == 0, 0, unit).clamp(min=2.0**-149)
    same = (got == rounded) | (got.isnan() & rounded.isnan())
    special = torch.where(same, 0, math.inf)
    return torch.where(rounded.isfinite(), error.nan_to_num(math.inf, math.inf), special)


def every_function(x):
    results = {name: getattr(torch, name)(x) for name in BOUNDS}
    return results | {"gelu": torch.nn.functional.gelu(x)}


@functools.cache
def results_at(simd):
    x = floats_from_everywhere()
    return x, compiled(every_function, simd)(x)


@WIDTHS
@pytest.mark.parametrize("name", BOUNDS)
def test_function_is_within_its_bound(name, simd):
    x, results = results_at(simd)
    got, exact = results[name], getattr(torch, name)(x.double())
    if name == "sigmoid":  # as in eager, the result is zero once exp(-x) overflows
        exact = torch.where((-x).exp().isinf(), 0, exact)
    errors = units_in_last_place(got, exact)
    assert errors.max() <= BOUNDS[name], f"at {x[errors.argmax()].item()!r}"
    assert torch.equal(got.signbit()[exact == 0], exact.signbit()[exact == 0])


@WIDTHS
def test_gelu_has_a_small_absolute_error_in_its_probability(simd):
    x, results = results_at(simd)
    got, usual = results["gelu"], x.isfinite() & (x.abs() > 1e-30)
    probability = got[usual].double() / x[usual].double()
    assert (probability - torch.special.ndtr(x[usual].double())).abs().max() <= 1.5e-7
    assert got[x.isnan()].isnan().all()
    assert (got[x.isfinite() & (x <= -6)] == 0).all()


@WIDTHS
def test_pow_is_within_its_bound_and_exact_where_it_can_be(simd):
    anywhere, special = floats_from_everywhere(40961).abs(), torch.tensor([*SPECIAL, 2, 3])
    in_range = (torch.rand_like(anywhere) * 300 - 160) / anywhere.log2()
    odd = torch.cartesian_prod(*[torch.cat([special, -special])] * 2)
    whole = torch.cartesian_prod(torch.arange(1.0, 28), torch.arange(6.0))
    x, y = torch.cat([torch.stack([anywhere, in_range], 1), odd, whole]).T.contiguous()
    got, exact = compiled(lambda x, y: x**y, simd)(x, y), x.double() ** y.double()
    assert units_in_last_place(got, exact).max() <= 0.6
    assert torch.equal(got[-len(whole) :], exact[-len(whole) :].float())


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_of_zeros_and_negative_numbers(simd, dtype):
    bases = torch.tensor([0.0, -0.0, -1, -2, -0.25, 4, -math.inf], dtype=dtype)
    exponents = [0.0, 1, 2, 3, 4, 0.5, 1.5, 2**24 - 1, 2**24, 2**53 - 1, math.inf, math.nan]
    exponents = torch.tensor(exponents, dtype=dtype)
    x, y = torch.cartesian_prod(bases, torch.cat([exponents, -exponents])).T.contiguous()
    assert_same_bits(compiled(lambda x, y: x**y, simd)(x, y), one_by_one(torch.pow, x, y))


def pairs_from_everywhere():
    special, anywhere = torch.tensor([*SPECIAL, 3, 4]), floats_from_everywhere(40961)
    odd = torch.cartesian_prod(*[torch.cat([special, -special])] * 2)
    others = anywhere[torch.randperm(len(anywhere))], anywhere * torch.randn_like(anywhere) ** 3
    return torch.cat([odd, *(torch.stack([anywhere, y], 1) for y in others)]).T.contiguous()


@WIDTHS
def test_functions_of_two_floats(simd):
    def fn(x, y):
        return x.atan2(y), x.hypot(y), x.fmod(y), x % y, x // y

    x, y = pairs_from_everywhere()
    angles, lengths, *rests, quotients = compiled(fn, simd)(x, y)
    exact = fn(x.double(), y.double())
    assert units_in_last_place(angles, exact[0]).max() <= 3
    assert torch.equal(angles.signbit()[~angles.isnan()], x.signbit()[~angles.isnan()])
    assert units_in_last_place(lengths, exact[1]).max() <= 1.5
    for got, expected in zip(rests, exact[2:4], strict=True):
        assert_same_bits(got, expected.float())
    assert_same_bits(quotients, one_by_one(torch.floor_divide, x, y))


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_divisions_are_exact(simd, dtype):
    def fn(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")

    sizes = torch.arange(8 * dtype.itemsize - 1).repeat_interleave(64)
    x, y = (torch.randint(-(2**62), 2**62, (40, len(sizes))) >> 62 - sizes for _ in range(2))
    y = y >> torch.arange(40)[:, None]
    edges = torch.tensor([1, -1, 7, -7, 2**31 - 1, 1 - 2**31]).repeat(16)
    x[0, :96], y[0, :96] = edges.sort().values, edges
    x[1, :16], y[1, :16] = -(2**31), -2 if dtype is torch.int32 else -1
    x, y = x.to(dtype), y.where(y != 0, 3).to(dtype)
    torch.testing.assert_close(compiled(fn, simd)(x, y), fn(x, y), rtol=0, atol=0)


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integer_divisions_are_exact(simd, dtype):
    def fn(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")

    values = (torch.arange(256) * 257).to(dtype)
    values[128] = torch.iinfo(dtype).min or 128
    x, y = torch.cartesian_prod(values, values[1:]).T.contiguous()
    torch.testing.assert_close(compiled(fn, simd)(x, y), fn(x, y), rtol=0, atol=0)


NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


@WIDTHS
def test_narrow_floats_convert_exactly(simd):
    # Each 16-bit pattern, with the fractions around a tie.
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001])
    x = (torch.arange(2**16)[:, None] << 16 | low).int().view(torch.float32).flatten()[:-3]
    patterns = [(torch.arange(len(x)) % 2**16).to(torch.int16).view(kind) for kind in NARROW[:2]]
    patterns += [(torch.arange(len(x)) % 2**8).to(torch.uint8).view(kind) for kind in NARROW[2:]]

    def fn(x, patterns):
        # Releases of torch differ on what becomes of a value too large for e4m3.
        narrowed = [(x.clamp(-448, 448) if kind is NARROW[2] else x).to(kind) for kind in NARROW]
        return [*narrowed, *(t.float() for t in narrowed), *(t.float() for t in patterns)]

    for got, expected in zip(compiled(fn, simd)(x, patterns), fn(x, patterns), strict=True):
        assert_same_bits(got, expected)


@WIDTHS
@pytest.mark.parametrize("widest", [torch.int32, torch.int64])
def test_integers_and_bools_are_exact(simd, widest):
    kinds = [torch.uint8, torch.int8, torch.int16, widest]
    xs = [torch.randint(-(2**62), 2**62, (1003,)).to(kind) for kind in kinds]
    flags, real = torch.rand(1003) < 0.5, torch.rand(1003) * 254 - 127
    real = real.double() if widest is torch.int64 else real

    def fn(xs, flags, real):
        results = [flags.to(real.dtype), real.to(torch.bool) ^ flags, real.signbit()]
        for x, other in zip(xs, xs[1:] + xs[:1], strict=True):
            y, by = other.to(x.dtype), other.to(x.dtype) >> 1 & 71
            results += [y, x * y - x.abs(), x.maximum(y), (x < y) != flags, x.where(flags, y)]
            results += [x << by, x >> by, x.to(real.dtype), real.to(x.dtype), flags.to(x.dtype)]
        return results

    args = xs, flags, real
    for got, expected in zip(compiled(fn, simd)(*args), fn(*args), strict=True):
        assert_same_bits(got, expected)


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_float_operations_on_special_values(simd, dtype):
    values = torch.tensor([*SPECIAL, 1.5, 2.5, 0.49999997, 2.0**52 - 0.5], dtype=dtype)
    x, y = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).T.contiguous()

    def fn(x, y):
        rounded = x.floor(), x.ceil(), x.trunc(), x.round()
        return *rounded, x.copysign(y), x / y, x <= y, x.maximum(y).abs(), x.minimum(y).abs()

    for got, expected in zip(compiled(fn, simd)(x, y), fn(x, y), strict=True):
        assert_same_bits(got, expected)


@WIDTHS
def test_vector_random_numbers_are_the_scalar_stream(simd):
    def draw(fn):
        torch.manual_seed(3)
        return compiled(fn, simd)(torch.zeros(37, 51)), spotweld.explain(fn, torch.zeros(37, 51))

    # The stream follows the logical position, so a transposed result reads it lane by lane.
    rows, along = draw(lambda x: torch.rand(37, 51)[:, 1:] + x[:, 1:])
    columns, across = draw(lambda x: x.view(51, 37)[1:] + torch.rand(37, 51).T[1:])
    assert "stream_" in along.kernels[0].source and "stream_" not in across.kernels[0].source
    assert torch.equal(rows, columns.T)
    assert len(rows.unique()) > 0.99 * rows.numel()
