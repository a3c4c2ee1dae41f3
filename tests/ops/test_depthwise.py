"""Depthwise convolutions with large filters, and the gradients that leave cuDNN, on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from spotweld.ir.depthwise import DepthwiseKernel
from spotweld.ir.plan import Invoke, Launch
from spotweld.ops import depthwise


@pytest.fixture
def on(gpu_platform, monkeypatch):
    monkeypatch.setattr(depthwise, "is_on_gpu", lambda device: True)
    return gpu_platform


def whole(on, *shape):
    """Small integers, whose sums are exact in any order."""
    x = on.randint(-1, 2, *shape).bfloat16()
    return (x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x).requires_grad_()


def counts(plans):
    """Of our kernel's launches, and of calls."""
    steps = [step for plan in plans for step in plan.steps]
    launches = (step.parts[0].kernel for step in steps if isinstance(step, Launch))
    calls = (x for x in steps if isinstance(x, Invoke) and "onvolution" in str(x.call.target))
    return sum(isinstance(x, DepthwiseKernel) for x in launches), len(list(calls))


def exactly(fn, compiled, *args):
    results = []
    for f, own in ((compiled, args), (fn, [x.double() for x in args])):
        y = f(*own)
        seed = torch.arange(y.numel(), device=y.device).view(y.shape) % 3 - 1
        results.append([y.bfloat16(), *torch.autograd.grad(y, args, seed.to(y))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("image", "taps", "padding"),
    [
        ((2, 14, 14), (7, 7), 3),
        ((1, 29, 9), (5, 5), (1, 2)),
        ((3, 7, 19), (7, 5), 0),
        ((2, 2, 3), (7, 7), 6),
    ],
)
def test_all_three_passes(on, image, taps, padding):
    def fn(x, w, b):
        return F.conv2d(x, w, b, padding=padding, groups=33)

    plans, (count, *sides) = on.plans(), image
    exactly(
        fn, on.compile(fn), whole(on, count, 33, *sides), whole(on, 33, 1, *taps), whole(on, 33)
    )
    assert counts(plans) == (3, 0)


@pytest.mark.parametrize(
    ("image", "padding"), [((2, 7, 7), 2), ((1, 14, 14), 2), ((2, 2, 3), 4), ((1, 9, 20), (0, 1))]
)
def test_a_low_image_is_unrolled(on, image, padding):
    def fn(x, w):
        return F.conv2d(x, w, padding=padding, groups=32)

    plans, (count, *sides) = on.plans(), image
    exactly(fn, on.compile(fn), whole(on, count, 32, *sides), whole(on, 32, 1, 5, 5))
    assert plans[0].work[-1].parts[0].kernel.is_unrolled


def test_a_small_filter_takes_wide_strips(on):
    def fn(x, w):
        return F.conv2d(x, w, padding=2, groups=32)

    plans = on.plans()
    exactly(fn, on.compile(fn), whole(on, 2, 32, 25, 28), whole(on, 32, 1, 5, 5))
    kernel = plans[0].work[-1].parts[0].kernel
    assert (kernel.strip, kernel.bands) == (14, 2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("image", "stride", "calls"),
    [((3, 16, 5, 7), 1, 0), ((2, 16, 1, 1), 1, 0), ((2, 16, 6, 6), 2, 1)],
)
def test_the_gradients_of_a_1x1_convolution_are_gemms(on, image, stride, calls, dynamic):
    def fn(x, w, b):
        return F.conv2d(x, w, b, stride)

    plans, args = on.plans(), (whole(on, *image), whole(on, 24, 16, 1, 1), whole(on, 24))
    torch._dynamo.maybe_mark_dynamic(args[0], (0, 2, 3) * dynamic)
    exactly(fn, on.compile(fn, dynamic=None), *args)
    assert counts(plans[1:]) == (0, calls)


@pytest.mark.parametrize("shape", [(2, 5, 9), (0, 5, 9), (2, 5, 3, 4), (1, 5, 2, 3, 4)])
def test_so_they_are_in_any_rank_and_layout_on_request(on, shape):
    def fn(x, w):
        return {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.dim()](x, w)

    plans, filters = on.plans(), on.leaf(3, 5, *[1] * (len(shape) - 2))
    on.check(
        fn,
        on.leaf(*shape),
        filters,
        options={"rewrite.conv_as_matmul": True},
        tolerance=(1e-2, 1e-2),
    )
    assert counts(plans[1:]) == (0, 0)


def test_the_switch_leaves_it_to_the_library(on):
    plans, args = on.plans(), (whole(on, 1, 32, 9, 9).detach(), whole(on, 32, 1, 7, 7).detach())
    for is_on in (True, False):
        torch.compiler.reset()
        options = {"rewrite.depthwise": is_on}
        on.compile(lambda x, w: F.conv2d(x, w, padding=3, groups=32), options=options)(*args)
    assert [counts([plan]) for plan in plans] == [(1, 0), (0, 1)]


def test_symbolic_sizes(on):
    plans, layer = on.plans(), torch.nn.Parameter(whole(on, 32, 1, 5, 5))
    fn = lambda x: F.conv2d(x, layer.to(x.dtype), padding=2, groups=32)  # noqa: E731
    compiled = on.compile(fn, dynamic=True)
    for count, *sides in ((2, 25, 9), (3, 4, 16)):
        exactly(fn, compiled, whole(on, count, 32, *sides))
    assert counts(plans) == (3, 0)


def test_an_infinite_pixel_reaches_only_the_taps_that_meet_it(on):
    x, w = whole(on, 1, 32, 9, 9).detach(), whole(on, 32, 1, 7, 7)
    x[0, 0, 8, 8] = x[0, 1, 0, 0] = torch.inf
    y = on.compile(lambda x, w: F.conv2d(x, w, padding=3, groups=32))(x.requires_grad_(), w)
    (got,) = torch.autograd.grad(y.sum(), w)
    assert (~got.isfinite()).sum((1, 2, 3))[:3].tolist() == [16, 16, 0]


@pytest.mark.parametrize("side", [7, 9])
def test_an_infinity_meets_the_padding_as_in_cudnn(on, side):
    x, w = whole(on, 1, 32, side, side), whole(on, 32, 1, 7, 7)
    w.data[0, 0, 0, 3] = w.data[1, 0, 3, 0] = torch.inf
    y = on.compile(lambda x, w: F.conv2d(x, w, padding=3, groups=32))(x, w)
    seed = torch.ones_like(y)
    seed[0, 2, 0, 5] = seed[0, 3, 5, 0] = torch.inf
    (got,) = torch.autograd.grad(y, w, seed)
    assert not y[0, :2].isfinite().any() and y[0, 2:].isfinite().all()
    assert not got[2:4].isfinite().any() and got[4:].isfinite().all()


def test_a_bias_gets_its_gradient_from_our_sum(on):
    plans = on.plans()
    args = on.leaf(2, 3, 9), on.leaf(4, 3, 2), on.leaf(4)
    on.check(lambda *args: F.conv1d(*args).relu(), *args, tolerance=(1e-2, 1e-2))
    (call,) = (step.call for step in plans[1].steps if isinstance(step, Invoke))
    assert list(call.args[-1]) == [True, True, False]
