"""Reductions over tensors in two layouts, of which one is first copied."""

import pytest
import torch
import torch.nn.functional as F
from shim import Shim
from support import agree

import spotweld
from spotweld.fusion import FusionDefinition, SchedulerType, schedule
from spotweld.ir.plan import Allocate, Launch
from spotweld.passes.graph import transpose_operands

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(transpose_operands, "_is_large", lambda node: True)


def launches(plan):
    return sum(isinstance(step, Launch) for step in plan.steps)


def diagonal_of_gemm(x, y):
    return (x * y.t()).sum(1)


def test_whole_sectors_are_read_through_the_copy(monkeypatch):
    # The shim's tensors are a CPU's, whose kernels would transpose these rows themselves.
    monkeypatch.setattr(transpose_operands, "_reads_both_in_place", lambda *_: False)
    shim, (x, y) = Shim(count_sectors=True), torch.randn(2, 128, 128, dtype=BF16)
    agree(torch.compile(diagonal_of_gemm, backend=shim.backend), diagonal_of_gemm, x, y)
    accessed, sectors, _ = shim.counts
    assert accessed >= 0.85 * 32 * sectors


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_in_another_layout_than_the_input(gpu_platform, dynamic):
    def fn(x, weight):
        return F.layer_norm(x.permute(0, 2, 3, 1), (24,), weight), F.group_norm(x.mT, 4, weight)

    gpu_platform.check(fn, gpu_platform.leaf(2, 24, 17, 16), gpu_platform.leaf(24), dynamic=dynamic)


def test_the_layout_that_most_tensors_have_is_kept(cpu):
    def fn(turned, *others):
        return (turned * others[0]).sum(0), *(x + 1 for x in others)

    plans, args = cpu.plans(), (cpu.randn(48, 32).T, *cpu.randn(3, 32, 48))
    cpu.check(fn, *(x.clone() for x in args))
    made = [step.buffer for step in plans[0].steps if isinstance(step, Allocate)]
    assert {x.strides[-1].hint for x in made if x.shape == (32, 48)} == {1}


def test_a_copy_holds_what_was_there_before_an_update(gpu_platform):
    def fn(x, y):
        total = diagonal_of_gemm(x, y)
        y.add_(total)
        return diagonal_of_gemm(x, y)

    gpu_platform.check(fn, gpu_platform.randn(20, 33), gpu_platform.randn(33, 20))


@pytest.mark.parametrize(
    ("fn", "shapes", "count"),
    [
        (diagonal_of_gemm, [(32, 48), (48, 32)], 2),
        (diagonal_of_gemm, [(3, 48), (48, 3)], 1),
        (lambda x: diagonal_of_gemm(x, x), [(32, 32)], 1),
        (lambda x, y: diagonal_of_gemm(x, y[:, :32]), [(32, 48), (48, 320)], 1),
        (lambda x: F.pad(x.t(), (1, 2)).contiguous(), [(32, 48)], 2),
        (lambda x: F.pad(x, (1, 2)), [(32, 48)], 1),
    ],
    ids=["crosswise", "shared sectors", "the same tensor", "a small part", "padded", "straight"],
)
def test_only_a_copy_that_pays_is_made(cpu, fn, shapes, count):
    plans = cpu.plans()
    cpu.check(fn, *(cpu.randn(*shape) for shape in shapes))
    assert list(map(launches, plans)) == [count]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_across_the_layout_on_a_cpu(cpu, dynamic):
    def fn(x, weight):
        return F.silu(F.conv1d(x.mT, weight, padding=3, groups=24)[..., :-3]).mT

    cpu.check(fn, cpu.leaf(2, 20, 24), cpu.leaf(24, 1, 4), dynamic=dynamic)


def test_the_copy_is_verified():
    assert spotweld.verify(diagonal_of_gemm, torch.randn(32, 48), torch.randn(48, 32))


def test_an_explicit_fusion_stays_one_kernel():
    x, y = torch.randn(32, 48), torch.randn(48, 32).t()
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.mul(fd.from_pytorch(x), fd.from_pytorch(y)), [1]))
    assert SchedulerType.reduction in schedule.find_compatible_schedulers(fd.fusion, [x, y])
