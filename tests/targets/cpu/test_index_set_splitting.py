"""Stretches of a row that take plain loads and stores, between the edges of masks and clamps."""

import pytest
import torch
import torch.nn.functional as F
from support import fenced

import spotweld

WIDTHS = pytest.mark.parametrize("simd", [128, 256, 512])
SHARED = {"cpu.grain": 1, "cpu.threads": 3}


def padded(x):
    modes = "constant", "reflect", "replicate"
    return [F.pad(x, (3 + 8 * n, 17 - n), mode).flip(1) for n, mode in enumerate(modes)]


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_paddings_read_nothing_outside(cpu, simd, dtype):
    x = (cpu.randn(2, 3, 301) * 40).abs().to(dtype)
    found = cpu.compile(padded, options={"cpu.simd": simd, **SHARED})(fenced(x))
    torch.testing.assert_close(found, padded(x), rtol=0, atol=0)


@WIDTHS
def test_edges_may_come_in_another_order_at_other_sizes(cpu, simd):
    def fn(x, y):
        both = torch.cat([x, -y.flip(1)], 1)
        wide = F.pad(both, (40, 5), value=2)
        return wide[:, 45:] + wide[:, :-45] + wide[:, 20:-25], wide.softmax(1), wide[:, ::3] * 2

    compiled = cpu.compile(fn, dynamic=True, options={"cpu.simd": simd, **SHARED})
    for first, second in [(200, 300), (3, 4), (16, 64), (39, 2), (500, 17), (2, 401)]:
        args = fenced(cpu.randn(13, first)), fenced(cpu.randn(13, second))
        torch.testing.assert_close(compiled(*args), fn(*args))


@WIDTHS
def test_a_moving_mean_of_a_transposed_series_and_its_gradient(cpu, simd):
    def fn(x):
        return F.avg_pool1d(F.pad(x.mT, (6, 6), "replicate"), 13, 1)

    x, weights = cpu.randn(2, 333, 37).requires_grad_(), cpu.randn(2, 37, 333)
    results = cpu.compile(fn, options={"cpu.simd": simd, **SHARED})(x), fn(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in results))
    (kernel,) = spotweld.explain(fn, x.detach()).kernels
    assert "sw::lanewise" not in kernel.source  # its vectors run across the series


def test_each_part_of_a_concat_reads_only_its_own_tensor():
    x, y = torch.randn(2, 40, 150).unbind()
    (kernel,) = spotweld.explain(lambda x, y: torch.cat([x, y], 1).amax(1), x, y).kernels
    first, second, _ = kernel.source.split("continue;")
    assert [text.count("sw::load(") for text in (first, second)] == [1, 1]
    assert "sw::among" not in first + second


@WIDTHS
def test_searches_lookups_and_draws_inside_a_stretch(cpu, simd):
    def fn(x, edges, table):
        wide = F.pad(x, (5, 9), value=0.5)
        places = torch.bucketize(wide, edges)
        return places, table[places] + wide, (torch.rand_like(wide) < 2) * wide

    args = cpu.randn(3, 200), cpu.randn(40).sort().values, cpu.randn(41)
    cpu.check(fn, *args, dynamic=True, options={"cpu.simd": simd})


@WIDTHS
@pytest.mark.parametrize("width", [5, 150])
def test_a_concat_of_embeddings_loads_whole_vectors_and_checks_each_index(cpu, simd, width):
    def fn(words, places, first, second):
        return torch.cat([words[first], places[second, second % 2]], 1).softmax(1)

    tables, options = (cpu.randn(9, width), cpu.randn(7, 2, width)), {"cpu.simd": simd}
    compiled, picks = cpu.compile(fn, options=options), cpu.randint(-7, 7, 2, 30)
    torch.testing.assert_close(compiled(*tables, *picks), fn(*tables, *picks))
    (kernel,) = spotweld.explain(fn, *tables, *picks).kernels
    assert "sw::gather" not in kernel.source and "sw::Vec<i64>" not in kernel.source
    for table in range(2):
        wrong = picks.clone()
        wrong[table, 11] = 1 << 40
        with pytest.raises(IndexError):
            compiled(*tables, *wrong)
