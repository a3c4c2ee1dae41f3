"""Memory planning: the arena, results written in place, order, and repeated layers."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from spotweld.ir.plan import Allocate, Launch
from spotweld.passes.memory.memory_reorder import live_bytes
from spotweld.runtime import nvtx


def chain(x, w):
    for _ in range(4):
        x = F.layer_norm((x @ w).tanh() @ w, w.shape[1:])
    return x


@pytest.fixture(autouse=True)
def unmarked(monkeypatch):
    """Naming CPU kernels for the profiler would take them out of the arena."""
    monkeypatch.setattr(nvtx, "marked_while_profiling", lambda run, _: run)


def allocations(compiled, *args):
    compiled(*args)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(*args)
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]


def test_temporaries_share_an_arena(cpu):
    x, w = cpu.randn(64, 32), cpu.randn(32, 32) / 6
    made = {
        pool: allocations(cpu.compile(chain, options={"memory.pool": pool}), x, w)
        for pool in ("none", "small")
    }
    assert len(made["small"]) == len(made["none"]) - 6  # seven temporaries
    assert max(made["small"]) == x.nbytes  # each is dead before the next is made


@pytest.mark.option("memory.pool")
def test_large_temporaries_are_packed_only_on_request(cpu):
    x, w, counts = cpu.randn(9000, 32), cpu.randn(32, 32) / 6, []
    for pool in ("none", "small", "all"):
        options = {"memory.pool": pool, "memory.reuse": False, "cpu.pool_mb": 0}
        counts.append(len(allocations(cpu.compile(chain, options=options), x, w)))
    assert counts[0] == counts[1] == counts[2] + 6


def test_the_arena_follows_the_sizes(platform):
    def fn(x, w):
        a, b = x.sin() @ w, x.cos() @ w
        wide = torch.cat([a.tanh(), b.to(torch.bfloat16).float()], 1)
        return wide.softmax(0) @ wide.T.double().cumsum(1).float() @ a.exp()

    calls = [(platform.randn(n, 32), platform.randn(32, 32) / 6) for n in (20, 33, 150, 2)]
    platform.check_calls(fn, calls, tolerance=(2e-2, 2e-2))


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.option("memory.reuse")
def test_results_overwrite_dead_operands(platform, reuse):
    def fn(x, w):
        y = (x @ w).view(4, 130, 32).softmax(-1).flatten(0, 1) @ w
        return (y.sin() * x).view(-1, 16)

    plans = platform.plans()
    options = {"memory.reuse": reuse, "fusion.matmul": False}
    platform.check(fn, platform.randn(520, 32), platform.randn(32, 32), options=options)
    assert sum(isinstance(step, Allocate) for step in plans[0].steps) == (0 if reuse else 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, x: (y.sin(), y),
        lambda y, x: y + y.flip(0),
        lambda y, x: y + y.T,
        lambda y, x: y.sin() @ y,
        lambda y, x: (y.sin(), y.cos(), y.sum(1)),
        lambda y, x: (y - y.mean(0), y * y.sum()),
        lambda y, x: y.cumsum(1) + y[:1],
        lambda y, x: x.sin(),
    ],
)
def test_what_is_still_needed_is_not_overwritten(platform, fn):
    x = platform.randn(160, 160) / 12
    platform.check(lambda x: fn(x @ x, x), x, tolerance=(1e-3, 1e-4))


@pytest.mark.option("memory.reorder")
def test_order_lowers_the_peak(cpu):
    def fn(x, w):
        wide = [x @ (w + n) for n in range(3)]
        order = torch.sort(x).values
        return [(y @ w.T).sum() for y in wide], order

    plans, peaks = cpu.plans(), []
    for reorder in (False, True):
        options = {"memory.reorder": reorder, "rewrite.batch_ops": False}
        cpu.check(fn, cpu.randn(500, 8), cpu.randn(8, 200), options=options, tolerance=(1e-2, 9))
        inputs = {received.buffer for received in plans[-1].inputs}
        peaks.append(max(live_bytes(plans[-1].work, inputs, inputs)))
    assert peaks[1] < peaks[0] / 2


def test_repeated_layers_share_their_kernels(cpu):
    def fn(x, w):
        return chain(x, w), ((x @ w) * 0.0) @ w, ((x @ (w + 1)) * -0.0) @ w

    made = cpu.executables()
    cpu.check(fn, cpu.randn(64, 32), cpu.randn(32, 32) / 6, options={"fusion.horizontal": False})
    assert sum(isinstance(step, Launch) for step in made[0].plan.steps) == 11
    assert len(set(made[0].launchers)) == 5


def test_a_call_keeps_nothing(platform):
    compiled, w = platform.compile(chain, dynamic=True), platform.randn(32, 32) / 6
    compiled(platform.randn(20, 32), w)
    x = platform.randn(21, 32)
    gc.disable()
    try:
        held = [weakref.ref(x), weakref.ref(compiled(x, w))]
        del x
        assert [tensor() for tensor in held] == [None, None]
    finally:
        gc.enable()
