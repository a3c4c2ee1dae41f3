"""Sorts, selections, searches and categorical draws."""

import pytest
import torch
from support import EXACT, INF, NAN, WITH_FALLBACK, agree
from torch.export import Dim

import spotweld
from spotweld.frontend import sorting
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import positions
from spotweld.ir.index import as_expr
from spotweld.ir.plan import Invoke, Launch
from spotweld.ir.sorting import bits_in_use
from spotweld.passes.graph import lower_sorts


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(sorting, "takes_first_of_ties", lambda _: True)


@pytest.fixture
def as_in_a_package(monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(sorting, "is_quicker", lambda *_: True)


def awkward(platform, dtype, *shape):
    """Many ties, and the extremes of the type."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        odd = [NAN, -NAN, INF, -INF, 0.0, -0.0, limits.max, limits.min, limits.tiny / 2]
        pool = torch.cat([torch.tensor(odd, dtype=dtype), torch.randn(shape[-1] // 2, dtype=dtype)])
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pool = torch.tensor(
            [low, high, 0, 1, *torch.randint(low, high, (9,)).tolist()], dtype=dtype
        )
    return pool[torch.randint(len(pool), shape)].to(platform.device)


def stable_top(x, k, largest=True):
    """By the CPU's sort, to which each NaN is the largest value, as it is to `topk` anywhere."""
    return tuple(
        part[..., :k].to(x.device) for part in x.cpu().sort(descending=largest, stable=True)
    )


def steps_of(plan, kind):
    return [step for step in plan.steps if isinstance(step, kind)]


def test_routing_is_generated_with_eagers_gradient(platform, as_on_a_gpu):
    def route(logits):
        weights, experts = logits.softmax(1).topk(4)
        return weights / weights.sum(1, keepdim=True), experts

    plans = platform.plans()
    platform.check(route, platform.randn(5, 60))
    assert len(steps_of(plans[0], Launch)) <= 3 and not steps_of(plans[0], Invoke)
    platform.check(route, platform.leaf(5, 8))


def test_a_cpu_picks_among_ties_as_eager_does(cpu):
    cpu.check(lambda x: tuple(x.topk(4)), cpu.randint(0, 3, 20, 60).bfloat16(), tolerance=EXACT)


def test_long_rows_are_left_to_aten(cpu):
    plans = cpu.plans()
    cpu.check(lambda x: (x.topk(3), x.sort()), cpu.randn(2, 2000))
    calls = {step.call.origin.op for step in steps_of(plans[0], Invoke)}
    assert calls == {"aten.topk.default", "aten.sort.default"}


def test_short_rows_sort_as_in_eager(platform):
    def fn(*rows):
        return [x.sort(dim=n % 2, descending=n > 1, stable=True) for n, x in enumerate(rows)]

    dtypes = torch.float16, torch.float64, torch.uint8, torch.int64
    rows = [awkward(platform, dtype, 12, 19).t() for dtype in dtypes]
    platform.check(fn, *rows, tolerance=EXACT)


@pytest.mark.parametrize(
    ("dtype", "length", "k"),
    [(torch.float32, 100, 3), (torch.bfloat16, 1500, 20), (torch.int8, 700, 200)],
)
def test_ties_go_to_the_first_position(platform, as_in_a_package, dtype, length, k):
    x, largest = awkward(platform, dtype, 2, length), dtype.is_floating_point
    compiled = platform.compile(lambda x: tuple(x.topk(k, largest=largest)))
    agree(compiled, lambda x: stable_top(x, k, largest), x, tolerance=EXACT, strides=False)


def test_one_radix_sort_serves_every_length(platform, as_in_a_package):
    plans = platform.plans()
    calls = [(awkward(platform, torch.float64, n),) for n in (130, 3)]
    platform.check_calls(lambda x: x.sort(stable=True), calls, tolerance=EXACT)
    assert len(plans) == 1 and not steps_of(plans[0], Invoke)


def sorted_by_bits(x, dim=-1, descending=False):
    """What a GPU's stable sort gives."""
    if x.is_cuda or not x.is_floating_point():
        return tuple(x.sort(dim=dim, descending=descending, stable=True))
    bits = x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
    sizes = bits & torch.iinfo(bits.dtype).max
    places = torch.where(bits < 0, -sizes, sizes).argsort(
        dim=dim, descending=descending, stable=True
    )
    return x.gather(dim, places), places


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gpu_sorts_a_nan_by_its_sign(gpu_platform, monkeypatch, dtype):
    monkeypatch.setattr(sorting, "sorts_by_bits", lambda _: True)
    x = awkward(gpu_platform, dtype, 9, 19)
    x[:, 3] = torch.tensor(-1, dtype=torch.int16 if x.itemsize == 2 else torch.int32).view(dtype)
    compiled = gpu_platform.compile(lambda x: (tuple(x.sort(stable=True)), x.sort().values))
    agree(compiled, lambda x: (sorted_by_bits(x), x.sort().values), x, tolerance=EXACT)


@pytest.fixture
def long_rows(gpu_platform, monkeypatch):
    if gpu_platform.name == "shim":
        monkeypatch.setattr(lower_sorts, "is_quicker", lambda _, length: length > 0)
    return gpu_platform


@pytest.mark.parametrize(
    ("dtype", "descending", "kept"),
    [
        (torch.float32, True, slice(1)),
        (torch.float16, False, slice(2)),
        (torch.int8, True, slice(1, 2)),
        (torch.int64, False, slice(2)),
    ],
)
def test_long_rows_get_a_radix_sort(long_rows, dtype, descending, kept):
    def fn(x):
        return tuple(x[1:].t().sort(dim=0, descending=descending, stable=True))[kept]

    plans, x = long_rows.plans(), awkward(long_rows, dtype, 3, 8301 if dtype.itemsize < 8 else 4101)
    wanted = sorted_by_bits(x[1:].t(), 0, descending)[kept]
    torch.testing.assert_close(long_rows.compile(fn)(x), wanted, rtol=0, atol=0, equal_nan=True)
    assert [step.parts[0].kernel.schedule for step in steps_of(plans[0], Launch)] == ["sort"]


@pytest.mark.parametrize(
    ("dtype", "length", "descending", "kept"),
    [
        (torch.float32, 50, True, slice(2)),
        (torch.bfloat16, 256, False, slice(2)),
        (torch.int32, 257, False, slice(1, 2)),
        (torch.uint8, 33, True, slice(1, 2)),
        (torch.float32, 1000, False, slice(1)),
        (torch.int16, 1024, True, slice(2)),
    ],
)
def test_short_rows_get_a_bitonic_sort(long_rows, dtype, length, descending, kept):
    def fn(x):
        return tuple(x[1:].sort(descending=descending, stable=True))[kept]

    plans, x = long_rows.plans(), awkward(long_rows, dtype, 132, length)
    wanted = sorted_by_bits(x[1:], 1, descending)[kept]
    torch.testing.assert_close(long_rows.compile(fn)(x), wanted, rtol=0, atol=0, equal_nan=True)
    assert [step.parts[0].kernel.schedule for step in steps_of(plans[0], Launch)] == ["sort"]


@pytest.mark.parametrize(("length", "dim"), [(1, 0), (9, 1), (24, 0), (70, 1)])
def test_a_median_of_few_elements_is_generated(platform, length, dim):
    """Ties and NaNs have the positions that eager gives on a CPU."""
    plans, x = platform.plans(), platform.randint(-4, 4, 40, length).float()
    x[0, -1] = x[1, 0] = x[2, length // 2 :] = torch.nan
    x[3], x[4, 0] = torch.inf, -torch.inf
    x = x if dim else x.T
    fn = lambda x: (*x.median(dim), *x.median(dim, keepdim=True))  # noqa: E731
    got = [y.cpu() for y in platform.compile(fn, options=WITH_FALLBACK)(x)]
    torch.testing.assert_close(got, list(fn(x.cpu())), rtol=0, atol=0, equal_nan=True)
    assert not steps_of(plans[0], Invoke) or (length > 32 and platform.name != "cuda")


@pytest.mark.parametrize(("mask", "descending", "digits"), [(63, False, 1), (1023, True, 2)])
def test_a_radix_sort_skips_the_bytes_that_are_always_zero(long_rows, mask, descending, digits):
    plans, x = long_rows.plans(), long_rows.randint(-9999, 9999, 1100, 4)
    long_rows.check(
        lambda x: tuple((x & mask).flatten().sort(descending=descending, stable=True)), x
    )
    assert steps_of(plans[0], Launch)[-1].parts[0].kernel.digits == digits


def test_a_radix_sort_of_any_number_of_rows_has_a_gradient(long_rows):
    def fn(x):
        return x.bfloat16().sort(stable=True).values.float().cumsum(-1)

    plans, compiled = long_rows.plans(), long_rows.compile(fn)
    for rows in (2, 3):
        x = long_rows.randint(-3, 3, rows, 4200).float().requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        got, wanted = compiled(x), fn(x)
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y[:, 99].sum(), x) for y in (got, wanted)))
    assert not steps_of(plans[0], Invoke) and len(plans) == 2


