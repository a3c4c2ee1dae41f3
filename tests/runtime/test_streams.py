"""Independent branches on extra streams."""

import pytest
import torch
import torch.nn.functional as F
from support import agree

from spotweld.ir.plan import buffers_used, buffers_written
from spotweld.options import StreamsOptions
from spotweld.passes.branches import parallel_regions


def towers(x, weights):
    stem = (x @ weights[0]).tanh()
    tops = [(stem @ w).softmax(-1) @ w for w in weights[1:]]
    return torch.cat(tops, -1).sin() @ torch.cat(weights[1:]), tops[0]


APART = {"rewrite.batch_ops": False, "fusion.horizontal": False}


@pytest.mark.parametrize("graphs", [False, True])
def test_branches_give_eagers_results(queued, graphs):
    options = {**APART, "streams.extra": 2, "cudagraphs.enabled": graphs}
    compiled = queued.compile(towers, options=options)
    weights = [(queued.randn(64, 64) / 8).requires_grad_() for _ in range(5)]
    for _ in range(5):
        agree(compiled, towers, queued.leaf(40, 64), weights, tolerance=(1e-3, 1e-3))


@pytest.mark.parametrize(("extra", "most"), [(1, 64), (3, 64), (3, 4)])
def test_lanes_share_nothing_that_is_written(cpu, extra, most):
    plans = cpu.plans()
    cpu.check(towers, cpu.randn(40, 64), [cpu.randn(64, 64) / 8 for _ in range(5)], options=APART)
    regions = parallel_regions(plans[0].work, StreamsOptions(extra, most))
    assert 1 < max(map(len, regions)) <= extra + 1
    assert sum(len(lane) for lanes in regions for lane in lanes) == len(plans[0].work)
    for lanes in (lanes for lanes in regions if len(lanes) > 1):
        assert sum(map(len, lanes)) <= most
        for lane in lanes:
            written = {buffer for step in lane for buffer in buffers_written(step)}
            others = [step for other in lanes if other is not lane for step in other]
            assert not any(written.intersection(buffers_used(step)) for step in others)


def test_slow_branches_keep_their_memory(cuda):
    def fn(x, kernels):
        ends = [F.conv2d(F.conv2d(x, k, padding=1).tanh(), k, padding=1) for k in kernels]
        return sum(end * n for n, end in enumerate(ends, 1))

    kernels = [cuda.randn(64, 64, 3, 3) / 24 for _ in range(4)]
    inputs = [cuda.randn(16, 64, 56, 56) for _ in range(10)]
    compiled = cuda.compile(fn, options={**APART, "streams.extra": 3})
    results = [compiled(x, kernels) for x in inputs]
    torch.testing.assert_close(results, [fn(x, kernels) for x in inputs], rtol=2e-2, atol=2e-2)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
