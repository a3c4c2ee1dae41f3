"""Short axes, short columns and small structures cost no more instructions than they must."""

import pytest
import torch
import torch.nn.functional as F
from offline import schedules, sources
from support import EXACT

from spotweld.targets.cuda import unroll_and_jam
from spotweld.targets.cuda.arch import Gpu

BF16 = torch.bfloat16


def images(p, *shape, dtype=torch.float32):
    return p.randn(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def pooled(x, scale):
    return F.max_pool2d((x * scale).relu(), 3, 2, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_thread_takes_all_places_in_a_stride(gpu_platform, monkeypatch, dynamic):
    p, jammed, jam = gpu_platform, [], unroll_and_jam._at_all_points
    monkeypatch.setattr(unroll_and_jam, "_LARGE", 0)
    monkeypatch.setattr(unroll_and_jam, "_at_all_points", lambda *x: jammed.append(x) or jam(*x))
    x, scale = images(p, 3, 24, 12, 20).requires_grad_(), p.leaf(24, 1, 1)
    p.check(pooled, x, scale, dynamic=dynamic)
    assert dynamic or any(len(axes) == 2 and kernel.rows for kernel, axes in jammed)


def test_only_axes_that_save_instructions_are_jammed():
    def pooling_gradient(gradient, x, places):
        settings = 3, 2, 1, 1, False
        return torch.ops.aten.max_pool2d_with_indices_backward(gradient, x, *settings, places)

    def shape_of(fn, *args):
        (schedule,) = schedules(fn, args)
        return [axis.extent.hint for axis in schedule.problem.kernel.axes]

    x = torch.empty(8, 64, 112, 112, dtype=BF16, memory_format=torch.channels_last)
    assert shape_of(pooling_gradient, x[..., :56, :56].clone(), x, x[..., :56, :56].long())[1:] == [
        56,
        56,
        64,
    ]
    assert 2 in shape_of(lambda x: x[:, :2, :64] + 1, torch.empty(65536, 3, 72))


def test_a_thread_takes_all_components_of_a_force(gpu_platform, monkeypatch):
    def fn(places):
        offsets = places[None] - places[:, None]
        return (offsets * (offsets.square().sum(-1, keepdim=True) + 1).rsqrt()).sum(1)

    monkeypatch.setattr(unroll_and_jam, "_LARGE", 0)
    gpu_platform.check(fn, gpu_platform.randn(203, 3), tolerance=(1e-4, 1e-3))
    (schedule,) = schedules(fn, [torch.empty(203, 3)])
    assert schedule.problem.template.points == 3


def blended(table, picks, weights):
    rows = table[picks]
    return (rows[..., :3] * weights[:, None]).sum(-1) + rows[..., 3]


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.int64], ids=str)
def test_the_fields_of_a_gathered_row_come_in_one_load(gpu_platform, dtype, start):
    p = gpu_platform
    table = p.randint(-3, 4, 55 * 12 + 4).to(dtype)[start:][: 55 * 12].view(55, 3, 4)
    args = table, p.randint(0, 55, 301), p.randint(-3, 4, 301, 3).to(dtype)
    p.check(blended, *args, tolerance=EXACT)
    assert start or "chunk_" in "".join(sources(blended, [x.cpu() for x in args]))


@pytest.mark.parametrize("rows", [11, 49])
def test_a_short_column_has_few_idle_sites(gpu_platform, rows):
    fn = lambda x: x.exp().sum(0)  # noqa: E731
    gpu_platform.check(fn, gpu_platform.randn(rows, 1001))
    for columns in (20_001, 1_400_001):
        ((_, _, config),) = schedules(fn, [torch.empty(rows, columns)])
        band = config.threads_y * config.unroll
        assert -(-rows // band) * band <= 1.5 * rows


def test_narrow_parts_of_a_concat_along_channels_are_written_together(gpu_platform):
    def fn(x, y):
        return torch.cat([x.relu(), y * 2], 1)

    args = [images(gpu_platform, 2, 12, 9, 9, dtype=BF16) for _ in range(2)]
    gpu_platform.check(fn, *args, tolerance=EXACT)
    if gpu_platform.name == "cuda":
        plans = gpu_platform.plans()
        gpu_platform.compile(lambda x, y: fn(x, y))(*args)
        assert [len(part.kernel.writes) for step in plans[0].work for part in step.parts] == [1]


def over_channels(x, weight):
    return (x.float().softmax(1) * weight).to(x.dtype)


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_thread_takes_two_rows_that_lie_abreast(gpu_platform, monkeypatch, is_held, dynamic):
    monkeypatch.setattr(Gpu, "wave", 64)
    args = gpu_platform.randn(2, 77, 5, 14, dtype=BF16), gpu_platform.randn(77, 1, 1)
    settings = {"dynamic": dynamic, "options": {"fusion.persistent": is_held}}
    gpu_platform.check(over_channels, *args, **settings)
    (schedule,) = schedules(over_channels, [x.cpu() for x in args], **settings)
    assert schedule.config.paired


def test_jamming_keeps_an_axis_of_one_row(gpu_platform):
    p = gpu_platform
    p.check(F.linear, p.randn(256, dtype=BF16), p.randn(256, 256, dtype=BF16))


@pytest.mark.parametrize("count", [1001, 1064])
@pytest.mark.parametrize("dtype", [torch.uint8, BF16, torch.float32, torch.float64], ids=str)
def test_a_warp_stores_its_records_in_order(gpu_platform, monkeypatch, dtype, count):
    def fn(r, g, b):
        return torch.stack([r + g * b, g - b * r, b * (r - g)], -1)

    monkeypatch.setattr(unroll_and_jam, "_LARGE", 0)
    monkeypatch.setattr(Gpu, "wave", 64)
    args = [gpu_platform.randint(0, 5, count).to(dtype) for _ in range(3)]
    gpu_platform.check(fn, *args, tolerance=EXACT)
    gpu_platform.check(fn, *args, tolerance=EXACT, dynamic=True)
    assert "store_records" in "".join(sources(fn, [x.cpu() for x in args]))


def test_the_parts_of_a_stack_share_their_lookups(gpu_platform, monkeypatch):
    def fn(table, angles, picks, turns):
        (x, y), angle = table[picks].chunk(2, -1), angles[turns]
        turned = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
        return torch.stack(turned, 1) - table[turns].unflatten(1, (2, -1))

    p = gpu_platform
    monkeypatch.setattr(unroll_and_jam, "_LARGE", 0)
    args = p.randn(50, 36), p.randn(50, 18), p.randint(-50, 50, 91), p.randint(-50, 50, 91)
    p.check(fn, *args)
    (schedule,) = schedules(fn, [x.cpu() for x in args])
    assert [getattr(x, "op", "") for x in schedule.problem.kernel.body].count("cos") == 1


def test_the_fields_of_a_record_keep_their_own_lookups(gpu_platform, monkeypatch):
    def fn(table, picks, weights):
        return table[picks] * weights.sigmoid()[:, None].exp().tanh().log1p()

    p = gpu_platform
    monkeypatch.setattr(unroll_and_jam, "_LARGE", 0)
    p.check(fn, p.randn(50), p.randint(0, 50, 301, 3), p.randn(301))
