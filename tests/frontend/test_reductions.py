"""Reductions, scans, softmax, the norms and the losses."""

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, INF, NAN, short_name

DIMS = {"rows": 2, "columns": 0, "middle": 1, "outer": (0, 2), "all": (0, 1, 2)}


@pytest.mark.parametrize("dims", DIMS.values(), ids=DIMS)
@pytest.mark.sampled
def test_reductions_and_their_gradients(platform, dims):
    def fn(x):
        names = ("sum", "mean", "amax", "amin", "var", "std", "logsumexp")
        return {name: getattr(x, name)(dims) for name in names}, x.norm(2, dims, True)

    platform.check(fn, platform.leaf(11, 13, 37))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64], ids=short_name
)
def test_reductions_of_integers(platform, dtype):
    def along(x, dim):
        counts = x.sum(dim), x.prod(dim), x.sum(dim, dtype=torch.int8), x.count_nonzero(dim)
        return counts, x.any(dim), x.all(dim), tuple(x.max(dim)), tuple(x.min(dim))

    x = platform.randint(-3 if dtype is torch.bool else -(2**31), 2**31, 12, 35, dtype=dtype)
    x[3], x[:, 5], x[7, 7] = 0, 0, 0
    platform.check(lambda x: [along(x, 0), along(x, 1)], x)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_extrema_report_the_first_nan_or_tie(platform, dtype):
    def fn(x):
        return [(tuple(x.max(dim)), x.argmin(dim), x.amin(dim)) for dim in (0, 1)]

    x = platform.randint(-3, 4, 21, 70, dtype=dtype)
    x[0, 0] = x[1, 69] = x[2, 9] = x[2, 40] = x[20, 9] = NAN
    x[3], x[:, 11] = -INF, INF
    platform.check(fn, x)


def test_argmax_counts_positions_in_logical_order(platform):
    def fn(x):
        return x.argmax(), x.t().argmax(), x.flip(1).argmin(1), x[:, :3].argmax(1, keepdim=True)

    platform.check(fn, platform.randint(0, 4, 19, 23, dtype=torch.float32))


def test_one_graph_serves_every_row_length(platform):
    def fn(x):
        return (-x).amax(1), x.argmin(1), (x > 0).all(1), x.softmax(1), x.var(1)

    shapes = ((3, 17), (5, 2), (40, 64), (2, 1031), (3, 40001))
    platform.check_calls(fn, [(platform.randn(*shape).abs() + 1,) for shape in shapes])


def test_one_graph_serves_every_column_length(platform):
    def fn(x):
        return x.mean(0), x.argmax(0), x.std(0)

    platform.check_calls(
        fn, [(platform.randn(*shape),) for shape in ((9, 17), (3000, 3), (2, 520))]
    )


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=short_name)
def test_long_sums_stay_accurate(platform, dtype):
    def fn(x):
        return x.sum(), x.mean(0)

    x = torch.full((1 << 17, 4), 0.1, dtype=dtype, device=platform.device)
    for got, want in zip(platform.compile(fn)(x), fn(x.double()), strict=True):
        torch.testing.assert_close(got, want.to(dtype), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(3, 20000), (20000, 3)])
def test_variance_far_from_zero(platform, shape):
    x, dim = platform.randn(*shape) + 3000, shape.index(20000)
    got = platform.compile(lambda x: x.var(dim))(x)
    torch.testing.assert_close(got, x.double().var(dim).float(), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_of_one_element_or_none(platform):
    def fn(none, one, point):
        return (
            [none.sum(), none.prod(0), none.mean(0), none.var(0), none.any(0), none.all()],
            [one.var(1), one.var(1, correction=0), one.argmax(1), one.softmax(1), one.cumsum(1)],
            [point.sum(0), point.amax(-1), point.log_softmax(0), point.cumprod(0), point.argmin()],
        )

    platform.check(fn, platform.randn(0, 3), platform.tensor([[1.0], [INF]]), platform.randn())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float64], ids=short_name)
def test_scans(platform, dtype):
    def fn(x):
        return x.cumsum(0), x.cumsum(1), (x.sign() + (x == 0)).cumprod(-1), (x > 0).cumsum(1)

    platform.check(fn, platform.randint(-2, 3, 13, 150, dtype=dtype))


def test_a_running_sum_of_halves_rounds_only_its_results(platform):
    x = platform.randint(0, 4, 1031, dtype=torch.bfloat16)
    totals = platform.compile(lambda x: x.cumsum(0))(x)
    assert torch.equal(totals, x.double().cumsum(0).bfloat16())


def test_scans_with_symbolic_sizes_and_gradients(platform):
    calls = [(platform.leaf(*shape, dtype=torch.float64),) for shape in ((3, 9), (2, 9000))]
    platform.check_calls(lambda x: x.sin().cumsum(1) / x.square().sum(1, True), calls)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=short_name)
