"""A user's own Triton kernels are launched from the Plan. Without a GPU they are interpreted."""

import pytest
import torch
from torch import Tensor

from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Launch
from spotweld.ops.triton_launch import TritonLaunch

triton = pytest.importorskip("triton")
tl = triton.language


@pytest.fixture
def on(device_platform, monkeypatch):
    if device_platform.name == "cpu":
        from shim import triton_driver

        triton_driver.install(monkeypatch)
    return device_platform


@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * factor, mask=at < count)


@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 64})], key=["count"])
@triton.jit
def accumulate(total, x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(total + at, tl.load(total + at, inside) + tl.load(x + at, inside), inside)


def between_kernels(x):
    shifted, result, grid = x + 1, torch.empty_like(x), (triton.cdiv(x.numel(), 128),)
    scale[grid](shifted, result, x.numel(), 2.0, BLOCK=128, num_warps=2)
    scale[grid](x, x, x.numel(), 3.0, BLOCK=128)
    return result.sin() + x


def tuned(total, x):
    count = x.numel()
    accumulate[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](total.view(-1), x.cos(), count)


@torch.library.triton_op("user_kernels::triple", mutates_args=())
def triple(x: Tensor) -> Tensor:
    x, result = x.contiguous(), torch.empty_like(x)
    torch.library.wrap_triton(scale)[(triton.cdiv(x.numel(), 64),)](x, result, x.numel(), 3.0, 64)
    return result


triple.register_autograd(lambda context, gradient: triple(gradient))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_at_any_size_and_alignment(on, mode, dynamic):
    compiled = on.compile(between_kernels, dynamic=dynamic, mode=mode)
    for size, offset in ((512, 0), (512, 0), (512, 1), (512, 0), (333, 0), (333, 0)):
        x = on.randn(size + offset)[offset:]
        expected = (2 * x + 2).sin() + 3 * x, 3 * x
        torch.testing.assert_close((compiled(x), x), expected)


def test_tuning_updates_a_tensor_once_and_in_place(on):
    plans, compiled = on.plans(), on.compile(tuned, dynamic=True)
    for rows in (30, 30, 47, 30):
        total, x = on.randn(rows, 10), on.randn(rows, 10)
        expected = total + x.cos()
        compiled(total, x)
        torch.testing.assert_close(total, expected)
    steps = [Launch if isinstance(step, Launch) else step.call.kind for step in plans[0].work]
    assert steps == [Launch, CallKind.USER_KERNEL]


def test_a_later_call_skips_tritons_dispatch(on, monkeypatch):
    compiled, x = on.compile(between_kernels), on.randn(256)
    expected = compiled(x.clone())
    monkeypatch.setattr(triton.JITFunction, "run", None)
    assert torch.equal(compiled(x), expected)


def test_a_triton_op_and_its_gradient(on):
    plans, x = on.plans(), on.leaf(10, 30)
    y = on.compile(lambda x: triple(x.sin()).sum(1), dynamic=True)(x)
    torch.testing.assert_close(y, 3 * x.sin().sum(1))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * x.cos())
    assert [sum(isinstance(step, Launch) for step in plan.work) for plan in plans] == [2, 2]


@triton.jit
def of_each_kind(one, target, absent, wide, factor, negative, flag, source, BLOCK: tl.constexpr):
    at = (tl.program_id(0) * 3 + tl.program_id(1)) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + at) * factor + wide // 2**32 + negative + one
    tl.store(target + at, tl.where(flag, value, 0))


def test_each_kind_of_argument_and_tritons_hooks(cuda, monkeypatch):
    def fn(x):
        y = torch.empty_like(x)
        of_each_kind[2, 3](1, y, None, 5 * 2**32, 0.25, -7, True, x, BLOCK=16)
        return y

    compiled, launches = cuda.compile(fn), []
    compiled(cuda.randn(96))
    with monkeypatch.context() as patch:
        patch.setattr(triton.compiler.CompiledKernel, "launch_metadata", None)
        torch.testing.assert_close(compiled(x := cuda.randn(96)), x / 4 - 1)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", launches.append)
    torch.testing.assert_close(compiled(x), x / 4 - 1)
    assert len(launches) == 1


def test_the_engine_launches_on_views_with_numbers_from_data(cuda, monkeypatch):
    def fn(x, count):
        y = torch.zeros_like(x)
        scale[(1,)](x[3:], y[8:], count.item(), 2.0, BLOCK=64)
        return y

    compiled = cuda.compile(fn)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for turn, count in enumerate((16, 1, 37, 16, 1, 37)):
            if turn == 3:
                monkeypatch.setattr(TritonLaunch, "__call__", None)
            x, count = cuda.randn(96), torch.tensor(count)
            torch.testing.assert_close(compiled(x, count), fn(x, count))
