"""Random numbers: their distributions, their seeds, and their reuse in the backward pass."""

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, WITH_FALLBACK, short_name
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

COUNT = 20_000
FIVE_SIGMA = 5 / COUNT**0.5


def distance(sample, cdf):
    """Kolmogorov's statistic. For `COUNT` fair draws it is below 0.02 all but once in a million."""
    ordered = sample.double().flatten().sort().values.cpu()
    return (cdf(ordered) - (torch.arange(len(ordered)) + 0.5) / len(ordered)).abs().max()


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_distributions(platform, dtype):
    def fn(x):
        filled = x.clone().uniform_(-2, 6), x.clone().normal_(1, 3), x.clone().exponential_(2)
        return torch.rand_like(x), torch.randn_like(x), *filled

    unit, normal, wide, shifted, waits = platform.compile(fn)(platform.randn(COUNT, dtype=dtype))
    assert {unit.dtype, normal.dtype, wide.dtype, shifted.dtype, waits.dtype} == {dtype}
    assert unit.min() >= 0 and unit.max() < 1 and wide.min() >= -2 and wide.max() < 6
    assert waits.min() > 0 and waits.isfinite().all()
    assert distance(unit, lambda v: v) < 0.02
    assert distance(normal, torch.special.ndtr) < 0.02
    assert distance(wide, lambda v: (v + 2) / 8) < 0.02
    assert distance(shifted, lambda v: torch.special.ndtr((v - 1) / 3)) < 0.02
    assert distance(waits, lambda v: 1 - (-2 * v).exp()) < 0.02


def test_further_distributions(platform):
    def fn(x):
        normal = torch.normal(2.0, 0.5, x.shape, device=x.device)
        return normal, x.clone().log_normal_(0, 1), x.clone().cauchy_(), x.clone().geometric_(0.25)

    normal, log_normal, cauchy, tries = platform.compile(fn)(platform.randn(COUNT))
    assert distance(normal, lambda v: torch.special.ndtr((v - 2) * 2)) < 0.02
    assert distance(log_normal.log(), torch.special.ndtr) < 0.02
    assert distance(cauchy, lambda v: 0.5 + v.atan() / torch.pi) < 0.02
    assert (tries == 1).float().mean().item() == pytest.approx(0.25, abs=FIVE_SIGMA / 2)


def test_geometric_draws_of_integers(platform):
    draws = platform.compile(lambda x: x.clone().geometric_(0.25))(platform.randint(0, 1, 20_000))
    assert draws.dtype is torch.int64 and draws.min() == 1
    assert abs(draws.double().mean() - 4) < 0.1


def test_discrete_distributions(platform):
    def fn(p):
        dice = torch.randint(-2, 4, p.shape, device=p.device)
        return dice, torch.randint_like(p, 6), torch.bernoulli(p), p.clone().bernoulli_(0.9)

    p = torch.full((COUNT,), 0.3, device=platform.device)
    dice, more_dice, coins, loaded = platform.compile(fn)(p)
    for faces in (dice + 2, more_dice.long()):
        assert (faces.bincount() / COUNT).tolist() == pytest.approx([1 / 6] * 6, abs=FIVE_SIGMA / 2)
    assert [coins.mean().item(), loaded.mean().item()] == pytest.approx(
        [0.3, 0.9], abs=FIVE_SIGMA / 2
    )


def test_draws_are_independent_and_follow_the_seed(platform):
    compiled = platform.compile(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]))
    x = platform.randn(COUNT)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    correlations = torch.cat([first, second, first.roll(1, 1)]).corrcoef().triu(1)
    assert correlations.abs().max() < FIVE_SIGMA


def test_a_draw_is_the_same_wherever_it_is_read(platform):
    def fn(x):
        noise = torch.rand_like(x)
        return noise + 0, noise.t().contiguous(), noise.sum(0), noise[1:, ::3] + 0

    noise, transposed, total, part = platform.compile(fn, dynamic=True)(platform.randn(13, 37))
    assert torch.equal(transposed, noise.t()) and torch.equal(part, noise[1:, ::3])
    torch.testing.assert_close(total, noise.sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d])
