"""The CPU target's loops: tails, passes over rows, transposes, and shares of threads."""

import pytest
import torch
import torch.nn.functional as F
from support import agree, fenced

import spotweld
from spotweld.targets.cpu import target

pytestmark = pytest.mark.usefixtures("narrow_moments")
WIDTHS = pytest.mark.parametrize("simd", [128, 256, 512])
EAGER_TO_SPLIT = {"cpu.grain": 1, "cpu.threads": 3}


@pytest.fixture
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@WIDTHS
def test_tails_and_masks_touch_nothing_beyond_a_tensor(cpu, simd):
    def fn(wide, single, half, byte):
        sums = [F.pad(x, (2, 19)).sum() + x[::2].sum() + x.flip(0)[0] for x in (single, byte)]
        return sums, [x.add_(1) for x in (wide, single, half, byte)]

    compiled = cpu.compile(fn, dynamic=True, options={"cpu.simd": simd})
    kinds = torch.float64, torch.float32, torch.bfloat16, torch.int8
    for length in range(5, 40):
        args = [torch.arange(length).to(kind) for kind in kinds]
        torch.testing.assert_close(compiled(*map(fenced, args)), fn(*args))


def row_work(x, weight):
    """Passes that keep values in outputs and in scratch, with each kind of row reduction."""
    total = x + weight
    normal = F.layer_norm(total.tanh(), x.shape[-1:], weight)
    return total, normal, x.softmax(-1).half(), x.argmax(-1), x.amin(-1), (x > 1).any(-1)


