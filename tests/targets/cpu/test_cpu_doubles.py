"""The CPU's float64 vector functions, against mpmath. All of one width are built as one kernel."""

import functools
import math

import mpmath
import pytest
import torch
from cpu_math import BOUNDS, WIDTHS, assert_same_bits, compiled, one_by_one
from support import INF, NAN

EXACT = {
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}
INEXACT = {name: bound for name, bound in BOUNDS.items() if bound} | {"erfc": 6}
SPECIAL = [
    0,
    INF,
    NAN,
    1,
    2,
    3,
    8,
    20,
    5e-324,
    2.0**-1022,
    2.0**20,
    2.0**60,
    1.7976931348623157e308,
]
SPECIAL += [709.7827, 709.7828, 710.4758, 710.4759, 745.13, 745.14, 27.2, 27.3, 1024, 1074, 1075]


def special_values():
    values = torch.tensor(SPECIAL, dtype=torch.float64)
    return torch.cat([values, -values])


def doubles_from_everywhere(count):
    """Special values, any bit patterns, the ranges where functions bend, and places near zeros."""
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator)
    noise = torch.randn(count, dtype=torch.float64, generator=generator)
    fading = noise * torch.logspace(0, -50, count, base=2, dtype=torch.float64)
    quarter_turns = (noise * 2**17).round() * (math.pi / 2)
    spread = (noise * scale for scale in (0.5, 3, 10, 300))
    near = fading, 1 + fading, 2 + fading
    return torch.cat(
        [special_values(), patterns.view(torch.float64), quarter_turns, *spread, *near]
    )


def assert_within(bound, got, name, *args):
    """In units in the last place. At zeros, infinities and NaN, eager is the judge."""
    eager = one_by_one(getattr(torch, name), *args)
    values = torch.stack([eager, *args])
    usual = (values.isfinite() & (values != 0)).all(0)
    torch.testing.assert_close(got[~usual], eager[~usual], rtol=3e-16, atol=5e-324, equal_nan=True)
    zero = (got == 0) & (eager == 0)
    assert torch.equal(got[zero].signbit(), eager[zero].signbit())
    exact = EXACT.get(name) or getattr(mpmath, name.replace("pow", "power"))
    with mpmath.workprec(100):
        for ours, *operands in torch.stack([got, *args], 1)[usual].tolist():
            truth = exact(*map(mpmath.mpf, operands))
            assert abs(ours - truth) <= bound * mpmath.mpf(math.ulp(truth)), f"at {operands}"


@functools.cache
def results_at(simd):
    x = doubles_from_everywhere(100)
    return x, compiled(lambda x: {name: getattr(torch, name)(x) for name in INEXACT}, simd)(x)


@WIDTHS
@pytest.mark.parametrize("name", INEXACT)
def test_function_is_within_its_bound(name, simd):
    x, results = results_at(simd)
    assert_within(INEXACT[name], results[name], name, x)


@WIDTHS
def test_the_commonest_functions_are_close_to_eagers_on_a_dense_sample(simd):
    def fn(x):
        return x.exp(), x.log(), x.tanh(), x.sigmoid()

    edges = [0, INF, NAN, 1, 5e-324, 2.2250738585072014e-308, 709.7827, 709.7828, 745.13, 745.14]
    edges = torch.tensor(edges, dtype=torch.float64)
    patterns = torch.randint(-(2**63), 2**63 - 1, (200_000,)).view(torch.float64)
    ramps = (torch.linspace(-end, end, 200_001, dtype=torch.float64) for end in (3, 750))
    x = torch.cat([edges, -edges, patterns, *ramps])
    for got, eager, bound in zip(compiled(fn, simd)(x), fn(x), (2, 2, 4, 4), strict=True):
        steps = (got.view(torch.int64) - eager.view(torch.int64)).abs()
        assert steps[~eager.isnan()].max() <= bound and got[eager.isnan()].isnan().all()


def pairs_from_everywhere(count):
    x = doubles_from_everywhere(count)
    others = x[torch.randperm(len(x))], x * torch.randn_like(x) ** 3, torch.randn_like(x) * 5
    odd = torch.cartesian_prod(special_values(), special_values())
    return torch.cat([odd, *(torch.stack([x, y], 1) for y in others)]).T.contiguous()


@WIDTHS
def test_angles_and_lengths(simd):
    x, y = pairs_from_everywhere(50)
    angles, lengths = compiled(lambda x, y: (x.atan2(y), x.hypot(y)), simd)(x, y)
    assert_within(1.5, lengths, "hypot", x, y)
    assert_within(3, angles, "atan2", x, y)


@WIDTHS
def test_pow_is_within_its_bound(simd):
    x, y = pairs_from_everywhere(50)
    in_range = (torch.rand_like(x) * 1500 - 760) / x.abs().log()
    x, y = torch.cat([x, x.abs()]), torch.cat([y, in_range])
    assert_within(0.8, compiled(lambda x, y: x**y, simd)(x, y), "pow", x, y)


@WIDTHS
def test_whole_powers_and_their_logarithms_are_exact(simd):
    cases = [(x, y, x**y) for x in range(1, 400) for y in range(54) if x**y == float(x**y) < 2**99]
    x, y, powers = torch.tensor([list(map(float, case)) for case in cases], dtype=torch.float64).T
    x, y, powers = x.contiguous(), y.contiguous(), powers.contiguous()

    def fn(x, y, powers):
        return x**y, y.exp2(), powers.log2(), powers.log10()

    got, of_two, binary, decimal = compiled(fn, simd)(x, y, powers)
    assert torch.equal(got, powers) and torch.equal(of_two[x == 2], powers[x == 2])
    assert torch.equal(binary[x == 2], y[x == 2]) and torch.equal(decimal[x == 10], y[x == 10])


@WIDTHS
def test_remainders_and_whole_quotients_are_eagers(simd):
    def fn(x, y):
        return x.fmod(y), x % y, x // y

    x, y = pairs_from_everywhere(5000)
    # Quotients that round up to a whole number.
    divisors = torch.randn(50_000, dtype=torch.float64)
    multiples = divisors * (torch.randn_like(divisors) * torch.logspace(0, 16, 50_000)).round()
    x, y = torch.cat([x, multiples]), torch.cat([y, divisors])
    for got, eager in zip(compiled(fn, simd)(x, y), one_by_one(fn, x, y), strict=True):
        assert_same_bits(got, eager)


@WIDTHS
def test_gelu_is_eagers(simd):
    x, gelu = torch.linspace(-10, 10, 100_001, dtype=torch.float64), torch.nn.functional.gelu
    torch.testing.assert_close(
        compiled(lambda x: gelu(x), simd)(x), gelu(x), rtol=1e-15, atol=2e-15
    )