def test_a_package_routes_and_sorts_any_number_of_tokens(tmp_path):
    class Router(torch.nn.Module):
        def forward(self, logits):
            return tuple(logits.topk(2).indices.flatten().sort(stable=True))

    shapes = [{0: Dim("tokens")}]
    path = spotweld.export(Router(), (torch.randn(9, 6),), tmp_path / "p", dynamic_shapes=shapes)
    package = spotweld.load(path)
    for logits in (torch.randn(n, 6) for n in (1, 700)):
        torch.testing.assert_close(package(logits), Router()(logits))


@pytest.mark.filterwarnings("ignore:.*non-contiguous")
def test_searches_in_rows_of_symbolic_length(platform):
    def fn(rows, values, sorter):
        shared = torch.bucketize(values, rows[0], right=True, out_int32=True)
        through = torch.searchsorted(rows.flip(1), values[:1].expand_as(values), sorter=sorter)
        return torch.searchsorted(rows, values).sum(1), shared, through

    plans, calls = platform.plans(), []
    for length, count in ((21, 40), (2, 5), (300, 8)):
        rows = awkward(platform, torch.bfloat16, 3, length).sort().values
        values = torch.cat([rows[:, :2], awkward(platform, torch.bfloat16, 3, count)], 1)
        calls.append((rows, values, rows.flip(1).argsort()))
    platform.check_calls(fn, calls)
    assert len(plans) == 1