@WIDTHS
def test_rows_of_any_length_whole_or_split(cpu, simd):
    compiled = cpu.compile(row_work, dynamic=True, options={**EAGER_TO_SPLIT, "cpu.simd": simd})
    for rows, columns in [(5, 17), (2, 3), (7, 64), (3, 4200), (2, 6151), (4, 9000)]:
        x = cpu.randn(rows, columns)
        x[0, columns // 2] = x[0, -1] = 9  # a tie, in different lanes and parts
        agree(compiled, row_work, x, cpu.randn(columns))
        x[-1, -1] = torch.nan
        agree(compiled, row_work, x, cpu.randn(columns))


@WIDTHS
def test_scans(cpu, simd):
    def fn(x, counts):
        shares = x.softmax(-1).cumsum(-1)
        return shares / shares.amax(-1, True), (1 + x / 64).cumprod(-1), counts.cumsum(-1)

    compiled = cpu.compile(fn, dynamic=True, options={"cpu.simd": simd})
    for columns in (3, 16, 45, 1000):
        agree(compiled, fn, cpu.randn(4, columns), cpu.randint(-9, 9, 5, columns))


@WIDTHS
def test_scans_across_memory_run_side_by_side(cpu, simd):
    def fn(x, counts):
        running = (x.cumsum(1) / 64 + 1).cumprod(1) * x
        return running, *x.cummax(1), counts.copy_(counts.cumsum(0))

    compiled = cpu.compile(fn, dynamic=True, options={**EAGER_TO_SPLIT, "cpu.simd": simd})
    for shape in [(2, 30, 37), (5, 9, 4), (4, 3, 4500)]:
        x = cpu.randn(*shape)
        x[1, 2, 3] = torch.nan
        agree(compiled, fn, x, cpu.randint(-9, 9, *shape))
    (kernel,) = spotweld.explain(lambda x: x.cumsum(1), x).kernels
    assert "sw::Scan" not in kernel.source


@WIDTHS
@pytest.mark.parametrize("count", [2, 3, 4])
def test_few_columns_are_reduced_as_rows(cpu, simd, count):
    def fn(x, weights, bytes_):
        blended = (x * weights[..., None]).sum(1)
        return blended, *torch.var_mean(x, (0, 1)), x.argmax(1), bytes_.amax(0)

    options = {**EAGER_TO_SPLIT, "cpu.simd": simd}
    args = cpu.randn(5, 96, count), cpu.randn(5, 96), cpu.randint(-99, 99, 128, count).char()
    torch.testing.assert_close(cpu.compile(fn, options=options)(*map(fenced, args)), fn(*args))
    (kernel,) = spotweld.explain(lambda x: x.sum(1), args[0]).kernels
    assert "sw::Relay" in kernel.source


def test_float32_scan_survives_cancellation(cpu):
    x = torch.tensor([1e8, 1, -1e8, 0, 0] * 20)
    cpu.check(lambda x: x.cumsum(0), x, tolerance=(0, 0))


@pytest.mark.parametrize("segment", [4, 32])
def test_segments_between_row_passes(cpu, segment):
    def fn(x):
        blocks = x.softmax(-1).unflatten(-1, (-1, segment))
        scaled = blocks / blocks.amax(-1, keepdim=True)
        return scaled / scaled.sum((-2, -1), keepdim=True), scaled.sum(-1)

    cpu.check(fn, cpu.randn(5, 7 * segment), options=EAGER_TO_SPLIT)


@WIDTHS
def test_columns_with_one_part_or_many(cpu, simd):
    def fn(x):
        return *torch.var_mean(x + 100, 1), x.amax(1), x.argmin(1)

    compiled = cpu.compile(fn, dynamic=True, options={**EAGER_TO_SPLIT, "cpu.simd": simd})
    for shape in [(2, 11, 19), (3, 1300, 5), (2, 3, 9001), (2, 40, 33)]:
        agree(compiled, fn, cpu.randn(*shape), tolerance=(1e-3, 1e-4))


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_with_column_sums(cpu, threads):
    def fn(x, scale, shift):
        return F.layer_norm(x, (70,)) * scale + shift

    compiled = cpu.compile(fn, dynamic=True, options={"cpu.grain": 1, "cpu.threads": threads})
    for batch, rows in [(2, 5), (3, 4), (4, 600)]:
        args = cpu.randn(batch, rows, 70), cpu.randn(batch, 1, 70), cpu.randn(batch, 1, 70)
        agree(compiled, fn, *(arg.requires_grad_() for arg in args), tolerance=(1e-3, 1e-4))


def test_long_sums_stay_accurate(cpu):
    x = torch.full((1 << 21, 3), 0.1)
    whole, columns = cpu.compile(lambda x: (x.sum(), x.sum(0)))(x)
    torch.testing.assert_close(whole.double(), x.double().sum(), rtol=4e-6, atol=0)
    torch.testing.assert_close(columns.double(), x.double().sum(0), rtol=1e-5, atol=0)


@WIDTHS
@pytest.mark.parametrize("vendor", ["AuthenticAMD", "GenuineIntel"])
def test_blocked_transposes(cpu, simd, vendor, monkeypatch):
    monkeypatch.setattr(target, "cpu_vendor", lambda: vendor)

    def fn(x, y, keep):
        return x + torch.where(keep, y, -y).transpose(1, 2)

    compiled = cpu.compile(fn, dynamic=True, options={**EAGER_TO_SPLIT, "cpu.simd": simd})
    for rows, columns in [(21, 35), (3, 5), (64, 256), (67, 300), (200, 9)]:
        y = cpu.randn(2, columns, rows, dtype=torch.bfloat16)
        args = cpu.randn(2, rows, columns), fenced(y), fenced(cpu.randn(2, columns, rows) > 0)
        assert torch.equal(compiled(*args), fn(*args))
    source = spotweld.explain(fn, *args).kernels[0].source
    assert "stage_transposed" in source and ("upper + 64," in source) == (vendor == "GenuineIntel")


@WIDTHS
@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_short_last_axis_is_unrolled(cpu, simd, count):
    def fn(planes, pairs):
        woven = planes.mT.contiguous()
        shifted = F.pad(pairs, (1, -1), value=2) * planes[0, :, None]
        return woven, woven.bfloat16(), woven > 0, shifted, pairs.mul_(planes[1, :, None])

    compiled = cpu.compile(fn, dynamic=True, options={"cpu.simd": simd})
    for length in (35, 16, 9):
        planes, pairs = torch.randn(count, length), torch.randn(length, count)
        given = fenced(planes), fenced(pairs)
        torch._dynamo.mark_static(given[0], 0), torch._dynamo.mark_static(given[1], 1)
        torch.testing.assert_close(compiled(*given), fn(planes, pairs), rtol=0, atol=0)


@WIDTHS
def test_gathers_read_only_their_lanes(cpu, simd):
    def fn(x, picks):
        rows = torch.arange(len(picks)) % 3
        return F.pad(x[:, picks], (19, 3)), x[rows, picks].bfloat16(), (x > 0)[2, picks]

    x, picks = torch.randn(3, 11), torch.randint(-11, 11, (37,))
    compiled = cpu.compile(fn, options={"cpu.simd": simd})
    torch.testing.assert_close(compiled(fenced(x), fenced(picks)), fn(x, picks), rtol=0, atol=0)


@WIDTHS
def test_lookups_that_are_mostly_in_order(cpu, simd):
    def fn(x, picks):
        written = torch.zeros_like(x).index_copy(1, picks, x.detach())
        padded = [F.pad(x, (19, -2), mode=mode) for mode in ("reflect", "replicate")]
        return padded, x.roll(5, 1), x.flip(1).roll(20, 1), x[:, picks], written

    picks = torch.arange(53).roll(18)
    cpu.check(fn, cpu.leaf(3, 53), picks, options={"cpu.simd": simd})


@pytest.mark.parametrize(("dim", "workers"), [(0, 1), (1, 3), (2, 3)])
def test_threads_share_a_scatter_only_by_slabs(cpu, dim, workers):
    def fn(totals, picks, x):
        return totals.index_add_(dim, picks, x)

    made, x = cpu.executables(), torch.randint(9, (40, 40, 40)).float()
    totals = torch.zeros([2 if d == dim else 40 for d in range(3)])
    cpu.check(fn, totals, torch.randint(2, (40,)), x, options=EAGER_TO_SPLIT)
    assert [part.workers for part in made[0].launchers[-1].likely.parts][-1] == workers


def test_many_small_kernels_share_one_launch(cpu):
    def fn(tensors):
        return [(t * 2, t.sum()) for t in tensors]

    cpu.check(fn, [cpu.randn(n) for n in (35, 3000, 70, 9001, 100)], options={"cpu.threads": 3})


def test_sizes_alone_need_no_new_source(cpu):
    def source(*shape):
        report = spotweld.explain(
            lambda x, y: (x + y).relu(), cpu.randn(*shape), cpu.randn(shape[1])
        )
        return report.kernels[0].source

    assert source(100, 640) == source(333, 1280)


@pytest.mark.usefixtures("restore_threads")
def test_follows_torchs_thread_count_at_each_call(cpu, monkeypatch):
    from spotweld.targets.cpu import target

    seen, schedule = [], target.Schedule

    def spy(parts, *args):
        seen.append(parts[0].workers)
        return schedule(parts, *args)

    monkeypatch.setattr(target, "Schedule", spy)
    compiled, x = cpu.compile(lambda x: x.sum(), dynamic=True), torch.ones(1 << 20)
    for threads in (1, 3, 2):
        torch.set_num_threads(threads)
        assert compiled(x) == len(x)
    assert compiled(x[:100]) == 100
    assert seen == [1, 3, 2, 1]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_faults_raise_from_any_thread(cpu, threads):
    options = {"cpu.threads": threads, "cpu.grain": 1}
    gather = cpu.compile(lambda x, index: x[index].sum(), options=options)
    divide = cpu.compile(lambda x, y: x // y, options=options)
    ones = torch.ones(1001, dtype=torch.int64)
    for place in (0, 500, 1000):
        with pytest.raises(IndexError):
            gather(ones, ones.index_fill(0, torch.tensor(place), 1001))
        with pytest.raises(ZeroDivisionError):
            divide(ones, ones.index_fill(0, torch.tensor(place), 0))
    # The unused lanes of the tail hold zeros, which must not count as divisors.
    assert gather(ones, ones) == 1001 and torch.equal(divide(ones, ones), ones)


def test_tuning_keeps_results_right(cpu, tmp_path):
    options = {"tune.kernels": True, "cache.dir": tmp_path}
    cpu.check(lambda x: x.softmax(-1), cpu.randn(9, 100), options=options)
    assert len(list((tmp_path / "tuning").iterdir())) == 1


@WIDTHS
def test_positions_compare_with_any_int64(cpu, simd):
    def fn(x, label):
        place = torch.arange(x.shape[1])
        tests = place == label, label <= place, 40 - 3 * place < label, place != 2 * place - 5
        return [x.exp().where(test, 0).softmax(-1) for test in tests]

    label = torch.tensor([0, 17, 36, 37, -1, 2**32 + 3, -(2**32) + 3, 2**63 - 1, -(2**63)])
    cpu.check(fn, cpu.randn(9, 37), label[:, None], options={"cpu.simd": simd})


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_index_that_jumps_now_and_then(cpu, dynamic):
    def fn(scores):
        heads, length, width = scores.shape
        padded = torch.cat([scores.new_zeros(heads, length, 1), scores], -1)
        shifted = padded.view(heads, width + 1, length)[:, 1:].view_as(scores)
        mirrored = torch.nn.functional.pad(scores, (19, 3), "reflect")
        return shifted[..., : width // 2 + 1].softmax(-1), scores.roll(5, -1), mirrored

    cpu.check(fn, cpu.leaf(2, 37, 73), dynamic=dynamic)


@WIDTHS
def test_an_index_that_wraps_is_loaded_in_runs(cpu, simd):
    def fn(x):
        twice = x.roll(3, 1)[:, 1:].roll(-2, 1)
        return F.pad(x[None], (6, 2, 1, 2), "circular"), F.pad(twice, (5, 1)), x.repeat(1, 5) + 1

    compiled = cpu.compile(fn, dynamic=True, options={"cpu.simd": simd})
    for width in (37, 7, 16):
        x = cpu.randn(3, width, dtype=torch.bfloat16)
        torch.testing.assert_close(compiled(fenced(x)), fn(x), rtol=0, atol=0)


@WIDTHS
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float64, 9), (torch.bfloat16, 33), (torch.uint8, 16)], ids=str
)
def test_short_padded_rows_are_unrolled(cpu, simd, dtype, width):
    def fn(x):
        modes = "constant", "circular", "reflect", "replicate"
        return [F.pad(x, (3 + n, 2, 1, n), mode) for n, mode in enumerate(modes)]

    x, options = (cpu.randn(2, 5, width) * 40).abs().to(dtype), {"cpu.simd": simd, **EAGER_TO_SPLIT}
    found = cpu.compile(fn, options=options)(fenced(x))
    torch.testing.assert_close(found, fn(x), rtol=0, atol=0)


