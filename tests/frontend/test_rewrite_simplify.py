"""Constants, common subexpressions, dead code, copies, and split against cat."""

import pytest
import torch
from rewriting import checked, seeing
from support import WITH_FALLBACK


@pytest.mark.option("rewrite.simplify")
def test_constants_fold(device_platform):
    def fn(x):
        table = torch.arange(256.0, device=x.device).view(16, 16).sin()
        return x @ (table @ table).softmax(-1), torch.arange(16, device=x.device).cumsum(0) * x

    p = device_platform
    seen = checked(p, fn, p.leaf(12, 16))
    assert seen.rewrites["constant folding"] >= 2 and seen.calls.total() == 2
    assert checked(p, fn, p.leaf(12, 16), options={"rewrite.simplify": False}).calls.total() == 3


def test_a_constant_goes_to_the_gpu_once(cuda):
    def fn(x):
        return x * torch.tensor([1.0, 2.0, 4.0]).to(x.device)

    assert checked(cuda, fn, cuda.randn(3)).rewrites["constant folding"] == 1


def test_a_folded_output_is_fresh_and_draws_do_not_fold(cpu):
    compiled = cpu.compile(lambda x: (torch.arange(5).cumsum(0), torch.rand(5).cumsum(0) + x))
    counts, drawn = compiled(torch.zeros(5))
    counts.zero_()
    again = compiled(torch.zeros(5))
    assert again[0].tolist() == [0, 1, 3, 6, 10] and not torch.equal(drawn, again[1])


def test_an_error_in_a_constant_is_left_for_the_call(cpu):
    compiled = cpu.compile(
        lambda x: x + (torch.arange(3) // torch.zeros(3, dtype=torch.int64)).sum()
    )
    with pytest.raises(ZeroDivisionError):
        compiled(torch.ones(3))


def test_a_constant_condition_picks_its_branch(cpu):
    def fn(x, w):
        at = torch.arange(16)
        return torch.where(at >= 0, x, x @ w), torch.where(at > 0, x, 2 * x)

    seen = checked(cpu, fn, cpu.randn(12, 16), cpu.randn(16, 16))
    assert seen.rewrites["constant folding"] == 1 and not seen.calls


def test_common_subexpressions_merge(device_platform):
    def fn(x, w):
        return (x.sin() @ w).cos() * (x.sin() @ w).tanh()

    p = device_platform
    seen = checked(p, fn, p.randn(12, 16), p.randn(16, 16))
    assert seen.calls["mm"] == seen.rewrites["common subexpression"] == 1
    checked(p, fn, p.leaf(12, 16), p.leaf(16, 16))


def test_merging_holds_back(cpu):
    def fn(x, w):
        signs = (1 / (x * 0.0) > 0) ^ (1 / (x * -0.0) > 0)
        return x @ w, x @ w, signs, torch.randperm(64).sub(torch.randperm(64)).any()

    x, w = cpu.randn(12, 16), cpu.randn(16, 16)
    first, second, signs, differ = cpu.compile(fn, options=WITH_FALLBACK)(x, w)
    assert first.data_ptr() != second.data_ptr() and signs.all() and differ


def test_dead_code_goes_but_effects_stay(cpu):
    def add_unused_gemm(graph):
        x = graph.find_nodes(op="placeholder")[0]
        with graph.inserting_after(x):
            graph.call_function(torch.ops.aten.mm.default, (x, x))

    def fn(x):
        torch._assert_async(x.sum() > 0, "not positive")
        return x.add_(1) * 2

    with seeing() as seen:
        compiled = cpu.compile(fn, options={"rewrite.passes": add_unused_gemm})
        x = torch.ones(9, 9)
        assert compiled(x).eq(4).all() and x.eq(2).all()
        with pytest.raises(RuntimeError, match="not positive"):
            compiled(-x)
    assert seen.rewrites["dead code"] == 1 and not seen.calls


def test_a_needless_copy_goes(cpu):
    def fn(x, w):
        return (x.clone() * 1) @ w, x.clone()

    seen = checked(cpu, fn, cpu.randn(12, 16), cpu.randn(16, 16))
    assert seen.rewrites["needless copy"] and seen.launches == 1

    def overwrites(x, w):
        old = x.clone()
        x.mul_(2)
        return old @ w

    assert not checked(cpu, overwrites, cpu.randn(12, 16), cpu.randn(16, 16)).rewrites


@pytest.mark.option("rewrite.patterns")
def test_split_and_cat_cancel(device_platform):
    def fn(x, y, w):
        whole = torch.cat([part.sin() for part in x.split([4, 12], 1)], -1)
        left, right = torch.cat([x, y]).split([12, 10])
        return whole, torch.cat([x[:5], x[5:]]) @ w, left.cos(), right.cos()

    p = device_platform
    seen = checked(p, fn, p.randn(12, 16), p.randn(10, 16), p.randn(16, 16))
    assert seen.rewrites["split and cat"] == 4
    assert not [n for n in seen.modules[0].graph.nodes if n.name.startswith("cat")]
    checked(p, fn, p.leaf(12, 16), p.leaf(10, 16), p.leaf(16, 16))
    args = p.randn(12, 16), p.randn(10, 16), p.randn(16, 16)
    assert not checked(p, fn, *args, options={"rewrite.patterns": False}).rewrites["split and cat"]


def test_split_and_cat_hold_back(cpu):
    def fn(x):
        a, b = x.chunk(2)
        return (
            torch.cat([b, a]),
            torch.cat([a, b], 1),
            torch.cat([x[:3], x[4:]]),
            torch.cat([a * 2, b * 3]),
            torch.cat([a.softmax(0), b.softmax(0)]),
            *torch.cat([x, x.sin()]).split(12),  # views of one tensor
        )

    assert "split and cat" not in checked(cpu, fn, cpu.randn(12, 16)).rewrites
