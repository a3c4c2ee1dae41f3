"""Arithmetic, comparisons, activations and casts, over every element type."""

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, FLOATS, INF, INTEGERS, NAN, short_name

UNARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "sigmoid",
    "sqrt", "rsqrt", "reciprocal", "neg", "abs", "floor", "ceil", "trunc", "round", "frac", "sign",
    "square", "isnan", "isinf", "isfinite", "signbit", "relu", "nan_to_num", "logical_not",
)  # fmt: skip
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor")
BINARY = ("add", "mul", "maximum", "minimum", "fmax", "fmin", *COMPARISONS)
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, 7.0, -100.0, 100.0, INF, -INF, NAN)


def each(names, *operands):
    return {name: getattr(torch, name)(*operands) for name in names}


def all_pairs(first, second):
    return first.repeat_interleave(len(second)), second.repeat(len(first))


def extremes(platform, dtype):
    limits = torch.iinfo(dtype)
    values = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 100, limits.max]
    return platform.tensor([v for v in values if v >= limits.min], dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_unary_functions(platform, dtype):
    x = torch.cat([platform.tensor(SPECIAL, dtype), platform.randn(51, dtype=dtype) * 2])
    platform.check(lambda x: each(UNARY, x), x)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_binary_functions_of_floats(platform, dtype):
    names = (*BINARY, "sub", "div", "pow", "atan2", "hypot", "copysign", "fmod", "remainder")

    def fn(a, b):
        return each(names, a, b) | {
            "floor": a.div(b, rounding_mode="floor"),
            "trunc": a.div(b, rounding_mode="trunc"),
            "clamp": a.clamp(b, b + 1),
            "numbers": [a % 0.3, a.fmod(-0.7), torch.remainder(3.3, b)],
            "alpha": a.sub(b, alpha=2),
            "powers": [a**0, a**1, a**2, a**3, a**-1, a**-2, a.abs() ** 0.5, a**1.5, 2**a],
        }

    values = platform.tensor([v for v in SPECIAL if v != 0.3], dtype)
    platform.check(fn, *all_pairs(values, values))


@pytest.mark.parametrize("dtype", INTEGERS, ids=short_name)
@pytest.mark.sampled
def test_integers_wrap_between_operations(platform, dtype):
    def fn(a, b):
        divisor = torch.where((b == 0) | (b + 1 == 0), 5, b)  # eager traps on min // -1
        return (
            each((*BINARY, *BITWISE, "sub", "bitwise_left_shift", "bitwise_right_shift"), a, b),
            each(("floor_divide", "fmod", "remainder", "true_divide"), a, divisor),
            each(("neg", "abs", "sign", "bitwise_not", "square", "relu", "round", "signbit"), a),
            [a.div(divisor, rounding_mode="trunc"), a // 4, a % 8, a**3, a ** (b & 7)],
            [(a + b) // 2, (a - b) > 100, (a * 3).float(), (-a).long(), a + 1 > a, a.clamp(1, 9)],
        )

    values = extremes(platform, dtype)
    platform.check(fn, *all_pairs(values, values))


def test_booleans(platform):
    def fn(a, b):
        others = [~a, a.sign(), torch.where(a, b, ~b), a + 1, a * 0.5, a + True, a.exp(), a / b]
        return each(BINARY + BITWISE, a, b), others

    values = platform.tensor([False, True] * 3)
    platform.check(fn, *all_pairs(values, values))


def test_promotion_between_tensors(platform):
    def fn(*tensors):
        return {
            f"{a.dtype} {b.dtype}": (a + b, a < b)
            for i, a in enumerate(tensors)
            for b in tensors[:i]
        }

    dtypes = (torch.bool, torch.uint8, torch.int8, torch.int64, *FLOATS)
    platform.check(fn, *((platform.randn(19).abs() * 30).to(dtype) for dtype in dtypes))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, *FLOATS[:3]], ids=short_name)
def test_numbers_and_zero_dim_tensors_do_not_widen(platform, dtype):
    def fn(x, whole, real):
        return [(x * y, x + y, x > y, x == y) for y in (3, 2.5, True, whole, real)]

    x = platform.randint(0, 9, 21, dtype=dtype)
    platform.check(fn, x, platform.tensor(4), platform.tensor(1.5, torch.float64))


def test_numbers_beside_halves_keep_their_precision(platform):
    platform.check(lambda x: x / 70000.0, platform.randn(40, dtype=torch.float16) * 1000)
    platform.check(lambda x: x * 1.003, platform.randn(40, dtype=torch.bfloat16), tolerance=EXACT)


def test_casts_between_all_types(platform):
    dtypes = (torch.bool, *INTEGERS, *FLOATS)

    def fn(*tensors):
        return {
            f"{x.dtype} to {dtype}": x.to(dtype, copy=True) for x in tensors for dtype in dtypes
        }

    source = platform.randn(23).abs() * 30
    platform.check(fn, *(source.to(dtype) for dtype in dtypes), tolerance=EXACT)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=short_name)
