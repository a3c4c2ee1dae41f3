"""Where collectives go in a Plan. The other ranks are torch's stand-ins, so nothing is sent."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from spotweld.frontend.translate import translate
from spotweld.ir.graph import CallKind, Pattern
from spotweld.ir.plan import Allocate, Invoke, Launch, Release, buffer_of
from spotweld.options import CommOptions, resolve
from spotweld.passes.comm.cost_model import bytes_of, transfer_seconds
from spotweld.passes.pipeline import plan_graph

RANKS, MIB = 8, 1 << 20
functional = torch.ops._c10d_functional


@pytest.fixture(autouse=True, scope="module")
def group():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield
    dist.destroy_process_group()


def all_reduce(x):
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD.group_name))


def all_gather(x):
    name = dist.group.WORLD.group_name
    return functional.wait_tensor(functional.all_gather_into_tensor(x, RANKS, name))


def traced(function, *shapes):
    module = make_fx(function, tracing_mode="fake")(*map(torch.empty, shapes))
    return translate(module, resolve(None, {"compile.fallback": False}))


def planned(graph, **comm):
    return plan_graph(graph, resolve(None, {f"comm.{k}": v for k, v in comm.items()}))


def story(plan):
    """A letter for each step: start, wait, library call or kernel."""
    letters = {CallKind.COLLECTIVE: "S", CallKind.WAIT: "W", CallKind.LIBRARY: "m"}
    work = (step for step in plan.steps if isinstance(step, Invoke | Launch))
    return "".join(letters[step.call.kind] if isinstance(step, Invoke) else "k" for step in work)


def peak_bytes(plan):
    """A collective's results exist from its start."""
    invokes = [step for step in plan.steps if isinstance(step, Invoke)]
    waits = {s.operands[0]: s for s in invokes if s.call.kind is CallKind.WAIT}
    live, peak = set(), 0
    for step in plan.steps:
        if isinstance(step, Allocate):
            live.add(step.buffer)
        elif isinstance(step, Invoke) and step.results:
            live.update(r.buffer for r in waits.get(step.results[0].buffer, step).results)
        elif isinstance(step, Release):
            live.difference_update(step.buffers)
        peak = max(peak, sum(map(bytes_of, live)))
    return peak


def layers(x, *shards):
    for shard in shards:
        x = x @ all_gather(shard)
    return [x]


def test_later_work_fills_a_transfer():
    graph = traced(lambda x, w: [all_reduce(x @ w).sin(), w @ w, w.cos()], (512, 512), (512, 512))
    assert story(planned(graph)).startswith("mSm")
    assert story(planned(graph, overlap=False)).startswith("mSW")


def test_a_wait_sinks_to_its_first_use():
    graph = traced(lambda x, w: [all_reduce(x), w @ w @ w], (4,), (512, 512))
    assert story(planned(graph)) == "SmmW"


@pytest.mark.option("comm.overlap", "comm.bandwidth", "comm.network_bandwidth", "comm.node_size")
def test_links_decide_how_early_weights_are_fetched():
    graph = traced(layers, (4096, 1024), *[(128, 1024)] * 4)
    assert story(planned(graph, overlap=False)) == "SWm" * 4
    one_ahead, all_at_once = "SSWmSWmSWmWm", "SSSSWmWmWmWm"
    assert story(planned(graph)) == one_ahead
    assert story(planned(graph, bandwidth=0.01)) == all_at_once
    assert story(planned(graph, network_bandwidth=0.01)) != all_at_once
    assert story(planned(graph, network_bandwidth=0.01, node_size=1)) == all_at_once


@pytest.mark.parametrize("memory_mb", [0, 5, 10])
@pytest.mark.option("comm.memory_mb")
def test_prefetching_keeps_to_its_memory(memory_mb):
    graph = traced(layers, (8, 1024), *[(128, 1024)] * 6)  # each weight takes 4 MiB
    added = peak_bytes(planned(graph, memory_mb=memory_mb)) - peak_bytes(
        planned(graph, overlap=False)
    )
    assert added == memory_mb // 4 * 4 * MIB


def test_an_input_is_not_overwritten_while_it_travels():
    def function(x, w):
        gathered = all_gather(x)
        torch.ops.aten.copy_.default(x, x * 2)
        return [gathered, w @ w]

    assert story(planned(traced(function, (512, 512), (64, 64)))) == "SmWk"


