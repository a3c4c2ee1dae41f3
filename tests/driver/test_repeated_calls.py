"""Calls after the first, which take the short way through AOTAutograd's wrappers."""

import pytest
import torch
from support import WITH_FALLBACK, agree

CALLS = 3


def test_each_call_counts_as_a_write_to_what_it_overwrites(cpu):
    compiled, total, x = cpu.compile(lambda total, x: total.add_(x) * 2), cpu.randn(4), cpu.randn(4)
    for _ in range(CALLS):
        loss = (cpu.leaf(4) * total).sum()
        compiled(total, x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0


def test_calls_record_no_gradient_and_leave_the_mode_as_it_was(cpu):
    def fn(x, w, picks):
        with torch.no_grad():
            return torch.digamma(w)[picks] + x, torch.polygamma(1, w)

    compiled, x, w = cpu.compile(fn, options=WITH_FALLBACK), cpu.randn(1), cpu.leaf(4)
    for _ in range(CALLS):
        assert not any(y.requires_grad for y in compiled(x, w, torch.tensor([3])))
        with pytest.raises(IndexError):
            compiled(x, w, torch.tensor([4]))
        assert torch.is_grad_enabled()


def test_autocast_is_not_applied_twice(cpu):
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x.T

    compiled = cpu.compile(fn, options={"cpu.matmul": False})
    with torch.autocast("cpu"):
        for _ in range(CALLS):
            agree(compiled, fn, cpu.randn(40, 50))


def test_views_stay_views(cpu):
    compiled, x = cpu.compile(lambda x: (x[1:], x + 1)), cpu.randn(4)
    for _ in range(CALLS):
        assert compiled(x)[0]._base is x
