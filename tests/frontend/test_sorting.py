"""Sorts, selections, searches and categorical draws."""

import pytest
import torch
from support import EXACT, INF, NAN, agree
from torch.export import Dim

import spotweld
from spotweld.frontend import sorting
from spotweld.ir.plan import Invoke, Launch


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
    return tuple(part[..., :k] for part in x.sort(descending=largest, stable=True))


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
