"""Gathers, embeddings, scatters and indexed writes, and what a bad index does."""

import pytest
import torch
import torch.nn.functional as F
from shim import DeviceFault
from support import FLOATS, PLATFORMS, WITH_FALLBACK, short_name

from spotweld.ir.kernel import Bind
from spotweld.ir.plan import Allocate, Launch


@pytest.mark.parametrize("dynamic", [False, True])
def test_reads_and_their_gradients(platform, dynamic):
    def fn(x, rows, columns):
        return {
            "adjacent": x[:, rows[:, None], columns - 4],
            "apart": x[-rows, :, rows].exp(),
            "index_select": x.index_select(2, columns.int()),
            "gather": x.gather(1, rows.expand(2, 4, -1)).sum(1),
            "nested": x[0, 0][columns[rows]],
            "take": x.mT.take(columns - 4) + x.take(rows[0]),
        }

    rows, columns = platform.randint(0, 5, 3), platform.randint(0, 7, 9)
    platform.check(fn, platform.leaf(5, 6, 7), rows, columns, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_embedding(platform, dtype):
    def fn(table, tokens):
        return F.embedding(tokens, table, padding_idx=2) * 2

    calls = [(platform.leaf(11, 24, dtype=dtype), platform.randint(0, 11, 2, n)) for n in (9, 5)]
    platform.check_calls(fn, calls)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, *FLOATS[1:]], ids=short_name)
def test_colliding_writes_combine(platform, dtype):
    def fn(bins, slot, weight):
        return (
            bins.scatter_add(0, slot, weight),
            bins.index_put((slot - 9,), weight, accumulate=True),
            bins.scatter_reduce(0, slot, weight, "amin"),
            bins.scatter_reduce(0, slot, weight, "amax", include_self=False),
        )

    bins, weight = (platform.randint(0, 5, n, dtype=dtype) for n in (9, 70))
    platform.check(fn, bins, platform.randint(0, 7, 70), weight)