def test_a_short_reflected_row_needs_no_loop_over_lanes():
    report = spotweld.explain(lambda x: F.pad(x, (2, 2), "reflect"), torch.randn(50, 20))
    assert (
        "sw::pick<" in report.kernels[0].source and "sw::lanewise" not in report.kernels[0].source
    )


def test_a_chain_of_rolls_is_cut_before_its_loads_multiply(cpu):
    def fn(x):
        for power in range(6):
            x = x + x.roll(2**power, 1)
        return x

    plans = cpu.plans()
    cpu.check(fn, cpu.randn(3, 100))
    parts = [part for step in plans[0].steps for part in getattr(step, "parts", ())]
    assert max(len(part.kernel.accesses) for part in parts) <= 9


@WIDTHS
def test_rows_are_transposed_a_band_at_a_time(cpu, simd):
    """Threads start inside a band, planes end inside one, and a table is the same for all."""

    def fn(x, turned, table):
        y = x * turned.mT + table[:, 1]
        return y - y.amax(-1, keepdim=True), y.sum(0)

    plans, options = cpu.plans(), EAGER_TO_SPLIT | {"cpu.simd": simd}
    cpu.check(fn, cpu.randn(2, 70, 45), cpu.randn(2, 45, 70), cpu.randn(45, 3), options=options)
    large = cpu.randn(333, 257), cpu.randn(257, 333)
    cpu.check(lambda x, y: (x * y.T).sum(1), *large, options=options, tolerance=(1e-4, 1e-4))
    assert len(plans[1].work) == 1


