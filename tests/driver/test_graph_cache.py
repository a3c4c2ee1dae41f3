"""A warm start skips AOTAutograd and planning, and never runs a plan that is out of date."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import agree
from torch.distributed._functional_collectives import all_reduce

import spotweld
from spotweld.cache import building
from spotweld.driver import compilation


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """A list that grows with each graph that is really planned."""
    graphs, plan_graph = [], compilation.plan_graph
    monkeypatch.setattr(compilation, "plan_graph", lambda *a: graphs.append(a) or plan_graph(*a))
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path / "cache"))
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield graphs


def restart():
    torch.compiler.reset()
    building._workshop.builds.clear()


def block(x, w, count):
    count += 1
    y = F.layer_norm(x @ w, w.shape[1:]).roll(3, 0)[::2] * torch.tensor(2.0)
    return F.gelu(y).flatten() * count, y.amax(0)


def block_args(platform, rows):
    return platform.leaf(rows, 24), platform.leaf(24, 40), platform.tensor(2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled
def test_a_moved_cache_needs_no_planning_or_building(
    platform, planned, tmp_path, monkeypatch, dynamic
):
    platform.check(block, *block_args(platform, 18), dynamic=dynamic)
    assert len(planned) == 2
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    entries = sorted(moved.rglob("*"))
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(moved))
    restart()
    compiled = platform.compile(block, dynamic)
    agree(compiled, block, *block_args(platform, 18))
    assert len(planned) == 2 and sorted(moved.rglob("*")) == entries
    agree(compiled, block, *block_args(platform, 31))


def spelled_attention(x):
    return (x @ x.mT / 4).masked_fill(x[..., :1] > 9, -torch.inf).softmax(-1) @ x


def broadcast_mask(x):
    mask = (x[:, :1, :, :1] < 9).expand(-1, -1, -1, 16)
    return F.scaled_dot_product_attention(x, x, x, mask)


def upsampled(x):
    return F.interpolate(x, scale_factor=2.0)


@pytest.mark.parametrize("fn", [spelled_attention, broadcast_mask, upsampled])
def test_a_graph_that_was_rewritten_before_autograd_is_kept(device_platform, planned, fn):
    for _ in range(2):
        restart()
        x = device_platform.randn(2, 3, 16, 16)
        device_platform.check(fn, x, options={"rewrite.attention": True})
    assert len(planned) == 1


def scaled(x):
    return x * 3 if x.shape[0] > 8 else x * 5


def test_options_and_guards_tell_entries_apart(cpu, planned):
    for expected, options, size in [
        (1, {}, 20),
        (2, {"memory.reuse": False}, 20),
        (2, {"build.jobs": 1}, 20),
        (3, {}, 4),
        (3, {}, 20),
        (4, {"cache.enabled": False}, 20),
    ]:
        restart()
        cpu.check(scaled, cpu.randn(size), dynamic=True, options=options)
        assert len(planned) == expected


def test_a_damaged_plan_is_a_miss(cpu, planned, tmp_path):
    for damaged in (False, True, False):
        for entry in (tmp_path / "cache").glob("graphs/*") if damaged else ():
            entry.write_bytes(entry.read_bytes()[:-9] + b"different")
        restart()
        cpu.check(scaled, cpu.randn(20))
    assert len(planned) == 2


def test_a_stored_plan_still_guards_against_overlap(cpu, planned):
    def fn(a, b):
        a += 1
        return a + b

    for _ in range(2):
        restart()
        compiled, x = cpu.compile(fn), torch.zeros(9)
        compiled(torch.zeros(8), torch.zeros(8))
        with pytest.raises(spotweld.FallbackError, match="overlap"):
            compiled(x[:8], x[1:])
    assert len(planned) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_operator_is_cached_until_its_gradient_changes(cpu, planned, dynamic):
    for slope, plans in ((2.0, 2), (2.0, 2), (3.0, 4)):
        restart()
        line = torch.library.custom_op(
            "tests::line", mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        line = line(lambda x, slope=slope: x * slope)
        line.register_fake(torch.empty_like)
        line.register_autograd(lambda _, gradient, slope=slope: gradient * slope)
        fn, options = torch.ops.tests.line.default, {"compile.fallback": True}
        cpu.check(lambda x, fn=fn: fn(x).sin(), cpu.leaf(8), dynamic=dynamic, options=options)
        assert len(planned) == plans


def test_so_is_one_that_decomposes_or_writes(cpu, planned):
    def fn(x):
        torch.ops.cached.bump_(x)
        return torch.ops.cached.shifted(x)

    for shift, plans in ((1, 1), (1, 1), (2, 2)):
        restart()
        with torch.library._scoped_library("cached", "FRAGMENT") as library:
            library.define("shifted(Tensor x) -> Tensor")
            library.impl("shifted", lambda x, n=shift: x + n, "CompositeImplicitAutograd")
            library.define("bump_(Tensor(a!) x) -> ()")
            library.impl("bump_", lambda x, n=shift: x.add_(n).is_cuda or None, "CPU")
            cpu.check(fn, cpu.randn(8), options={"compile.fallback": True})
        assert len(planned) == plans


def test_so_is_a_collective(cpu, planned):
    def fn(x):
        return all_reduce(x.sin(), "sum", dist.group.WORLD) * 2

    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        for _ in range(2):
            restart()
            x = cpu.randn(8)
            torch.testing.assert_close(cpu.compile(fn)(x), x.sin() * 2)
    finally:
        dist.destroy_process_group()
    assert len(planned) == 1


def test_a_graph_can_be_retained(cpu, planned):
    x = cpu.leaf(8, 8)
    loss = cpu.compile(lambda x: ((x @ x).tanh() @ x).sum())(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_a_backward_pass_fails_only_if_it_is_run(cpu, planned, monkeypatch):
    plan_graph = compilation.plan_graph

    def refuse_second(*args):
        if planned:
            raise spotweld.FallbackError("no gradients")
        return plan_graph(*args)

    monkeypatch.setattr(compilation, "plan_graph", refuse_second)
    result = cpu.compile(torch.sin)(cpu.leaf(8))
    with pytest.raises(spotweld.FallbackError, match="no gradients"):
        result.sum().backward()


def test_arguments_that_lie_otherwise_in_memory_get_an_entry_of_their_own(cpu, planned):
    def fn(a, b):
        return a.add_(1) * b

    for start in (None, 4, 2, 0):
        results = []
        for run in (cpu.compile(fn), fn):
            whole = torch.arange(20.0)
            other = torch.ones(8) if start is None else whole[start : start + 8]
            results.append((run(whole[:8], other), whole))
        torch.testing.assert_close(*results)
        restart()


def test_autocast_around_the_call_tells_entries_apart(platform, planned):
    x = platform.randn(16, 16)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(platform.device.type, dtype):
            assert platform.compile(lambda x: (x @ x).relu())(x).dtype is dtype
        restart()
