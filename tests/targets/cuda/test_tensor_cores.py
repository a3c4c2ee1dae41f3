"""GEMMs of halves on tensor cores, with what comes before and after them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing
from gemms import ON, steps, weight
from offline import A100, H100, methods, sources

from spotweld.ir.plan import Invoke, Launch
from spotweld.ops import gemm_cost
from spotweld.targets.cuda import nvrtc

BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def as_on_other_gpus(monkeypatch):
    """On Hopper, large GEMMs have a kernel of their own."""
    monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda device: 0)


def tiled(platform, rows, columns, depth, stages, threads, **more):
    sides = {"tile_rows": rows, "tile_columns": columns, "tile_depth": depth}
    return Forcing(platform, "tensor", vector=8, unroll=stages, threads_x=threads, **sides, **more)


def matrix(platform, rows, columns, dtype, transposed):
    if transposed:
        return weight(platform, columns, rows, dtype=dtype).t()
    return weight(platform, rows, columns, dtype=dtype)


@pytest.mark.parametrize("warpgroups", [False, True])
@pytest.mark.parametrize(
    ("sizes", "dtype", "transposed"),
    [
        ((72, 136, 200), BF16, (False, True)),
        ((72, 136, 200), F16, (True, False)),
        ((21, 67, 75), BF16, (False, False)),
    ],
)
def test_layouts_and_edges(gpu_platform, warpgroups, sizes, dtype, transposed):
    def fn(a, b, bias, residual):
        return F.gelu(torch.addmm(bias, a, b) * 8) + residual

    tiling = (64, 128, 64, 3, 128) if warpgroups else (32, 32, 64, 3, 128)
    forcing = tiled(gpu_platform, *tiling, warpgroups=warpgroups)
    (m, n, k), (left, right) = sizes, transposed
    a, b = matrix(gpu_platform, m, k, dtype, left), matrix(gpu_platform, k, n, dtype, right)
    bias, residual = (weight(gpu_platform, *shape, dtype=dtype) for shape in [(n,), (m, n)])
    forcing.platform.check(fn, a, b, bias, residual, options=ON, tolerance=(2e-2, 2e-2))
    assert forcing.taken == 1


def test_two_gemms_and_their_gate_are_one_kernel(gpu_platform):
    def fn(x, gate, up, scales):
        dequantised = up.to(x.dtype) * scales
        return F.silu(F.linear(x, gate)) * F.linear(x, dequantised)

    plans = gpu_platform.plans()
    x, gate = gpu_platform.randn(2, 7, 96, dtype=BF16), weight(gpu_platform, 72, 96, dtype=BF16)
    up = gpu_platform.randint(-128, 128, 72, 96, dtype=torch.int8)
    gpu_platform.check(fn, x, gate, up, gpu_platform.randn(72, 1, dtype=BF16) / 999, options=ON)
    assert len(steps(plans[0], Launch)) == 1 and not steps(plans[0], Invoke)
    args = [t.cpu() for t in (x, gate, up, gate[:, :1])]
    assert methods(fn, args, options=ON) == [("tensor", False)]


def test_gradients_batches_and_symbolic_sizes(gpu_platform):
    def fn(a, b):
        return (a @ b).tanh().transpose(0, 1).contiguous()

    plans = gpu_platform.plans()
    calls = [
        [weight(gpu_platform, 2, *shape, dtype=F16).requires_grad_() for shape in shapes]
        for shapes in ([(24, 40), (40, 32)], [(16, 72), (72, 24)])
    ]
    gpu_platform.check_calls(fn, calls, options=ON, tolerance=(5e-3, 5e-3))
    assert len(plans) == 2 and not any(steps(plan, Invoke) for plan in plans)


def test_tensor_cores_never_round_a_factor():
    def fn(a, b):
        return (a[:, None].float() * 1.001 * b.float()).sum(-1)

    a, b = torch.empty(32, 64, dtype=BF16), torch.empty(48, 64, dtype=BF16)
    assert methods(lambda a, b: (a[:, None].float() * b.float()).sum(-1), (a, b))[0][0] == "tensor"
    assert methods(fn, (a, b))[0][0] != "tensor"
    assert methods(lambda a, b: (a[:, None] * b).sum(-1), (a, b))[0][0] != "tensor"


def test_the_terms_of_a_gemm_never_go_to_memory(cpu):
    plans, options = cpu.plans(), {**ON, "fusion.max_size": 1, "fusion.recompute_limit": 0}
    x, w = cpu.randn(40, 48, dtype=BF16), weight(cpu, 56, 48, dtype=BF16)
    cpu.check(lambda x, w: (F.linear(x, w), F.linear(x, -w)), x, w, options=options)
    spans = [b.span.hint for step in steps(plans[0], Launch) for p in step.parts for b in p.buffers]
    assert max(spans) == w.numel()


@pytest.mark.parametrize(
    "gpu", [H100, A100, replace(H100, is_later=True)], ids=["sm_90", "sm_80", "PTX"]
)
def test_large_gemms_compile_without_spills(gpu):
    x, w = torch.empty(4096, 1024, dtype=BF16), torch.empty(3072, 1024, dtype=BF16)
    (text,) = sources(lambda x, w: F.gelu(F.linear(x, w)), (x, w), gpu, options=ON)
    assert ("warpgroups" in text) == (gpu is H100)
    flags = [*nvrtc.flags_for(gpu.arch), "--ptxas-options=-v"]
    log = nvrtc.compile_cubin(nvrtc.prelude() + text, flags)[1]
    assert " 0 bytes spill stores" in log and "serialized" not in log
