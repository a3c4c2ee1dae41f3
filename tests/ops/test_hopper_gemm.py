"""The persistent GEMM for sm_90, with its epilogues."""

import itertools
import re
from dataclasses import replace

import offline
import pytest
import torch
import torch.nn.functional as F
from fusion_cases import define
from shim import DeviceFault, Shim
from support import EXACT, agree
from sweeps import gemms as fuzzer

import spotweld
from spotweld.frontend import gated_activations
from spotweld.fusion import ops, programs
from spotweld.ir.gemm_kernel import GemmKernel
from spotweld.ir.plan import Invoke, Launch
from spotweld.ops import gemm_cost
from spotweld.passes.graph import lower_gemm, pad_gemm
from spotweld.targets.cuda import nvrtc
from spotweld.targets.cuda.hopper_gemm.problem import GemmProblem

ALWAYS = {"fusion.matmul": True}
BF16 = torch.bfloat16


@pytest.fixture
def on(gpu_platform, monkeypatch):
    if gpu_platform.name == "shim":
        monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda device: 4)
    elif not gemm_cost.hopper_multiprocessors("cuda"):
        pytest.skip("needs sm_90")
    return gpu_platform


def kernels(plan):
    """It must call no library."""
    assert not any(isinstance(step, Invoke) for step in plan.steps)
    return [part.kernel for step in plan.steps if isinstance(step, Launch) for part in step.parts]


def sums(plan):
    return [len(x.sums) if isinstance(x, GemmKernel) else 0 for x in kernels(plan)]


def whole(on, *shape, dtype=BF16):
    """Small integers, whose sums are exact in any order."""
    return on.randint(-2, 3, *shape).to(dtype)


def matrix(on, rows, columns, is_turned=False, dtype=BF16):
    """With aligned lines, and NaNs between them."""
    if is_turned:
        return matrix(on, columns, rows, dtype=dtype).T
    memory = on.randn(rows, columns // 8 * 8 + 8, dtype=dtype).fill_(torch.nan)
    return memory[:, :columns].copy_(whole(on, rows, columns))


@pytest.mark.parametrize(("turns_a", "turns_b"), [*itertools.product((False, True), repeat=2)])
def test_each_layout_at_odd_sizes(on, turns_a, turns_b):
    plans, dtype = on.plans(), torch.float16 if turns_a else BF16
    a, b = matrix(on, 141, 75, turns_a, dtype), matrix(on, 75, 83, turns_b, dtype)
    on.check(torch.mm, a, b, options=ALWAYS, tolerance=EXACT)
    assert sums(plans[0]) == [1]


@pytest.mark.parametrize("shape", [(256, 2), (192, 2), (128, 1), (64, 2)], ids=str)
def test_each_tile_and_cluster(on, shape, monkeypatch):
    """There are more tiles than blocks, and more steps than stages."""
    monkeypatch.setattr(GemmProblem, "config", lambda self: self.configured(*shape))
    args = whole(on, 300, 200), whole(on, 392, 200), whole(on, 392)
    on.check(F.linear, *args, options=ALWAYS, tolerance=EXACT)


@pytest.mark.parametrize("columns", [256, 192, 128, 64])
@pytest.mark.parametrize("n", [261, 450])
def test_rows_of_any_length_are_written_without_a_copy(on, n, columns, monkeypatch):
    monkeypatch.setattr(GemmProblem, "config", lambda self: self.configured(columns, 1))
    monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda device: 2)
    monkeypatch.setattr(pad_gemm, "_LEAST_DEPTH", 64)
    plans, args = on.plans(), (whole(on, 140, 64), whole(on, n, 64))
    on.check(F.linear, *args, options={"rewrite.pad_matmul": True}, tolerance=EXACT)
    assert sums(plans[0]) == [1]


def splits(monkeypatch, columns, cluster, clusters):
    """Gives the GPU so few clusters, and lists how each kernel splits its last wave."""
    found, size = [], GemmProblem.size.func

    def config(self):
        object.__setattr__(self, "gpu", replace(self.gpu, multiprocessors=clusters * cluster))
        vars(self)["size"] = size(self)
        with fuzzer.free_splitting():
            own = self.configured(columns, cluster)
        found.append(own.split and (own.split.tiles, own.split.parts, own.split.helpers))
        return own

    monkeypatch.setattr(GemmProblem, "config", config)
    return found


