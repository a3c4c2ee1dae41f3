"""Numbers that change between calls, and lists of tensors whose entries depend on each other."""

import pytest
import torch
import torch.nn.functional as F
from support import WITH_FALLBACK, agree

USES_OF_A_NUMBER = {
    "clamp": lambda x, a: torch.clamp(x * a, min=a),
    "alpha": lambda x, a: torch.add(x * a, x, alpha=a),
    "alpha and number": lambda x, a: torch.add(x, a, alpha=3) - torch.sub(x, a, alpha=a),
    "fill": lambda x, a: (x * a).masked_fill(x > 0, a) + torch.full_like(x, a),
    "where": lambda x, a: torch.where(x > a, a, x / a),
    "slope": lambda x, a: F.leaky_relu(x + a, a),
    "power": lambda x, a: (x * a).abs() ** a,
    "pad": lambda x, a: F.pad(x - a, (1, 1), value=a * 2),
    "floor": lambda x, a: torch.div(x * a, a / 3, rounding_mode="floor") + x % a,
    "branch": lambda x, a: x * a if a > 1 else x + a,
}


@pytest.mark.parametrize("name", USES_OF_A_NUMBER)
def test_a_float_that_changes_between_calls(cpu, name, tmp_path):
    fn, x = USES_OF_A_NUMBER[name], cpu.randn(9)
    options = {"cache.dir": str(tmp_path)}
    with torch._functorch.config.patch(enable_autograd_cache=True):
        cpu.check_calls(fn, [(x, a) for a in (0.5, 1.5, -0.25)], options=options)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_changes_in_training(cpu, dynamic, tmp_path):
    fn, x = USES_OF_A_NUMBER["clamp"], cpu.leaf(9)
    with torch._functorch.config.patch(enable_autograd_cache=True):
        for numbers in ((0.5, 1.5, -0.25), (0.125, 0.75)):
            torch.compiler.reset()
            calls = [(x, a) for a in numbers]
            cpu.check_calls(fn, calls, dynamic, {"cache.dir": str(tmp_path)})


@pytest.mark.parametrize("numbers", [(0.5, 1.5, -0.25), (2, 3, 4)], ids=str)
def test_a_tensor_of_one_number_that_changes(cpu, numbers, tmp_path):
    def fn(x, a):
        return F.leaky_relu(x * a.item(), a.item())

    x, options = cpu.randn(9), {"cache.dir": str(tmp_path)}
    compiled = torch.compile(fn, backend="spotweld", dynamic=True, options=options)
    with torch._functorch.config.patch(enable_autograd_cache=True):
        for a in numbers:
            a = torch.tensor(a, dtype=torch.float64 if isinstance(a, float) else None)
            torch.testing.assert_close(compiled(x, a), fn(x, a))


@pytest.mark.parametrize("fn", [lambda x, a: x * a, lambda x, a: F.leaky_relu(x, a)])
def test_a_float_that_is_an_operand_or_a_constant_lets_the_graph_be_stored(cpu, fn, tmp_path):
    with torch._functorch.config.patch(enable_autograd_cache=True):
        cpu.check(fn, cpu.randn(9), 0.5, dynamic=True, options={"cache.dir": str(tmp_path)})
    assert list(tmp_path.rglob("graphs/*"))


def test_a_float_that_is_only_an_operand_compiles_once(cpu):
    plans = cpu.plans()
    cpu.check_calls(lambda x, a: x * a + a, [(cpu.randn(9), a) for a in (0.5, 1.5, -0.25)])
    assert len(plans) == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_zero_that_changes_its_sign(cpu, dynamic):
    calls = [(cpu.randn(9), a) for a in (0.0, -0.0, 0.0, 1.5, -0.0)]
    cpu.check_calls(lambda x, a: x / a, calls, dynamic)
    cpu.check_calls(lambda x, a: (x.copysign(a), x.copysign(-a)), calls, dynamic)
    cpu.check_calls(lambda x, a: 1 / F.pad(x, (1, 1), value=a), calls[1:], dynamic)


def test_a_symbolic_zero_in_a_container_keeps_its_sign(cpu):
    calls = [(cpu.randn(9), {"fill": [a]}) for a in (0.0, -0.0, 0.0)]
    cpu.check_calls(lambda x, own: 1 / torch.full_like(x, own["fill"][0]), calls)


DEPENDENT_ENTRIES = {
    "add": lambda a, b: torch._foreach_add_([a, b], [b, a], alpha=2),
    "copy": lambda a, b: torch._foreach_copy_([a, b], [b, a]),
    "twice": lambda a, b: torch._foreach_mul_([a, b, a], [2.0, 3.0, 5.0]),
    "unary": lambda a, b: torch._foreach_neg_([a, a]),
    "views": lambda a, b: torch._foreach_sub_([a[:3], b[:3]], [b[1:], a[1:]]),
    "one tensor": lambda a, b: torch._foreach_mul_([a[1], b], a[1]),
    "addcmul": lambda a, b: torch._foreach_addcmul_([a, b], [b, a], [b, a], [0.5, 2.0]),
    "lerp by tensors": lambda a, b: torch._foreach_lerp_([a, b], [b, a], [b, a]),
    "operator": lambda a, b: torch.ops.aten._foreach_add_.List([a, b], [b, a]),
}


@pytest.mark.parametrize("name", DEPENDENT_ENTRIES)
def test_a_foreach_runs_entry_by_entry(cpu, name):
    def fn(a, b):
        c, d = a.sin(), b.cos()
        DEPENDENT_ENTRIES[name](a, b)
        DEPENDENT_ENTRIES[name](c, d)
        return c, d

    cpu.check(fn, cpu.randn(4), cpu.randn(4), options=WITH_FALLBACK)


def test_a_foreach_with_symbolic_sizes(cpu):
    def fn(a, b):
        c, d = a.sin(), b.cos()
        torch._foreach_add_([c, d], [d, c])
        return c, d

    cpu.check_calls(fn, [(cpu.randn(n), cpu.randn(n)) for n in (4, 7)])


def test_a_foreach_that_dynamo_takes_apart(cpu):
    def fn(a, b):
        torch._foreach_lerp_([a, b], [b, a], 0.25)
        return a + b

    agree(torch.compile(fn, backend="spotweld"), fn, cpu.randn(4), cpu.randn(4))


def test_a_foreach_whose_arguments_become_one(cpu):
    def fn(a, b, c):
        torch._foreach_add_([a, b], [b, c])

    compiled = cpu.compile(fn, options=WITH_FALLBACK)
    agree(compiled, fn, cpu.randn(4), cpu.randn(4), cpu.randn(4))
    a, b = torch.ones(4), torch.ones(4)
    compiled(a, b, a)
    assert b.tolist() == [3] * 4
