"""Memory planning: the arena, results written in place, order, and repeated layers."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import spotweld
from spotweld.frontend.rewrites import padded_logits
from spotweld.ir.plan import Allocate, Launch
from spotweld.passes.memory import donated
from spotweld.passes.memory.memory_reorder import held_bytes, live_bytes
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


def test_a_large_gradient_waits_until_activations_are_freed(cpu):
    def fn(x, w, head):
        for _ in range(6):
            x = (x @ w).sin()
        return x[:4] @ head

    plans, peaks = cpu.plans(), []
    for reorder in (False, True):
        args = cpu.leaf(2000, 32), cpu.randn(32, 32) / 6, cpu.leaf(32, 8000)
        cpu.check(fn, *args, options={"memory.reorder": reorder}, tolerance=(1e-3, 1e-2))
        peaks.append(max(held_bytes(plans[-1])))
    assert peaks[1] < peaks[0] - args[2].nbytes / 2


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


MIB = 1 << 20
UNPOOLED = {"cpu.pool_mb": 0}  # the pool keeps a reference to its tensors


def test_a_skip_connection_does_not_pull_later_work_forward(cpu):
    def fn(x, ws):
        skip = x = (x @ ws[0]).tanh().softmax(-1)
        for w in ws[1:]:
            x = x @ w.sin()  # stands for a weight's copy in another type or layout
        return x, skip.sum(-1), (skip * 2).cos()

    plans, ws = cpu.plans(), [cpu.randn(512, 512) / 20 for _ in range(12)]
    cpu.check(fn, cpu.randn(16, 512), ws, options={"fusion.matmul": False})
    assert max(held_bytes(plans[0])) < 3.5 * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_sum_does_not_keep_its_terms_alive(cpu, dtype):
    def fn(x, gate, w, up):
        x = x @ w
        for _ in range(3):
            x = (x.float() + (F.layer_norm(x, (128,)) @ w).float() * gate).to(dtype)
            inner = F.layer_norm(x.float(), (128,)).to(dtype) @ up
            x = (x.float() + (inner @ up.T).float() * gate).to(dtype)
        return x

    x, w, up = (cpu.randn(*shape).to(dtype) / 20 for shape in ((512, 128), (128, 128), (128, 512)))
    plans, options = cpu.plans(), {"rewrite.epilogues": False}
    cpu.check(fn, x, cpu.randn(128), w, up, options=options, tolerance=(5e-2, 5e-2))
    assert max(held_bytes(plans[0])) == 6 * x.nbytes  # the sum, its norm and `inner`


def loss(x, w, labels):
    return F.cross_entropy(x @ w, labels)


def loss_inputs(platform, rows=128):
    x, w = (platform.randn(*shape).requires_grad_() for shape in ((rows, 32), (32, 2048)))
    return x, w, torch.arange(rows, device=platform.device)


@pytest.fixture
def claims(monkeypatch):
    """For each claim of a saved tensor, whether it needed no copy."""
    claim, found = donated.claim_saved, []

    def claim_saved(alias):
        result = claim(alias)
        found.append(result is alias)
        return result

    monkeypatch.setattr(donated, "claim_saved", claim_saved)
    return found


def test_a_gradient_overwrites_the_saved_logits(platform, claims):
    plans, calls = platform.plans(), [loss_inputs(platform, rows) for rows in (128, 77)]
    platform.check_calls(loss, calls, options=UNPOOLED)
    assert claims == [True, True]
    assert max(held_bytes(plans[1])) < 1.4 * MIB  # the logits take 1


@pytest.mark.parametrize("has_bias", [False, True])
def test_so_it_does_logits_of_odd_width(platform, claims, monkeypatch, has_bias):
    def fn(x, labels, w, *bias):
        return F.cross_entropy(F.linear(x, w, *bias).flatten(0, 1).float(), labels)

    monkeypatch.setattr(padded_logits, "_is_worth_padding", lambda *_: True)
    shapes = (2, 128, 32), (2051, 32), *[(2051,)] * has_bias
    x, *weights = ((platform.randn(*shape) / 4).bfloat16().requires_grad_() for shape in shapes)
    plans, labels = platform.plans(), torch.arange(256, device=platform.device)
    platform.check(fn, x, labels, *weights, options=UNPOOLED, tolerance=(0.02, 1e-4))
    assert claims == [True]
    assert max(max(held_bytes(plan)) for plan in plans) < 1.4 * MIB


def test_a_saved_tensor_that_is_held_elsewhere_is_copied(cpu, claims):
    cpu.plans()  # a cached Plan cannot name this test's function
    compiled, args = cpu.compile(loss, options=UNPOOLED), loss_inputs(cpu)
    wanted = torch.autograd.grad(loss(*args), args[:2])

    def check(result, is_in_place, **settings):
        got = torch.autograd.grad(result, args[:2], **settings)
        torch.testing.assert_close(got, wanted)
        assert claims.pop() == is_in_place

    result = compiled(*args)
    check(result, False, retain_graph=True)
    check(result, True)
    for hold in (None, lambda x: x, torch.detach, torch.Tensor.untyped_storage):
        held = []

        def pack(x, hold=hold, held=held):
            if hold and x.nbytes == MIB:
                held.extend((hold(x), x.clone()))
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            result = compiled(*args)
        check(result, hold is None)
        if hold:
            assert torch.equal(torch.empty(0).set_(held[0]).flatten(), held[1].flatten())


def test_memory_that_is_not_torchs_is_not_claimed():
    array = torch.ones(4).numpy().copy()
    donated.claim_saved(torch.from_numpy(array)).zero_()
    assert array.tolist() == [1] * 4


def test_a_saved_output_is_not_donated(cpu):
    def fn(x, w):
        logits = x @ w
        return logits, logits.sin(), (x @ (w + 1)).sin()

    plans = cpu.plans()
    cpu.check(fn, *loss_inputs(cpu)[:2], options=UNPOOLED, tolerance=(1e-3, 1e-2))
    large = [x for x in plans[1].inputs if x.is_donated and x.buffer.likely_bytes >= MIB // 2]
    assert [x.buffer.likely_bytes for x in large] == [MIB]


def test_a_claim_survives_the_cache_and_the_tools(cpu):
    args = loss_inputs(cpu)
    for _ in range(2):
        torch.compiler.reset()
        cpu.check(loss, *args, options=UNPOOLED)
    assert spotweld.verify(loss, *args, options=UNPOOLED, script=False).ok


def test_an_operand_that_is_also_saved_is_written_once(cpu):
    def fn(x, w):
        return F.linear((x * x).transpose(0, 1).contiguous(), w)

    plans = cpu.plans()
    cpu.check(fn, cpu.leaf(5, 7, 16), cpu.leaf(8, 16))
    (launch,) = (step for step in plans[0].steps if isinstance(step, Launch))
    assert sum(len(part.kernel.writes) for part in launch.parts) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("end", "kept"), [(256, 256), (1000, 1024)])
def test_a_saved_slice_does_not_keep_its_base(cpu, end, kept, dynamic):
    def fn(x, w):
        y = x @ w
        return y[:, 1:end].sin(), y.sum(1)

    x, w, sizes = cpu.leaf(2048, 8), cpu.leaf(8, 1024), []
    cpu.check(fn, x, w, dynamic=dynamic, tolerance=(2e-3, 2e-3))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.untyped_storage().nbytes()) or t, lambda t: t
    ):
        cpu.compile(fn, dynamic=dynamic)(x, w)
    assert max(sizes) == pytest.approx(2048 * kept * 4, rel=0.01)


def test_the_gradient_that_frees_an_operand_comes_first(cpu):
    def fn(g, x, w):
        by_weights = g.T @ x
        return by_weights, (g @ w.sin()) @ by_weights[:64]

    g, x, w, plans = cpu.randn(512, 1024), cpu.randn(512, 64), cpu.randn(1024, 64), cpu.plans()
    cpu.check(fn, g / 30, x, w, tolerance=(1e-3, 1e-3))
    assert max(held_bytes(plans[0])) <= w.nbytes + 2 * x.nbytes


def test_a_dropout_that_is_off_saves_nothing_twice(cpu):
    def fn(x, w):
        return F.dropout((x @ w).softmax(-1), 0.0).clone() @ w

    x, w, sizes = cpu.leaf(512, 64), cpu.leaf(64, 64), {}
    cpu.check(fn, x, w, tolerance=(2e-3, 2e-3))

    def note(t):
        sizes[t.untyped_storage().data_ptr()] = t.nbytes
        return t

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        cpu.compile(fn)(x, w)
    assert [*sizes.values()].count(x.nbytes) == 2  # x, and the softmax


@pytest.mark.parametrize("returns_clone", [False, True])
def test_a_clone_shields_what_is_saved_from_the_caller(cpu, returns_clone):
    def fn(x, w):
        kept, returned = ((y := x * 2).clone(), y)[:: -1 if returns_clone else 1]
        return returned.view(-1), kept @ w

    x, w = cpu.leaf(16, 8), cpu.leaf(8, 8)
    returned, product = cpu.compile(fn)(x, w)
    returned.detach().zero_()
    (gradient,) = torch.autograd.grad(product.sum(), w)
    torch.testing.assert_close(gradient, (2 * x).sum(0)[:, None].expand(8, 8))


def test_a_shared_launch_does_not_raise_the_peak(cpu):
    """The padding cannot work in place, so the weights' copies must not join it."""

    def fn(x, w, down, up, others):
        y = F.pad(x @ w, (0, 8)) @ down
        for other in others:
            y = y @ other.sin()
        return y @ up

    plans, others = cpu.plans(), [cpu.randn(256, 256) / 20 for _ in range(40)]
    args = (
        cpu.randn(4096, 8),
        cpu.randn(8, 1024) / 99,
        cpu.randn(1032, 256),
        cpu.randn(256, 2048) / 99,
        others,
    )
    cpu.check(fn, *args, options={"fusion.matmul": False}, tolerance=(2e-3, 2e-3))
    assert max(held_bytes(plans[0])) < 38 * MIB