def test_float8_casts_are_exact(platform, dtype):
    def decode(x):
        return x.float(), x.bfloat16(), x.half(), x.double()

    def encode(x):
        return x.to(dtype), x.to(dtype).float() - x, x.bfloat16().to(dtype), x.half().to(dtype)

    codes = torch.arange(256, device=platform.device).to(torch.uint8).view(dtype)
    platform.check(decode, codes, tolerance=EXACT)
    exact = codes.float()
    ties = (exact[1:] + exact[:-1]) / 2
    ties = torch.cat([ties, platform.tensor([464.0, -464, 61440, -61440])])  # with overflow
    near = [ties.nextafter(ties * 2), ties.nextafter(ties * 0)]
    values = torch.cat([exact, ties, *near, platform.tensor([1e6, -INF])])
    platform.check(encode, values, tolerance=EXACT)

    def saturate(x):
        top = torch.finfo(dtype).max
        return [x.clamp(*ends).to(dtype) for ends in ((-top, top), (-top, None), (-1, top))]

    platform.check(saturate, values.repeat(64), tolerance=EXACT)
    platform.check(encode, values.repeat(64), tolerance=EXACT)  # long enough for vectors


def test_casts_to_halves_round_as_eager(platform):
    def fn(x, wide):
        return [(y.half(), y.bfloat16(), y - y.half(), y - y.bfloat16()) for y in (x, wide)]

    edges = [65519.9, 65520.0, 2.0**-24, 2.0**-25, 1 + 2.0**-11, 1 + 2.0**-8, 3.4e38, 1e-40, NAN]
    x = torch.cat([platform.tensor(edges), platform.randn(40) * 100])
    platform.check(fn, x, x.double(), tolerance=EXACT)


def test_bit_views(platform):
    def fn(x, wide):
        truncated = (x.view(torch.int32) & -65536).view(torch.float32)
        return truncated, (wide * 2).view(torch.int64) >> 52

    platform.check(fn, platform.randn(19), platform.randn(19).double(), tolerance=EXACT)


ACTIVATIONS = (
    F.relu, F.gelu, F.silu, F.leaky_relu, F.elu, F.selu, F.celu, F.softplus, F.mish, F.hardtanh,
    F.logsigmoid, F.softsign, F.relu6, F.softshrink, F.hardshrink,
    torch.tanh, torch.sigmoid, lambda x: F.gelu(x, approximate="tanh"),
)  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=short_name)
@pytest.mark.sampled
def test_activations_and_their_gradients(platform, dtype):
    def fn(x):
        return torch.stack([function(x[i]) for i, function in enumerate(ACTIVATIONS)])

    x = torch.cat([platform.randn(34) * 3, platform.tensor([0.0, 50.0, -50.0])]).to(dtype)
    platform.check(fn, x.repeat(len(ACTIVATIONS), 1).requires_grad_())


def test_hard_activations(platform):
    """Not in float64, where eager multiplies by a sixth that it has rounded to float32."""
    x = torch.cat([platform.randn(34) * 3, platform.tensor([0.0, 50.0, -50.0])])
    platform.check(lambda x: (F.hardswish(x), F.hardsigmoid(x)), x.requires_grad_())


def test_gradients_with_broadcasting_and_symbolic_sizes(platform):
    def fn(a, b, c):
        return (
            torch.lerp(a, b, c.sigmoid()) + torch.addcmul(a, b, c, value=0.5),
            torch.where(a > b, a.sin(), c).masked_fill(b > 1, 2.0) / (b.square() + 1),
            a.sgn() * b,
        )

    calls = [
        (platform.leaf(m, n), platform.leaf(n), platform.leaf(m, 1)) for m, n in ((5, 19), (12, 4))
    ]
    platform.check_calls(fn, calls)


