"""Histograms, repeats and bags of embeddings."""

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, INF, NAN

from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Invoke


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bins_have_eagers_edges(platform, dtype):
    if platform.name == "cuda" and dtype is torch.bfloat16:
        pytest.skip("eager has no such histogram")

    def fn(x):
        return x.histc(7, -0.3, 1.1), x[:-3].histc(10), x[:1].histc(4), x[:0].histc(3)

    edges = torch.cat([torch.linspace(-0.3, 1.1, 71), torch.linspace(-2, 2, 11)]).to(dtype)
    near = [edges.nextafter(edges + side) for side in (-1, 0, 1)]
    x = torch.cat([*near, torch.tensor([NAN, INF, -INF], dtype=dtype)])
    platform.check(fn, x.to(platform.device), tolerance=EXACT)


def test_counts_and_repeats_of_any_length(platform):
    def fn(ids, weights):
        counts = ids.bincount(minlength=3)
        return counts, ids.bincount(weights) + 1, weights.repeat_interleave(ids)

    calls = [
        (platform.randint(0, high, n), platform.randint(0, 9, n).float())
        for high, n in ((9, 40001), (1, 5), (300, 7))
    ]
    platform.check_calls(fn, calls, tolerance=EXACT)


def test_repeats_of_a_given_length_have_gradients(platform):
    def fn(x, repeats):
        return x.repeat_interleave(repeats, 0, output_size=6)

    platform.check(fn, platform.leaf(5, 3), platform.tensor([0, 4, 0, 2, 0], torch.int32))


def bags(starts):
    return F.embedding_bag(torch.arange(4), torch.ones(4, 2), starts)


@pytest.mark.parametrize(
    ("name", "fn", "bad"),
    [
        ("histc", lambda x: x.histc(), [[1, NAN], [1, INF]]),
        ("bincount", lambda x: x.bincount(), [[3, -1], [-2, -2]]),
        (
            "repeat_interleave",
            lambda x: x.repeat_interleave(x, output_size=3),
            [[4, -1], [1, 1], [2, 2]],
        ),
        ("embedding_bag", bags, [[1, 2, 3], [0, 2, 5], [0, 3, 2]]),
    ],
)
def test_bad_data_is_an_error_that_names_the_operation(cpu, name, fn, bad):
    compiled = cpu.compile(fn)
    for values in bad:
        with pytest.raises(RuntimeError, match=f"{name}.* needs"):
            compiled(torch.tensor(values))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(platform, mode):
    def fn(table, picks, offsets, weights):
        extra = {"per_sample_weights": weights} if mode == "sum" else {}
        uneven = F.embedding_bag(
            picks, table, offsets, mode=mode, padding_idx=1, include_last_offset=True, **extra
        )
        return uneven, F.embedding_bag(picks.view(-1, 4), table, mode=mode)

    table = platform.randint(-2, 3, 6, 10).float()
    table[1, 0], table[2, 1], table[3, 2] = INF, NAN, -INF
    picks = platform.tensor([1, 1, 2, 0, 3, 2, 5, 5, 1, 4, 0, 3])
    args = (
        table.requires_grad_(),
        picks,
        platform.tensor([0, 2, 2, 4, 5, 12, 12]),
        platform.leaf(12),
    )
    platform.check(fn, *args, dynamic=mode == "mean")


def test_large_bags_go_to_the_cpus_library(cpu):
    def fn(table, picks):
        return F.embedding_bag(picks, table)

    plans = cpu.plans()
    cpu.check(fn, cpu.leaf(5000, 64), cpu.randint(0, 5000, 64, 20))
    kinds = [[s.call.kind for s in plan.steps if isinstance(s, Invoke)] for plan in plans]
    assert kinds == [[CallKind.LIBRARY], []]
