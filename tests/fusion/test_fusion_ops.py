"""Every operation of spotweld.fusion against torch. Many share a fusion, since builds are slow."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import VIEWS, define, replayed

from spotweld.fusion import DataType, FusionDefinition, FusionError, NotSupported, ops

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
I32, I64 = torch.int32, torch.int64
INF, NAN = math.inf, math.nan


@pytest.fixture(params=["cpu", "cuda"])
def hardware(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def check(cases, *calls, device="cpu", static=False):
    """`cases` maps a name to a function of fusion values and its equal in torch."""
    calls = [[x.to(device) if torch.is_tensor(x) else x for x in call] for call in calls]
    fd = define(lambda *xs: [ours(*xs) for ours, _ in cases.values()], calls[0], static)
    for inputs in calls:
        outputs = fd.validate(inputs)
        for (name, (_, theirs)), output in zip(cases.items(), outputs, strict=True):
            torch.testing.assert_close(
                output, theirs(*inputs), equal_nan=True, msg=lambda m, name=name: f"{name}: {m}"
            )
    again = replayed(fd)
    assert again.fusion == fd.fusion
    for ours, theirs in zip(again.execute(calls[-1]), outputs, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)
    return fd


def wide(x):
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def like(x, result):
    return result.to(x.dtype) if x.is_floating_point() else result


def unary(names, **special):
    table = {name: getattr(torch, name) for name in names.split()} | special
    return {
        name: (lambda x, y, name=name: getattr(ops, name)(x), lambda x, y, f=f: f(wide(x)))
        for name, f in table.items()
    }


def binary(names, **special):
    table = {name: getattr(torch, name) for name in names.split()} | special
    return {
        name: (getattr(ops, name), lambda x, y, f=f: f(wide(x), wide(y)))
        for name, f in table.items()
    }


TESTS = "isfinite isinf isnan isneginf isposinf isreal signbit logical_not"
SHARED = "add sub mul fmod remainder minimum maximum eq ne lt le gt ge logical_and logical_or"
FLOAT_CASES = unary(
    "abs acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 erf erfc erfinv floor frac"
    " lgamma log log10 log1p log2 neg relu reciprocal round rsqrt sign sigmoid sin sinh sqrt tan"
    f" tanh trunc real {TESTS}",
    silu=F.silu,
    erfcinv=lambda x: torch.erfinv(1 - x.double()).to(x.dtype),
) | binary(f"{SHARED} div pow atan2 nextafter floor_divide", truediv=torch.div, mod=torch.fmod)


def floats(*shape, dtype):
    x = torch.randn(shape, dtype=F64)
    x.view(-1)[:6] = torch.tensor([0.0, -0.0, 1.0, INF, -INF, NAN])
    return x.to(dtype)


def test_float_operations(device):
    calls = [(floats(n, m, dtype=F32), torch.randn(m)) for n, m in ((5, 19), (3, 23))]
    check(FLOAT_CASES, *calls, device=device)


@pytest.mark.parametrize("dtype", [BF16, F64], ids=str)
def test_float_operations_on_other_types(dtype, hardware):
    check(
        FLOAT_CASES,
        (floats(7, 5, dtype=dtype).T, floats(7, 5, dtype=dtype).T.flip(0)),
        device=hardware,
    )


@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
def test_integer_operations(dtype, hardware):
    def shifted(x, by):
        bits = 8 * x.itemsize
        pairs = zip(x.flatten().tolist(), by.flatten().tolist(), strict=True)
        return x.new_tensor([a % 2**bits >> b for a, b in pairs]).view(x.shape)

    cases = unary(f"abs neg sign relu ceil round bitwise_not sqrt {TESTS}") | binary(
        f"{SHARED} pow gcd floor_divide bitwise_and bitwise_or bitwise_xor bitwise_left_shift"
        " bitwise_right_shift",
        div=lambda a, b: a.div(b, rounding_mode="trunc"),
        truediv=torch.div,
        mod=torch.fmod,
        logical_right_shift=shifted,
    )
    cases["by zero"] = (lambda x, y: ops.logical_right_shift(x, 0), lambda x, y: x)
    x, y = torch.randint(-50, 50, (6, 14), dtype=dtype), torch.randint(1, 5, (6, 7), dtype=dtype)
    check(cases, (x[:, ::2], y), device=hardware)


def same(function):
    return function, function


def test_operators_selection_and_scalars(device):
    cases = {
        "arithmetic": same(lambda x, i, s, n, b: (2 - x) * s / (1 + abs(x) ** 2) + -x % 3 + n),
        "integers": same(lambda x, i, s, n, b: (~i & 7 | 16 ^ i) << 2 >> 1 + i * 0),
        "floor": same(lambda x, i, s, n, b: i // 3 + 100 // (abs(i) + 1) + n * n),
        "order": same(lambda x, i, s, n, b: (x < 0) & (i >= 2) | (0.5 <= x) ^ (i > n)),  # noqa: SIM300
        "equality": same(lambda x, i, s, n, b: (i == n) | ~(i != i * i) & (x == x)),
        "bare equality": same(lambda x, i, *_: +i != 0),
        "where": (lambda x, i, *_: ops.where(x > 0, i, 0.5), lambda x, i, *_: i.where(x > 0, 0.5)),
        "flag": (
            lambda x, i, s, n, b: ops.where(b, x, s),
            lambda x, i, s, n, b: x if b else x * 0 + s,
        ),
        "lerp": (lambda x, i, s, *_: ops.lerp(x, i, s), lambda x, i, s, *_: x.lerp(i.float(), s)),
        "clamp": (lambda x, i, s, *_: ops.clamp(x, -1, s), lambda x, i, s, *_: x.clamp(-1, s)),
        "clamp above": (lambda x, i, *_: ops.clamp(i, None, 2), lambda x, i, *_: i.clamp(max=2)),
        "threshold": (lambda x, *_: ops.threshold(x, 0.1, 9), lambda x, *_: F.threshold(x, 0.1, 9)),
        "addcmul": (lambda x, i, s, *_: ops.addcmul(x, x, i, s), lambda x, i, s, *_: x + s * x * i),
        "cast": (lambda x, *_: ops.cast(x * 9, DataType.Int32), lambda x, *_: (x * 9).int()),
        "half": (lambda x, *_: ops.cast(x, DataType.Half), lambda x, *_: x.half()),
        "fp8": (
            lambda x, *_: ops.cast(x, DataType.Float8_e4m3fn) + 1,
            lambda x, *_: x.to(torch.float8_e4m3fn).float() + 1,
        ),
        "rounded constant": (
            lambda x, *_: ops.cast(x, DataType.Double) + ops.cast(1e6 / 3, DataType.Float),
            lambda x, *_: x.double() + torch.tensor(1e6 / 3).item(),
        ),
        "set": (lambda x, *_: ops.set(x), lambda x, *_: x),
        "size": same(lambda x, i, s, *_: x / x.size(-1) * (s / 2)),
    }
    calls = [
        (torch.randn(rows, 6), torch.randint(-9, 9, (rows, 6)), s, n, b)
        for rows, s, n, b in ((4, 0.25, 3, True), (5, 0.75, -2, False))
    ]
    assert len(check(cases, *calls, device=device).fec._programs.all) == 1


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("add", ([2], "Half"), ([2], "Half"), "Float"),
        ("add", ([2], "Half"), ([2], "BFloat16"), "Float"),
        ("add", ([2], "Float8_e5m2"), ([2], "Half"), "Float"),
        ("add", ([2], "Float"), ([], "Double"), "Float"),
        ("add", ([2], "Int32"), ([], "Double"), "Double"),
        ("add", ([2], "Int32"), 1, "Int32"),
        ("add", ([2], "Bool"), 1, "Int"),
        ("add", ([2], "Int"), 1.0, "Float"),
        ("add", ([2], "Double"), 1j, "ComplexDouble"),
        ("add", 1, 2.0, "Double"),
        ("div", ([2], "Int"), 2, "Int"),
        ("truediv", ([2], "Int"), 2, "Float"),
        ("lt", ([2], "Half"), 2, "Bool"),
    ],
)
def test_promotion(op, a, b, expected):
    with FusionDefinition() as fd:
        a, b = (
            fd.define_tensor(x[0], dtype=DataType[x[1]]) if type(x) is tuple else x for x in (a, b)
        )
        assert getattr(ops, op)(a, b).dtype() is DataType[expected]


REDUCTIONS = {
    "sum": (lambda x: ops.sum(x, [0, -1], True), lambda x: wide(x).sum((0, 2), keepdim=True)),
    "sum all": (ops.sum, lambda x: wide(x).sum()),
    "sum as": (lambda x: ops.sum(x, DataType.Double), lambda x: x.sum(dtype=F64)),
    "prod": (lambda x: ops.prod(x, dim=2), lambda x: wide(x).prod(2)),
    "max": (lambda x: ops.max(x, 2), lambda x: wide(x).amax(2)),
    "min": (lambda x: ops.min(x, dims=[1]), lambda x: wide(x).amin(1)),
    "cumsum": (lambda x: ops.cumsum(x, -1, 2), lambda x: like(x, wide(x).cumsum(-1) + 2)),
    "cumprod": (lambda x: ops.cumprod(x, 2), lambda x: like(x, wide(x).cumprod(2))),
    "cummax": (lambda x: ops.cummax(x, 2), lambda x: x.cummax(2).values),
    "cummin": (lambda x: ops.cummin(x, 2, 0), lambda x: x.cummin(2).values.clamp(max=0)),
}
MOMENTS = {
    "var": (lambda x: ops.var(x, [2]), lambda x: wide(x).var(2)),
    "biased": (lambda x: ops.var_mean(x, [2], 0, True)[0], lambda x: wide(x).var(2, False, True)),
    "mean": (lambda x: ops.var_mean(x, [2])[1], lambda x: wide(x).mean(2)),
    "m2": (lambda x: ops.welford(x, [2])[1], lambda x: wide(x).var(2) * (x.size(2) - 1)),
    "count": (lambda x: ops.welford(x, [2])[2], lambda x: torch.ones_like(x, dtype=I64).sum(2)),
}


def test_reductions(device):
    calls = [(torch.randn(3, n, 17).half(),) for n in (4, 5)]
    check(REDUCTIONS | MOMENTS, *calls, device=device)


def test_integer_reductions(hardware):
    x = torch.randint(-2, 3, (3, 6, 4), dtype=I32).transpose(1, 2)
    check(REDUCTIONS, (x,), device=hardware, static=True)


def test_views(device):
    fd = check(VIEWS, (torch.randn(5, 12),), (torch.randn(7, 16),), device=device)
    assert len(fd.fec._programs.all) == 1


def test_views_at_the_sizes_that_the_graph_treats_apart():
    cases = {name: VIEWS[name] for name in ("reshape", "slice", "pad", "cat", "flatten")}
    build = [lambda x, ours=ours: ours(x) for ours, _ in cases.values()]
    fd = define(lambda x: [ours(x) for ours in build], [torch.ones(3, 8, dtype=I32)])
    for shape in ((1, 4), (2, 4)):
        x = torch.randint(9, shape, dtype=I32)
        for output, (_, theirs) in zip(fd.execute([x]), cases.values(), strict=True):
            torch.testing.assert_close(output, theirs(x))


def test_indexing_and_creation(device):
    def row(i):
        return ops.select(i, 0, 0)

    cases = {
        "index_select": (
            lambda x, i, n: ops.index_select(x, row(i), 1),
            lambda x, i, n: x[:, i[0]],
        ),
        "gather": (lambda x, i, n: ops.gather(x, i, -1), lambda x, i, n: x.gather(1, i)),
        "take_along_axis": (
            lambda x, i, n: ops.take_along_axis(x, ops.broadcast(row(i), [True, False]), 1),
            lambda x, i, n: x.take_along_dim(i[:1], 1),
        ),
        "scatter": (lambda x, i, n: ops.scatter(x, i, -x, 1), lambda x, i, n: x.scatter(1, i, -x)),
        "scatter 2": (lambda x, i, n: ops.scatter(x, i, 2, 1), lambda x, i, n: x.scatter(1, i, 2)),
        "embedding": (lambda x, i, n: ops.embedding_fwd(i, x), lambda x, i, n: x[i]),
        "iota": (
            lambda x, i, n: ops.iota(n, 3, -2),
            lambda x, i, n: 3 - 2 * i.new_tensor(range(n)),
        ),
        "ramp": (
            lambda x, i, n: ops.iota(n + 1, 0.5, dtype=DataType.Float),
            lambda x, i, n: x.new_tensor(range(n + 1)) + 0.5,
        ),
        "full": (
            lambda x, i, n: ops.full([n, 2], n, DataType.Half),
            lambda x, i, n: x.new_full((n, 2), n, dtype=F16),
        ),
    }
    calls = [(torch.randn(n, n), torch.rand(3, n).argsort(1)[:, :4], n - 2) for n in (6, 7)]
    check(cases, *calls, device=device)


def test_an_index_out_of_range_raises():
    inputs = [torch.randn(4), torch.tensor([0, 4])]
    with pytest.raises(IndexError):
        define(lambda x, i: ops.gather(x, i, 0), inputs).execute(inputs)


def test_library_calls(hardware):
    cases = {
        "matmul": (lambda x, w, b: x @ ops.permute(w, [1, 0]), lambda x, w, b: x @ w.T),
        "vector": same(lambda x, w, b: b @ w),
        "linear": (lambda x, w, b: ops.linear(x * 2, w, b), lambda x, w, b: F.linear(x * 2, w, b)),
        "topk": (
            lambda x, *_: ops.topk(x, 2, 1, False, True)[0],
            lambda x, *_: x.topk(2, 1, False)[0],
        ),
        "places": (lambda x, *_: ops.topk(x, 1)[1], lambda x, *_: x.topk(1)[1]),
        "argsort": (lambda x, *_: ops.argsort(x, 1, True), lambda x, *_: x.argsort(1, True)),
    }
    calls = [(torch.randn(2, n, 6), torch.randn(5, 6), torch.randn(5)) for n in (3, 4)]
    check(cases, *calls, device=hardware)


def test_grouped_matmul(hardware):
    x, w = torch.randn(5, 5, device=hardware), torch.randn(2, 5, 5, device=hardware)
    ends = torch.tensor([2, 5], dtype=I32, device=hardware)
    fd = define(
        lambda x, w, ends: [ops.grouped_mm(a, b, ends) for a, b in ((x, w), (w, x), (x, x))],
        [x, w, ends],
    )
    expected = [
        torch.cat([x[:2] @ w[0], x[2:] @ w[1]]),
        torch.cat([w[0] @ x[:, :2], w[1] @ x[:, 2:]], 1),
        torch.stack([x[:, :2] @ x[:2], x[:, 2:] @ x[2:]]),
    ]
    torch.testing.assert_close(fd.validate([x, w, ends]), expected)
    with pytest.raises(FusionError, match=r"ascend within 5, not \[3, 6\]"):
        fd.execute([x, w, ends + 1])
    with pytest.raises(FusionError, match="offsets must have 2 entries, not 1"):
        fd.execute([x, w, ends[:1]])


def test_attention(hardware):
    def explicit(q, k, v, offsets, scale):
        scores = q @ k.mT * scale + offsets
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    def build(q, k, v, bias, causal):
        masked = ops.sdpfa_fwd(q, k, v, bias, bias > -2, scale=0.3)
        out, normalizer, seed, offset = ops.sdpfa_fwd(q, k, v, dropout_p=0.0, is_causal=causal)
        grads = ops.sdpfa_bwd(q, q, k, v, out, normalizer, 0.0, causal, seed, offset, None)
        return [*masked[:2], out, normalizer, *grads]

    q, k, v = (torch.randn(2, 3, 5, 4, device=hardware, requires_grad=True) for _ in range(3))
    bias = torch.randn(5, 5, device=hardware)
    causal = explicit(q, k, v, torch.full_like(bias, -INF).triu(1), 0.5)
    expected = [*explicit(q, k, v, bias.where(bias > -2, -INF), 0.3), *causal]
    expected += torch.autograd.grad(causal[0], (q, k, v), q)
    inputs = [q, k, v, bias, True]
    fd = define(build, inputs)
    with torch.inference_mode():
        torch.testing.assert_close(replayed(fd).execute(inputs), expected)
    torch.testing.assert_close(fd.validate(inputs), expected)


def test_attention_with_dropout(hardware):
    def build(q, v, p):
        out, normalizer, seed, offset = ops.sdpfa_fwd(q, q, v, dropout_p=p)
        return [out, ops.sdpfa_bwd(v, q, q, v, out, normalizer, p, False, seed, offset)[2]]

    q, v = torch.randn(4, 32, 8, device=hardware), torch.eye(32, device=hardware).repeat(4, 1, 1)
    fd = define(lambda q, v, p: build(q, v, p)[:1], [q, v, 0.25])
    weights = (q @ q.mT / 8**0.5).softmax(-1)
    (first,), (second,) = fd.execute([q, v, 0.25]), fd.execute([q, v, 0.25])
    torch.testing.assert_close(first, weights * (first != 0) / 0.75)
    assert 0.2 < (first == 0).float().mean() < 0.3 and not first.equal(second)
    torch.testing.assert_close(fd.validate([q, v, 0.0]), [weights])
    out, value_gradient = define(build, [q, v, 0.25]).execute([q, v, 0.25])
    torch.testing.assert_close(value_gradient, out.mT)  # so backward drops the same weights
    with pytest.raises(FusionError, match=r"dropout_p must be from 0 to 1, not 1\.5"):
        fd.execute([q, v, 1.5])


def test_scaled_mm(hardware):
    def product(a, b):
        return a.float() @ b.float()

    cases = {
        "whole": (
            lambda a, b, s, rows, bias: ops.scaled_mm(a, b, s, s)[0],
            lambda a, b, s, rows, bias: (product(a, b) * s * s).to(BF16),
        ),
        "rows": (
            lambda a, b, s, rows, bias: ops.scaled_mm(a, b, rows, 2.0, s, bias, 4, DataType.Float)[
                0
            ],
            lambda a, b, s, rows, bias: product(a, b) * rows * 2 * s + 4 * bias,
        ),
    }

    def call(m, k, n):  # small whole numbers, which tensor cores add exactly
        a, b = (torch.randint(-3, 4, (x, k)).to(torch.float8_e4m3fn) for x in (m, n))
        return [
            a,
            b.T if k > 16 else b.T.contiguous(),
            torch.tensor(0.5),
            torch.rand(m, 1),
            torch.randn(n),
        ]

    check(cases, call(5, 32, 48), call(3, 16, 16), call(4, 7, 3), device=hardware)
    inputs = call(4, 7, 3)
    for build, message in (
        (
            lambda a, b, s, rows, bias: ops.scaled_mm(rows, b, s, s),
            "mat1 must be a matrix of Float8",
        ),
        (lambda a, b, s, rows, bias: ops.scaled_mm(a, b, s, rows), r"scale2 .* shape \[1, 3\]"),
        (lambda a, b, s, rows, bias: ops.scaled_mm(a, a, s, s), "inner sizes"),
        (lambda a, b, s, rows, bias: ops.scaled_mm(a, b, a, b), "block scales are not supported"),
    ):
        with pytest.raises(FusionError, match=message):
            define(lambda *xs, build=build: build(*xs)[0], inputs, static=True).execute(inputs)


def test_embedding_with_a_greatest_norm(hardware):
    def expected(i, w, p):
        # On the CPU, since CUDA's leaves rows as they are under the infinity norm.
        return F.embedding(i.cpu(), w.cpu().clone(), max_norm=1.5, norm_type=p).to(w.device)

    cases = {"rows": (lambda i, w, p: ops.embedding_fwd(i, w, None, 1.5, p), expected)}
    picks, table = torch.tensor([[0, 3, 3], [5, 1, 2]]), torch.randn(6, 4)
    check(cases, *([picks, table, p] for p in (2.0, 1.0, INF)), device=hardware)


def test_complex_numbers(hardware):
    cases = {
        "arithmetic": same(lambda z, x: (z * x + 2j) / z - z**2),
        "abs": same(lambda z, x: abs(z)),
        "parts": (lambda z, x: ops.real(z) - ops.imag(z), lambda z, x: z.real - z.imag),
        "complex": (lambda z, x: ops.complex(x, x * 2), lambda z, x: torch.complex(x, x * 2)),
        "isreal": (lambda z, x: ops.isreal(z), lambda z, x: z.isreal()),
        "sum": (lambda z, x: ops.sum(ops.exp(z), 0), lambda z, x: z.exp().sum(0)),
        "var": (lambda z, x: ops.var(z, [0]), lambda z, x: z.var(0)),
        "pad": (lambda z, x: ops.pad(z, [1, 1], 1j), lambda z, x: F.pad(z - 1j, [1, 1]) + 1j),
    }
    check(cases, (torch.randn(3, 4, dtype=torch.complex64), torch.randn(4)), device=hardware)


def test_random_numbers(device):
    def draws(x, seed, offset):
        return [
            ops.rand_like(x),
            ops.randn_like(x),
            ops.uniform(2, 4, x.shape()),
            ops.normal(3, 2, x.shape(), rng_seed=seed, rng_offset=offset, dtype=DataType.Double),
        ]

    x = torch.empty(20000, device=device)
    fd = define(draws, [x, 1, 0])
    torch.manual_seed(1)
    first, second = fd.execute([x, 1, 0]), fd.execute([x, 1, 0])
    moments = [(0.5, 12**-0.5), (0, 1), (3, 2 * 12**-0.5), (3, 2)]
    for output, expected in zip(first, moments, strict=True):
        assert (output.mean().item(), output.std().item()) == pytest.approx(expected, abs=0.06)
    assert list(map(torch.equal, first, second)) == [False, False, False, True]
    torch.manual_seed(1)
    assert list(map(torch.equal, first, replayed(fd).execute([x, 1, 4]))) == [True] * 3 + [False]
    with pytest.raises(NotSupported, match="without reference_outputs"):
        fd.validate([x, 1, 0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, i: ops.add(x, "1"), "ops.add: rhs must be .* not a str"),
        (lambda x, i: ops.add(x, torch.ones(1)), "rhs must be .* not a torch.Tensor"),
        (lambda x, i: ops.add(x, None), "rhs must be a tensor, a scalar or a number, not None"),
        (lambda x, i: x + 2**70, "must fit 64 bits"),
        (lambda x, i: x + ops.permute(x, [1, 0]), r"broadcast, not \[2, 3\] and \[3, 2\]"),
        (lambda x, i: x & i, "must be boolean or integer, not Float and Int"),
        (lambda x, i: -(x > 0), "not Bool"),
        (lambda x, i: ops.imag(x), "must be complex"),
        (lambda x, i: ops.where(x, x, x), "condition must be Bool, not Float"),
        (lambda x, i: ops.cast(x, DataType.Null), "dtype must be a DataType other than Null"),
        (lambda x, i: ops.cast(x, DataType.Float4_e2m1fn), "not supported"),
        (lambda x, i: ops.sum(x, 2), "of rank 2, not 2"),
        (lambda x, i: ops.sum(x, [0, -2]), "must not repeat"),
        (lambda x, i: ops.sum(x, []), "at least one"),
        (lambda x, i: ops.sum(1.0), "arg must be a tensor"),
        (lambda x, i: ops.max(ops.slice(x, [0, 0], [0, 3]), 0), "must not be empty"),
        (lambda x, i: ops.var(i, [0]), "floating-point or complex, not Int"),
        (lambda x, i: ops.var(x, [0], -1), "correction"),
        (lambda x, i: ops.cumsum(x, 0, x), "init must be a scalar"),
        (lambda x, i: ops.broadcast(x, [True, False]), "2 False entries, not 1"),
        (lambda x, i: ops.broadcast_in_dim(x, [3, 2], [1, 0]), "must ascend"),
        (lambda x, i: ops.expand(x, [4, 3]), r"expands to \[4, 3\], not \[2, 3\]"),
        (lambda x, i: ops.reshape(x, [4, -1]), r"elements of \[2, 3\]"),
        (lambda x, i: ops.reshape(x, [-1, -1]), "one -1"),
        (lambda x, i: ops.reshape(x, [1.5, 4]), "must be an integer"),
        (lambda x, i: ops.permute(x, [0]), "2 entries, not 1"),
        (lambda x, i: ops.squeeze(x, [0]), "size 1"),
        (lambda x, i: ops.select(x, 3, 1), "within size 3, not be 3"),
        (lambda x, i: ops.slice(x, [0, 0], [1, 1], [1, 0]), "positive"),
        (lambda x, i: ops.pad(x, [1]), "pairs"),
        (lambda x, i: ops.pad(x, [-2, -2]), "negative size -1"),
        (lambda x, i: ops.cat([]), "at least one"),
        (lambda x, i: ops.cat([x, ops.permute(x, [1, 0])]), "differ only along dimension 0"),
        (lambda x, i: ops.triu(ops.sum(x, 0)), "at least 2"),
        (lambda x, i: ops.gather(x, x, 0), "index must hold integers"),
        (lambda x, i: ops.gather(x, ops.cat([i, i]), 1), "no larger than arg"),
        (lambda x, i: ops.index_select(x, i, 0), "must be a vector"),
        (lambda x, i: ops.scatter(x, i, i, 0), "src must be a Float tensor"),
        (lambda x, i: ops.iota(3, 0.5), "dtype must hold start and step"),
        (lambda x, i: ops.full([-2], 0, DataType.Int), "negative size"),
        (lambda x, i: ops.rand_like(i), "floating-point, not Int"),
        (lambda x, i: ops.normal(0, 1, [2], rng_seed=1), "together"),
        (lambda x, i: x @ x, "inner sizes"),
        (lambda x, i: ops.linear(x, x, x), "bias must have the shape"),
        (lambda x, i: ops.topk(x, 4), "k must be at most 3, not 4"),
        (lambda x, i: ops.topk(x > 0, 1), "arg must hold numbers, not Bool"),
        (lambda x, i: ops.triu(x, 2**70), "ops.triu: diagonal must fit 64 bits"),
        (lambda x, i: ops.scatter(x, i, 1j, 0), "src must be real"),
        (lambda x, i: ops.embedding_fwd(i, x, max_norm=1j), "max_norm must be real"),
        (lambda x, i: ops.grouped_mm(x, x, i, x, x, dtype=DataType.Half), "block scales"),
        (lambda x, i: ops.nv_block_quantize(x), "fp4 operations are not supported"),
        (lambda x, i: x if x > 0 else i, "use ops.where"),
    ],
)
@pytest.mark.parametrize("static", [True, False], ids=["static", "symbolic"])
def test_errors(build, message, static):
    inputs = [torch.ones(2, 3), torch.ones(2, 3, dtype=I64)]
    with pytest.raises(FusionError, match=message):
        define(build, inputs, static).execute(inputs)


def test_every_operation_names_an_argument_that_it_cannot_take():
    for name in ops.__all__:
        parameters = inspect.signature(operation := getattr(ops, name)).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty]
        message = rf"ops\.{name}: (({'|'.join(needed)}) must be .*, not None|.* not supported)"
        with FusionDefinition(), pytest.raises(FusionError, match=message):
            operation(*[None] * len(needed))
