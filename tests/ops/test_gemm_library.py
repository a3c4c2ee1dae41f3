"""The GEMMs that the engine gives to cuBLASLt itself."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, short_name

from spotweld.ir.plan import Invoke
from spotweld.ops.gemm import ACTIVATIONS, Gemm
from spotweld.runtime import layout_guards, program
from spotweld.runtime.accumulating import accumulate_in_place

AS_WRITTEN = {"fusion.matmul": False}


def is_gemm(step):
    return isinstance(step, Invoke) and isinstance(step.call.target, Gemm)


def layouts(a, b, c, bias):
    m, k, n = *a.shape[1:], b.shape[-1]
    return [
        a[0] @ b[0],
        b[0].T @ a[0].T,
        a[0].T @ c[0],
        a[1, 1:, 1:] @ b[1, 1:, 1:],
        a[0, :1] @ b[0],
        a[0] @ b[0, :, :1],
        a[0, :, :1] @ b[0, :1],
        torch.addmm(bias, a[1], b[1]),
        torch.addmm(bias[None, 1:], a[1], b[1, :, 1:], alpha=0.5),
        torch.addmm(c[0], a[1], b[0], beta=-2, alpha=3),
        torch.addmm(c[0] * torch.nan, a[1], b[2], beta=0),
        torch.addmm(c[0, :, :1], a[2], b[0]),
        torch.addmm(bias, a[2], b[2], beta=2),
        torch.bmm(a, b),
        torch.bmm(b.mT, a.mT),
        torch.bmm(a[:1].expand(3, m, k), b),
        torch.baddbmm(c, a, b, beta=0.5),
        torch.baddbmm(c[:1].expand(3, m, n), a, b),
        torch.baddbmm(bias, a, b),
        a[0, ::2, ::2] @ b[0, ::2],
        a[0, :1].expand(m, k) @ b[1],
    ]


def operands(platform, m, k, n, dtype=torch.float32):
    """Small integers, so that every type and order of summing is exact."""
    shapes = (3, m, k), (3, k, n), (3, m, n), (n,)
    return [platform.randint(-1, 2, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_layouts(cuda, dtype):
    calls = [operands(cuda, *sizes, dtype) for sizes in [(64, 32, 48), (17, 9, 5), (130, 24, 67)]]
    cuda.check_calls(layouts, calls, options=AS_WRITTEN)


def test_which_gemms_are_taken(cpu):
    plans = cpu.plans()
    cpu.check(layouts, *operands(cpu, 64, 32, 48), options=AS_WRITTEN)
    calls = [step for step in plans[0].steps if isinstance(step, Invoke)]
    taken = [step.call.target for step in calls]
    assert len(taken) == 21 and all(isinstance(target, Gemm) for target in taken)
    assert {(x.alpha, x.beta) for x in taken if x.has_c} >= {(3, -2), (1, 0.5)}
    assert all(x.beta == 1 for x in taken if x.has_bias)


def test_empty_sizes(cuda):
    def fn(a, b, bias):
        return torch.addmm(bias, a, b), a[:0] @ b

    cuda.check(fn, cuda.randn(40, 0), cuda.randn(0, 24), cuda.randn(24), options=AS_WRITTEN)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
def test_epilogues_and_siblings(cuda, dtype):
    def fn(a, bs, c, biases):
        added = [(), (biases[0],), (biases[0], c), (c,)]
        cases = enumerate(itertools.product(added, ACTIVATIONS.values()), start=2)
        return [
            *(activation(sum(terms, (a * n) @ bs[0].T)) for n, (terms, activation) in cases),
            *(F.linear(a, *layer).sin() for layer in zip(bs, biases, strict=True)),
            *(F.linear(-a, b).sin() for b in bs[:2]),
        ]

    a, b, c, _ = operands(cuda, 64, 32, 48, dtype)
    bs, biases = b.mT.contiguous(), c[1, :3]
    compiled = cuda.compile(fn, options=AS_WRITTEN)
    for order in ([0, 1, 2], [2, 1, 0], [0, 2, 1], [0, 1, 2]):
        args = a[0], [bs[n] for n in order], c[0], [biases[n] for n in order]
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=1e-2, atol=2e-3)


def test_tf32_follows_torch(cuda):
    a, b = cuda.randn(256, 512), cuda.randn(512, 256)
    compiled, errors = cuda.compile(torch.mm, options=AS_WRITTEN), []
    try:
        for precision in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            errors.append((compiled(a, b) - a.double() @ b.double()).abs().max().item())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors[0] == errors[2] < 1e-3 < errors[1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_dead_residual_takes_the_gemm(request, monkeypatch, device):
    def fn(x, w):
        for _ in range(3):
            x = torch.addmm(x, (x * 2).view(-1, 32), w)  # the first residual is the caller's
        kept = torch.addmm(x, x.flip(0), w)
        return x.view(2, -1), torch.addmm(kept, kept, w)

    platform = request.getfixturevalue(device)
    for module in (program, layout_guards):  # on the CPU, the engine then calls torch
        monkeypatch.setattr(module, "is_gpu_gemm", is_gemm)
    made = platform.executables()
    calls = [[platform.randint(-1, 2, n, 32).float() for n in (rows, 32)] for rows in (40, 66)]
    platform.check_calls(fn, calls, options=AS_WRITTEN)
    work = accumulate_in_place(made[0].plan).work
    assert [len(step.overwrites) for step in work if isinstance(step, Invoke)] == [0, 1, 1, 0, 0]
