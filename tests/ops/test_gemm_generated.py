"""GEMMs with few rows, and attention with one query, become kernels with their neighbours."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing
from gemms import ON, steps, weight
from support import EXACT, agree
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld import Options
from spotweld.frontend.translate import translate
from spotweld.ir.graph import Call
from spotweld.ir.plan import Invoke, Launch
from spotweld.ir.rewriter import rewrite
from spotweld.ops.context import Setting
from spotweld.passes.graph.lower_structured import lower_structured_ops

aten = torch.ops.aten
BF16, F32 = torch.bfloat16, torch.float32
SUMS = (1e-4, 1e-4)


def decoder_layer(x, norm, q, k, out, gate, up, down):
    h = F.rms_norm(x, x.shape[-1:], norm)
    queries, keys = F.linear(h, q), F.linear(h, k)
    x = x + F.linear(queries, out)
    h = F.layer_norm(x, x.shape[-1:], norm)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down), keys


@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (2, F32)])
def test_a_decoder_layer_has_no_kernel_but_its_gemms(gpu_platform, rows, dtype):
    plans = gpu_platform.plans()
    shapes = (256, 256), (64, 256), (256, 256), (320, 256), (320, 256), (256, 320)
    weights = [weight(gpu_platform, *shape, dtype=dtype) for shape in shapes]
    x, norm = gpu_platform.randn(rows, 1, 256, dtype=dtype), gpu_platform.randn(256, dtype=dtype)
    tolerance = (5e-2, 5e-2) if dtype is BF16 else SUMS
    gpu_platform.check(decoder_layer, x, norm, *weights, options=ON, tolerance=tolerance)
    assert not steps(plans[0], Invoke)
    # Q with K, the output, gate with up, and down.
    assert [len(launch.parts) for launch in steps(plans[0], Launch)] == [2, 1, 1, 1]


def test_int8_weights_are_dequantised_on_load(platform):
    def fn(x, w, scales):
        groups = w.unflatten(1, (-1, 32)).to(x.dtype) * scales
        return F.linear(x, groups.flatten(1)).relu()

    plans, w = platform.plans(), platform.randint(-128, 128, 48, 256, dtype=torch.int8)
    x, scales = platform.randn(2, 256, dtype=BF16), platform.randn(48, 8, 1, dtype=BF16) / 512
    platform.check(fn, x, w, scales, options=ON)
    (launch,) = steps(plans[0], Launch)
    assert len(launch.parts[0].buffers) == 4


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x, w, b: F.linear(F.layer_norm(x, (72,)), w, b), [(2, 72), (40, 72), (40,)]),
        (lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=-2), [(1, 67), (67, 33), (1, 1)]),
        (lambda w, x, b: torch.addmv(b, w, x).tanh() + w @ x, [(50, 36), (36,), (50,)]),
        (lambda a, b, c: torch.baddbmm(c, a, b), [(3, 30, 20), (3, 20, 2), (30, 1)]),
    ],
    ids=["linear", "addmm", "mv", "baddbmm"],
)
def test_results_and_gradients(platform, fn, shapes):
    plans = platform.plans()
    platform.check(fn, *(platform.leaf(*shape) for shape in shapes), options=ON, tolerance=SUMS)
    assert not steps(plans[0], Invoke)


def test_a_bias_times_zero_is_ignored_and_an_empty_sum_is_zero(cpu):
    def fn(x, w, b):
        return torch.addmm(b, x, w, beta=0), x[:, :0] @ w[:0]

    cpu.check(fn, cpu.randn(1, 20), cpu.randn(20, 6), torch.full((6,), torch.nan), options=ON)


def test_operands_and_results_round_as_in_eager(platform):
    def fn(x, y, w):
        return ((x + y) @ w).float()

    x, w = torch.ones(1, 16, dtype=BF16), torch.eye(16, dtype=BF16)
    x[0, 1], w[1, 0] = 2**-9, 1
    args = (t.to(platform.device) for t in (x, torch.full_like(x, 2**-9), w))
    platform.check(fn, *args, options=ON, tolerance=EXACT)


def test_a_norm_that_is_also_returned_keeps_its_kernel(cpu):
    def fn(x, w):
        h = F.rms_norm(x, x.shape[-1:])
        return F.linear(h, w), h

    plans = cpu.plans()
    cpu.check(fn, cpu.randn(1, 64), weight(cpu, 96, 64), options=ON)
    assert [launch.parts[0].kernel.extents[1] for launch in steps(plans[0], Launch)] == [1, 96]


@pytest.mark.parametrize(
    ("rows", "dtype", "settings"),
    [
        (1, F32, {"options": {"fusion.matmul": False}}),
        (40, F32, {"options": ON}),
        (2, F32, {"options": ON, "dynamic": True}),  # it may have thousands in the next call
        (1, torch.float64, {"options": ON}),
    ],
)
def test_other_gemms_stay_with_the_library(gpu_platform, rows, dtype, settings):
    plans = gpu_platform.plans()
    x, w = gpu_platform.randn(rows, 32, dtype=dtype), gpu_platform.randn(48, 32, dtype=dtype)
    gpu_platform.check(F.linear, x, w, **settings)
    assert steps(plans[0], Invoke) and not steps(plans[0], Launch)


def test_by_default_only_a_gpu_generates_them(platform):
    plans = platform.plans()
    platform.check(F.linear, platform.randn(1, 32), platform.randn(48, 32))
    assert bool(steps(plans[0], Launch)) == (platform.name == "cuda")


def dequantised(x, w):
    return F.linear(x, w.to(x.dtype) * 0.1)


def dequantised_across(x, w):
    return x @ w.to(x.dtype)


def repeated(q, k):
    k = k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, k)[0]


def grouped(q, k):
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, k)[0]


@pytest.mark.parametrize(
    ("fn", "shapes", "dtype", "generated"),
    [
        (torch.mm, [(1, 99), (99, 500)], F32, True),
        (torch.mm, [(2, 99), (99, 500)], F32, False),
        (F.linear, [(2, 99), (500, 99)], F32, True),
        (F.linear, [(3, 96), (500, 96)], F32, False),
        (F.linear, [(16, 256), (500, 256)], BF16, True),
        (F.linear, [(32, 256), (500, 256)], BF16, True),
        (F.linear, [(33, 256), (500, 256)], BF16, False),
        (F.linear, [(17, 264), (500, 264)], BF16, False),
        (F.linear, [(16, 299), (500, 299)], BF16, False),
        (F.linear, [(16, 96), (500, 96)], BF16, False),
        (F.linear, [(16, 8192), (64, 8192)], BF16, False),
        (dequantised, [(16, 99), (500, 99)], torch.int8, True),
        (dequantised, [(64, 256), (500, 256)], torch.int8, True),
        (dequantised, [(65, 256), (500, 256)], torch.int8, False),
        (dequantised_across, [(64, 256), (256, 500)], torch.int8, False),
        (grouped, [(1, 8, 1, 64), (1, 4, 256, 64)], BF16, True),
        (grouped, [(1, 8, 1, 64), (1, 4, 9999, 64)], BF16, False),
        (repeated, [(1, 8, 1, 64), (1, 4, 9999, 64)], BF16, True),
    ],
)
def test_what_a_gpu_generates_by_default(fn, shapes, dtype, generated):
    types = BF16 if dtype is torch.int8 else dtype, dtype
    args = [torch.empty(s, dtype=t) for s, t in zip(shapes, types, strict=True)]
    graph = translate(make_fx(lambda *xs: [fn(*xs)], tracing_mode="fake")(*args), Options())
    on_gpu = rewrite(
        graph, lambda b, node, inputs: b.add(replace(node, inputs=inputs, device="cuda:0"))
    )
    lowered = lower_structured_ops(on_gpu, Setting(Options()))
    assert any(isinstance(node, Call) for node in lowered.nodes) != generated


def test_the_matrix_may_have_any_size(gpu_platform):
    calls = [
        (gpu_platform.randn(1, k), weight(gpu_platform, n, k))
        for n, k in [(24, 256), (21, 260), (10, 131), (12, 9000)]
    ]
    gpu_platform.check_calls(lambda x, w: F.linear(x.softmax(-1), w), calls, options=ON)


@pytest.mark.parametrize(
    "choice",
    [
        {"method": "registers", "matrix_rows": 4, "vector_rows": 2, "prefetch": True},
        {"method": "streamed", "matrix_rows": 2, "vector_rows": 4, "column_parts": 2},
    ],
)
def test_teams_that_take_several_rows(gpu_platform, choice):
    def fn(x, w, picks, bias):
        terms = x[:, None] * w[picks]
        return terms.sum(-1) + bias, terms.argmax(-1)

    forcing, picks = Forcing(gpu_platform, **choice), gpu_platform.randint(0, 9, 20)
    x, w, bias = (gpu_platform.randn(*shape) for shape in [(4, 300), (9, 300), (20,)])
    forcing.platform.check(fn, x, w, picks, bias, options={"fusion.recompute_limit": 99})
    assert forcing.taken


@pytest.mark.parametrize(("heads", "dtype"), [(2, BF16), (6, F32)])
def test_attention_with_one_query(platform, heads, dtype):
    def fn(q, k, v, mask):
        grouped = heads != 6
        plain = F.scaled_dot_product_attention(q, k, v, enable_gqa=grouped, scale=0.2)
        k, v = (t.repeat_interleave(6 // heads, 1) for t in (k, v))
        return plain, F.scaled_dot_product_attention(q, k, v, mask)

    plans, compiled = platform.plans(), platform.compile(fn, options=ON)
    for keys in (48, 37):
        q, k, v = (
            platform.randn(2, h, n, 32, dtype=dtype) for h, n in [(6, 1), *[(heads, keys)] * 2]
        )
        mask = platform.randn(2, 1, 1, keys) > 0
        mask[1] = False
        agree(compiled, fn, q, k, v, mask)
    assert not any(steps(plan, Invoke) for plan in plans)


@pytest.mark.parametrize(
    ("queries", "causal", "trains"), [(2, False, False), (1, True, False), (1, False, True)]
)
def test_other_attention_stays_with_the_library(cpu, queries, causal, trains):
    def fn(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=causal)

    plans, q = cpu.plans(), cpu.randn(1, 2, queries, 16).requires_grad_(trains)
    cpu.check(fn, q, cpu.randn(1, 2, 20, 16), options=ON)
    assert steps(plans[0], Invoke)