def test_draws_follow_the_weights(platform):
    def fn(weights):
        return weights.multinomial(1), weights[0].multinomial(4000, True), weights.multinomial(2)

    chances = platform.tensor([0, 0.5, 0.1, 0, 0.4, 0])
    single, many, pairs = platform.compile(fn)((3 * chances).repeat(4000, 1))
    second = chances * ((chances / (1 - chances)).sum() - chances / (1 - chances))
    for drawn, wanted in (
        (single, chances),
        (many, chances),
        *zip(pairs.t(), (chances, second), strict=True),
    ):
        shares = drawn.flatten().bincount(minlength=6) / 4000
        torch.testing.assert_close(shares, wanted, rtol=0.2, atol=0)
    assert (pairs[:, 0] != pairs[:, 1]).all()


def test_bad_weights_are_errors(cpu):
    compiled = cpu.compile(lambda weights: weights.multinomial(1))
    for row in ([0.0, 0.0], [-1.0, -1.0], [2.0, -1.0], [1.0, NAN], [1.0, INF]):
        with pytest.raises(RuntimeError, match="multinomial"):
            compiled(torch.tensor([[1.0, 1.0], row]))
    assert compiled(torch.tensor([[3e38, 3e38], [0, 1e-44]]))[1] == 1


def test_joined_parts_of_few_bits_sort_in_one_pass():
    builder = GraphBuilder()
    ramp = builder.iota(positions((as_expr(9),))[0], "cpu", (as_expr(9),))
    low, high = (builder.map("bit_and", ramp, builder.full_like(ramp, n)) for n in (7, 127))
    assert bits_in_use(builder.concat([low, high], 0, (as_expr(18),))) == 7
    assert bits_in_use(builder.concat([low, ramp], 0, (as_expr(18),))) is None