@pytest.mark.parametrize(
    ("tile", "clusters", "batches", "split"),
    [
        ((256, 2), 4, 1, (1, 4, 0)),
        ((192, 1), 6, 1, (4, 1, 2)),
        ((128, 2), 5, 1, (2, 2, 1)),
        ((64, 1), 7, 5, (5, 1, 2)),
    ],
    ids=str,
)
def test_the_last_wave_is_split_along_k(on, tile, clusters, batches, split, monkeypatch):
    """A second call finds the counters as the first left them."""
    found = splits(monkeypatch, *tile, clusters)
    fn = lambda a, b, c: c.add_((a @ b).relu())  # noqa: E731
    compiled = on.compile(fn, options=ALWAYS)
    for _ in range(2):
        a, b, c = (whole(on, batches, *own) for own in ((140, 712), (712, 200), (140, 200)))
        assert torch.equal(compiled(a, b, c.clone()), fn(a, b, c))
    assert found == [split]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_bytes_are_split_along_k(on, dtype, monkeypatch):
    def fn(a, b):
        if dtype is torch.int8:
            return torch._int_mm(a, b.T)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=BF16)

    found, one = splits(monkeypatch, 128, 1, 7), on.tensor(1.0, torch.float32)
    a, b = (whole(on, n, 1680, dtype=dtype) for n in (70, 144))
    got = on.compile(fn, options=ALWAYS)(a, b)
    assert torch.equal(got, (a.double() @ b.double().T).to(got.dtype)) and found == [(2, 3, 1)]


def test_split_gemms_run_side_by_side_and_in_cuda_graphs(cuda):
    """Each wants every multiprocessor. Their results never depend on who comes first."""
    a, b = (cuda.randn(8192, 512, dtype=BF16) for _ in "ab")
    compiled, graph = cuda.compile(lambda a, b: a.T @ b, options=ALWAYS), torch.cuda.CUDAGraph()
    first, found = compiled(a, b), []
    torch.testing.assert_close(first, (a.double().T @ b.double()).to(BF16), rtol=0.01, atol=0.01)
    with torch.cuda.graph(graph):
        found.append(compiled(a, b))
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 50:
        graph.replay()
        with torch.cuda.stream(stream):
            found.append(compiled(a, b))
    torch.cuda.synchronize()
    assert all(torch.equal(x, first) for x in found)


def gated(x, w, v):
    return F.silu(F.linear(x, w)) * F.linear(x, v)


def halves(x, w, v):
    gate, up = F.linear(x, w, v[:, 0]).chunk(2, -1)
    return F.gelu(gate) * up


def residual(x, w, v):
    y = F.linear(x, w)
    return y, (y * v[:, 1] + x[..., :1] + x[..., :48]).relu().float() > 1


def by_heads(x, w, v):
    return F.linear(x, w).unflatten(-1, (3, 16)) * v[0, :16] + x[0, :, None, :16]


def joined(x, w, v):
    y = F.linear(x, w)
    return torch.cat([y * x[..., :48], y.sigmoid()], -1) * x[..., :1]


@pytest.mark.parametrize(
    ("fn", "count"), [(gated, 2), (halves, 2), (residual, 1), (by_heads, 1), (joined, 1)]
)
def test_an_epilogue_is_part_of_the_kernel(on, fn, count):
    plans = on.plans()
    on.check(fn, whole(on, 2, 70, 64), whole(on, 48, 64) / 4, whole(on, 48, 64), options=ALWAYS)
    assert sums(plans[0]) == [count]


def adapted(x, w, a, b, scale=1.5):
    return F.linear(x, w) + F.linear(F.linear(x, a), b) * scale


