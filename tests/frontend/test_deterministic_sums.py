"""Scatter-adds in deterministic mode, whose bits must not depend on the order of their terms."""

import math

import pytest
import torch
import torch.nn.functional as F
from shim import DeviceFault
from support import FLOATS, PLATFORMS, WITH_FALLBACK, short_name

from spotweld.frontend.lowering import indexing

INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setattr(indexing, "_bans_atomics", lambda c: True)  # on the shim too
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def add(table, picks, terms):
    return table.index_add(0, picks, terms)


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_order_gives_the_rounded_sum(gpu_platform, dynamic):
    p, count = gpu_platform, 200_000 if gpu_platform.name == "cuda" else 900
    # Each column has a scale of its own, from subnormal to nearly the largest.
    scales = p.tensor([1e-42, 1e-30, 1e-3, 1, 1e20, 1e35])
    table, picks, terms = p.randn(7, 6) * scales, p.randint(0, 7, count), p.randn(count, 6) * scales
    compiled = p.compile(add, dynamic)
    result, order = compiled(table, picks, terms), torch.randperm(count, device=p.device)
    assert torch.equal(compiled(table, picks[order], terms[order]), result)
    exact = add(table.double(), picks, terms.double()).float()
    torch.testing.assert_close(result, exact, rtol=2e-7, atol=0)


def test_special_values(gpu_platform):
    cases = [  # the table's element, its terms, and the sum
        (1, [INF, 2], INF),
        (-INF, [3e38, 3e38], -INF),
        (0, [INF, -INF], NAN),
        (INF, [-INF], NAN),
        (1, [NAN, INF], NAN),
        (NAN, [], NAN),
        (0, [-3e38, -3e38], -INF),
        (-3e38, [3e38, 3e38], 3e38),
        (1, [1] + [2**-36] * 4096 * 4, 2 + 2**-22),
        (1e-45, [], 1e-45),
        (-0.0, [], -0.0),
    ]
    table, sums = (gpu_platform.tensor([case[n] for case in cases], torch.float32) for n in (0, 2))
    picks = gpu_platform.tensor([n for n, case in enumerate(cases) for _ in case[1]])
    terms = gpu_platform.tensor([term for case in cases for term in case[1]])
    result = gpu_platform.compile(add)(table, picks, terms)
    torch.testing.assert_close(result, sums, rtol=0, atol=0, equal_nan=True)
    assert result[-1].signbit()


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=short_name)
def test_each_kind_of_scatter_add(gpu_platform, dtype):
    def fn(table, rows, places, terms, total):
        total.index_put_((rows - 3, places[:, 0]), terms[:, 1], accumulate=True)
        return {
            "gradient": F.embedding(rows, table, padding_idx=1) * terms,
            "scatter_add": total.scatter_add(0, places, terms),
            "mean": total.scatter_reduce(0, places, terms, "mean"),
        }

    def arguments(n):
        p = gpu_platform
        terms = p.randint(-2, 3, n, 4).to(dtype)  # eager's sums of these halves are exact
        total = torch.zeros(3, 4, dtype=dtype, device=p.device)
        return p.leaf(3, 4), p.randint(0, 3, n), p.randint(0, 3, n, 4), terms, total

    gpu_platform.check_calls(fn, [arguments(100), arguments(131)])


def test_a_bad_index_is_reported():
    shim = PLATFORMS["shim"]()
    with pytest.raises(DeviceFault):
        shim.compile(add)(torch.zeros(3), torch.full((200,), 3), torch.ones(200))


@pytest.mark.parametrize(("rows", "dtype"), [(300_000, torch.float32), (2, torch.float64)])
def test_a_large_table_with_few_terms_and_doubles_are_left_to_aten(gpu_platform, rows, dtype):
    p = gpu_platform
    args = p.randn(rows, 8, dtype=dtype), p.randint(0, 2, 100), p.randn(100, 8, dtype=dtype)
    with pytest.raises(Exception, match="deterministic mode"):
        p.compile(add)(*args)
    p.check(add, *args, options=WITH_FALLBACK)
