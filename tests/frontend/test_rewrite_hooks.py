"""The user's own FX passes."""

import functools

import pytest
import torch
from rewriting import checked, seeing

import spotweld
from spotweld.frontend.rewrites.hooks import cache_key

aten = torch.ops.aten


def swapping(old, new):
    def swap(graph):
        for node in graph.nodes:
            if node.target is old:
                node.target = new

    return swap


@pytest.mark.option("rewrite.pre_grad_passes")
def test_a_pass_before_autograd_changes_the_gradient_too(cpu):
    options = {"rewrite.pre_grad_passes": [swapping(torch.sin, torch.exp)]}
    x = cpu.leaf(8)
    with seeing() as seen:
        y = cpu.compile(lambda x: torch.sin(x), options=options)(x)
    torch.testing.assert_close((y, torch.autograd.grad(y.sum(), x)[0]), (x.exp(), x.exp()))
    assert seen.rewrites["your pass swap"] == 1


@pytest.mark.option("rewrite.passes", "rewrite.late_passes")
def test_passes_see_both_graphs_before_and_after_our_rewrites(cpu):
    found = {"rewrite.passes": [], "rewrite.late_passes": []}

    def record(names, graph):
        names.append(sum(node.name.startswith("mm") for node in graph.nodes))

    options = {name: functools.partial(record, names) for name, names in found.items()}
    args = (cpu.leaf(12, 16), cpu.leaf(16, 16))
    checked(cpu, lambda x, w: x @ w + x @ w, args[0].detach(), args[1].detach(), options=options)
    checked(cpu, lambda x, w: (x @ w).relu(), *args, options=options)
    assert found == {"rewrite.passes": [2, 1, 2], "rewrite.late_passes": [1, 1, 2]}


def test_a_pass_need_not_keep_fake_tensors_or_strides(cpu):
    def flip_gemms(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mm.default):
            with graph.inserting_before(node):
                a, b = (graph.call_function(aten.t.default, (x,)) for x in node.args)
                flipped = graph.call_function(aten.mm.default, (b, a))
                node.replace_all_uses_with(graph.call_function(aten.t.default, (flipped,)))
            graph.erase_node(node)

    args = (cpu.leaf(12, 16), cpu.leaf(16, 10))
    checked(cpu, lambda x, w: x @ w, *args, options={"rewrite.passes": flip_gemms})


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda graph: 1 / 0, "your pass <lambda> failed: ZeroDivisionError"),
        (lambda graph: torch.fx.Graph(), "must edit its graph"),
        (swapping(aten.sin.default, aten.sum.default), "swap broke the graph: output 0"),
        (swapping(aten.sin.default, aten.cos), "needs an overload"),
    ],
)
def test_a_faulty_pass_is_named(cpu, hook, message):
    with pytest.raises(Exception, match=message):
        cpu.compile(lambda x: x.sin(), options={"rewrite.passes": hook})(cpu.randn(8))


class Counted:
    def __init__(self, version=None):
        self.version = version

    def __call__(self, graph):
        pass

    def uuid(self):
        return self.version


def test_passes_take_part_in_the_cache_key():
    def key(hook, name="rewrite.passes"):
        return cache_key(spotweld.Options().updated({name: hook}))

    def with_global(value):
        exec("def hook(graph): return LIMIT", names := {"LIMIT": value})
        return names["hook"]

    makers = [
        lambda: (),
        lambda: swapping(aten.sin.default, aten.cos.default),
        lambda: swapping(aten.sin.default, aten.tan.default),
        lambda: swapping(torch.sin, torch.tan),
        lambda: lambda graph: graph.lint(),
        lambda: lambda graph: graph.eliminate_dead_code(),
        lambda: with_global(1),
        lambda: with_global(2),
        lambda: Counted("1"),
        lambda: Counted("2"),
    ]
    keys = [key(make()) for make in makers]
    assert None not in keys and len(set(keys)) == len(keys)
    assert keys == [key(make()) for make in makers]
    assert key(makers[1](), "rewrite.late_passes") not in keys
    assert key(Counted()) is None and key(with_global(object())) is None
