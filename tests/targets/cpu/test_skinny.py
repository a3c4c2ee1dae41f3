"""GEMMs with few rows on the CPU, which decode their weights in registers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, INF, agree

import spotweld
from spotweld.ir.plan import Invoke, Launch
from spotweld.ir.skinny import SkinnyKernel
from spotweld.torch_shim import cpu_libraries

BF16, F32 = torch.bfloat16, torch.float32
# Around a tile, a block of rows, a vector, a block of steps, and the most that a worker holds.
SIZES = [
    (2, 7, 2), (3, 32, 50), (5, 33, 5), (6, 1100, 13), (13, 96, 97), (17, 200, 48), (64, 4200, 7),
    (64, 5, 2200), (131, 70, 19),
]  # fmt: skip


@pytest.fixture(autouse=True)
def without_matrix_units(monkeypatch):
    monkeypatch.setattr(cpu_libraries, "may_use_matrix_units", lambda _: False)


def skinny_kernels(plan):
    parts = (part for step in plan.steps if isinstance(step, Launch) for part in step.parts)
    return [part.kernel for part in parts if isinstance(part.kernel, SkinnyKernel)]


def weights_read(plan):
    """The type of the largest tensor that each kernel reads."""
    largest = (max(x.buffers, key=lambda slot: slot.span.hint) for x in skinny_kernels(plan))
    return [slot.dtype.torch_name for slot in largest]


def one_hot(rows, length, dtype):
    """With these rows a GEMM returns its weights, so they can be compared bit for bit."""
    return F.one_hot(torch.randperm(length)[:rows], length).to(dtype)


@pytest.mark.parametrize(("dtype", "simd"), [(BF16, 512), (F32, 512), (BF16, 256), (F32, 128)])
def test_every_edge_is_exact(cpu, dtype, simd):
    def fn(x, by_rows, by_columns):
        return x @ by_rows.T, x @ by_columns

    options = {"cpu.matmul": True, "cpu.simd": simd, "cpu.grain": 1}
    plans, before = cpu.plans(), torch.get_num_threads()
    compiled = cpu.compile(fn, True, options)
    try:
        for (m, k, n), threads in itertools.product([(4, 9, 11), *SIZES], (1, 3)):
            torch.set_num_threads(threads)
            x, *weights = (
                cpu.randint(-9, 9, rows, length + 3, dtype=dtype)[:, 1:-2]
                for rows, length in ((m, k), (n, k), (k, n))
            )
            x[0, 0] = weights[0][-1, -1] = weights[1][-1, -1] = INF
            expected = tuple(y.to(dtype) for y in fn(*(t.double() for t in (x, *weights))))
            results = compiled(x, *weights)
            torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
    finally:
        torch.set_num_threads(before)
    assert [x.is_along_k for x in skinny_kernels(plans[0])] == [True, False]


def dequantised(x, w, scales, zeros):
    groups = (w.unflatten(1, (-1, 32)) - zeros[..., None]) * scales[..., None]
    return (
        x @ (w * scales[:, :1]).T,
        x @ groups.flatten(1).T,
        x @ (w.T.contiguous().T.float() * 0.013).to(x.dtype).T,
    )


@pytest.mark.parametrize(("dtype", "simd"), [(BF16, 512), (BF16, 128), (torch.float16, 256)])
def test_dequantised_weights_round_as_in_eager(cpu, dtype, simd):
    plans, w = cpu.plans(), cpu.randint(-128, 128, 250, 288, dtype=torch.int8)
    args = one_hot(7, 288, dtype), w, *(cpu.randn(250, 9, dtype=dtype) for _ in range(2))
    cpu.check(dequantised, *args, options={"cpu.simd": simd}, tolerance=EXACT)
    assert weights_read(plans[0]) == ["int8"] * 3


def test_lanes_past_the_end_add_nothing(cpu):
    """There, an infinite scale would make a NaN."""
    w, scales = cpu.randint(1, 9, 9, 21, dtype=torch.int8), cpu.tensor([INF, *range(8)])
    options = {"cpu.matmul": True}
    cpu.check(lambda x: x @ (w * scales[:, None]).T, torch.ones(1, 21), options=options)


def test_weights_that_have_no_whole_vectors_are_stored_first(cpu):
    def fn(x, w, scales):
        return x @ (w * scales.repeat_interleave(3, 1)).T, x[:, ::2] @ w[:, ::2].float().T

    plans, w = cpu.plans(), cpu.randint(-9, 9, 40, 48, dtype=torch.int8)
    cpu.check(
        fn,
        cpu.randn(2, 48),
        w,
        cpu.randn(40, 16),
        options={"cpu.matmul": True},
        tolerance=(1e-4, 1e-4),
    )
    assert weights_read(plans[0]) == ["float32"] * 2


def test_biases_vectors_and_gradients(cpu):
    def fn(x, w, bias):
        return F.linear(x, w, bias), w @ x[0], torch.addmm(bias, x, w.T, alpha=0.5, beta=2)

    plans = cpu.plans()
    cpu.check(fn, cpu.leaf(3, 256), cpu.leaf(260, 256), cpu.leaf(260), tolerance=(1e-4, 1e-4))
    assert len(skinny_kernels(plans[0])) == 3 and skinny_kernels(plans[1])


def test_a_batch_that_shares_its_weights_reads_them_once(cpu):
    def fn(x, w):
        return F.linear(x[:, -2:], w.float()), torch.einsum("bk,nk->bn", x[0], w.float())

    plans, w = cpu.plans(), cpu.randint(-9, 9, 256, 256, dtype=torch.int8)
    cpu.check(fn, cpu.randint(-3, 3, 3, 5, 256, dtype=F32), w, tolerance=EXACT)
    assert weights_read(plans[0]) == ["int8"] * 2


@pytest.mark.parametrize(
    ("rows", "is_symbolic", "options", "expected"),
    [
        (16, False, {}, ["float32", "int8"]),
        (17, False, {}, ["int8"]),
        (65, False, {}, []),
        (4, True, {}, ["float32", "int8"]),
        (100, True, {}, ["int8"]),
        (1, False, {"cpu.matmul": False}, []),
        (1, False, {"fusion.matmul": False}, []),
    ],
)
def test_which_are_generated(cpu, rows, is_symbolic, options, expected):
    plans, x = cpu.plans(), cpu.randint(-3, 3, rows, 256, dtype=F32)
    weights = (cpu.randint(-9, 9, 256, 256, dtype=dtype) for dtype in (F32, torch.int8))
    if is_symbolic:
        torch._dynamo.mark_dynamic(x, 0)
    fn, args = lambda x, w, q: (F.linear(x, w), F.linear(x, q.float())), (x, *weights)
    assert all(map(torch.equal, cpu.compile(fn, None, options)(*args), fn(*args)))
    assert weights_read(plans[0]) == expected


def test_matrix_units_keep_plain_weights_whose_rows_may_grow(cpu, monkeypatch):
    monkeypatch.setattr(cpu_libraries, "may_use_matrix_units", lambda _: True)
    test_which_are_generated(cpu, 4, True, {}, ["int8"])


class Quantised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.randint(-128, 128, (256, 320), dtype=torch.int8))
        self.register_buffer("scales", torch.randn(256).to(BF16))

    def forward(self, x):
        by_row = F.linear(x, self.w.to(x.dtype)) * self.scales
        return by_row, torch.ops.aten._weight_int8pack_mm(x, self.w, self.scales)


def test_int8_weights_stay_int8_compiled_and_exported(cpu, tmp_path):
    model, plans, x = Quantised(), cpu.plans(), one_hot(100, 320, BF16)
    agree(cpu.compile(model, options={"rewrite.freeze": True}), model, x[:4], tolerance=EXACT)
    assert weights_read(plans[0]) == ["int8"] * 2
    assert not any(isinstance(step, Invoke) for step in plans[0].steps)
    shapes = ({0: torch.export.Dim("rows", min=0)},)
    path = spotweld.export(model, (x,), tmp_path / "package", dynamic_shapes=shapes)
    package = spotweld.load(path)
    for rows in (0, 1, 2, 16, 100):
        torch.testing.assert_close(package(x[:rows]), model(x[:rows]), rtol=0, atol=0)
    assert not (path / "blas").exists()


def test_a_package_multiplies_one_row_by_any_layout(tmp_path):
    """Batches and float64 go to BLAS, whose GEMV has other conventions than its GEMM."""

    def fn(x, w):
        added = torch.baddbmm(w[:, :1], x, w, alpha=2, beta=3)
        return added, x @ w[:, 1:].mT, w[..., :1].mT @ w, x[0].double() @ w[0, :, 2:].double()

    x, w = (torch.randint(-9, 9, shape).float() for shape in ((3, 1, 7), (3, 7, 7)))
    package = spotweld.load(spotweld.export(fn, (x, w), tmp_path / "package"))
    torch.testing.assert_close(package(x, w), fn(x, w), rtol=0, atol=0)
