import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan_op

import spotweld
from spotweld.ir.graph import Cond, For, While
from spotweld.ir.plan import Launch
from spotweld.ir.printing import format_graph

STRICT = {"compile.fallback": False}


def branching(x, w):
    def dense(x):
        return (x @ w).tanh() + 1

    def nested(x):
        return torch.cond(x.mean() < -1, lambda x: x * w[0], lambda x: (x * x).softmax(-1), (x,))

    return torch.cond(x.sum() > 0, dense, nested, (x * 2,)) * 3


def looping(x, w, steps):
    def step(n, x):
        return n + 1, (x @ w).sin() + n

    return torch.while_loop(lambda n, x: n < steps, step, (torch.zeros_like(steps), x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_branch_is_compiled(device_platform, dynamic):
    p = device_platform
    compiled = p.compile(branching, options=STRICT, dynamic=dynamic)
    for shift in (2.0, -0.5, -2.0):
        x, w = (p.randn(5, 8) / 8 + shift).requires_grad_(), p.leaf(8, 8)
        results = [f(x, w) for f in (compiled, branching)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        gradients = [torch.autograd.grad(y.square().sum(), (x, w)) for y in results]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_is_compiled(device_platform, dynamic):
    p = device_platform
    compiled = p.compile(looping, options=STRICT, dynamic=dynamic)
    for steps, rows in ((3, 5), (0, 5), (1, 7)):
        args = p.randn(rows, 8), p.randn(8, 8), torch.tensor(steps, device=p.device)
        count, x = compiled(*args)
        torch.testing.assert_close((count, x), looping(*args), rtol=1e-4, atol=1e-4)
        assert x.data_ptr() != args[0].data_ptr()


def test_a_loop_may_carry_an_integer_and_a_transposed_tensor(cpu):
    def fn(x):
        return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2 + n), (0, x.T))[1]

    x = torch.randn(3, 4)
    torch.testing.assert_close(cpu.compile(fn, options=STRICT)(x), x.T * 8 + 4)


def test_nodes_hold_their_bodies(graphs):
    x, w = torch.randn(5, 8), torch.randn(8, 8)
    spotweld.compile(lambda: looping(branching(x, w), w, torch.tensor(2)))()
    held = [node for node in graphs[0].nodes if isinstance(node, Cond | While)]
    assert [(type(node), len(node.bodies)) for node in held] == [(Cond, 2), (While, 2)]
    assert "  |   | " in format_graph(graphs[0])


def test_a_fallback_in_a_body_is_named(cpu):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.matrix_exp(), lambda x: x + 1, (x,))

    with pytest.raises(Exception, match=r"matrix_exp.*compile\.fallback is False"):
        cpu.compile(fn, options=STRICT)(torch.eye(3))


def recurrent(h, xs, w, reverse=False):
    def step(h, x):
        h = (h @ w + x).tanh()
        return h, (h.T * 2, x.sum())

    last, (states, sums) = scan(step, h, xs, dim=1, reverse=reverse)
    return last, states + 1, sums


def mapped(xs, ys, w):
    return map_rows(lambda pair, w: ((pair[0] @ w).relu(), pair[0].T * pair[1]), (xs, ys), w)


def same_with_gradients(compiled, fn, *args):
    results = [f(*args) for f in (compiled, fn)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    wanted = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    losses = [sum(y.square().sum() for y in ys if y.requires_grad) for ys in results]
    gradients = [torch.autograd.grad(loss, wanted) for loss in losses]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("dynamic", "reverse"), [(False, True), (True, False)])
def test_scan_and_its_gradient(device_platform, dynamic, reverse):
    p = device_platform
    compiled = p.compile(recurrent, options=STRICT, dynamic=dynamic)
    for length in (5, 9) if dynamic else (5,):
        args = p.leaf(3, 4), p.leaf(3, length, 4), p.leaf(4, 4), reverse
        same_with_gradients(compiled, recurrent, *args)


@pytest.mark.parametrize("dynamic", [False, True])
def test_map_and_its_gradient(device_platform, dynamic):
    def rows(xs, ys, w):
        return (xs @ w).relu(), xs.mT * ys[:, None]

    p = device_platform
    compiled = p.compile(mapped, options=STRICT, dynamic=dynamic)
    same_with_gradients(compiled, rows, p.leaf(6, 3, 4), p.leaf(3, 6).T, p.leaf(4, 5))


def test_the_gradient_of_a_loop(device_platform):
    def by_python(x, w, steps):
        for n in range(steps):
            x = (x @ w).sin() + n
        return steps, x

    p = device_platform
    compiled = p.compile(looping, options=STRICT)
    for steps in (3, 1):
        args = p.leaf(5, 8), (p.randn(8, 8) / 4).requires_grad_()
        same_with_gradients(compiled, by_python, *args, torch.tensor(steps, device=p.device))