def test_a_shared_additive_mask_is_stored_as_booleans(cpu):
    def fn(scores, groups):
        at = torch.arange(256)
        sees = (groups[:, None] == groups) & (at[:, None] >= at) & (at[:, None] < at + 99)
        return (scores + torch.where(sees, 0.0, -1e4).to(scores.dtype)).softmax(-1)

    plans = cpu.plans()
    cpu.check(fn, cpu.randn(8, 256, 256), cpu.randint(0, 3, 256))
    made = [x.buffer for x in plans[0].steps if isinstance(x, Allocate)]
    assert sorted(x.likely_bytes for x in made) == [256 * 256, 8 * 256 * 256 * 4]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_statistics_of_many_norms_are_saved_as_one(platform, dynamic):
    def fn(x, w, running):
        assert w.shape == (8, 8)  # so that only the rows are symbolic
        for n in range(9):
            x = F.batch_norm(x @ w, running[0, n], running[1, n], w[0], w[1], training=True).tanh()
        return x

    def note(t):
        sizes.append(t.numel())
        return t

    args, sizes = (platform.leaf(40, 8), platform.leaf(8, 8), platform.randn(2, 9, 8)), []
    platform.check(fn, *args, tolerance=(5e-3, 5e-3), dynamic=dynamic)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        platform.compile(fn, dynamic=dynamic)(*args)
    assert sizes.count(2 * 9 * 8) == 1 and 8 not in sizes


def test_layers_that_save_into_one_tensor_still_share_their_kernels(platform):
    def fn(x, ws):
        for w in ws:
            x = F.layer_norm(x @ w, (32,))
        return x

    plans, ws = platform.plans(), [platform.leaf(32, 32) for _ in range(20)]
    platform.check(fn, platform.leaf(24, 32), ws, tolerance=(2e-2, 2e-2))
    for plan in plans:
        parts = [x for step in plan.steps if isinstance(step, Launch) for x in step.parts]
        assert len({x.offsets for x in parts}) >= 19 and len({x.kernel for x in parts}) <= 4