SUMMED = {
    "lora": (adapted, [2]),
    "biased": (lambda x, w, a, b: F.linear(x, w, w[:, 0]) + (x @ a.T) @ b.T, [2]),
    "three layouts": (lambda x, w, a, b: (y := x[0]) @ w + y[:, :24] @ b.T + y[:, 8:32] @ a, [3]),
    "residual": (lambda x, w, a, b: x @ x[:, :144] + x + x[..., :24] @ x[:, :24], [2]),
    "two scales": (lambda x, w, a, b: adapted(x, w, a, b) + x[..., :24] @ a * 3, [2, 1]),
    "gated": (lambda x, w, a, b: adapted(x, w, a, b).relu() * adapted(x, -w, -a, b, 0.5), [3]),
    "one of a pair": (lambda x, w, a, b: adapted(x, w, a, b).relu() * F.linear(x, -w), [2]),
    "halves": (lambda x, w, a, b: F.glu(adapted(x, w, a, b) / 64), [2]),
    "read twice": (lambda x, w, a, b: (y := x @ w.T, y + x[..., :24] @ b.T), [1, 1]),
    "fed back": (lambda x, w, a, b: (y := x @ w.T) + (y / 16).round()[..., :24] @ a, [1, 1]),
}


@pytest.mark.parametrize("name", SUMMED)
def test_gemms_that_are_added_share_an_accumulator(on, name, monkeypatch):
    monkeypatch.setattr(lower_gemm, "_gain", fuzzer.most_taken)
    plans, (fn, counts) = on.plans(), SUMMED[name]
    args = whole(on, 2, 150, 144), whole(on, 144, 144), whole(on, 24, 144) / 2, whole(on, 144, 24)
    on.check(fn, *args, options=ALWAYS, tolerance=(0.02, 0.02 * fn(*args)[0].abs().mean().item()))
    wide = [x for x in kernels(plans[0]) if isinstance(x, GemmKernel) and x.rows[1].extent != 24]
    assert [len(x.segments) for x in wide] == counts


def test_the_gradients_of_one_input_are_summed_in_one_kernel(on, monkeypatch):
    monkeypatch.setattr(lower_gemm, "_gain", fuzzer.most_taken)
    plans, x = on.plans(), whole(on, 130, 72).requires_grad_()
    fn = lambda x, *weights: [F.linear(x, w) for w in weights]  # noqa: E731
    weights = (whole(on, n, 72) for n in (136, 16, 80))
    on.check(fn, x, *weights, options=ALWAYS, tolerance=(0.02, 0.3))
    assert [len(x.segments) for x in kernels(plans[1])] == [3]


def test_a_scale_for_each_row_is_computed_once(on):
    """A block has several tiles, so both halves of the staged values are used."""
    fn = lambda a, b, s: (a @ b) * s.log2().floor().exp2() + a[:, :1] * 2  # noqa: E731
    args = whole(on, 1100, 40), whole(on, 40, 264), on.randint(1, 99, 1100, 1).to(BF16)
    plans = on.plans()
    on.check(fn, *args, options=ALWAYS, tolerance=EXACT)
    (kernel,) = kernels(plans[0])
    assert len(GemmProblem(kernel, {}, [], None).staged_by_row) == 2


REDUCED = {
    "column sums": lambda y: (y.relu(), y.relu().float().sum((0, 1))),
    "extremes": lambda y: (y.abs().amax(-1), y.amin((0, 1)), y.float().square().sum(-1)),
    "positions": lambda y: (*y.max(-1), y.argmin(-1)),
    "logsumexp": lambda y: y.float().logsumexp(-1),
    "labels": lambda y: y.float().log_softmax(-1).gather(-1, y.new_ones(2, 150, 1).long()),
    "halves": lambda y: (y[..., :72].relu() * y[..., 72:], y.float().sum((0, 1))),
}


@pytest.mark.parametrize("tile", [(256, 2), (192, 1), (64, 1)], ids=str)
@pytest.mark.parametrize("name", REDUCED)
def test_an_epilogue_begins_reductions(on, name, tile, monkeypatch):
    """Some rows have infinities, a NaN or huge ties, and the last runs are not full."""
    tile = (128, 1) if name == "halves" and tile[0] != 256 else tile
    monkeypatch.setattr(GemmProblem, "config", lambda self: self.configured(*tile))
    monkeypatch.setattr(lower_gemm, "_gain", fuzzer.most_taken)
    plans, added = on.plans(), whole(on, 2, 150, 144)
    if name not in ("column sums", "halves"):
        added[0, 0], added[0, 1, :64], added[0, 2, 70] = -torch.inf, -torch.inf, torch.inf
        added[0, 3, 99::20], added[0, 4], added[0, 5, 3::50] = torch.nan, -3e38, 1e30
    fn = lambda x, w, added: REDUCED[name](F.linear(x, w) + added)  # noqa: E731
    on.check(fn, whole(on, 2, 150, 64), whole(on, 144, 64), added, options=ALWAYS)
    gemm, *others = kernels(plans[0])
    assert gemm.partials
    assert all(x.footprint(y) <= 8 * 300 * 4 for x in others for y in x.accesses)