def test_means_and_products_of_colliding_writes(platform):
    def fn(bins, slot, weight):
        means = bins.scatter_reduce(1, slot, weight, "mean", include_self=False)
        return means, bins.scatter_reduce(1, slot, weight, "prod")

    platform.check(fn, platform.randn(3, 6), platform.randint(0, 5, 2, 9), platform.randn(3, 10))


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_and_their_gradients(platform, dynamic):
    def fn(x, picks, part):
        put = x.clone()
        put[:, -picks - 1] = part.sin()
        put[x > 1] = 0.5
        return (
            put.scatter(1, picks.expand(x.shape[0], -1), part),
            x.index_copy(1, picks, part).index_fill(1, picks[:2], 3.0),
            x.index_add(1, picks // 2, part, alpha=2),
        )

    picks = platform.tensor([6, 0, 3, 2])
    platform.check(fn, platform.leaf(5, 7), picks, platform.leaf(5, 4), dynamic=dynamic)


def test_writes_by_mask_and_by_flat_position(platform):
    def fn(x, mask, source, places):
        return x.masked_scatter(mask, source), x.t().put(places, source[0]) + x.take(places).sum()

    mask, places = platform.tensor([[True], [False], [True], [True]]), platform.tensor([7, -1, 0])
    platform.check(fn, platform.leaf(4, 5), mask, platform.leaf(6, 3), places, dynamic=True)


def test_indices_from_python_lists(platform):
    def fn(x):
        y = x[:, [2, 0, -1]].sin()
        y[[0, 3]] = x[:2, :3]
        return y

    platform.check(fn, platform.leaf(4, 5))


def test_filling_a_transposed_tensor_at_negative_positions(platform):
    def fn(x, picks, value):
        return x.t().index_fill(-1, picks, 2.0), x.index_fill(1, picks, value)

    platform.check(fn, platform.leaf(4, 5), platform.tensor([-1, 2, -4]), platform.randn())


def test_a_filling_gets_the_gradient_of_each_place_once(platform):
    x, picks = platform.leaf(4, 5), platform.tensor([0, 1, 1, 3, 0])
    platform.check(torch.index_fill, x, 1, picks, platform.leaf(), options=WITH_FALLBACK)


def test_one_hot_and_empty_indices(platform):
    def fn(x, picks, none):
        return F.one_hot(picks, 7), x[none], x.index_put((none,), x[:0])

    picks = platform.randint(0, 5, 6)
    platform.check(fn, platform.randn(5, 3), picks, picks[:0])


def _put(cache, position, new):
    cache[:, :, position] = new


def _copy(cache, position, new):
    cache.index_copy_(2, position, new)


def _slice(cache, position, new):
    cache[:, :, 5:7] = new


def _select(cache, position, new):
    cache[1, :, 5:7] = new[0]


def _window(cache, position, new):
    cache[1:, :, 8:40][:, :, position] = new[1:]


def _scatter(cache, position, new):
    cache.scatter_(2, position[:, None].expand_as(new), new)


@pytest.mark.parametrize(
    ("write", "dynamic"),
    [
        (_put, False),
        (_copy, True),
        (_slice, True),
        (_select, False),
        (_window, True),
        (_scatter, False),
    ],
)
@pytest.mark.sampled
def test_a_cache_is_written_in_place(platform, write, dynamic):
    def step(cache, position, new):
        write(cache, position, new * 2)
        return cache @ new.transpose(2, 3), cache[:, :, :12]

    plans, cache = platform.plans(), platform.randn(3, 4, 64, 8)
    position, new = platform.tensor([9, 3]), platform.randn(3, 4, 2, 8)
    library_gemm = {"fusion.matmul": False}  # or its kernel, which reads all of it, would count
    platform.check(step, cache, position, new, dynamic=dynamic, options=library_gemm)
    (plan,) = plans
    sizes = [step.buffer.span.hint for step in plan.steps if isinstance(step, Allocate)]
    for launch in (step for step in plan.steps if isinstance(step, Launch)):
        sizes += [
            part.kernel.extents[2].hint * part.kernel.extents[1].hint for part in launch.parts
        ]
    assert max(sizes) <= new.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bags_of_embeddings(device_platform, dtype):
    def fn(table, picks, starts):
        return F.embedding_bag(picks, table, starts, mode="sum") * 2

    p = device_platform
    p.check(fn, p.leaf(10, 5, dtype=dtype), p.randint(0, 10, 5), p.tensor([0, 2, 2]))


def test_a_cache_is_read_before_and_after_its_update(platform):
    def step(cache, position):
        old, total = cache[position], cache.sum(0)
        cache[position] = cache[position - 1] + 1
        cache[position + 1] += old
        return old, total, cache.sum(0)

    platform.check(step, platform.randn(20, 16), platform.tensor([4, 5, 11]))


BAD_ACCESSES = {
    "index": lambda x, picks: x[picks] * 2,
    "embedding": lambda x, picks: F.embedding(picks, x).sum(1),
    "index_put": lambda x, picks: x.index_put((picks,), x[0]),
    "scatter_add": lambda x, picks: x[:, 0].scatter_add(0, picks, picks.float()),
    "cross_entropy": lambda x, picks: F.cross_entropy(x.t()[:1].expand(len(picks), -1), picks),
}


@pytest.mark.parametrize("name", BAD_ACCESSES)
@pytest.mark.parametrize(("target", "error"), [("cpu", IndexError), ("shim", DeviceFault)])
def test_a_bad_index_raises_and_the_next_call_works(target, error, name):
    platform, fn = PLATFORMS[target](), BAD_ACCESSES[name]
    x, good = platform.randn(10, 4), platform.randint(0, 10, 19)
    compiled = platform.compile(fn)
    for bad in (10, -11, 2**32, -(2**63)):
        with pytest.raises(error, match="index out of"):
            compiled(x, good.index_fill(0, torch.tensor(18), bad))
    torch.testing.assert_close(compiled(x, good), fn(x, good))


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("four_threads")
def test_faults_on_any_thread_are_raised(cpu):
    compiled = cpu.compile(lambda x, picks: x[picks] % x)
    x, picks = cpu.randint(1, 9, 200_000, dtype=torch.int32), cpu.randint(0, 9, 200_000)
    for position in map(torch.tensor, (0, 123_456, 199_999)):
        with pytest.raises(IndexError, match=r"test_indexing\.py:\d+"):
            compiled(x, picks.index_fill(0, position, 200_000))
        with pytest.raises(ZeroDivisionError):
            compiled(x.index_fill(0, position, 0), picks)
    assert torch.equal(compiled(x, picks), x[picks] % x)


@pytest.mark.parametrize("then", [torch.neg, torch.sum, lambda x: x.sum(1), lambda x: x.sum(0)])
def test_nothing_divided_by_zero_is_no_fault(cpu, then):
    def fn(x):
        part = x.diagonal(-2)[None]  # whose length stays symbolic when it is zero
        return then(part % part.shape[1])

    cpu.check_calls(fn, [(cpu.randint(1, 9, rows, 7),) for rows in (2, 6)])


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, zeros: x.gather(1, zeros),
        lambda x, zeros: x.gather(1, zeros).sum(1),
        lambda x, zeros: x[:, zeros[0] - 1],
        lambda x, zeros: x.scatter_add(1, zeros, x),
    ],
)
def test_looking_up_nothing_in_nothing_is_no_fault(platform, look_up):
    def fn(x):
        part = x.diagonal(-2)[None]
        return look_up(part, torch.zeros_like(part).long())

    platform.check_calls(fn, [(platform.randn(rows, 7),) for rows in (2, 6)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=short_name)
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.fmod, lambda a, b: a % 0])
def test_integer_division_by_zero_raises_on_the_cpu(cpu, divide, dtype):
    a = cpu.randint(0, 3, 40, dtype=dtype)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        cpu.compile(lambda a, b: divide(a, b))(a + 1, a)


