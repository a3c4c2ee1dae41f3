"""Every CUDA scheduler gives eager's answers, at awkward sizes and alignments."""

import re
import struct

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing, Gambling
from offline import planned, schedules, sources
from programs import generate
from shim import HOPPER
from support import INF, NAN, agree

pytestmark = pytest.mark.usefixtures("narrow_moments")
BF16, F32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize("seed", range(300, 304))
@pytest.mark.sampled
def test_random_programs_with_random_schedules(gpu_platform, seed):
    program, gambling = generate(seed, gpu_platform.device), Gambling(gpu_platform, seed)
    options = {"compile.fallback": True, "fusion.horizontal": False}
    program.check(gambling.platform.compile(program.function(), program.dynamic, options))
    assert gambling.taken


def softmax_and_more(x, w):
    wide = x.float()
    best = wide.argmax(-1)
    normed = F.layer_norm(wide, x.shape[-1:]) * w
    return normed.softmax(-1).to(x.dtype), best, wide.var(-1)


def scans(x, w):
    running = (x.float() * w).softmax(-1).cumsum(-1)
    return (running / running.amax(-1, keepdim=True)).to(x.dtype)


def update_in_place(x, w):
    x.sub_((x * w).float().mean(-1, keepdim=True).to(x.dtype))


ROW_SCHEDULES = {
    "part of a warp": (37, {"method": "registers", "vector": 1, "unroll": 5, "threads_y": 8}),
    "warps": (1000, {"method": "registers", "vector": 4, "unroll": 3, "threads_y": 2}),
    "peeled": (577, {"method": "registers", "vector": 8, "peel": True}),
    "register cluster": (1031, {"method": "registers", "column_parts": 2, "peel": True}),
    "shared": (1544, {"method": "shared", "vector": 8}),
    "shared cluster": (2311, {"method": "shared", "vector": 8, "column_parts": 4, "peel": True}),
    "shared scalars": (301, {"method": "shared", "vector": 1, "unroll": 3}),
    "streamed": (1203, {"method": "streamed", "threads_x": 16, "peel": True}),
    "split": (2909, {"method": "streamed", "column_parts": 3, "peel": True}),
}


def offset_view(platform, rows, columns, dtype, offset):
    return platform.randn(rows * columns + offset, dtype=dtype)[offset:].view(rows, columns)


@pytest.mark.parametrize("name", ROW_SCHEDULES)
@pytest.mark.parametrize(
    ("fn", "dtype", "dynamic"),
    [(softmax_and_more, BF16, True), (scans, F32, False), (update_in_place, F32, False)],
)
@pytest.mark.sampled
def test_row_methods(gpu_platform, name, fn, dtype, dynamic):
    columns, choice = ROW_SCHEDULES[name]
    forcing = Forcing(gpu_platform, **choice)
    x = offset_view(gpu_platform, 11, columns, dtype, offset=3 if choice.get("peel") else 0)
    forcing.platform.check(fn, x, gpu_platform.randn(columns, dtype=dtype), dynamic=dynamic)
    assert forcing.taken