def test_reductions_of_batches_with_symbolic_rows(on, monkeypatch):
    def fn(a, b):
        y = (a @ b).float()
        return y.sum((0, 1)), y.amax(-1)

    monkeypatch.setattr(lower_gemm, "_gain", fuzzer.most_taken)
    plans, compiled, b = on.plans(), on.compile(fn, options=ALWAYS), whole(on, 3, 40, 72)
    for rows in (130, 128, 5):
        torch._dynamo.mark_dynamic(a := whole(on, 3, rows, 40), 1)
        torch.testing.assert_close(compiled(a, b), fn(a, b), rtol=0, atol=0)
    assert [len(kernels(plan)[0].partials) for plan in plans] == [2]


def test_gradients_recompute_a_gated_activation_in_an_epilogue(on, monkeypatch):
    monkeypatch.setattr(gated_activations, "_LEAST_ELEMENTS", 0)
    plans = on.plans()
    args = whole(on, 72, 32), whole(on, 80, 32) / 4, whole(on, 80, 32), whole(on, 88, 80) / 8
    args = [x.requires_grad_() for x in args]
    fn = lambda x, w, v, down: F.linear(gated(x, w, v), down)  # noqa: E731
    on.check(fn, *args, options=ALWAYS, tolerance=(0.03, 0.3))
    assert sums(plans[0]) == [2, 1] and sums(plans[1]) == [1] * 5
    saved = [x for x in plans[1].inputs if x.buffer.span == 72 * 80]
    assert len(saved) == 2


def test_a_matrix_is_added_before_the_sum_rounds(on):
    a, b = whole(on, 70, 72) * 8 + 1, whole(on, 72, 40) * 8 + 1
    c = -(a @ b)
    got = on.compile(lambda *x: torch.addmm(*x, alpha=2, beta=2), options=ALWAYS)(c, a, b)
    assert got.any() and torch.equal(got, (2 * (a.double() @ b.double() + c)).to(BF16))


def test_batches(on):
    plans, a, b = on.plans(), whole(on, 3, 70, 40), whole(on, 3, 40, 24)
    fn = lambda a, b: (a @ b + b[:, :1], a @ b[:1].expand(3, -1, -1))  # noqa: E731
    on.check(fn, a, b, options=ALWAYS, tolerance=EXACT)
    assert sums(plans[0]) == [1, 1]


def test_symbolic_rows(on):
    plans, w = on.plans(), whole(on, 40, 64)
    torch._dynamo.mark_static(w)
    compiled = on.compile(lambda x, w: F.linear(x, w).relu(), dynamic=True, options=ALWAYS)
    for rows in (70, 3, 140):
        x = whole(on, 2, rows, 64)
        assert torch.equal(compiled(x, w), F.linear(x, w).relu())
    assert list(map(sums, plans)) == [[1]]


def test_symbolic_rows_go_to_the_library_once_they_are_few(on, monkeypatch):
    def fn(x, w):
        return F.linear(x, w).relu() * 2

    monkeypatch.setattr(lower_gemm, "_gain", lambda *_: 1.0)
    executables, w = on.executables(), whole(on, 72, 64)
    compiled = on.compile(fn, options={"cpu.matmul": False})
    for rows in (130, 200, 129, 3):
        x = whole(on, rows, 64)
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(x, w), fn(x, w))
    (usual,) = executables
    assert sums(usual.plan) == [1]
    assert {key[0] for key in usual.launchers[0]._loaded} == {130, 200}


def test_the_switch_leaves_it_to_the_library(on, monkeypatch):
    monkeypatch.setattr(lower_gemm, "_gain", lambda *_: 1.0)
    plans, options = on.plans(), {"fusion.matmul": False}
    on.check(lambda x, w: (x @ w).relu() * 2, whole(on, 72, 64), whole(on, 64, 72), options=options)
    assert any(isinstance(step, Invoke) for step in plans[0].steps)


