"""Pooling and upsampling, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from rewriting import checked
from support import INF, NAN, agree

from spotweld.frontend.lowering import pooling
from spotweld.ir.plan import Launch

IMAGES = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max dilated": lambda x: F.max_pool2d(x, (2, 3), (1, 2), dilation=2, ceil_mode=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average unpadded": lambda x: F.avg_pool2d(x, (4, 3), (3, 1), 1, count_include_pad=False),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (4, 15)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (5, 3), return_indices=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest exact": lambda x: F.interpolate(x, (7, 20), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (12, 8), mode="bicubic", align_corners=True),
}


@pytest.mark.parametrize("name", IMAGES)
@pytest.mark.sampled
def test_images(platform, name):
    image = platform.randn(2, 4, 9, 11)
    if len(name) % 2:
        image = image.contiguous(memory_format=torch.channels_last)
    fn = IMAGES[name]
    # Eager's gradient of this average in channels_last is taken from the CPU, as on the shim.
    eager = (lambda x: fn(x.cpu()).to(x.device)) if name == "average" else fn
    agree(platform.compile(fn), eager, image.requires_grad_())


@pytest.mark.parametrize("name", ["max", "average", "adaptive average", "nearest", "bilinear"])
@pytest.mark.sampled
def test_images_of_symbolic_size(platform, name):
    calls = [(platform.leaf(*shape),) for shape in ((2, 3, 9, 11), (3, 2, 14, 6))]
    platform.check_calls(IMAGES[name], calls)


@pytest.mark.parametrize(
    ("shape", "settings", "fires"),
    [
        ((2, 4, 5, 8), {"scale_factor": 2.0}, True),
        ((2, 4, 5, 1), {"size": (5, 4), "mode": "nearest-exact"}, True),
        ((2, 4, 3, 2, 5), {"scale_factor": (1, 2, 4)}, True),
        ((2, 4, 9), {"scale_factor": 8}, True),
        ((2, 4, 9), {"scale_factor": 2.1}, False),
        ((2, 4, 9), {"scale_factor": 3}, False),
        ((2, 4, 9), {"scale_factor": 2, "mode": "linear"}, False),
    ],
)
def test_nearest_upsampling_as_a_broadcast(device_platform, shape, settings, fires):
    def fn(*images):
        return [F.interpolate(x, **settings) for x in images]

    x = device_platform.randn(*shape)
    images = x.clone().requires_grad_(fires), x.movedim(1, -1).contiguous().movedim(-1, 1)
    seen = checked(device_platform, fn, *images)
    assert seen.rewrites["upsampling as a broadcast"] == 2 * fires


def test_a_kernel_uses_its_own_result_however_its_place_is_spelled(platform):
    def fn(x):
        scores = F.interpolate(x, scale_factor=1.5, mode="bilinear").square().flatten(0, -2)
        labels = torch.arange(len(scores), device=x.device) % 16
        return F.cross_entropy(scores, labels, label_smoothing=0.1)

    platform.check_calls(fn, [(platform.randn(2, 32, n, 11),) for n in (6, 10)])


def test_lines_and_volumes(platform):
    def fn(line, volume):
        return (
            F.max_pool1d(line, 3, 2) + F.avg_pool1d(line, 3, 2),
            F.interpolate(line, 30, mode="linear"),
            F.max_pool3d(volume, 2) + F.avg_pool3d(volume, 2, divisor_override=3),
        )

    platform.check(fn, platform.leaf(2, 3, 17), platform.leaf(1, 2, 4, 5, 6))


def test_max_pool_with_ties_nan_and_infinity(platform):
    image = platform.randint(0, 3, 1, 2, 8, 9, dtype=torch.float16)
    image[0, 0, :3] = -INF
    image[0, 1, 2, 3] = image[0, 1, 3, 3] = NAN
    platform.check(IMAGES["max"], image)


LARGE_WINDOWS = {
    "max": lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True),
    "max dilated": lambda x: F.max_pool2d(x, (4, 3), 2, 1, 2, ceil_mode=True, return_indices=True),
    "max of a volume": lambda x: F.max_pool3d(x, 3, 2, 1, return_indices=True),
    "average": lambda x: F.avg_pool2d(x, (7, 11), (2, 1), 3, count_include_pad=False),
    "adaptive average": IMAGES["adaptive average"],
    "adaptive max": IMAGES["adaptive max"],
}


@pytest.mark.parametrize("name", LARGE_WINDOWS)
def test_large_windows_with_ties_nan_and_infinity(platform, monkeypatch, name):
    if platform.name == "shim":  # its tensors are on the CPU, but it should run what a GPU does
        monkeypatch.setattr(pooling, "_passes", lambda _, windows: [windows])
        monkeypatch.setattr(pooling, "_MOST_GATHERED", INF)
    image = platform.randint(0, 4, 2, 4, 9, 21, dtype=torch.float32)
    image[0, 0, :6] = -INF
    image[0, 1, 2, 4] = image[0, 1, 3, 3] = NAN
    platform.check(LARGE_WINDOWS[name], image.requires_grad_())


def test_large_windows_of_symbolic_size_in_halves(cpu):
    shapes = (2, 3, 9, 11), (3, 2, 14, 6)
    calls = [(cpu.leaf(*shape, dtype=torch.bfloat16),) for shape in shapes]
    cpu.check_calls(LARGE_WINDOWS["max"], calls)


def test_uneven_windows_are_pooled_axis_by_axis(cpu):
    seen = checked(
        cpu, lambda x: F.interpolate(x, (50, 90), mode="area"), cpu.randn(2, 8, 110, 150)
    )
    assert seen.launches == 2


@pytest.mark.parametrize(
    "settings",
    [(4, 1, 0, 2), ((3, 2), (2, 3), (1, 2), 1), (3, 2, 2, (3, 2)), (2, 1, 0, 3), (5, 1, 2, 1)],
    ids=str,
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_patches_are_folded_without_a_scatter(platform, settings, dynamic):
    def fn(x, weights):
        return F.fold(F.unfold(x, *settings) * weights, (13, 14), *settings)

    plans, x = platform.plans(), platform.leaf(2, 3, 13, 14)
    platform.check(fn, x, platform.randn(*F.unfold(x, *settings).shape[1:]), dynamic=dynamic)
    launches = (step for plan in plans for step in plan.work if isinstance(step, Launch))
    assert not any(w.combine for x in launches for part in x.parts for w in part.kernel.writes)


@pytest.mark.parametrize(("dim", "length", "step"), [(1, 5, 2), (-1, 2, 3), (0, 3, 1), (1, 17, 4)])
def test_the_gradient_of_overlapping_windows(platform, dim, length, step):
    platform.check(lambda x: x.unfold(dim, length, step).sin(), platform.leaf(4, 17, 9))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_few_long_windows_cost_no_more_than_they_hold(platform, dynamic):
    plans = platform.plans()
    platform.check(lambda x: x.unfold(0, 4994, 2).sin(), platform.leaf(5000), dynamic=dynamic)
    launches = (step for plan in plans for step in plan.work if isinstance(step, Launch))
    extents = (part.kernel.extents for launch in launches for part in launch.parts)
    assert max(math.prod(extent.hint for extent in own) for own in extents) <= 4 * 5000


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16], ids=str)
def test_windows_of_any_type_are_added_up(platform, dtype):
    def fn(windows, one):
        backward = torch.ops.aten.unfold_backward
        return backward(windows, [3, 10], 1, 4, 2), backward(one, [], 0, 1, 1)

    windows, one = (platform.randint(0, 3, *shape).to(dtype) for shape in ((3, 4, 4), (1,)))
    platform.check(fn, windows, one, options={"compile.fallback": False})


def test_the_areas_of_many_planes_come_from_a_table(platform, monkeypatch):
    monkeypatch.setattr(pooling, "_TABLED", 0)
    fn = lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)  # noqa: E731
    platform.check(fn, platform.leaf(3, 6, 8, 9))