@pytest.mark.parametrize(
    "choice",
    [
        {"method": "registers", "unroll": 21, "threads_y": 64},
        {"method": "registers", "unroll": 5, "threads_y": 32},
        {"method": "streamed", "threads_x": 1, "threads_y": 32, "unroll": 8},
        {"method": "streamed", "threads_x": 3, "threads_y": 32, "unroll": 4},
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_that_lie_side_by_side(gpu_platform, choice, dynamic):
    def fn(x):
        return x.softmax(1), x.var(1), x.argmax(1)

    forcing = Forcing(gpu_platform, vector=1, abreast=True, **choice)
    for f in (fn, lambda x: x.cumsum(1)):
        forcing.platform.check(f, gpu_platform.randn(3, 21, 50), dynamic=dynamic)
    assert forcing.taken == 2


@pytest.mark.parametrize(("dtype", "vector"), [(BF16, 8), (F32, 4), (torch.uint8, 8), (F32, 2)])
@pytest.mark.parametrize(("columns", "dynamic"), [(64, False), (48, True), (36, False)])
def test_lanes_that_interleave_repeat_or_reverse(gpu_platform, dtype, vector, columns, dynamic):
    def fn(x):
        even, odd = x[:, ::2], x[:, 1::2]
        swapped = torch.stack((odd, even), -1).flatten(1)
        return torch.maximum(swapped, x.flip(1)) * odd.repeat_interleave(2, 1), even + odd

    forcing = Forcing(gpu_platform, "tile", vector=vector)
    x = gpu_platform.randint(0, 12, 6, columns, dtype=dtype)
    forcing.platform.check(fn, x, dynamic=dynamic, options={"fusion.horizontal": False})
    assert forcing.taken == 2


@pytest.mark.parametrize("name", ["streamed", "split"])
def test_a_streamed_softmax_finds_its_sum_with_its_maximum(gpu_platform, name):
    forcing, x = Forcing(gpu_platform, **ROW_SCHEDULES[name][1]), gpu_platform.randn(9, 1500) * 9
    x[0], x[1, :1400], x[2, 77], x[3, 5] = -INF, -INF, INF, NAN
    x[4], x[5], x[6] = torch.finfo(F32).min, torch.linspace(-60, 60, 1500), x[6] + 1e4
    forcing.platform.check(lambda x: (x.softmax(-1), x.log_softmax(-1)), x, tolerance=(1e-5, 1e-6))
    assert forcing.taken


def quantize(x, w):
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * w
    blocks = normed.unflatten(-1, (-1, 64))
    scale = blocks.abs().amax(-1, keepdim=True)
    return blocks / scale, scale


@pytest.mark.parametrize("name", ["warps", "shared", "register cluster", "streamed", "split"])
def test_segments_inside_rows(gpu_platform, name):
    forcing = Forcing(gpu_platform, **ROW_SCHEDULES[name][1] | {"peel": False})
    forcing.platform.check(quantize, gpu_platform.randn(5, 64 * 13), gpu_platform.randn(64 * 13))
    assert forcing.taken == 1


def modulated_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * scale + shift


@pytest.mark.parametrize(
    ("columns", "choice"),
    [
        (24, {"unroll": 1, "threads_y": 8, "row_parts": 2}),
        (384, {"unroll": 1, "threads_y": 3, "row_parts": 2, "prefetch": True}),
        (203, {"vector": 1, "unroll": 4, "row_parts": 5, "max_registers": 64}),
        (203, {"vector": 4, "row_parts": 2}),
        (1024, {"column_parts": 2, "row_parts": 3, "prefetch": True}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled
def test_rows_with_column_sums(gpu_platform, columns, choice, dynamic):
    forcing = Forcing(gpu_platform, "registers", **choice)
    shapes = (3, 29, columns), (3, 1, columns), (3, 1, columns)
    args = [gpu_platform.randn(*shape).requires_grad_() for shape in shapes]
    forcing.platform.check(modulated_norm, *args, dynamic=dynamic)
    assert forcing.taken


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.sampled
def test_column_sums_of_row_results_at_any_length(gpu_platform, persistent):
    def fn(x):
        return (x / x.square().mean(-1, keepdim=True)).sum(1)

    compiled = gpu_platform.compile(fn, dynamic=True, options={"fusion.persistent": persistent})
    for columns in (48, 1001, 70004):
        agree(compiled, fn, gpu_platform.randn(2, 7, columns))


@pytest.mark.parametrize(("columns", "sums", "height"), [(768, 1, 4), (2048, 3, 2)])
def test_column_sums_take_few_tall_blocks(gpu_platform, columns, sums, height):
    def fn(x, y):
        scaled = x * (x * y).float().mean(-1, keepdim=True).to(x.dtype)
        return scaled, *(own.float().sum(0) for own in (scaled, x, y)[:sums])

    args = [gpu_platform.randn(91, columns, dtype=torch.bfloat16) for _ in "xy"]
    gpu_platform.check(fn, *args, tolerance=(0.02, 0.02))
    (schedule,) = schedules(fn, [x.cpu() for x in args], HOPPER)
    assert schedule.config.threads_y >= height and schedule.config.row_parts <= 8


def test_a_seed_is_loaded_before_the_row_is_reduced():
    def fn(x):
        return F.dropout(x.softmax(-1))

    source = sources(fn, [torch.empty(4096, 4096)])[-1]
    assert re.search(r"const i64 v\d+ = sw::load", source).start() < source.index("sw::sync_block")


def column_statistics(x, bias):
    shifted = x + bias
    return shifted, *torch.var_mean(shifted, 0), shifted.argmin(0), (shifted > 2).any(0)


@pytest.mark.parametrize(
    ("columns", "choice"),
    [
        (3, {"vector": 1, "threads_x": 4, "threads_y": 16, "row_parts": 3}),
        (136, {"threads_x": 8, "threads_y": 12}),
        (136, {"threads_x": 32, "threads_y": 2, "unroll": 4, "row_parts": 5}),
        (131, {"threads_x": 16, "threads_y": 4, "row_parts": 40}),
        (131, {"threads_x": 4, "threads_y": 24, "row_parts": 4, "clustered": True}),
        (9, {"vector": 1, "threads_x": 1, "threads_y": 96, "row_parts": 8, "clustered": True}),
        (136, {"vector": 2, "threads_x": 32, "row_parts": 2, "clustered": True}),
        (136, {"vector": 8, "threads_x": 32, "threads_y": 3}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_column_methods(gpu_platform, columns, choice, dynamic):
    forcing = Forcing(gpu_platform, "column", **choice)
    args = gpu_platform.randn(211, columns), gpu_platform.randn(columns)
    forcing.platform.check(column_statistics, *args, dynamic=dynamic)
    assert forcing.taken


@pytest.mark.parametrize(("columns", "dynamic"), [(24, False), (13, False), (24, True)])
@pytest.mark.parametrize("by_column", [False, True])
def test_scatter_adds_sum_their_runs(gpu_platform, columns, dynamic, by_column):
    def fn(table, places, values):
        return table.scatter_add(0, places.expand_as(values), values * 2)

    p, forcing = (
        gpu_platform,
        Forcing(gpu_platform, "column", threads_x=8, threads_y=4, row_parts=3),
    )
    places = p.randint(0, 90, 211, columns if by_column else 1).sort(0).values
    table, values = (p.randint(-3, 4, n, columns).float() for n in (90, 211))
    forcing.platform.check(fn, table, places, values, dynamic=dynamic, tolerance=(0, 0))
    assert forcing.taken


@pytest.mark.parametrize(
    "choice",
    [
        {"method": "tile", "vector": 8, "unroll": 3},
        {"method": "streamed", "vector": 8, "peel": True, "column_parts": 2, "threads_x": 32},
        {"method": "column", "threads_x": 16, "threads_y": 4, "row_parts": 2},
    ],
)
@pytest.mark.parametrize(("columns", "dynamic"), [(264, False), (331, True)])
def test_pointwise_methods(gpu_platform, choice, columns, dynamic):
    def fn(x, bias, rows):
        ramp = torch.arange(x.shape[-1], device=x.device)
        return torch.where(ramp == rows, x, F.pad(x, (2, -2)) + bias)

    forcing = Forcing(gpu_platform, **choice)
    x, bias = (
        gpu_platform.randn(3, 19, columns, dtype=BF16),
        gpu_platform.randn(columns, dtype=BF16),
    )
    forcing.platform.check(fn, x, bias, gpu_platform.randint(0, columns, 19, 1), dynamic=dynamic)
    assert forcing.taken


@pytest.mark.parametrize(
    ("choice", "pitch", "columns"),
    [
        ({"method": "tile", "vector": 8}, 40, 40),
        ({"method": "tile", "vector": 2}, 38, 38),
        ({"method": "tile"}, 39, 39),
        ({"method": "streamed"}, 40, 38),
    ],
)
def test_a_scatter_adds_whole_vectors(gpu_platform, choice, pitch, columns):
    def fn(totals, rows, x):
        totals[:, :columns].index_put_((rows,), x * 2, accumulate=True)

    forcing, p = Forcing(gpu_platform, **choice), gpu_platform
    forcing.platform.check(fn, p.randn(5, pitch), p.randint(-5, 5, 33), p.randn(33, columns))
    assert forcing.taken


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(72, 136, BF16), (67, 130, F32), (65, 71, torch.float64)]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_transposes(gpu_platform, rows, columns, dtype, dynamic):
    forcing = Forcing(gpu_platform, "transpose", unroll=1, threads_x=256)
    x, y = (gpu_platform.randn(2, *s, dtype=dtype) for s in ((rows, columns), (columns, rows)))
    forcing.platform.check(lambda x, y: x + y.mT * y.mT.cos(), x, y, dynamic=dynamic)
    assert forcing.taken


@pytest.mark.parametrize(("rows", "dynamic"), [(72, False), (67, True)])
def test_a_transpose_computes_what_it_can_before_it_turns(gpu_platform, rows, dynamic):
    def fn(x, y, z, scale):
        shifted = sum(F.pad(y, (n, -n, -n, n)) for n in range(4)).mT * scale
        return torch.where((y > z).mT, x, shifted), x + shifted.sin()

    forcing, p = Forcing(gpu_platform, "transpose", unroll=1, threads_x=256), gpu_platform
    args = p.randn(2, rows, 136), p.randn(2, 136, rows), p.randn(2, 136, rows), p.randn(136)
    forcing.platform.check(fn, *args, dynamic=dynamic)
    assert forcing.taken


def test_default_schedules_over_row_lengths(gpu_platform):
    def fn(x, w):
        return F.rms_norm(x, x.shape[-1:], w).softmax(-1)

    compiled = gpu_platform.compile(fn, dynamic=True)
    for rows, columns in [(70, 12), (9, 1000), (5, 4099), (2, 20000), (3, 40001)]:
        x, w = gpu_platform.randn(rows, columns), gpu_platform.randn(columns)
        agree(compiled, fn, x.requires_grad_(), w.requires_grad_())


def test_small_kernels_share_launches(gpu_platform):
    def fn(tensors):
        norm = torch.stack([t.square().sum() for t in tensors]).sum().sqrt()
        for t in tensors:
            t.div_(norm)

    tensors = [gpu_platform.randn(n) for n in (12, 768, 768, 20001, 3000, 64, 50000)]
    gpu_platform.check(fn, tensors)


def test_random_numbers_do_not_depend_on_the_schedule(gpu_platform):
    draws = []
    for vector in (1, 8):
        forcing = Forcing(gpu_platform, "tile", vector=vector)
        compiled = forcing.platform.compile(lambda x: x + torch.rand_like(x))
        torch.manual_seed(3)
        draws.append(compiled(torch.zeros(1003, device=gpu_platform.device)))
        assert forcing.taken
    assert torch.equal(*draws)
    assert 0.45 < draws[0].mean() < 0.55


def test_a_small_column_sum_takes_one_launch():
    (variant,) = planned(lambda x: x.sum(0), [torch.empty(3136, 160, dtype=torch.bfloat16)])
    assert [grid.cluster for grid in variant.grids] == [8]


def test_many_parameters_of_columns_wait_in_registers():
    def fn(*operands):
        big, small = operands[:5], operands[5:]
        for n, parameter in enumerate(small):
            big = (*big[1:], big[0] * parameter if n % 2 else big[0] - parameter)
        return sum(big[1:], big[0])

    args = [torch.empty(50176, 32) for _ in range(5)] + [torch.empty(32) for _ in range(45)]
    ((_, scheduler, config),) = schedules(fn, args)
    assert (scheduler.NAME, config.vector) == ("column", 2)


def test_few_blocks_on_long_columns_are_taller():
    ((_, _, config),) = schedules(lambda x: x.sum(1), [torch.empty(64, 784, 120, dtype=BF16)])
    assert (config.threads_x * config.threads_y, config.row_parts) == (1024, 1)


def test_the_blocks_of_many_planes_fill_their_last_wave():
    def fn(x):
        y = x.softmax(-1)
        return y, y.sum(0)

    ((_, _, config),) = schedules(fn, [torch.empty(1024, 294, 49, dtype=BF16)])
    slots = 132 * 65536 // (config.max_registers * config.threads_x * config.threads_y)
    assert -294 * config.row_parts % slots < 0.15 * 294 * config.row_parts


def test_a_launch_starts_with_its_longest_blocks_and_keeps_their_register_limit():
    args = torch.empty(256, 2304, dtype=BF16), torch.empty(784, 16384, dtype=BF16)
    (variant,) = planned(lambda x, y: (x.sum(1), y.sum(0)), args)
    (grid,) = variant.grids
    _, first_body = struct.unpack_from("2q", grid.constants)
    assert variant.parts[first_body][0].scheduler.NAME == "column"
    assert "SW_MAX_REGISTERS(64) spotweld_kernel" in grid.source


@pytest.mark.parametrize(
    ("columns", "choice"),
    [
        (256, {"vector": 8, "threads_y": 8}),
        (328, {"vector": 4, "unroll": 3, "threads_y": 4}),
        (49, {"unroll": 4, "threads_y": 16}),
        (771, {"vector": 4, "unroll": 2, "threads_y": 2}),
    ],
)
def test_a_block_that_has_whole_columns_writes_their_sums(gpu_platform, columns, choice):
    def fn(x):
        y = x - x.mean(-1, keepdim=True)
        return y, y.sum(1) * 2, y.amax(1)

    forcing, x = (
        Forcing(gpu_platform, method="registers", **choice),
        gpu_platform.randn(3, 21, columns),
    )
    forcing.platform.check(fn, x, tolerance=(1e-4, 1e-4))
    assert forcing.taken
    (variant,) = planned(fn, [torch.empty(256, 16, 256)])
    assert len(variant.grids) == 1