@pytest.mark.parametrize("starts", [(1, 0), (0, 3), (5, 2)], ids=str)
def test_a_misaligned_operand_is_copied_first(on, starts):
    def fn(a, b):
        y = a @ b[:, 8:]
        return y, y.amax(0)

    compiled = on.compile(fn, options=ALWAYS)
    for first, second in ((0, 0), starts):
        a = whole(on, 270 * 64 + 8)[first:][: 270 * 64].view(270, 64)
        b = whole(on, 64 * 48 + 8)[second:][: 64 * 48].view(64, 48)
        torch.testing.assert_close(compiled(a, b), fn(a, b), rtol=0, atol=0)


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("by_row", [False, True])
def test_float8(on, by_row, is_fast, monkeypatch):
    monkeypatch.setattr(GemmProblem, "config", lambda self: self.configured(256, 1))
    plans, left = on.plans(), torch.float8_e4m3fn if by_row else torch.float8_e5m2
    a, b = whole(on, 70, 272, dtype=left), whole(on, 144, 272, dtype=torch.float8_e4m3fn).T
    scales = [2.0 ** whole(on, *shape * by_row).float() for shape in ((70, 1), (1, 144))]
    bias = whole(on, 144)

    def fn(a, b, sa, sb, bias):
        return torch._scaled_mm(a, b, sa, sb, bias, out_dtype=BF16, use_fast_accum=is_fast).relu()

    exact = (a.double() @ b.double() * scales[0] * scales[1] + bias).relu().to(BF16)
    assert torch.equal(on.compile(fn, options=ALWAYS)(a, b, *scales, bias), exact)
    assert sums(plans[0]) == [1]


@pytest.mark.parametrize(
    ("columns", "stages", "dtype"),
    [*itertools.product((128, 256), (1, 2, 3, 6), [BF16]), (128, 3, torch.float32)],
)
def test_float8_sums_are_promoted_whole(on, columns, stages, dtype, monkeypatch):
    """Stages go in pairs, of which the last may be short. Blocks take several tiles."""
    monkeypatch.setattr(GemmProblem, "config", lambda self: self.configured(columns, 1))
    a, b = (whole(on, n, 128 * stages - 16, dtype=torch.float8_e4m3fn) for n in (260, 272))
    one = on.tensor(1.0, torch.float32)

    def fn(a, b):
        return torch._scaled_mm(a, b.T, one, one, out_dtype=dtype)

    assert torch.equal(on.compile(fn, options=ALWAYS)(a, b), (a.double() @ b.double().T).to(dtype))


@pytest.mark.parametrize("is_scaled", [False, True])
def test_int8(on, is_scaled):
    plans = on.plans()
    a, b = (on.randint(-128, 128, n, 272, dtype=torch.int8) for n in (70, 40))

    def fn(a, b, by_row, by_column):
        total = torch._int_mm(a, b.T)
        return (total * by_row).to(BF16) * by_column if is_scaled else total

    args = a, b, on.randn(70, 1), on.randn(40, dtype=BF16)
    on.check(fn, *args, options=ALWAYS, tolerance=EXACT)
    assert sums(plans[0]) == [1]


@pytest.mark.parametrize("ends", [(0, 131, 131, 200), (7, 64, 128, 150)], ids=str)
def test_grouped(on, ends):
    """Groups may be empty, and rows may be left over. A NaN stays in its group."""
    plans, offsets = on.plans(), on.tensor(ends, torch.int32)
    x, w, dy = whole(on, 200, 72), whole(on, 4, 80, 72), whole(on, 200, 80)
    x[140, 3] = dy[141, 5] = torch.nan

    def fn(x, w, dy, offsets):
        gate, up = torch._grouped_mm(x, w.mT, offsets).chunk(2, -1)
        return (
            gate.relu() * up,
            torch._grouped_mm(dy, w, offsets),
            torch._grouped_mm(dy.T, x, offsets),
        )

    def by_loops(x, w, dy, offsets):
        x, w, dy = x.double(), w.double(), dy.double()  # a CPU's GEMM of halves may leak a NaN
        y, dx, dw = torch.zeros_like(dy), torch.zeros_like(x), torch.zeros_like(w)
        for n, own in enumerate(itertools.starmap(slice, itertools.pairwise((0, *ends)))):
            y[own], dx[own], dw[n] = x[own] @ w[n].T, dy[own] @ w[n], dy[own].T @ x[own]
        y = y.to(BF16)
        return y[:, :40].relu() * y[:, 40:], dx.to(BF16), dw.to(BF16)

    agree(on.compile(fn), by_loops, x, w, dy, offsets, tolerance=EXACT)
    assert sums(plans[0]) == [0, 2, 1, 1]  # the first checks the offsets for all


