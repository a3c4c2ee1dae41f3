"""Packages with generated attention and the Hopper GEMM, on the driver's stand-in and on sm_90."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from shim import packages as stand_in
from support import Platform
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import spotweld
from spotweld.aot.cuda_variants import CudaTabulator
from spotweld.ir.depthwise import DepthwiseKernel
from spotweld.ir.gemm_kernel import GemmKernel
from spotweld.ir.tiles import TileKernel
from spotweld.ops import gemm_cost
from spotweld.targets.cuda.hopper_gemm import stream_k

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@dataclass
class Server:
    platform: Platform
    path: Path
    kernels: set = field(default_factory=set)  # the types of the package's

    def results(self, model, calls, shapes=None, options=None, **machine):
        """Exports with the first of `calls` as the example. Each is called until it is replayed."""
        if self.platform.name == "shim":
            stand_in.export(model, calls[0], self.path, shapes, options)
            names = [own["name"] for own in self.file("manifest")["inputs"]]
            requests = (("inputs", dict(zip(names, args, strict=True))) for args in calls)
            return stand_in.serve(self.path, *requests, **machine)
        model, calls = self.platform.moved((model, calls))
        spotweld.export(model, calls[0], self.path, dynamic_shapes=shapes, options=options)
        package, found = spotweld.load(self.path, cuda_graphs=True), []
        for args in calls:
            first, *later = ([x.cpu() for x in tree_leaves(package(*args))] for _ in range(3))
            assert_close(later, [first, first], rtol=0, atol=0)
            found.append(first)
        return found

    def check(self, model, calls, shapes=None, options=None, reference=None, **machine):
        """Against float32 on the CPU, in the norm of each result."""
        wide = reference or (
            copy.deepcopy(model).float() if isinstance(model, nn.Module) else model
        )
        for args, got in zip(
            calls, self.results(model, calls, shapes, options, **machine), strict=True
        ):
            with torch.no_grad():
                wanted = tree_leaves(
                    wide(*(x.float() if x.is_floating_point() else x for x in args))
                )
            assert [x.shape for x in got] == [x.shape for x in wanted]
            for ours, exact in zip(got, wanted, strict=True):
                error, size = ((x.double().norm()) for x in (ours - exact, exact))
                assert error <= 1e-2 * size, [x.shape for x in args]

    def file(self, name):
        return json.loads((self.path / f"{name}.json").read_text())

    @property
    def libraries(self):
        return self.file("manifest")["libraries"]


@pytest.fixture
def server(gpu_platform, tmp_path, monkeypatch):
    if gpu_platform.name == "cuda" and not gemm_cost.hopper_multiprocessors("cuda"):
        pytest.skip("needs sm_90")
    made, tabulate = Server(gpu_platform, tmp_path / "package"), CudaTabulator.__call__

    def noting(self, launch, *rest):
        made.kernels.update(type(part.kernel) for part in launch.parts)
        return tabulate(self, launch, *rest)

    monkeypatch.setattr(CudaTabulator, "__call__", noting)
    return made


def halves(*shapes):
    return tuple(torch.randn(shape).to(BF16) for shape in shapes)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def masked(q, k, v):
    """Some queries see no key."""
    mask = (q[:, :1, :, :1] > -1) & (k[:, :1, None, :, 0] > -0.5)
    return F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)), mask)


def biased(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, (q @ k.mT).mT * 0.1, scale=0.2, enable_gqa=True)


def flexed(q, k, v):
    def capped(score, batch, head, query, key):
        return torch.where(query - key < 40, 5 * torch.tanh(score / 5), -torch.inf)

    return flex_attention(q, k, v, capped, enable_gqa=True)


@pytest.mark.sampled
@pytest.mark.parametrize("model", [causal, masked, biased, flexed])
def test_attention_serves_every_length(server, model):
    """The example's blocks need no counter, but those of later calls do."""
    sizes = [(2, 8), (1, 133), (3, 70), (1, 2)]
    sizes += [(9, 1024), (40, 333)] * (server.platform.name == "cuda")
    calls = [halves(*((batch, heads, n, 16) for heads in (2, 1, 1))) for batch, n in sizes]
    shapes = [{0: Dim("batch", min=1, max=64), 2: Dim("length", min=2)}] * 3
    server.check(model, calls, shapes)
    assert TileKernel in server.kernels and "cudnn" not in server.libraries


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = nn.Parameter(torch.tensor([0.1, 0.02]), requires_grad=False)

    def forward(self, q, k, v):
        def alibi(score, batch, head, query, key):
            return score - self.slopes[head] * (query - key).abs()

        def is_near(batch, head, query, key):
            return (query >= key) & (query - key < 100)

        blocks = create_block_mask(is_near, None, None, q.shape[2], k.shape[2], q.device)
        return flex_attention(q, k, v, alibi, blocks)


def test_flex_attention_with_a_block_mask_and_weights(server):
    server.check(Windowed(), [halves(*[(1, 2, 260, 16)] * 3)])
    assert TileKernel in server.kernels and not server.libraries


def test_attention_over_no_keys_gives_zeros(server):
    def model(q, k):
        return F.scaled_dot_product_attention(q, k, k) + 1

    calls = [halves((1, 1, 64, 16), (1, 1, keys, 16)) for keys in (5, 0, 9)]
    server.check(model, calls, (None, {2: Dim("keys", max=16)}))
    assert TileKernel in server.kernels


