"""Scatter-adds that go through a compact buffer, or become gathers."""

import pytest
import torch
import torch.nn.functional as F
from reference import on, reference_backend
from support import agree

from spotweld.ir.graph import Scatter
from spotweld.ir.plan import Launch
from spotweld.passes.graph import compact_scatters


def atomics(plans):
    launches = (step for plan in plans for step in plan.steps if isinstance(step, Launch))
    return sum(bool(w.combine) for x in launches for p in x.parts for w in p.kernel.writes)


def by_inverse(x, order, weights):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return (x[order // 3] * weights[order, None]).sin()[inverse].view(len(x), 3, -1).sum(1)


def by_scatter_add(x, order, weights):
    rows = (order // 3)[:, None].expand(-1, x.shape[1])
    return x.scatter_add(0, rows, x.gather(0, rows).sin())


def by_index_add(x, order, weights):
    rows = order.div(3, rounding_mode="floor")
    return x.index_add(0, rows, x.index_select(0, rows).sin())


def uneven(x, order, weights):
    return x[order // 4].sin()


def shortened(x, order, weights):
    return x[order[::3] // 3].sin()


@pytest.mark.parametrize(
    ("route", "count"),
    [(by_inverse, 0), (by_scatter_add, 0), (by_index_add, 0), (uneven, 1), (shortened, 1)],
)
def test_sorted_tokens_need_no_atomics(device_platform, route, count):
    p = device_platform
    plans, fn = p.plans(), lambda x, experts, w: route(x, experts.argsort(stable=True), w)
    calls = [(p.leaf(n, 5), p.randint(0, 4, 3 * n), p.leaf(3 * n)) for n in (20, 31)]
    p.check(fn, *calls[0])
    assert atomics(plans) == count
    p.check_calls(fn, calls)


@pytest.mark.parametrize("padding", [None, 2])
def test_a_sparse_gradient_is_summed_in_a_compact_buffer(padding, monkeypatch):
    monkeypatch.setattr(compact_scatters, "_LEAST_ELEMENTS", 0)
    sizes = []

    def note(graph):
        sizes.extend(x.numel.hint for x in graph.nodes if isinstance(x, Scatter) and x.combine)
        return graph

    def fn(table, picks):
        return F.embedding(picks, table, padding)

    backend = reference_backend(on("cuda:0"), compact_scatters.compact_scatters, note, on("cpu"))
    table, picks = torch.randn(40, 32).bfloat16().requires_grad_(), torch.randint(6, (3, 5)) * 2
    agree(torch.compile(fn, backend=backend), fn, table, picks, tolerance=(0.03, 0))
    assert sizes == [15 * 32]


def test_a_sparse_gradient_on_a_gpu(cuda):
    table = cuda.leaf(40000, 128, dtype=torch.bfloat16)
    calls = [(table, cuda.randint(0, high, 3, n)) for high, n in ((40000, 500), (900, 70))]
    cuda.check_calls(lambda table, picks: F.embedding(picks, table, 7), calls)
