"""Scatter-adds into small tables, which meet in shared memory first."""

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing
from offline import A100, H100, methods


def weighted(table, picks, weights):
    return table.index_add(0, picks.flatten(), weights.flatten().to(table.dtype))


def by_head(table, picks, weights):
    terms = torch.stack([weights, weights.sin(), weights * 2]).flatten(1)
    return table.expand(3, -1).index_add(1, picks.flatten(), terms.to(table.dtype))


def rows(table, picks, weights):
    wide = table[:, None].expand(-1, weights.shape[1])
    return wide.index_add(0, picks[:, 0], weights.to(table.dtype))


def with_other_results(table, picks, weights):
    picks, weights = picks.flatten(), weights.flatten()
    large = table.new_zeros(30_000).index_add(0, picks * 1000, weights.to(table.dtype))
    counts = torch.zeros(9, dtype=torch.int64, device=table.device)
    counts = counts.index_add(0, picks, torch.ones_like(picks))
    return weighted(table, picks, weights), counts, large, weights.exp()


def into_every_other(table, picks, weights):
    table[::2].index_add_(0, picks.flatten() // 2, weights.flatten().to(table.dtype))


@pytest.mark.parametrize("fn", [weighted, by_head, rows, with_other_results, into_every_other])
@pytest.mark.parametrize(
    ("dtype", "shape", "vector", "dynamic"),
    [
        (torch.float32, (150, 24), 4, False),
        (torch.float64, (301, 7), 2, True),
        (torch.int32, (97, 13), 8, False),
        (torch.int64, (3, 2), 1, True),
    ],
)
def test_tables_get_every_term(gpu_platform, fn, dtype, shape, vector, dynamic):
    p = gpu_platform
    forcing = Forcing(p, "histogram", vector=vector, column_parts=3)
    picks = p.randint(0, 9, *shape)
    picks[: shape[0] // 2] = picks[: shape[0] // 2].sort(0).values  # runs of one place
    args = p.randint(-5, 5, 9, dtype=dtype), picks, p.randn(*shape) * 3
    options = {"fusion.horizontal": False}
    forcing.platform.check(fn, *args, dynamic=dynamic, options=options, tolerance=(1e-5, 1e-3))
    assert forcing.taken


def test_a_sum_of_zeros_has_eagers_sign(gpu_platform):
    forcing, device = Forcing(gpu_platform, "histogram", column_parts=2), gpu_platform.device
    table = torch.tensor([-0.0, -0.0, -0.0, 0.0], device=device)
    picks = torch.tensor([1, 2, 3] * 400, device=device)
    weights = torch.tensor([0.0, -0.0, -0.0] * 400, device=device)
    result = forcing.platform.compile(weighted)(table, picks, weights)
    assert forcing.taken and result.signbit().tolist() == [True, False, True, False]


@pytest.mark.parametrize("gpu", [H100, A100])
@pytest.mark.parametrize(
    ("bins", "count", "is_taken"),
    [(256, 1 << 20, True), (4096, 1 << 14, False), (1 << 16, 1 << 24, False)],
)
def test_small_crowded_tables_are_taken(gpu, bins, count, is_taken):
    args = torch.zeros(bins), torch.zeros(count, dtype=torch.int64), torch.zeros(count)
    assert ("histogram" in dict(methods(weighted, args, gpu))) == is_taken


def test_counts_of_a_size_that_the_data_gives(gpu_platform):
    calls = [(gpu_platform.randint(0, high, n),) for high, n in ((5, 3000), (40, 9001), (900, 70))]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        gpu_platform.check_calls(torch.bincount, calls)


LOOKUPS = {
    "rows": (lambda table, picks: F.embedding(picks, table), (4, 3)),
    "heads outside": (
        lambda table, picks: F.embedding(picks, table).permute(2, 0, 1).contiguous(),
        (4, 3),
    ),
    "elements": (lambda table, picks: table[picks - 2], (5,)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_gradient_of_a_crowded_table(gpu_platform, name):
    p, (fn, shape) = gpu_platform, LOOKUPS[name]
    p.check(fn, p.leaf(*shape), p.randint(0, 4, 300, 200), tolerance=(1e-4, 1e-2))


@pytest.mark.parametrize("bins", [33, 700, 1500, 3000, 5000, 20_000])
@pytest.mark.parametrize("vector", [1, 4])
def test_each_number_of_replicas(gpu_platform, bins, vector):
    p, forcing = gpu_platform, Forcing(gpu_platform, "histogram", vector=vector, column_parts=2)
    args = p.randint(0, 9, bins, dtype=torch.int32), p.randint(0, bins, 9000), p.randint(1, 9, 9000)
    forcing.platform.check(weighted, *args)
    assert forcing.taken
