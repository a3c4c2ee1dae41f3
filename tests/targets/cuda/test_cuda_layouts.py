"""Rows of odd length, short axes and short concats keep their wide, coalesced accesses."""

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing
from offline import H100, methods, planned, schedules, sources
from shim import HOPPER
from support import EXACT

from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.cuda.schedulers import column

BF16, F32 = torch.bfloat16, torch.float32


def windows(x):
    return F.pad(x, (3, 3)).unfold(1, 21, 6).contiguous()


ODD_ROWS = {
    "padded": (lambda x: F.pad(x, (2, 7)), 1031),
    "column sums": (lambda x: x.amax(0), 1031),
    "cut and copied": (lambda x: (x[:, :-7].contiguous(), x[:, :-7].amax(1)), 1040),
    "two passes": (lambda x: x[:, :-7] - x[:, :-7].amax(1, keepdim=True), 40_008),
    "windows": (windows, 1031),
    "in place": (lambda x: x[:, 1:].clone().add_(x[:, :-1]).contiguous(), 1033),
}


@pytest.mark.parametrize("dtype", [BF16, F32, torch.int8], ids=str)
@pytest.mark.parametrize("name", ODD_ROWS)
@pytest.mark.sampled
def test_unaligned_loads_are_shifted_into_place(gpu_platform, name, dtype):
    fn, width = ODD_ROWS[name]
    x = (gpu_platform.randn(8, width) * 20).round().to(dtype)
    gpu_platform.check(fn, x, tolerance=EXACT)
    if name != "windows":
        assert "load_shifted" in "".join(sources(fn, (torch.empty(2048, width, dtype=dtype),)))


def test_no_vector_reaches_past_a_buffer_of_odd_size(gpu_platform):
    fn, width = ODD_ROWS["padded"]
    gpu_platform.check(fn, gpu_platform.randn(37, width, dtype=BF16), tolerance=EXACT)
    assert "load_shifted" not in "".join(sources(fn, (torch.empty(37, width, dtype=BF16),)))


def rotated_keys(x, table, places):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(2)
    return torch.where(table[places].repeat_interleave(2, -1) > 0, x, turned).mT.contiguous()


def pooled_planes(x):
    return F.max_pool2d(x, 3, 1, 1).contiguous()


def test_a_transpose_joins_axes_that_are_too_short_for_a_tile(gpu_platform):
    p = gpu_platform
    keys = p.randn(9, 70, 72, dtype=BF16), p.randn(80, 36, dtype=BF16), p.randint(0, 80, 70)
    images = (p.randn(2, 9, 7, 72, dtype=BF16).permute(0, 3, 1, 2),)
    for fn, args in ((rotated_keys, keys), (pooled_planes, images)):
        p.check(fn, *args, tolerance=EXACT)
        assert methods(fn, [x.cpu() for x in args]) == [("transpose", False)]


def test_parts_that_share_a_sector_are_written_together(cuda):
    def fn(x):
        return torch.cat([-x[..., 12:24], x[..., :12], x[..., 24:]], -1)

    x = cuda.randn(3, 50, 96, dtype=BF16)
    cuda.check(fn, x, tolerance=EXACT)
    assert len(schedules(fn, (x,))) == 1


def test_rows_that_share_a_large_mask_run_side_by_side(cuda):
    cuda.check(masked_softmax, cuda.randn(2, 3, 1024, 2048), cuda.randn(2, 1, 1024, 2048))


def masked_softmax(x, mask):
    return (x + mask).softmax(-1)


def test_heads_that_share_a_large_mask_are_the_fastest_rows():
    args = torch.empty(2, 3, 1024, 2048), torch.empty(2, 1, 1024, 2048)
    (schedule,) = schedules(masked_softmax, args)
    assert [axis.extent for axis in schedule.problem.kernel.rows] == [2, 1024, 3]


def diagonal_of_product(x, y):
    return (x * y.t()).sum(1)


@pytest.mark.parametrize(("dtype", "length"), [(BF16, 264), (F32, 1000)], ids=str)
def test_a_sum_over_two_layouts_copies_neither(gpu_platform, dtype, length):
    x, y = (gpu_platform.randint(-2, 3, 1030 * length).to(dtype) for _ in range(2))
    forcing = Forcing(gpu_platform, "streamed", abreast=True, vector=4, threads_x=4, threads_y=32)
    for platform in (gpu_platform, forcing.platform):
        platform.check(diagonal_of_product, x.view(1030, -1), y.view(-1, 1030), tolerance=EXACT)
    assert forcing.taken


def test_only_a_sum_that_stands_alone_reads_two_layouts(cuda):
    x, y = cuda.randn(4100, 512, dtype=BF16), cuda.randn(512, 4100, dtype=BF16)
    cuda.check(diagonal_of_product, x, y)
    (schedule,) = schedules(diagonal_of_product, (x, y))
    assert schedule.config.abreast and schedule.config.vector == 8
    scaled = schedules(lambda x, y: x * diagonal_of_product(x, y)[:, None], (x, y))
    assert scaled[0].scheduler.NAME == "transpose"


@pytest.mark.parametrize(("rows", "width"), [(700, 36), (300, 72), (90, 144), (5, 36), (70, 8200)])
def test_blocks_that_fit_an_odd_count_of_channels(gpu_platform, rows, width):
    x, scale = gpu_platform.randn(rows, width, dtype=BF16), gpu_platform.randn(width)
    gpu_platform.check(lambda x, scale: (x.float().var(0), (x * scale).sum(0)), x, scale)


def nearest_corner(points, boxes):
    return ((points[:, None, 0] - boxes[:, 1]) * (points[:, None, 1] - boxes[:, 3])).amax(1)


def gates_joined(x, y):
    return torch.cat([x * y, x + y, x - y], 1), x * 2


