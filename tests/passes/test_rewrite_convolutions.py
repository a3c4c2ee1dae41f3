"""Rewrites of convolutions."""

import pytest
import torch
import torch.nn.functional as F
from rewriting import checked, seeing

CHANNELS_LAST = torch.channels_last
# cuDNN rounds float32 to TF32 unless told not to.
pytestmark = pytest.mark.usefixtures("without_tf32")


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def statistics(p, channels=8, dtype=torch.float32):
    mean, variance, scale, shift = (p.randn(channels, dtype=dtype) for _ in range(4))
    return mean, variance.abs() + 0.5, scale, shift


def filters(p, *shape, dtype=torch.float32):
    return p.randn(*shape, dtype=dtype) / (shape[1] * shape[2] ** 2) ** 0.5


def test_batch_norm_folds(device_platform):
    def fn(x, w, b, stats):
        return F.batch_norm(F.conv2d(x, w, b, padding=1, groups=2), *stats)

    p = device_platform
    args = (filters(p, 8, 2, 3, 3), p.randn(8), statistics(p))
    for x in (p.randn(2, 4, 6, 6), p.leaf(2, 4, 6, 6)):
        assert checked(p, fn, x, *args, on="fold_batch_norm").rewrites["batch norm folded"] == 1


def test_folding_holds_back(device_platform):
    def fn(x, w, stats, along_width):
        y = F.conv2d(x, w)
        return (
            F.batch_norm(y, *stats) + y,
            F.batch_norm(F.conv2d(x, w * 2), None, None, training=True),
            F.conv2d(x, w * 3) * along_width,
            F.batch_norm(F.conv_transpose2d(x, w), *stats),
            stats[1].view(-1, 1, 1) / F.conv2d(x.abs(), w.abs()),
        )

    p = device_platform
    args = (p.randn(2, 8, 10, 10), filters(p, 8, 8, 3, 3), statistics(p), p.randn(8))
    assert "batch norm folded" not in checked(p, fn, *args, on="fold_batch_norm").rewrites


def test_unfrozen_folding_sees_new_weights(cpu):
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 8, 3), torch.nn.BatchNorm1d(8)).eval()
    compiled, x = cpu.compile(model, options={"rewrite.fold_batch_norm": True}), cpu.randn(2, 4, 9)
    with torch.no_grad(), seeing() as seen:
        compiled(x)
        for tensor in (model[0].weight, model[1].running_var):
            tensor.data.mul_(3)
        torch.testing.assert_close(compiled(x), model(x))
    assert seen.rewrites["batch norm folded"] == 1


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST])
def test_pointwise_convolution_is_a_matmul(device_platform, stride, layout):
    def fn(x, w, b):
        return (F.conv2d(x, w, b, stride) + x[:, :, ::stride, ::stride]).relu()

    p = device_platform
    x = p.randn(2, 8, 5, 7).contiguous(memory_format=layout).requires_grad_()
    args = (x, p.leaf(8, 8, 1, 1), p.leaf(8))
    seen = checked(p, fn, *args, on="conv_as_matmul epilogues")
    has_gradient_gemm = p.device.type == "cuda" and stride == 1
    assert seen.calls["gemm epilogue"] == 1 + has_gradient_gemm and not seen.calls["convolution"]


def test_a_shortcuts_bias_joins_the_other(device_platform):
    def fn(x, w, b):
        shared = F.conv2d(x, w * 3, b)
        return (
            (F.conv2d(x, w, b) + F.conv2d(x, w * 2, -2 * b)).relu(),
            F.conv2d(-x, w, b) + shared,
            shared,
        )

    p = device_platform
    args = (p.leaf(2, 8, 5, 7), p.leaf(8, 8, 1, 1), p.leaf(8))
    count = 4 if p.device.type == "cuda" else 1  # there the gradients are GEMMs too
    assert checked(p, fn, *args, on="conv_as_matmul epilogues").calls["mm"] == count


def test_matmul_form_holds_back(cpu):
    def fn(x, w):
        return F.conv2d(x, w, padding=1), F.conv2d(x, w[:, :4], groups=2), F.conv_transpose2d(x, w)

    seen = checked(cpu, fn, cpu.randn(2, 8, 5, 7), cpu.randn(8, 8, 1, 1), on="conv_as_matmul")
    assert seen.calls == {"convolution": 3}


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding"),
    [((2, 3, 9, 11), (3, 5), 2, (1, 2)), ((2, 3, 8, 8), (4, 4), 4, 0), ((2, 3, 9), (3,), 1, 1)],
)
def test_windows_become_channels(device_platform, shape, taps, stride, padding):
    def fn(x, w, b):
        return (F.conv2d if len(taps) == 2 else F.conv1d)(x, w, b, stride, padding)

    p = device_platform
    x = p.randn(*shape)
    x.view(-1)[20] = torch.inf
    args = (x.requires_grad_(), p.randn(8, 3, *taps), p.leaf(8))
    seen = checked(p, fn, *args, on="conv_patches conv_as_matmul")
    assert seen.rewrites["convolution over patches"] == 1 and not seen.calls["convolution"]