def test_dropout_uses_one_mask_in_both_passes(platform, dropout, dtype):
    compiled = platform.compile(lambda x: dropout(x, 0.75), dynamic=True)
    for shape in ((100, 200, 3), (201, 100, 5)):
        x = torch.ones(shape, dtype=dtype, device=platform.device, requires_grad=True)
        y = compiled(x)
        y.sum().backward()
        assert y.unique().tolist() == [0, 4] and torch.equal(x.grad, y)
        assert (y == 0).float().mean().item() == pytest.approx(0.75, abs=FIVE_SIGMA / 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_keeps_the_layout_of_its_input(platform, dynamic):
    def fn(x):
        return F.dropout(x.transpose(0, 2), 0.5).transpose(0, 2).view(-1)

    x = torch.ones(6, 5, 4, device=platform.device, requires_grad=True)
    y = platform.compile(fn, dynamic=dynamic)(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 2] and torch.equal(x.grad.flatten(), y)


def test_dropout_that_keeps_all_or_nothing(platform):
    def fn(x):
        return F.dropout(x, 0.0) * 2, F.dropout(x, 1.0), F.dropout(x, 0.5, training=False) + 1

    platform.check(fn, platform.leaf(5, 7))


@pytest.mark.parametrize("dynamic", [False, True])
def test_checkpointing_replays_the_draws(platform, dynamic):
    def block(x):
        return F.dropout(x, 0.5) * torch.rand_like(x)

    def fn(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    x = torch.ones(50, 400, device=platform.device, requires_grad=True)
    compiled = platform.compile(fn, dynamic)
    y, later = compiled(x), compiled(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)
    assert (y != 0).float().mean().item() == pytest.approx(0.25, abs=FIVE_SIGMA / 2)
    assert not torch.equal(y, later)


def test_checkpointing_replays_what_aten_draws(platform):
    def block(x):
        return x * torch.poisson(torch.full_like(x, 4))

    x = torch.ones(50, device=platform.device, requires_grad=True)
    y = platform.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), options=WITH_FALLBACK
    )(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and y.std() > 1


def test_draws_that_aten_makes_keep_their_order(platform):
    def fn(x):
        first = torch.randperm(9, device=x.device)
        return torch.randperm(9, device=x.device) * 2, first + 1

    x, compiled = platform.randn(3), platform.compile(fn, options=WITH_FALLBACK)
    torch.manual_seed(1)
    got = compiled(x)
    torch.manual_seed(1)
    torch.testing.assert_close(got, fn(x))


def noisy(x):
    """Linear in x, so that at ones the gradient of its sum is its result."""
    return F.dropout(x, 0.4) * torch.rand_like(x)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_memory_budget": 0.0},
        {"activation_memory_budget": 0.05},
        {"aggressive_recomputation": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"numerics.eager_rng": True}], ids=["ours", "eagers"])
def test_recomputing_to_save_memory_draws_nothing_new(device_platform, settings, options):
    def fn(x):
        rate = torch.full_like(x, 3.0)
        return noisy(noisy(x)) * torch.randn(32, device=x.device) * torch.poisson(rate)

    x = torch.ones(32, 32, device=device_platform.device, requires_grad=True)
    with torch._functorch.config.patch(settings):
        y = device_platform.compile(fn, options=WITH_FALLBACK | options)(x)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y)


def test_a_memory_budget_saves_only_the_seed_of_a_dropout(cpu):
    x, sizes = cpu.leaf(32, 32), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id)
    with torch._functorch.config.patch(activation_memory_budget=0.0), hooks:
        cpu.compile(lambda x: F.dropout(x.sin().exp(), 0.4).cos())(x)
    assert sorted(sizes) == [1, x.numel()]


def in_a_branch(x):
    return torch.cond(x.sum() > 0, noisy, lambda x: x * 2, (x,))


def in_a_loop(x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, noisy(x)), (start, x))[1]


CONTROL_FLOW = {
    "cond": in_a_branch,
    "nested": lambda x: torch.cond(x.sum() < 0, lambda x: x * 2, in_a_branch, (x,)),
    "while_loop": in_a_loop,
    "map": lambda x: map_rows(noisy, x),
    "scan": lambda x: scan(lambda total, row: (total + row, noisy(row)), x[0] * 0, x)[1],
    "region": torch.compiler.nested_compile_region(lambda x: noisy(x)),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_draws_once_for_both_passes(device_platform, name):
    x = torch.ones(4, 32, device=device_platform.device, requires_grad=True)
    compiled = device_platform.compile(CONTROL_FLOW[name], options=WITH_FALLBACK)
    y = compiled(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)
    assert not torch.equal(y, compiled(x))