def test_ramps_and_constants(platform):
    def fn(x):
        n, where = x.shape[0], {"device": x.device}
        return (
            torch.arange(n, **where) * 3_000_000_007,
            torch.arange(5, 5 - 3 * n, -3, dtype=torch.int32, **where) // 2,
            torch.arange(n, dtype=torch.float64, **where) / n,
            torch.full_like(x, n) + torch.ones(n, **where) + x.new_zeros(()),
            torch.eye(n, **where) * x,
        )

    def fixed(x):
        where = {"device": x.device}
        ramps = torch.linspace(-1, 2, 7, **where), torch.arange(0, 0.65, 0.1, **where)
        return *ramps, x + torch.tensor([1.0, 2, 3, 4, 5, 6, 7], **where)

    platform.check_calls(fn, [(platform.randn(n),) for n in (7, 33)])
    platform.check(fixed, platform.randn(7))


def test_a_float32_constant_has_only_float32s_digits(platform):
    def fn(x):
        tenth, odd = (x.new_full((), value, dtype=torch.float32) for value in (0.1, 2.0**24 + 1))
        return x * tenth, odd.long() + x.long(), x.new_full((), 1e39).float().double() + x

    platform.check(fn, platform.randn(5, dtype=torch.float64), tolerance=EXACT)


def test_whole_numbers_up_to_a_tensor(cpu):
    def fn(end):
        return torch.linspace(4.3, end, 50, dtype=torch.int64), torch.linspace(4.3, end, 50)

    cpu.check(fn, cpu.tensor(50), options={"compile.fallback": True})


def test_linspace(platform):
    def floats(x):
        counts = (0, 1, 2, x.shape[0])
        return [torch.linspace(-0.3, 7, n, dtype=x.dtype, device=x.device) for n in counts]

    def whole(x):
        ends = ((4.3, 50), (0, 10**9 + 1))
        return [torch.linspace(*pair, 50, dtype=torch.int64, device=x.device) + x for pair in ends]

    platform.check_calls(floats, [(platform.randn(n),) for n in (7, 50)])
    platform.check(whole, platform.randint(0, 9, 50), options={"compile.fallback": True})


def test_foreach_operations(platform):
    def fn(xs, ys):
        torch._foreach_mul_(xs, 0.5)
        torch._foreach_add_(xs, ys, alpha=2)
        torch._foreach_addcdiv_(ys, xs, torch._foreach_exp(xs), [0.1, 0.2, 0.3])
        torch._foreach_lerp_(xs, ys, 0.25)
        largest = torch._foreach_maximum(xs, ys)
        return torch._foreach_pow(2.0, largest), torch._foreach_norm(ys)

    xs, ys = ([platform.randn(*shape) for shape in ((5, 7), (33,), ())] for _ in range(2))
    platform.check(fn, xs, ys)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="eager then rounds twice"
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
def test_scaled_sums_round_once_as_in_eager(cpu, dtype):
    """A last bit decides the byte when a blend of images is truncated."""

    def fn(a, b, c):
        sums = a.add(b, alpha=0.587), a.sub(b, alpha=0.587), a.addcmul(b, c)
        return *sums, a.lerp(b, c), a.lerp(b, 0.3), a.lerp(b, 0.7)

    args = cpu.randn(3, 256, dtype=dtype).unbind()
    torch.testing.assert_close(cpu.compile(fn)(*args), fn(*args), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 6e-7), (torch.float64, 2e-15)])
def test_erfinv_is_accurate_up_to_its_poles(platform, dtype, error):
    tails = 1 - torch.logspace(0, -53, 500, base=2, dtype=torch.float64)
    odd = torch.tensor([0, 1e-30, 1, 1.5, float("inf"), float("nan")])
    x = torch.cat([tails, odd, torch.rand(500)]).to(platform.device, dtype)
    x = torch.cat([x, -x])
    got = platform.compile(lambda x: x.erfinv())(x).double()
    torch.testing.assert_close(got, x.double().erfinv(), rtol=error, atol=0, equal_nan=True)


@pytest.mark.parametrize("sizes", [(3,), (257,), (2, 70000)], ids=str)
def test_an_identity_matrix_of_booleans(platform, sizes):
    def fn(x):
        return x.masked_fill(torch.eye(*sizes, dtype=torch.bool, device=x.device), 5)

    platform.check(fn, platform.randn(sizes[0], sizes[-1]), tolerance=EXACT)


def test_small_powers_are_within_three_ulps(platform):
    def fn(x):
        return x**4, x**5, x**6.0

    special = torch.tensor([0.0, -0.0, 1e-12, -1e12, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([special, 3 * torch.randn(4000)]).to(platform.device)
    for got, exact in zip(platform.compile(fn)(x), fn(x.double()), strict=True):
        torch.testing.assert_close(got, exact.float(), rtol=3 * 2**-23, atol=0, equal_nan=True)