@pytest.mark.parametrize("divides_k", [False, True])
@pytest.mark.parametrize("ends", [(-8, 16, 72), (32, 16, 72), (16, 32, 80)], ids=str)
def test_bad_offsets_are_an_error(on, ends, divides_k):
    if on.name == "cuda":
        pytest.skip("the assert would end the context")
    x, w = whole(on, 72, 64), whole(on, 3, 64, 64)
    args = (x.T, x) if divides_k else (x, w)
    compiled = on.compile(lambda a, b, offsets: torch._grouped_mm(a, b, offsets))
    compiled(*args, on.tensor((0, 16, 72), torch.int32))
    with pytest.raises(DeviceFault, match="out of bounds"):
        compiled(*args, on.tensor(ends, torch.int32))


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(on, seed):
    record = fuzzer.check(seed, on)
    if record.get("excluded"):
        pytest.skip(record["excluded"][0])
    assert not record["failures"]


def test_explain_and_verify_know_the_kernel(on):
    """Without a GPU, the CPU runs it as an ordinary kernel."""
    args = whole(on, 70, 64), whole(on, 48, 64) / 4, whole(on, 48, 64)
    report = spotweld.explain(gated, *args, options=ALWAYS)
    assert len(report.kernels) == 1 and "mm, silu, mul: in kernel 0" in str(report)
    assert spotweld.verify(gated, *args, options=ALWAYS).ok


def planned(monkeypatch, fn, *shapes, dtype=BF16):
    monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda device: 132)
    variants = offline.planned(fn, [torch.empty(shape, dtype=dtype) for shape in shapes])
    return [x for x in variants if isinstance(x.kernels[0], GemmKernel)]


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))


@pytest.mark.parametrize(
    ("fn", "k", "count"),
    [
        (lambda x, w: F.gelu(x @ w), 768, 1),
        (lambda x, w: x @ w, 768, 0),
        (lambda x, w: F.gelu(x[:128] @ w[:, :256]), 16384, 0),  # too few tiles, even with stream-K
        (lambda x, w: written_out_gelu(x @ w), 768, 0),  # eight roundings
        (lambda x, w: F.dropout(x @ w) + 1, 768, 0),
        (lambda x, w: (x @ w).float().logsumexp(-1), 2048, 1),
        (lambda x, w: (x @ w).softmax(-1), 2048, 0),  # its kernel reads the rows anyway
    ],
)
def test_the_default_goes_by_what_the_epilogue_saves(monkeypatch, fn, k, count):
    assert len(planned(monkeypatch, fn, (8192, k), (k, 3072))) == count


def test_symbolic_rows_that_split_k_need_no_further_build(monkeypatch):
    monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda device: 132)
    x, w = (torch.empty(shape, dtype=BF16) for shape in ((4096, 15360), (15360, 3072)))
    torch._dynamo.mark_dynamic(x, 0)
    (usual,) = offline.planned(lambda x, w: x @ w, (x, w), dynamic=None, options=ALWAYS)
    (kernel,) = usual.kernels
    split = usual.target.specialize([kernel], dict.fromkeys(kernel.symbols, 4608), [[0] * 3])
    assert split.workspace_bytes and not usual.workspace_bytes
    assert split.sources[1:] == usual.sources


def float8_gated(x, w, v):
    one = torch.ones(())
    gate, up = (torch._scaled_mm(x, y.T, one, one, out_dtype=BF16) for y in (w, v))
    return F.silu(gate) * up


@pytest.mark.parametrize(("fn", "dtype"), [(gated, BF16), (float8_gated, torch.float8_e4m3fn)])
def test_the_widest_tiles_keep_their_registers(monkeypatch, fn, dtype):
    (variant,) = planned(monkeypatch, fn, *[(8192, 4096)] * 3, dtype=dtype)
    flags = [*nvrtc.flags_for(90), "--ptxas-options=-v"]
    _, log = nvrtc.compile_cubin(nvrtc.prelude() + variant.sources[0], flags)
    assert variant.problem.config().columns == 256 and "Performance Loss" not in log
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"], log