@WIDTHS
@pytest.mark.parametrize(("vendor", "rows"), [("AuthenticAMD", (803,)), ("GenuineIntel", (2, 135))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_rows_of_one_pass_are_transposed_in_blocks(cpu, simd, vendor, rows, dtype, monkeypatch):
    """Threads start inside a plane, and rows end inside a vector."""
    monkeypatch.setattr(target, "cpu_vendor", lambda: vendor)

    def fn(x, turned, scale):
        y = x * turned.mT + scale
        return y, y.sum(-1) * scale[..., 0], y.amin(-1), y.argmax(-1), (y > 8).any(-1)

    options = EAGER_TO_SPLIT | {"cpu.simd": simd}
    shapes = (*rows, 203), (*rows[:-1], 203, rows[-1]), (*rows, 1)
    args = [fenced(cpu.randint(-3, 4, *shape).to(dtype)) for shape in shapes]
    assert all(map(torch.equal, cpu.compile(fn, options=options)(*args), fn(*args)))
    assert any("band_" in x.source for x in spotweld.explain(fn, *args).kernels)


def test_column_sums_go_plane_by_plane(cpu):
    def fn(x, weights):
        return (x * weights).sum(1), x.var(1)

    args = cpu.randn(17, 130, 67), cpu.randn(17, 130, 1)
    cpu.check(fn, *args, options=EAGER_TO_SPLIT, tolerance=(1e-4, 1e-4))


@WIDTHS
def test_short_axes_of_small_matrices_and_of_upsampled_rows(cpu, simd):
    def fn(a, x, maps):
        scaled = F.instance_norm(x) * F.interpolate(maps, scale_factor=2)
        return (a[:, :, None] * a[:, None]).sum(-1), scaled, scaled.flatten(2).argmax(2)

    args = cpu.randn(37, 3, 3), cpu.leaf(2, 3, 10, 26), cpu.leaf(2, 3, 5, 13)
    cpu.check(fn, *args, options=EAGER_TO_SPLIT | {"cpu.simd": simd}, tolerance=(1e-4, 1e-4))


@WIDTHS
@pytest.mark.parametrize("shape", [(19, 39, 10), (17, 700, 5), (1, 2000, 7), (3, 50, 2)], ids=str)
def test_short_columns_of_many_small_planes(cpu, simd, shape):
    def fn(x, weights):
        y = x * weights
        return y, y.sum(1), y.var(1), y.argmax(1), x.cumsum(1)

    args, options = (cpu.randn(*shape), cpu.randn(*shape[:2], 1)), {"cpu.simd": simd}
    cpu.check(fn, *args, options=EAGER_TO_SPLIT | options, tolerance=(1e-4, 1e-4))


@WIDTHS
def test_positions_become_floats_at_any_size(cpu, simd):
    def fn(x):
        at = torch.arange(x.shape[1])
        return x * at, x + at % 71, x - at // 71, x * (at * 2**33), x + (at + 2**31 - 5)

    cpu.check(fn, cpu.randn(3, 355), options={"cpu.simd": simd}, tolerance=(0, 0))
    (kernel,) = spotweld.explain(lambda x: x * torch.arange(355), torch.randn(3, 355)).kernels
    assert "sw::Vec<i64>" not in kernel.source


def test_a_softmax_over_a_dozen_planes_or_more_is_one_pointwise_kernel(cpu):
    x, plans = cpu.randn(2, 14, 9000), cpu.plans()
    cpu.check(lambda x: x.softmax(1), x)
    assert [part.kernel.schedule for step in plans[0].work for part in step.parts] == ["tile"]


def test_a_window_reads_a_transcendental_from_memory(cpu):
    def fn(x):
        return F.max_pool2d(x.sigmoid(), 3, 1, 1)

    x = cpu.randn(1, 300, 300)
    cpu.check(fn, x)
    assert ["sw::sigmoid" in k.source for k in spotweld.explain(fn, x).kernels] == [True, False]
