import pytest
import torch

import spotweld
from spotweld.ir.graph import Cond, While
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