ODD_SHAPES = {
    "mirrored": (lambda x: x[:, 1:, 3:].flip(2) * 2, [(90, 120, 206)], ("streamed", 1)),
    "pairs": (nearest_corner, [(17_000, 2), (37, 4)], ("streamed", 1)),
    "short rows": (lambda x: x - x.amax(1, keepdim=True), [(60_000, 10)], ("registers", 2)),
    "joined": (gates_joined, [(300, 1150)] * 2, None),
    "turned": (lambda x, y: (x * y[:, None]).mT.contiguous(), [(3, 196, 72), (196,)], None),
    "turned oddly": (lambda x, y: (x * y[:, None]).t().contiguous(), [(331, 128), (331,)], None),
}


@pytest.mark.parametrize("name", ODD_SHAPES)
@pytest.mark.sampled
def test_odd_shapes_get_accesses_that_coalesce(gpu_platform, name):
    fn, shapes, expected = ODD_SHAPES[name]
    args = [gpu_platform.randint(-9, 9, *shape).to(BF16) for shape in shapes]
    gpu_platform.check(fn, *args, tolerance=EXACT)
    if expected:
        ((_, scheduler, config),) = schedules(fn, [x.cpu() for x in args])
        assert (scheduler.NAME, config.vector) == expected


def unpatched(patches, latents):
    return latents - patches.view(2, 3, 61, 2, 2, 16).permute(0, 5, 1, 3, 2, 4).reshape(
        latents.shape
    )


def smoothed(x):
    return sum(F.pad(x.mT, (2, 2), "replicate").unfold(2, 5, 1).unbind(-1)).contiguous()


def test_a_transpose_takes_short_axes_beside_a_plain_operand_and_clamped_loads(gpu_platform):
    p = gpu_platform
    patches = p.randn(2, 183, 64, dtype=BF16), p.randn(2, 16, 6, 122)
    for fn, args in ((unpatched, patches), (smoothed, (p.randn(2, 121, 67),))):
        p.check(fn, *args)
        assert methods(fn, [x.cpu() for x in args]) == [("transpose", False)]


def test_few_long_rows_are_walked_together_if_they_share_much(gpu_platform, monkeypatch):
    def fn(x, shared):
        return x * shared[0] + shared[1]

    assert methods(fn, [torch.empty(n, 4_000_037) for n in (9, 2)]) == [("column", False)]
    monkeypatch.setattr(column, "_UNCACHED", 0)
    monkeypatch.setattr(Gpu, "wave", 64)
    gpu_platform.check(fn, gpu_platform.randn(9, 1031), gpu_platform.randn(2, 1031))


@pytest.mark.parametrize("margin", [1, 8])
@pytest.mark.parametrize("fill", [0.0, -0.0, 1.0], ids=str)
def test_only_padding_with_zeros_is_left_to_the_loads_mask(gpu_platform, fill, margin):
    def fn(x):
        return 1 / F.pad(x, (margin, margin, 1, 1), value=fill)

    x = gpu_platform.randn(5, 128)
    gpu_platform.check(fn, x)
    if margin == 8:
        (source,) = sources(fn, (x.cpu(),))
        assert ("where" in source or " ? " in source) == (str(fill) != "0.0")


def taps_times_values(taps, values):
    return (taps * values[..., None]).sum(1, dtype=F32)


def pooled_sums(x, residual):
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    y = sum(padded[:, i : i + 14, j : j + 14] for i in range(3) for j in range(3)) + residual
    return y, y.float().sum((1, 2, 3))


def norm_gradients(x, g):
    return g - x * (x * g).float().mean(-1, keepdim=True).to(BF16), (x * g).float().sum(0)


def patches(x):
    taps = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3)
    return F.pad(taps.flatten(3), (0, 5))


# A count for an H100 and one for the shim, the shapes that follow, and the block that they get.
SPECIAL_BLOCKS = {
    taps_times_values: ((16384, 520), lambda n: [(n, 64, 9), (n, 64)], {"threads_x": 18}),
    patches: ((64, 2), lambda n: [(n, 50, 51, 3)], {"vector": 8, "unroll": 1}),
}


@pytest.mark.parametrize("fn", SPECIAL_BLOCKS)
def test_blocks_that_suit_one_kind_of_kernel(gpu_platform, fn):
    (large, small), shapes, expected = SPECIAL_BLOCKS[fn]
    gpu, count = (H100, large) if gpu_platform.device.type == "cuda" else (HOPPER, small)
    *_, (_, _, config) = schedules(fn, [torch.empty(x, dtype=BF16) for x in shapes(count)], gpu)
    assert vars(config).items() >= expected.items()
    args = [gpu_platform.randint(-2, 3, *shape).to(BF16) for shape in shapes(count)]
    gpu_platform.check(fn, *args, tolerance=(2e-2, 2e-2))


def test_a_split_stencil_takes_half_a_wave_of_threads():
    x = torch.empty(64, 14, 14, 320, dtype=BF16)
    ((_, _, config),) = schedules(pooled_sums, [x, x.clone()])
    assert (config.threads_x, config.column_parts, config.max_registers) == (128, 8, 0)


def test_a_kernel_of_one_pass_joins_the_second_pass_of_another(gpu_platform):
    def fn(x, g, parts):
        return norm_gradients(x, g), parts.sum(0)

    shapes = (400, 768), (400, 768), (25, 3072)
    args = [gpu_platform.randint(-2, 3, *shape).to(BF16) for shape in shapes]
    gpu_platform.check(fn, *args, tolerance=(2e-2, 2e-2))
    (variant,) = planned(fn, [x.cpu() for x in args])
    assert len(variant.parts) == 2 and [grid.threads for grid in variant.grids] == [192, 256]
