"""With symbolic sizes, a transposed output's gradient is not copied, and nothing else changes."""

import pytest
import torch
from support import agree

from spotweld.driver import gradient_layouts


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(gradient_layouts, "_FEWEST_ELEMENTS", 0)


def heads(x):
    return x.permute(1, 2, 0).sin()


def test_the_gradient_is_read_where_it_lies(cpu):
    compiled = cpu.compile(heads, dynamic=True)
    for shape in [(3, 4, 5), (6, 2, 7)]:
        agree(compiled, heads, cpu.leaf(*shape))
    x = cpu.leaf(3, 4, 5)
    y = compiled(x)
    seed = torch.randn_like(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (gradient,) = torch.autograd.grad(y, x, seed)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    torch.testing.assert_close(gradient, seed.permute(2, 0, 1) * x.cos())


def test_the_output_is_no_view_and_may_be_overwritten(cpu):
    x = cpu.leaf(3, 4, 5)
    y = cpu.compile(heads, dynamic=True)(x)
    assert y._base is None
    y.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.cos())


def test_outputs_that_share_memory_still_do(cpu):
    def fn(x):
        y = x.sin()
        return x.t(), y, y.t()

    x = cpu.leaf(3, 4)
    view, y, alias = cpu.compile(fn, dynamic=True)(x)
    assert view.data_ptr() == x.data_ptr() and alias.data_ptr() == y.data_ptr()


def test_a_graph_that_ends_without_autograd_keeps_its_gradients():
    def fn(x):
        y = heads(x)
        with torch.no_grad():
            torch._dynamo.graph_break()
        return y

    x = torch.randn(3, 4, 5, requires_grad=True)
    agree(torch.compile(fn, backend="spotweld", dynamic=True), fn, x)
