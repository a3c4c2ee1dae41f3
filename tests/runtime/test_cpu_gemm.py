"""Our own GEMM for float32 linear layers on the CPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from spotweld.runtime import cpu_gemm

# Around the sizes of a tile, a group, a block and a layer of depth.
SIZES = [
    (1, 7, 2),
    (3, 130, 70),
    (7, 33, 5),
    (8, 3, 49),
    (49, 515, 131),
    (150, 40, 17),
    (70, 1030, 200),
]


@pytest.fixture
def multiplied(monkeypatch):
    """The sizes of the GEMMs that reach the compiled code."""
    records = []
    pack = cpu_gemm._GEMM.pack
    spy = type("Spy", (), {"pack": lambda *words: records.append(words[4]) or pack(*words)})
    monkeypatch.setattr(cpu_gemm, "_GEMM", spy)
    return records


@pytest.mark.parametrize("simd", [128, 512])
def test_every_edge_is_exact(cpu, multiplied, simd):
    options = {"cpu.matmul": True, "fusion.matmul": False, "cpu.simd": simd}
    before = torch.get_num_threads()
    compiled = cpu.compile(lambda x, w, b: (F.linear(x, w, b), x @ w.t()), True, options)
    try:
        for (m, k, n), threads in itertools.product(SIZES, (1, 3, 4)):
            torch.set_num_threads(threads)
            x, w = (cpu.randint(-9, 9, rows, k + 3).float()[:, 1:-2] for rows in (m, n))
            x[0, 0], bias = torch.inf, cpu.randint(-9, 9, n).float()
            expected = (x[:, None] * w).sum(-1)
            results = compiled(x, w, bias)
            torch.testing.assert_close(results, (expected + bias, expected), equal_nan=True)
    finally:
        torch.set_num_threads(before)
    assert len(multiplied) == 2 * 3 * len(SIZES)


@pytest.mark.option("cpu.matmul")
def test_other_gemms_stay_with_torch(cpu, multiplied):
    def fn(x, w, added):
        return x @ w, torch.addmm(added, x, w.t()), F.linear(x.double(), w.double())

    cpu.check(fn, *(cpu.randn(9, 9) for _ in range(3)), options={"cpu.matmul": True})
    x = cpu.randn(512, 512)
    cpu.check(lambda x: x @ x.t(), x, options={"cpu.matmul": False})
    assert not multiplied
    cpu.check(lambda x: x @ x.t(), x, tolerance=(1e-4, 1e-3))
    assert len(multiplied) == cpu_gemm.mkl_is_slow()