def test_a_step_computes_the_next_test(cpu):
    plans = cpu.plans()
    cpu.compile(looping)(torch.randn(5, 8), torch.randn(8, 8), torch.tensor(3))
    (loop,) = [s.call for s in plans[0].work if isinstance(getattr(s, "call", None), While)]
    assert len(loop.bodies[1].outputs) == 3


def test_a_scan_of_views(cpu):
    def fn(x):
        return scan(lambda c, y: (c + y.T, c.T.clone()), x[1].clone(), x[::2].mT)

    x = torch.randn(7, 4, 4)
    torch.testing.assert_close(cpu.compile(fn)(x), fn(x))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older bodies must not mutate")
def test_a_body_may_update_a_tensor(cpu):
    def fn(x, total):
        def add(x, total):
            total.add_(x)
            return x + 1

        return torch.cond(x.sum() > 0, add, lambda x, total: x - 1, (x, total))

    compiled, total = cpu.compile(fn, options=STRICT), torch.zeros(3)
    with torch.no_grad():
        results = [compiled(torch.full((3,), x), total)[0].item() for x in (2.0, -4.0, 3.0)]
    assert (results, total.tolist()) == ([3, -5, 4], [5, 5, 5])


def linear_recurrence(a, b, scale):
    """The public function takes its pointwise mode only on a GPU."""

    def combine(a1, b1, a2, b2, scale):
        return [a2 * a1, (a2 * b1 * scale + b2 * scale) / scale]

    results = associative_scan_op(combine, [a.movedim(1, 0), b.movedim(1, 0)], (scale,))
    return results[1].movedim(0, 1) + 1


@pytest.mark.parametrize(("dynamic", "lengths"), [(False, [64]), (True, [70, 2, 8, 9, 65, 600])])
def test_associative_scan(platform, dynamic, lengths):
    p = platform
    compiled = p.compile(linear_recurrence, options=STRICT, dynamic=dynamic)
    for length in lengths:
        a, b = p.randn(3, length, 5).sigmoid(), p.randn(3, 5, length).mT
        states = [b[:, 0]]
        for at in range(1, length):
            states.append(a[:, at] * states[-1] + b[:, at])
        found = compiled(a, b, p.randn(5).exp())
        torch.testing.assert_close(found, torch.stack(states, 1) + 1, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dynamic", "lengths"), [(False, [64]), (False, [5]), (False, [587]), (True, [70, 2, 9, 600])]
)
def test_an_associative_scan_fuses_with_its_graph(platform, dynamic, lengths):
    def fn(a, b):
        def combine(a1, b1, a2, b2):
            return [a2 * a1, a2 * b1 + b2]

        return associative_scan_op(combine, [a.sigmoid().movedim(1, 0), b.movedim(1, 0)], ())[1]

    plans, compiled = platform.plans(), platform.compile(fn, dynamic=dynamic)
    for length in lengths:
        a, b = platform.randn(3, length, 5), platform.randn(3, length, 5)
        states = [b[:, 0]]
        for at in range(1, length):
            states.append(a[:, at].sigmoid() * states[-1] + b[:, at])
        torch.testing.assert_close(compiled(a, b), torch.stack(states), rtol=1e-4, atol=1e-4)
    assert dynamic or all(isinstance(step, Launch) for step in plans[0].work)
    assert lengths != [64] or len(plans[0].work) <= 3  # totals, their scan, and the result


def test_an_associative_sum_is_a_cumulative_sum(cpu, graphs):
    def fn(x):
        return associative_scan_op(lambda a, b: [a + b], [x], ())[0]

    x = torch.randn(50, 3)
    torch.testing.assert_close(spotweld.compile(fn)(x), x.cumsum(0))
    assert not any(isinstance(node, For) for node in graphs[0].nodes)


def test_a_scan_is_captured_whole(queued):
    made, args = (
        queued.executables(),
        (queued.randn(3, 4), queued.randn(3, 5, 4), queued.randn(4, 4)),
    )
    compiled = queued.compile(recurrent, options={"cudagraphs.enabled": True})
    for _ in range(6):
        args[1].add_(0.1)
        torch.testing.assert_close(compiled(*args), recurrent(*args), rtol=1e-4, atol=1e-4)
    (replayer,) = made[0].replayers
    assert replayer.replays and not any("runs apart" in note for note in made[0].notes)


def test_explain_lists_what_the_bodies_run():
    def fn(x):
        return map_rows(lambda y: (y @ y).sin().matrix_exp(), x + 1)

    report = spotweld.explain(fn, torch.randn(3, 40, 40))
    assert [call.op for call in report.fallbacks] == ["aten.linalg_matrix_exp.default"]
    assert len(report.library_calls) == 1
    assert any("aten.sin" in kernel.ops for kernel in report.kernels)
    assert "sin" in report.html()
