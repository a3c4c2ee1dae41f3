"""Sizes and Python numbers that change between calls, or that depend on data."""

import pytest
import torch
from support import FLOATS, WITH_FALLBACK, agree, short_name


@pytest.fixture
def capture_scalars():
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


def test_one_graph_serves_all_sizes(platform):
    def fn(x):
        return (x - x.mean(1, True)).t().flatten()[1:] / x.shape[1] ** 0.5, x.shape[0] * 2 + 1

    plans = platform.plans()
    platform.check_calls(fn, [(platform.randn(*s),) for s in ((5, 7), (2, 64), (33, 3), (8, 8))])
    assert len(plans) == 1


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_python_floats_are_arguments(platform, dtype):
    plans, x = platform.plans(), platform.randn(37, dtype=dtype)
    calls = [(x, scale) for scale in (0.1, -2.003, 1e-3, 70000.0)]
    platform.check_calls(lambda x, scale: (x / 8 * scale, x / (scale * 2)), calls)
    assert len(plans) == 1


def test_python_integers_are_arguments(platform):
    def fn(x, counts, n):
        return x * n + n // 3, counts // (n % 5 + 1) - n, counts > n, x.new_full((3,), n)

    x, counts = platform.randn(9), platform.randint(-50, 50, 9)
    platform.check_calls(fn, [(x, counts, n) for n in (7, 22, -9, 2**40 + 3)])


def test_python_integers_as_positions(platform):
    def fn(x, at, length):
        return x[at] * 2, x[:, at:][:, :length] + 1, x.roll(at, 1), x.triu(at)

    x = platform.randn(9, 12)
    platform.check_calls(fn, [(x, *rest) for rest in ((2, 4), (5, 3), (-3, 2), (8, 40))])


def test_backward_that_gets_a_size_only_inside_another(platform):
    calls = [(platform.leaf(*shape),) for shape in ((4, 6), (7, 3))]
    platform.check_calls(lambda x: torch.nn.functional.pad(x, (1, 2)).diag_embed(2), calls)


def test_sizes_that_reach_one_and_zero(platform):
    def fn(x):
        tail = x[:, 2:]
        return tail.exp().sum(1), tail.softmax(1), torch.cat([tail, x], 1).mean(1), tail.cumsum(1)

    platform.check_calls(fn, [(platform.randn(5, n),) for n in (9, 3, 2, 20)])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, one, picks: x * one.sin(),
        lambda x, one, picks: one.expand_as(x).exp() + x.clone().copy_(one),
        lambda x, one, picks: x[picks[8::8], picks] * 2,
    ],
)
def test_a_symbolic_size_that_is_one_broadcasts(platform, use):
    def fn(x):
        return use(x, x[:, 8::8], torch.arange(x.shape[1], device=x.device))

    platform.check_calls(fn, [(platform.leaf(*shape),) for shape in ((20, 12), (21, 14))])


@pytest.mark.usefixtures("capture_scalars")
def test_sizes_that_depend_on_data(platform):
    def fn(x, cutoff):
        chosen = x[x[:, 0] > cutoff]
        return chosen.softmax(1), chosen.sum(0), torch.cat([chosen, x]).mean(1), chosen.shape[0]

    plans, x = platform.plans(), platform.randn(20, 11)
    x[:, 0] = torch.arange(20)
    calls = [(x, platform.tensor(cutoff)) for cutoff in (4.5, 99.0, 18.5, -1.0)]
    platform.check_calls(fn, calls, dynamic=False, options=WITH_FALLBACK)
    assert len(plans) == 1


@pytest.mark.usefixtures("capture_scalars")
def test_gradients_through_sizes_that_depend_on_data(platform):
    def fn(x, weight):
        (rows,) = torch.where(x[:, 0] > 0)
        return torch.zeros_like(x).index_add(0, rows, (x[rows] @ weight).relu())

    calls = [(platform.leaf(12, 6), platform.leaf(6, 6)) for _ in range(2)]
    platform.check_calls(fn, calls, dynamic=False, options=WITH_FALLBACK)


@pytest.mark.usefixtures("capture_scalars")
def test_numbers_read_from_tensors(platform):
    def fn(x, counts):
        largest, total, is_any = x.max().item(), counts.sum().item(), (counts > 5).any().item()
        return x / largest + total, counts * (total // 2), x * is_any, torch.arange(abs(total))

    calls = [(platform.randn(9), platform.tensor(counts)) for counts in ([1, 7], [-9, 2], [0, 0])]
    platform.check_calls(fn, calls, dynamic=False)


@pytest.mark.usefixtures("capture_scalars")
def test_asserts_on_sizes_come_before_their_use(platform):
    def fn(x, lengths):
        first, second = lengths.tolist()
        return [part.sum(0) for part in x.split([first, second])]

    compiled, x = platform.compile(fn), platform.randn(10, 3)
    for lengths in ([3, 7], [10, 0], [1, 9]):
        agree(compiled, fn, x, platform.tensor(lengths))
    for lengths in ([3, 2**40], [-1, 11], [4, 4]):
        with pytest.raises(RuntimeError, match=r"Runtime assertion failed|Invalid value range"):
            compiled(x, platform.tensor(lengths))


@pytest.mark.usefixtures("capture_scalars")
def test_an_assert_that_nothing_else_needs_is_kept(platform):
    def fn(x, count):
        total = count.sum().item()
        torch._check(total <= x.shape[0])
        return x * total

    compiled, x = platform.compile(fn, dynamic=True), platform.randn(6)
    agree(compiled, fn, x, platform.tensor([2, 4]))
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        compiled(x, platform.tensor([3, 4]))


def test_an_input_marked_unbacked(platform):
    def fn(x):
        return x.sum(0), x.softmax(1)

    plans, compiled = platform.plans(), platform.compile(fn)
    for rows in (6, 1, 0):
        x = platform.randn(rows, 10)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        torch.testing.assert_close(compiled(x), fn(x))
    assert len(plans) == 1


def test_a_gradient_scaled_by_a_size_that_was_padded_to_a_multiple(platform):
    def fn(x):
        padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % 8))
        return torch.nn.functional.mse_loss(padded, padded * 2)

    platform.check_calls(fn, [(platform.leaf(5, width),) for width in (19, 30, 16)])