def test_decoding_splits_a_cache_of_any_length(server):
    def model(q, k, v, length):
        mask = torch.arange(k.shape[2], device=q.device) < length
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask[None, None, None])

    sizes = [(1, 520, 300), (3, 129, 129), (1, 7, 3)]
    sizes += [(5, 4096, 2000), (8, 1001, 1001)] * (server.platform.name == "cuda")
    calls = [
        (*halves((batch, 2, 1, 16), *[(batch, 1, keys, 16)] * 2), torch.tensor(length))
        for batch, keys, length in sizes
    ]
    batch, keys = Dim("batch", min=1, max=8), Dim("keys", min=2, max=4096)
    server.check(model, calls, ({0: batch}, *[{0: batch, 2: keys}] * 2, None))
    assert TileKernel in server.kernels and not server.libraries


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False, dtype=BF16) for _ in range(2))

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize(
    ("width", "rows", "kernel"),
    [(64, (512, 1, 300, 515), GemmKernel), (256, (8, 1, 32, 33), None)],
    ids=["many", "few"],
)
def test_a_second_plan_serves_other_numbers_of_rows(server, width, rows, kernel):
    scale = 16 if server.platform.name == "cuda" else 1  # enough tiles for all multiprocessors
    model, calls = Gated(width * scale, 256 * scale), [halves((n, width * scale)) for n in rows]
    server.check(model, calls, ({0: Dim("rows", min=1, max=1024)},))
    program = server.file("program")
    uses_cublas = [any(map(_is_call, program[name]["steps"])) for name in ("calls", "alternative")]
    assert uses_cublas == [False, True] and (GemmKernel in server.kernels) == bool(kernel)
    assert not program["folded_bytes"]  # no weight is held twice


def _is_call(step):
    return isinstance(step, dict)


def test_a_range_that_one_plan_serves_gets_no_second(server):
    server.check(Gated(256, 128), [halves((n, 256)) for n in (4, 9)], ({0: Dim("rows", max=32)},))
    assert "alternative" not in server.file("program") and not server.libraries


def test_a_gemm_runs_without_clusters(server):
    def model(x, w):
        return F.linear(x, w).relu()

    calls = [halves((rows, 40), (136, 40)) for rows in (1024, 1000)]
    shapes = ({0: Dim("rows", min=900, max=1024)}, None)
    server.check(model, calls, shapes, {"fusion.matmul": True}, cluster=1)
    assert GemmKernel in server.kernels and not server.libraries


@pytest.mark.parametrize("cluster", [8, 1])
def test_a_gemm_that_splits_k_serves_smaller_sizes(server, cluster):
    """They leave some clusters without a tile, and some parts without a term."""

    def model(x, y):
        return (x @ y).relu()

    sizes = [(250, 500), (256, 512), *[(9, 400), (70, 2)] * (cluster > 1)]  # these have no cluster
    calls = [halves((m, 8 * k), (8 * k, 64)) for m, k in sizes]
    rows, eighths = Dim("rows", min=2, max=256), Dim("eighths", min=2, max=512)
    shapes = {0: rows, 1: 8 * eighths}, {0: 8 * eighths}
    with mock.patch.object(stream_k, "launch_values", wraps=stream_k.launch_values) as noted:
        server.check(model, calls, shapes, {"fusion.matmul": True}, cluster=cluster)
    assert sum(bool(call.args[0]) for call in noted.call_args_list) > 2


def test_quantised_and_grouped_gemms(server):
    def model(a, b, scales, ends):
        rows, columns = scales[: a.shape[0], None], scales[None, :32]
        experts = torch.stack([b, -b, b.flip(0)]).mT
        return (
            torch._int_mm(a.to(torch.int8), b.to(torch.int8).T),
            torch._scaled_mm(a.to(E4M3), b.to(E4M3).T, rows, columns, out_dtype=BF16),
            torch._grouped_mm(a, experts, ends),
        )

    def reference(a, b, scales, ends):
        groups = (ends <= torch.arange(len(a))[:, None]).sum(1)
        experts, product = torch.stack([b, -b, b.flip(0), b * 0])[groups], a @ b.T
        return (
            product,
            product * scales[: len(a), None] * scales[:32],
            (experts * a[:, None]).sum(2),
        )

    def operands(rows):
        a, b = (torch.randint(-3, 4, (n, 48)).to(BF16) for n in (rows, 32))
        return a, b, torch.rand(256), torch.tensor([3, 3, rows - 2], dtype=torch.int32)

    shapes = ({0: Dim("rows", min=17, max=200)}, None, None, None)
    server.check(model, [operands(n) for n in (32, 17, 150)], shapes, reference=reference)
    steps = server.file("program")["calls"]["steps"]
    assert GemmKernel in server.kernels and not any(map(_is_call, steps))


def test_a_depthwise_convolution(server):
    model = nn.Conv2d(32, 32, 7, padding=3, groups=32, dtype=BF16)
    images = halves((2, 32, 9, 8), (3, 32, 9, 8))
    calls = [(x.contiguous(memory_format=torch.channels_last),) for x in images]
    server.check(model, calls, ({0: Dim("batch", min=1)},))
    assert DepthwiseKernel in server.kernels and not server.libraries