@pytest.mark.parametrize(
    ("function", "in_place"),
    [
        (lambda x: [all_reduce(x * 2)], True),
        (lambda x: [all_reduce((x @ x).view(-1))], True),
        (lambda x: [all_reduce(x)], False),
        (lambda x: [all_reduce(y := x @ x), y], False),
        (lambda x: [all_reduce(y := x @ x) + y], False),
        (lambda x: [all_reduce((x @ x)[1:])], False),
    ],
)
def test_an_all_reduce_overwrites_only_what_is_dead(function, in_place):
    calls = (s.call for s in planned(traced(function, (4, 4))).steps if isinstance(s, Invoke))
    (start,) = (call for call in calls if call.kind is CallKind.COLLECTIVE)
    assert (start.target is start.in_place) == in_place


def random_program(seed):
    def program(*values):
        values, rng = list(values), random.Random(seed)
        for _ in range(24):
            a, b = rng.choice(values), rng.choice(values[-3:])
            kinds = [lambda a, b: a @ b, lambda a, b: a * b.sin(), lambda a, b: all_reduce(a)]
            values.append(rng.choice(kinds)(a, b))
        return rng.sample(values[3:], 8)

    return program


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_and_options_give_the_programs_order_of_collectives(seed):
    for size in (8, 512):
        graph = traced(random_program(seed), *[(size, size)] * 3)
        calls = [n for n in graph.nodes if getattr(n, "kind", None) is CallKind.COLLECTIVE]
        for at, call in enumerate(calls):
            object.__setattr__(call, "kwargs", (("number", at),))
        blocking = peak_bytes(planned(graph, overlap=False))
        for memory_mb, bandwidth in ((0, 1), (2, 0.01), (3, 100), (1024, 1)):
            plan = planned(graph, memory_mb=memory_mb, bandwidth=bandwidth)
            numbers, travelling = [], {}
            for step in plan.steps:
                kind = step.call.kind if isinstance(step, Invoke) else None
                if kind is CallKind.COLLECTIVE:
                    numbers.append(step.call.kwargs[0][1])
                    travelling[step.results[0].buffer] = buffer_of(step.operands[0])
                elif kind is CallKind.WAIT:
                    del travelling[step.operands[0]]
                elif isinstance(step, Release):
                    assert set(step.buffers).isdisjoint(travelling.values())
            assert numbers == list(range(len(calls))) and not travelling
            assert size == 8 or peak_bytes(plan) <= blocking + memory_mb * MIB


@pytest.mark.parametrize("rows", [2, 4096])
def test_sizes_do_not_decide_whether_backward_repeats_a_collective(cpu, rows):
    def function(x, shard):
        gathered = checkpoint(lambda s: all_gather(s) * 2, shard, use_reentrant=False)
        return x * gathered.sin() + x.cos()

    plans = cpu.plans()
    cpu.compile(function)(cpu.leaf(rows, 8, 4), cpu.randn(1, 4)).sum().backward()
    assert [story(plan).count("S") for plan in plans] == [1, 0]


def test_a_wait_for_an_argument_that_is_then_overwritten(cpu):
    def function(x):
        result = functional.wait_tensor(x).T + 1
        x.mul_(2)
        return result, functional.wait_tensor(x * 3)

    cpu.check(function, cpu.randn(40, 40))


def test_transfer_times():
    def seconds(pattern, ranks):
        return transfer_seconds(pattern, 3 * 10**11, ranks, "cuda:0", CommOptions())

    assert seconds(Pattern.ALL_GATHER, range(8)) == pytest.approx(7 / 8, rel=1e-3)
    assert seconds(Pattern.ALL_REDUCE, range(8)) == pytest.approx(7 / 4, rel=1e-3)
    assert seconds(Pattern.ALL_GATHER, range(0, 64, 8)) == pytest.approx(7 / 8 * 12, rel=1e-3)
    assert seconds(Pattern.ALL_GATHER, range(64)) == pytest.approx(7 / 64 * 12, rel=1e-3)
    assert seconds(Pattern.ALL_TO_ALL, range(64)) == pytest.approx(7 / 8 * 12, rel=1e-3)
    assert seconds(Pattern.BROADCAST, [0]) == 0
