"""Random programs against eager: as kernels, and as graphs before and after each rewrite."""

import pytest
import torch
import torch.nn.functional as F
from programs import generate
from reference import reference_backend
from support import agree
from sweeps import fuzz

from spotweld import Options
from spotweld.passes.graph.concats import concats_as_views
from spotweld.passes.graph.reductions import simplify_reductions, split_interleaved_reductions
from spotweld.passes.graph.rounding import round_where_observed


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled
def test_kernels_agree_with_eager(platform, seed):
    record = fuzz.check(seed + (100 if platform.name == "cpu" else 200), platform)
    assert record["agree"], record


def simplified(graph):
    return simplify_reductions(graph, Options().fusion)


REWRITES = (round_where_observed, concats_as_views, simplified, split_interleaved_reductions)


@pytest.mark.parametrize("seed", range(12))
def test_rewritten_graphs_agree_with_eager(seed):
    program = generate(seed + 10)
    backend = reference_backend(*REWRITES)
    program.check(torch.compile(program.function(), backend=backend, dynamic=program.dynamic))


def _one_hot(x):
    labels = (x[:, :1] * 30).long()  # some are no position at all
    return torch.where(torch.arange(x.shape[1]) == labels, x[:, 1:2], 0).sum(1)


@pytest.mark.parametrize(
    ("rewrite", "fn", "shape"),
    [
        (concats_as_views, lambda x: torch.cat([-x[:, 4:], x[:, :4]], 1), (5, 8)),
        (concats_as_views, lambda x: torch.cat([x[2:], x[:2]]), (7, 3)),
        (simplified, lambda x: (x.sum((0, 2)), x.prod(0), F.max_pool2d(x, 2)), (3, 4, 2)),
        (simplified, _one_hot, (40, 20)),
        (split_interleaved_reductions, lambda x: (x.var((0, 2)), x.amax((0, 2))), (300, 16, 8)),
    ],
)
def test_a_rewrite_applies_and_keeps_the_meaning(rewrite, fn, shape):
    changed = []

    def watched(graph):
        result = rewrite(graph)
        changed.append(result.nodes != graph.nodes)
        return result

    for backend in (reference_backend(), reference_backend(watched)):
        agree(torch.compile(fn, backend=backend), fn, torch.randn(shape), strides=False)
    assert changed == [True]


def test_halves_round_only_where_that_shows():
    def fn(x):
        return (x * x + x) > 1, (x + 256) - 256

    x = torch.randn(2000).bfloat16()
    decided, kept = torch.compile(fn, backend=reference_backend(round_where_observed))(x)
    assert torch.equal(decided, fn(x)[0])
    torch.testing.assert_close(kept, x, rtol=0, atol=2**-15)


def test_kernels_draw_the_reference_random_numbers(platform):
    if platform.name == "cuda":
        pytest.skip("the reference takes its seed from the CPU's generator")

    def fn(x):
        return torch.rand_like(x.t()), F.dropout(x), torch.randint(100, x.shape)

    x, draws = torch.randn(7, 37), []
    for compiled in (platform.compile(fn), torch.compile(fn, backend=reference_backend())):
        torch.manual_seed(1)
        draws.append(compiled(x))
    torch.testing.assert_close(*draws, rtol=0, atol=0)