def test_binary_search(platform):
    def fn(rows, x):
        last = torch.searchsorted(rows, x, right=True, out_int32=True)
        return last, torch.bucketize(x[:, 1:].long(), rows[1]), torch.bucketize(x[0, 1], rows[0])

    rows, x = platform.randint(-4, 5, 3, 11).float().sort().values, platform.randint(-6, 7, 3, 40)
    platform.check(fn, rows, x.float().index_fill(1, platform.tensor([0]), torch.nan))


def test_a_lookup_beyond_32_bits_in_a_tensor_that_is_never_stored(platform):
    def fn(picks):
        return (torch.arange(2**31 + 64, device=picks.device) % 5).to(torch.int8)[picks]

    picks = 2**31 + platform.tensor(range(6))
    assert platform.compile(fn)(picks).tolist() == (picks % 5).tolist()


@pytest.mark.parametrize("dynamic", [False, True])
def test_sums_of_ranges_are_no_lookups(platform, dynamic):
    def fn(x):
        steps = torch.arange(x.shape[1] - 6, device=x.device)
        taps = torch.arange(3, device=x.device)[:, None]
        return x[:, steps + 3 * taps], x[:, 6 - 2 * taps + steps]

    plans = platform.plans()
    platform.check(fn, platform.leaf(4, 20), dynamic=dynamic)
    launches = [step for plan in plans for step in plan.steps if isinstance(step, Launch)]
    bodies = [part.kernel.body for launch in launches for part in launch.parts]
    assert bodies and not any(isinstance(value, Bind) for body in bodies for value in body)


def test_a_difference_of_ranges_still_counts_back(platform):
    def fn(x):
        steps = torch.arange(5, device=x.device)
        return x[steps[:, None] - steps]

    platform.check(fn, platform.leaf(9))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lookups_along_a_short_last_axis(platform, dtype):
    def fn(levels, packed, scales, corners):
        codes = torch.stack([packed >> 4, packed & 15], -1).flatten(-2)
        return levels[codes.to(dtype)] * scales, levels[corners] - levels[corners.flip(1)]

    packed, corners = (
        platform.randint(0, 256, 5, 21, dtype=torch.uint8),
        platform.randint(-16, 16, 37, 3),
    )
    platform.check(fn, platform.randn(16), packed, platform.randn(5, 1), corners.to(dtype))


def test_the_last_write_to_a_repeated_sum_of_ranges_wins(cpu):
    def fn(x, values):
        steps = torch.arange(300)
        return x.index_put((steps[:, None] + steps,), values)

    values = torch.arange(300.0)[:, None].repeat(1, 300)
    result = cpu.compile(fn, options={"cpu.grain": 1})(torch.zeros(599), values)
    assert result.tolist() == torch.arange(599.0).clamp(max=299).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool], ids=str)
@pytest.mark.parametrize(("dim", "dynamic"), [(-1, False), (1, True)])
def test_one_value_for_each_row_of_a_constant(platform, dtype, dim, dynamic):
    def fn(like, picks, values):
        ones = torch.ones_like(like)
        return ones.scatter(dim, picks, values), ones.scatter_add(dim, picks, values)

    like = (platform.randn(3, 7, 5) * 9).to(dtype)
    picks = platform.randint(0, 5, *like.narrow(dim, 0, 1).shape)
    platform.check(fn, like, picks, like.flip(0), dynamic=dynamic, tolerance=(0, 0))


def test_the_gradient_of_chosen_log_probabilities_needs_no_table_of_zeros(cpu):
    def fn(logits, labels):
        return logits.log_softmax(-1).gather(-1, labels)

    logits, labels = cpu.randn(6, 300).requires_grad_(), cpu.randint(0, 300, 6, 1)
    plans, grad = cpu.plans(), cpu.randn(6, 1)
    grad[2] = float("inf")
    ours, eager = (
        torch.autograd.grad(f(logits, labels), logits, grad) for f in (cpu.compile(fn), fn)
    )
    torch.testing.assert_close(ours, eager, equal_nan=True)
    assert len(plans[1].work) == 1


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_bad_pick_for_a_row_of_a_constant_raises(cpu, bad):
    compiled = cpu.compile(lambda picks: torch.zeros(2, 5).scatter(1, picks, 3.0))
    assert compiled(torch.tensor([[4], [0]])).tolist() == [[0, 0, 0, 0, 3], [3, 0, 0, 0, 0]]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(torch.tensor([[1], [bad]]))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32], ids=str
)
@pytest.mark.parametrize("op", ["amax", "amin"])
def test_scattered_extrema_keep_nans_of_either_sign(platform, op, dtype):
    base, values = ((platform.randn(n) * 9).to(dtype) for n in (40, 300))
    if dtype.is_floating_point:
        nans = platform.tensor([torch.nan, -torch.nan]).to(dtype)
        base[:2], values[50:52], values[60], values[61] = nans, nans, torch.inf, -torch.inf
    places = torch.arange(300, device=platform.device) % 40
    platform.check(lambda x, at, y: x.scatter_reduce(0, at, y, op), base, places, values)
