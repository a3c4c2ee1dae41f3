"""Interpolation, `grid_sample`, and the lookups along memory that both rest on."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from rewriting import checked
from support import INF, NAN, agree

import spotweld
from spotweld.frontend import resizing
from spotweld.ir.kernel import Bind
from spotweld.ir.plan import Launch


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 3, 20), {"scale_factor": 3.3, "mode": "linear"}),
        ((2, 3, 9, 21), {"size": (4, 50), "mode": "bilinear", "align_corners": True}),
        ((2, 3, 1, 21), {"size": (3, 1), "mode": "bilinear", "align_corners": True}),
        ((2, 3, 9, 21), {"scale_factor": (1.05, 0.6), "mode": "bilinear"}),
        ((2, 3, 9, 21), {"scale_factor": 1.7, "mode": "bicubic", "recompute_scale_factor": True}),
        ((2, 3, 9, 21), {"scale_factor": (1.05, 2), "mode": "bicubic"}),
        ((1, 3, 4, 5, 6), {"size": 7, "mode": "trilinear"}),
        ((2, 3, 9, 21), {"scale_factor": 3}),
        ((2, 3, 9, 21), {"size": (5, 40), "mode": "nearest-exact"}),
    ],
)
@pytest.mark.sampled
def test_interpolation_axis_by_axis(device_platform, shape, settings):
    def fn(*images):
        return [F.interpolate(x, **settings) for x in images]

    on = device_platform
    on.check(fn, on.leaf(*shape), channels_last(on.randn(*shape)).requires_grad_())


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("shape", "factors"),
    [
        ((1, 2, 7), (1.1, 2.1, 0.7, 1.7)),
        ((1, 2, 7, 4), (1.1, 2.1, (1.1, 2.3), 0.7)),
        ((1, 4, 7, 130), (1.1, (2.1, 1), (1, 1.3))),  # large, for which eager has another kernel
        ((1, 4, 7, 4, 3), (1.1, 2.1)),
    ],
    ids=["line", "small", "large", "volume"],
)
def test_nearest_takes_eagers_pixels_and_gradients(device_platform, mode, shape, factors):
    def fn(*images):
        pairs = zip(images, itertools.cycle(factors), strict=False)
        return [F.interpolate(x, scale_factor=factor, mode=mode) for x, factor in pairs]

    on = device_platform
    images = [on.leaf(*shape) for _ in factors]
    on.check(fn, *images, *(channels_last(on.randn(*shape)).requires_grad_() for _ in factors))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
def test_nearest_of_other_types_and_by_other_names(device_platform, dtype):
    def fn(x):
        return (
            F.interpolate(x, scale_factor=(1.1, 1.3), mode="nearest-exact"),
            torch.ops.aten.upsample_nearest2d(x, None, [2.1, 1.3]),
            torch.ops.aten.upsample_nearest2d(x, [7, 99], 1.1, 1.005),
        )

    device_platform.check(fn, device_platform.randint(0, 256, 1, 2, 7, 99, dtype=dtype))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
@pytest.mark.sampled
def test_one_graph_follows_eager_as_its_shortcuts_come_and_go(device_platform, mode):
    def fn(x):
        return F.interpolate(x, scale_factor=1.1, mode=mode)

    on, plans = device_platform, device_platform.plans()
    on.check_calls(fn, [(on.leaf(2, 3, *size),) for size in ((11, 12), (7, 9), (7, 30), (9, 125))])
    assert len(plans) == 2 or mode == "area"


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_nan_spreads_as_far_as_in_eager(device_platform, mode):
    def fn(x):
        return [F.interpolate(x, size, mode=mode) for size in ((6, 7), (6, 14))]

    image = device_platform.randn(2, 3, 6, 7)
    image[0, 1, 3, 3] = NAN
    device_platform.check(fn, image)
    device_platform.check(fn, image, dynamic=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_package_resizes_as_eager_does(tmp_path, mode):
    def fn(image, heat):
        return [F.interpolate(x, scale_factor=(1.1, 2.1), mode=mode) for x in (image, heat)]

    args = torch.randint(0, 256, (1, 3, 7, 41), dtype=torch.uint8), torch.randn(1, 3, 7, 8)
    agree(spotweld.load(spotweld.export(fn, args, tmp_path / "package")), fn, *args)


def test_other_backends_keep_torchs_definitions(cpu):
    kernels = dict(torch.ops.aten.upsample_nearest2d.vec.py_kernels)
    cpu.check(lambda x: F.interpolate(x, (4, 5)), cpu.randn(1, 1, 3, 3))
    assert torch.ops.aten.upsample_nearest2d.vec.py_kernels == kernels


@pytest.mark.parametrize(
    ("dtype", "antialias"), [(torch.bfloat16, False), (torch.float64, False), (torch.float32, True)]
)
def test_interpolation_of_other_kinds(cpu, dtype, antialias):
    def fn(x):
        return F.interpolate(x, (13, 40), mode="bilinear", antialias=antialias)

    cpu.check(fn, cpu.randn(2, 3, 9, 21).to(dtype), options={"compile.fallback": antialias})


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "settings",
    [
        {"size": (50, 13)},
        {"size": (4, 8)},  # no weight is near one, so eager gives them all another bit
        {"size": (7, 40), "align_corners": True},
        {"scale_factor": (1.05, 2)},
    ],
)
@pytest.mark.sampled
def test_bytes_are_interpolated_exactly_as_in_eager(cpu, mode, settings):
    def fn(*images):
        return [F.interpolate(x, mode=mode, **settings) for x in images]

    colours, many = (cpu.randint(0, 256, 2, n, 9, 21).byte() for n in (3, 5))
    cpu.check(fn, channels_last(colours), many, options={"rewrite.patterns": False})


def test_bytes_of_symbolic_size(cpu):
    calls = [(cpu.randint(0, 256, 2, 3, *size).byte(),) for size in ((9, 21), (30, 12), (12, 5))]
    cpu.check_calls(lambda x: F.interpolate(x, (12, 12), mode="bicubic"), calls)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation_as_on_a_gpu(gpu_platform, monkeypatch, mode):
    """At sizes where eager's kernels for the two devices agree."""

    def fn(x):
        return F.interpolate(x, scale_factor=1.5, mode=mode), F.interpolate(x, (4, 64), mode=mode)

    monkeypatch.setattr(resizing._Resize, "is_on_cpu", False)
    gpu_platform.check(fn, gpu_platform.leaf(2, 4, 9, 11))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [0.6, 1.05, (1.05, 2), 2, 4])