@pytest.mark.parametrize("taps", [3, 7])
def test_an_images_first_convolution_reads_whole_vectors(cuda, taps):
    def fn(x, w):
        return F.conv2d(x, w, None, 2, taps // 2).relu()

    args = (cuda.randn(8, 3, 224, 224), filters(cuda, 64, 3, taps, taps))
    seen = checked(cuda, fn, *(x.half() for x in args), tolerance=(0.01, 0.01))
    assert seen.rewrites["convolution over patches"] == 1


def test_windows_hold_back(cpu):
    def fn(x, w):
        return F.conv2d(x, w, dilation=2), F.conv2d(x, w[:, :2], groups=2), F.conv_transpose2d(x, w)

    seen = checked(cpu, fn, cpu.randn(2, 4, 7, 7), cpu.randn(4, 4, 3, 3), on="conv_patches")
    assert "convolution over patches" not in seen.rewrites


@pytest.mark.parametrize(
    ("shape", "taps", "padding", "dilation", "dynamic"),
    [
        ((2, 6, 9), (4,), 3, 1, True),
        ((1, 6, 1), (3,), 5, 2, False),
        ((2, 6, 5, 7), (2, 3), (0, 1), (2, 1), False),
    ],
)
def test_short_depthwise_filters_are_generated(platform, shape, taps, padding, dilation, dynamic):
    kind, convolve = (torch.nn.Conv1d, F.conv1d) if len(taps) == 1 else (torch.nn.Conv2d, F.conv2d)
    layer = kind(6, 6, taps, 1, padding, dilation, groups=6)  # whose numbers stay fixed

    def fn(x, w, b):
        torch._dynamo.mark_static(w)
        steps = layer.stride, layer.padding, layer.dilation, layer.groups
        return F.silu(convolve(x, w, b, *steps)), convolve(x, w.detach(), None, *steps)

    args = platform.leaf(*shape), platform.leaf(6, 1, *taps), platform.leaf(6)
    seen = checked(platform, fn, *args, on="depthwise", dynamic=dynamic)
    assert seen.rewrites["depthwise convolution generated"] == 2 and not seen.calls


def test_depthwise_holds_back(cpu):
    def fn(x, w):
        return (
            F.conv1d(x, w[:4, :1, :3], stride=2, groups=4),
            F.conv1d(x, w[:, :1, :3], groups=4),
            F.conv1d(x, w[:2, :, :3], groups=2),
            F.conv1d(x, w[:4, :1], groups=4),
            F.conv_transpose1d(x, w[:4, :1, :3], groups=4),
        )

    seen = checked(cpu, fn, cpu.leaf(2, 4, 16), cpu.leaf(8, 2, 10), on="depthwise")
    assert "depthwise convolution generated" not in seen.rewrites


def stack(x, w1, w2, stats):
    y = F.batch_norm(F.conv2d(x, w1, padding=1), *stats).relu()
    z = F.conv2d(F.max_pool2d(y, 2), w2, padding=1)
    return y, z + 1, z.view(2, -1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_last_keeps_eagers_strides(device_platform, dynamic):
    p = device_platform
    weights = [filters(p, 8, n, 3, 3).requires_grad_() for n in (4, 8)]
    seen = checked(
        p, stack, p.leaf(2, 4, 6, 6), *weights, statistics(p), on="layout", dynamic=dynamic
    )
    calls = [
        n
        for m in seen.modules
        for n in m.graph.nodes
        if "convolution" in str(n.target) and n.op != "placeholder"
    ]
    assert seen.rewrites["channels last"] == 2 and len(calls) == 4
    for call in calls:
        assert all(x.meta["val"].stride(1) == 1 for x in call.args[:2])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gemm_reads_a_channels_last_gradient_where_it_lies(device_platform, dynamic):
    p = device_platform

    def fn(x, w, dot):
        return F.conv2d(F.linear(x, w).permute(0, 3, 1, 2).contiguous(), dot)

    args = p.leaf(2, 5, 7, 6), p.leaf(8, 6), filters(p, 4, 8, 3, 3).requires_grad_()
    assert checked(p, fn, *args, on="layout", dynamic=dynamic).rewrites["channels last"] == 1


def test_channels_last_is_not_seen_through_strides(cpu):
    def fn(x, w):
        y = F.conv2d(x, w).relu()
        return y.as_strided((5, 5), (7, 2), 3) * 2, F.conv1d(
            y.flatten(2), w.flatten(2)[:4, :1], groups=4
        )

    seen = checked(cpu, fn, cpu.randn(2, 4, 6, 6), filters(cpu, 4, 4, 3, 3), on="layout")
    assert seen.rewrites["channels last"] == 1


def test_channels_last_does_not_reach_what_aten_computes(cpu):
    def fn(x, w):
        y = F.conv2d(x, w)
        return y * 1j, (y + 2j).view(-1), torch.view_as_real(y.to(torch.complex64)) * 2

    args = cpu.randn(2, 4, 6, 6), filters(cpu, 4, 4, 3, 3)
    seen = checked(cpu, fn, *args, on="layout", options={"compile.fallback": True})
    assert seen.rewrites["channels last"] == 1


@pytest.mark.parametrize("on", ["layout", "conv_as_matmul"])
def test_a_view_that_regroups_bytes_keeps_the_stride_of_a_single_pixel(cpu, on):
    def fn(x, w):
        y = F.conv2d(F.conv2d(x, w[..., :1, :1]), w, padding=1)
        return y.view(torch.uint8).clone().view(torch.float32)

    args = cpu.randn(2, 4, 1, 1), filters(cpu, 4, 4, 3, 3)
    checked(cpu, fn, *args, on=on, options={"compile.fallback": True})


def bottleneck(x, w1, w2, w3, stats):
    y = F.batch_norm(F.conv2d(x, w1), *stats).relu()
    y = F.batch_norm(F.conv2d(y, w2, padding=1), *stats).relu()
    return (F.batch_norm(F.conv2d(y, w3, padding=1), *stats) + x).relu()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cudnn_applies_bias_residual_and_relu(cuda, dtype):
    p, close = cuda, (0.05, 0.15)
    x = p.randn(4, 16, 12, 12, dtype=dtype).contiguous(memory_format=CHANNELS_LAST)
    x[0, 0, 0, 0] = torch.nan
    weights = [filters(p, 16, 16, size, size, dtype=dtype) for size in (1, 3, 3)]
    stats = statistics(p, 16, dtype)
    seen = checked(
        p, bottleneck, x, *weights, stats, on="fold_batch_norm epilogues", tolerance=close
    )
    if dtype is torch.bfloat16:  # folded float16 filters could overflow
        assert seen.rewrites["batch norm folded"] == 3 and not seen.calls["convolution"]

    def fn(x, w, b):
        y = F.conv2d(x, w, b, padding=1)
        return F.conv2d(x, w * 2, b, padding=1).relu(), y.relu() + y

    x = x[1:].detach().requires_grad_()
    seen = checked(p, fn, x, weights[1], stats[0], on="epilogues", tolerance=(0.1, 1.0))
    assert seen.rewrites["convolution epilogue"] == 1


@pytest.mark.parametrize(("factor", "padding"), [(2, 1), (4, 1), (2, 0)])
def test_a_convolution_of_doubled_pixels_runs_on_the_small_image(device_platform, factor, padding):
    def fn(x, w, b):
        return F.silu(F.conv2d(F.interpolate(x, scale_factor=factor), w, b, padding=padding))

    p = device_platform
    images = (p.randn(*shape) for shape in ((3, 8, 17, 13), (4, 8, 16, 15), (2, 8, 3, 2)))
    weights = filters(p, 16, 8, 3, 3), p.randn(16)
    calls = [(x.contiguous(memory_format=CHANNELS_LAST), *weights) for x in images]
    with seeing() as seen:  # the second graph has symbolic sizes
        p.check_calls(fn, calls, dynamic=None, tolerance=(1e-4, 1e-4))
    assert seen.rewrites["sub-pixel convolution"] == 2 * padding


def test_taps_near_the_largest_number_do_not_overflow_in_their_sum(device_platform):
    def fn(x, w):
        return F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1)

    p = device_platform
    x = (p.randn(2, 8, 16, 16) * 1e-30).contiguous(memory_format=CHANNELS_LAST)
    seen = checked(p, fn, x, p.randn(8, 8, 3, 3).fill_(3e38), tolerance=(1e-4, 1e5))
    assert seen.rewrites["sub-pixel convolution"]


def test_the_filter_of_an_image_that_is_one_wide_gets_its_gradient(cpu):
    x, w = (cpu.randn(*shape, dtype=torch.bfloat16) for shape in ((6, 12, 6, 1), (3, 12, 3, 3)))
    compiled = cpu.compile(lambda w: F.conv2d(x, w, None, 2, 1), options={"rewrite.layout": True})
    for _ in range(5):
        (grad,) = torch.autograd.grad(compiled(w.requires_grad_()).square().sum(), w)
        assert grad[..., 1].any() and not grad[..., ::2].any()  # those taps see only padding


def test_a_converted_filter_is_not_saved(cpu):
    plans, args = cpu.plans(), (cpu.leaf(2, 8, 9, 9), cpu.leaf(16, 8, 3, 3))
    cpu.check(F.conv2d, *args, options={"rewrite.layout": True}, tolerance=(1e-4, 1e-4))
    given = {x.buffer for x in plans[0].inputs}
    assert all(x in given for x in plans[0].returned if x.span == args[1].numel())