def test_a_gemm_and_attention_write_into_their_concat(on):
    def fn(x, w, q):
        attended = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)
        return torch.cat([attended, F.linear(x, w).relu()], -1)

    plans, options = on.plans(), ALWAYS | {"fusion.attention": True}
    calls = [
        (whole(on, 2, n, 64), whole(on, 72, 64), whole(on, 2, n, 2, 16).transpose(1, 2))
        for n in (140, 150, 77)
    ]
    on.check_calls(fn, calls, dynamic=None, options=options, tolerance=(2e-2, 2e-2))
    assert [sorted(sums(plan)) for plan in plans] == [[0, 1]] * 2  # the second for any length


def test_a_part_of_a_concat_that_is_read_or_misaligned_is_copied(on):
    def fn(x, w, v):
        first, second = F.linear(x, w), F.linear(x, v)
        return torch.cat([first, x[:, :3], second, x[:, :5]], -1), first

    args = whole(on, 140, 64), whole(on, 72, 64), whole(on, 80, 64)
    on.check(fn, *args, options=ALWAYS, tolerance=EXACT)


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_an_epilogue_writes_over_what_it_has_read(on, start):
    def fn(x, w, y):
        earlier = y @ w
        return (x @ w) * earlier

    plans, x = on.plans(), whole(on, 300 * 64 + 1)[start:][: 300 * 64].view(300, 64)
    compiled, args = on.compile(fn, options=ALWAYS), (whole(on, 64, 136), whole(on, 300, 64))
    compiled(x.clone(), *args)
    assert torch.equal(compiled(x, *args), fn(x, *args))
    assert [bool(kernel.overwritten) for kernel in kernels(plans[0])] == [False, True]


@pytest.mark.parametrize("is_read_later", [False, True])
def test_an_epilogue_updates_an_argument_in_place(on, is_read_later):
    def fn(total, x, y):
        before = total.clone()
        total.add_((x.T @ y).float())
        return before @ total.T if is_read_later else None

    plans, args = on.plans(), (whole(on, 136, 200).float(), whole(on, 72, 136), whole(on, 72, 200))
    on.check(fn, *args, options=ALWAYS, tolerance=EXACT)
    assert is_read_later or [bool(kernel.overwritten) for kernel in kernels(plans[0])] == [True]


def test_shifted_labels_are_read_once_for_each_row(on):
    def fn(x, w, labels):
        picked = torch.arange(72, device=x.device) == F.pad(labels, (0, 1), value=-1)[1:, None]
        return F.linear(x, w) - picked * 2, picked.sum(1)

    plans, args = on.plans(), (whole(on, 140, 64), whole(on, 72, 64), on.randint(0, 72, 140))
    on.check(fn, *args, options=ALWAYS, tolerance=EXACT)
    written = [x.footprint(write) for x in kernels(plans[0]) for write in x.writes]
    assert sum(size >= 140 * 72 for size in written) == 1


def test_a_fusion_gets_grouped_and_scaled_gemms(on, monkeypatch):
    def build(x, w, ends, a, b, rows):
        return ops.relu(ops.grouped_mm(x, w, ends)), ops.relu(ops.scaled_mm(a, b, rows, 0.5)[0])

    if on.name == "shim":
        monkeypatch.setattr(programs, "target_for", Shim().choose_target)
    plans, plan_for = [], programs.plan_for
    monkeypatch.setattr(programs, "plan_for", lambda *x: plans.append(plan_for(*x)) or plans[-1])
    x, w, ends = whole(on, 200, 64), whole(on, 2, 64, 80), on.tensor((131, 190), torch.int32)
    a, b = (whole(on, n, 64, dtype=torch.float8_e4m3fn) for n in (70, 80))
    inputs = [x, w, ends, a, b.T, 2.0 ** whole(on, 70, 1).float()]
    grouped, scaled = define(build, inputs, static=True).execute(inputs)
    parts = x[:131] @ w[0], x[131:190] @ w[1], x.new_zeros(10, 80)
    assert torch.equal(grouped, torch.cat(parts).relu())
    assert sums(plans[0]).count(1) == 2
    assert torch.equal(scaled, (a.float() @ b.float().T * inputs[-1] / 2).to(BF16).relu())