def test_a_gpu_goes_by_corners_or_axis_by_axis(cuda, mode, factor):
    def fn(*images):
        return [F.interpolate(x, scale_factor=factor, mode=mode) for x in images]

    cuda.check(fn, cuda.leaf(2, 16, 9, 11), channels_last(cuda.randn(2, 3, 9, 11)))


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_the_stride_of_a_single_column_decides_the_layout(device_platform, mode):
    def fn(*images):
        return [F.interpolate(x, (16, 4), mode=mode) for x in images]

    values = device_platform.randn(64)
    device_platform.check(fn, *(values.as_strided((2, 4, 8, 1), (32, 1, 4, n)) for n in (1, 4)))


def test_interpolation_keeps_infinities(cpu):
    image = torch.full((1, 2, 4, 5), INF)
    cpu.check(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear")[..., 1:, 1:], image)


@pytest.mark.parametrize(
    "settings", [{"mode": "bicubic"}, {"mode": "bilinear", "align_corners": True}]
)
def test_interpolation_to_another_tensors_size(cpu, settings):
    def fn(x, skip):
        return F.interpolate(x, skip.shape[2:], **settings) + skip

    sizes = [((5, 6), (9, 13)), ((7, 9), (20, 11)), ((8, 12), (8, 5))]
    cpu.check_calls(fn, [(cpu.leaf(2, 3, *a), cpu.randn(2, 3, *b)) for a, b in sizes])


def test_a_large_image_is_stored_between_its_two_passes(cpu):
    def fn(x):
        return F.interpolate(x, scale_factor=2.0, mode="bicubic")

    seen = checked(cpu, fn, cpu.randn(2, 8, 40, 40))
    assert seen.launches == 3  # the tables, and a pass for each axis


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.sampled
def test_grid_sample(device_platform, mode, padding):
    def fn(few, many, grid):
        cases = (few, True), (many, False), (many[:, :, :1], True)
        return [F.grid_sample(x, grid, mode, padding, aligned) for x, aligned in cases]

    on, many = device_platform, device_platform.randn(2, 9, 5, 6)
    many = channels_last(many) if padding == "border" else many
    with torch.backends.cudnn.flags(enabled=False):  # which takes one case from torch's own kernel
        on.check(fn, on.randn(2, 2, 5, 6), many, 2 * on.randn(2, 4, 11, 2))


def test_grid_sample_reads_nothing_for_points_outside(device_platform):
    on = device_platform
    grid = torch.tensor([-3.0, 5, 1e12, -1e12], device=on.device).view(1, 1, 2, 2)
    image = torch.full((1, 2, 3, 3), INF, device=on.device)
    on.check(lambda x, at: F.grid_sample(x, at, align_corners=False), image, grid)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_grid_sample_on_a_gpu_skips_points_that_are_not_finite(cuda, mode):
    grid = torch.tensor([NAN, 0.2, 0.2, INF, -INF, NAN, 0.3, 0.1], device="cuda").view(1, 2, 2, 2)
    cuda.check(
        lambda x, at: F.grid_sample(x, at, mode, "zeros", False), cuda.randn(1, 2, 3, 4), grid
    )


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_grid_sample_takes_the_first_pixel_for_a_nan(platform, padding):
    def fn(x, grid):
        cases = ("bilinear", False), ("bilinear", True), ("nearest", False)
        return [F.grid_sample(x, grid, mode, padding, aligned) for mode, aligned in cases]

    grid = torch.tensor([torch.nan, 0.2, 0.2, torch.nan, INF, 0.2, -INF, torch.nan])
    platform.check(fn, platform.randn(1, 2, 3, 4), grid.view(1, 2, 2, 2).to(platform.device))


def test_grid_sample_of_symbolic_size(cpu):
    def fn(x, grid):
        return F.grid_sample(x, grid, padding_mode="reflection", align_corners=True)

    calls = [(cpu.randn(2, 9, n, n + 1), cpu.randn(2, n + 2, 2 * n + 3, 2)) for n in (4, 11)]
    cpu.check_calls(fn, calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("whole", [torch.int32, torch.int64])
def test_places_near_each_other(platform, dtype, whole):
    steps = torch.arange(48)
    picks = torch.cat([steps // 3, 47 - steps, steps, steps % 3, steps * 7 % 48, 47 - steps // 5])

    def fn(x, picks):
        return x.index_select(1, picks), x[:, picks - 48], x.index_select(0, picks % 2).mT + 0

    platform.check(
        fn,
        platform.randint(0, 2 if dtype is torch.bool else 99, 2, 48).to(dtype),
        picks.to(platform.device, whole),
    )


@pytest.mark.parametrize(
    ("wrong", "dynamic"), list(itertools.product([-1, 48, 2**31 - 1], [False, True]))
)
def test_a_32_bit_place_out_of_range(cpu, wrong, dynamic):
    compiled = cpu.compile(lambda x, picks: x.index_select(1, picks), dynamic=dynamic)
    picks = torch.arange(32, dtype=torch.int32)
    picks[19] = wrong
    with pytest.raises(IndexError):
        compiled(cpu.randn(2, 48), picks)


def test_a_number_of_images_that_depends_on_data(cpu):
    def fn(images, grids, keep):
        (kept,) = keep.nonzero(as_tuple=True)
        sampled = F.grid_sample(images[kept], grids[kept], align_corners=False)
        return F.interpolate(sampled, (9, 9), mode="bilinear")

    compiled = cpu.compile(fn, options={"compile.fallback": True})
    for keep in ([1, 0, 1], [0, 0, 1]):
        agree(compiled, fn, cpu.randn(3, 9, 5, 6), cpu.randn(3, 7, 8, 2), cpu.tensor(keep))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("sides", "factors"), [((5, 24), (2, 2)), ((1, 3), (4, 2)), ((3, 1), (2, 4))]
)
def test_upsampling_by_a_power_of_two_looks_nothing_up(platform, sides, factors, layout):
    def fn(x, weights):
        return F.interpolate(x, scale_factor=factors, mode="bilinear") * weights

    plans, x = platform.plans(), platform.randn(3, 8, *sides).contiguous(memory_format=layout)
    weights = platform.randn(3, 8, sides[0] * factors[0], sides[1] * factors[1])
    x[0, 0, 0, -1] = x[0, 1, -1, min(1, sides[1] - 1)] = torch.nan
    weights[1, 0, 0, 0] = weights[1, 1, -1, -1] = torch.nan
    platform.check(fn, x.requires_grad_(), weights)
    launches = (step for plan in plans for step in plan.steps if isinstance(step, Launch))
    values = (value for step in launches for part in step.parts for value in part.kernel.body)
    assert not any(isinstance(value, Bind) for value in values)