def test_softmax(platform, dtype):
    def fn(x, y, mask):
        return x.masked_fill(mask, -INF).softmax(-1), y.log_softmax(1)

    mask = platform.randn(12, 37) > 1
    platform.check(fn, *(platform.leaf(3, 12, 37, dtype=dtype) for _ in range(2)), mask)


def test_softmax_of_infinities_and_large_values(platform):
    x = platform.randn(5, 40) * 1e4
    x[0], x[1, 3], x[2, 39], x[3, :39] = -INF, INF, NAN, -INF
    platform.check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.movedim(1, -1), w.shape, w, b),
    "rms": lambda x, w, b: F.rms_norm(x.movedim(1, -1), w.shape, w, 1e-5) + b,
    "group": lambda x, w, b: F.group_norm(x, 3, w, b),
    "group, transposed": lambda x, w, b: F.group_norm(x.mT.contiguous().mT, 3, w, b).view(-1),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "weight": lambda x, w, b: torch._weight_norm(x[0] + b[:, None], w[:, None]),
    "normalize": lambda x, w, b: F.normalize(x * w[:, None] + b[:, None]),
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in NORMS), ("layer", True), ("group", True)]
)
@pytest.mark.sampled
def test_norms(platform, name, dynamic):
    x, weight, bias = platform.leaf(4, 12, 19), platform.leaf(12), platform.leaf(12)
    platform.check(NORMS[name], x, weight, bias, dynamic=dynamic)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_its_running_statistics(platform, training):
    def fn(x, mean, variance, weight, bias):
        return F.batch_norm(x, mean, variance, weight, bias, training).relu()

    x = platform.randn(4, 6, 5, 7)
    x = x.contiguous(memory_format=torch.channels_last) if training else x
    statistics = platform.randn(6), platform.randn(6).exp()
    platform.check(fn, x.requires_grad_(), *statistics, platform.leaf(6), platform.leaf(6))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 3, 2), (1, 0, 2, 3), (0, 2, 3, 1)])
@pytest.mark.sampled
def test_batch_norm_of_a_permuted_tensor_has_eagers_layout(cpu, order, dynamic):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance), F.batch_norm(x, None, None, training=True)

    x = torch.empty_permuted((4, 6, 5, 7), order).normal_().requires_grad_()
    cpu.check(fn, x, cpu.randn(6), cpu.randn(6).exp(), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cross_entropy(platform, dynamic):
    def fn(scores, labels, weight):
        return (
            F.cross_entropy(scores, labels),
            F.cross_entropy(scores, labels, weight, reduction="none", label_smoothing=0.1),
        )

    labels = platform.randint(0, 37, 12)
    labels[[2, 7]] = -100
    platform.check(fn, platform.leaf(12, 37), labels, platform.randn(37).abs(), dynamic=dynamic)


def test_weighted_loss_of_one_unbatched_example(platform):
    def fn(scores, label, weight):
        return F.nll_loss(scores, label, weight, reduction="sum")

    platform.check(fn, platform.leaf(5), platform.tensor(3), platform.randn(5))


def test_other_losses(platform):
    def fn(x, y):
        losses = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits
        return [loss(x, y) for loss in losses]

    platform.check(fn, platform.leaf(7, 19), platform.randn(7, 19).sigmoid())


def test_running_extrema_take_the_last_of_equals(platform):
    x = platform.randint(-3, 4, 4, 70).float()
    x[1, 9] = x[1, 40] = torch.nan
    platform.check(lambda x: (x.cummax(1), x.nan_to_num().long().cummin(0)), x.requires_grad_())


@pytest.mark.parametrize("length", [1, 40])
def test_a_reduction_that_turns_out_to_be_unread(platform, length):
    def picked_among_equals(x):
        twice = torch.stack([x, x], -1)
        return twice.gather(-1, (twice * x[:, None]).argmax(-1, True))

    def cut_away(x, rows):
        return torch.cat([(rows * x[:, None]).sum(1), x * 2]).view(2, -1).flip(0)[:1] + 1

    x = platform.randn(length + 1)
    platform.check(picked_among_equals, x)
    platform.check(cut_away, x, platform.randn(length + 1, 20))


def test_a_lookup_whose_places_all_hold_one_value(platform):
    def fn(x, table):
        pair = table[torch.stack([x, x], -1).long() % 3].flatten(-2)
        square = torch.stack([pair, pair])
        return square.gather(1, square.argmax(1, True))

    platform.check(fn, platform.tensor([2.0]), platform.tensor([5, 6, 7]))


def test_logcumsumexp_spans_any_range(platform):
    def fn(x):
        return x.logcumsumexp(1), x.logcumsumexp(0)

    x = platform.randn(7, 70)
    x[1] *= 1000
    x[2] = x[2].abs().cumsum(0) * 20
    platform.check(fn, x[3:].clone().requires_grad_())
    x[3, :20], x[4, 9::9], x[5, 30], x[6, 8] = -torch.inf, torch.inf, torch.nan, -torch.inf
    platform.check(fn, x)
