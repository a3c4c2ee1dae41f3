"""Custom operators that write to their arguments do so in place, and nothing else sees it early."""

import random

import pytest
import torch
from torch import Tensor

import spotweld
from spotweld.ir.plan import Launch

addresses = []
LAX = {"compile.fallback": True}


@torch.library.custom_op("in_place::add_", mutates_args=["total"])
def add_(total: Tensor, x: Tensor) -> None:
    addresses.append(total.data_ptr())
    total.add_(x)


@torch.library.custom_op("in_place::swap_", mutates_args=["pair", "extra"])
def swap_(pair: list[Tensor], extra: Tensor | None, *, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    first = pair[0].clone()
    pair[0].copy_(pair[1] * scale), pair[1].copy_(first)
    return first, first.sum()


@swap_.register_fake
def _(pair, extra, *, scale=1.0):
    return torch.empty_like(pair[0]), pair[0].new_empty(())


@torch.library.custom_op("in_place::fill", mutates_args=["out"])
def fill(out: Tensor, x: Tensor) -> None:
    torch.sin(x, out=out)


TABLE = torch.ones(6, 8)


@torch.library.custom_op("in_place::table", mutates_args=[])
def table(x: Tensor) -> Tensor:
    return TABLE


table.register_fake(lambda x: torch.empty_like(x))


def cache_update(cache, x):
    add_(cache, x)
    add_(cache[2], x[0])
    add_(cache.view(-1), x.view(-1))


def into_empty(cache, x):
    out = torch.empty_like(x)
    fill(out, x)
    return out


def on_a_product(cache, x):
    y = cache @ x.T
    add_(y.view(-1), x[0, 0])
    return y


def read_before_and_after(cache, x):
    old = cache[1] * 2
    add_(cache, x)
    return old + cache[1]


def old_value_kept(cache, x):
    old = cache.clone()
    add_(cache, x)
    return old


def on_copies(cache, x):
    first, second, cached = cache.clone(), cache.clone(), table(x).clone()
    add_(first, x), add_(second, first), add_(cached, x)
    return first, second, cached + table(x)


def on_equal_values(cache, x):
    first, second, total = x.sin(), x.sin(), x.sum(1)
    kept = total * 1
    add_(first, x), add_(total, x[:, 0])
    return first * second, kept, total


def then_overwritten(cache, x):
    add_(cache, x)
    middle = cache.clone()
    cache.mul_(2)
    return middle, cache


def among_scatters(cache, x):
    rows = torch.tensor([0, 3])
    cache[rows] = x[:2]
    add_(cache, x)
    cache[rows + 1] += x[:2]


def of_itself(cache, x):
    add_(cache, cache.flip(0))
    add_(cache[:3], cache[3:])


def with_lists(cache, x):
    y = x.cos()
    first, total = swap_([cache[0], y[1]], None, scale=3.0)
    return first + total, y


def transposed(cache, x):
    y = (cache + 1).T
    add_(y, x.T)
    add_(cache.T[::2], x.T[::2])
    return y


PROGRAMS = [
    cache_update, into_empty, on_a_product, read_before_and_after, old_value_kept, on_copies,
    on_equal_values, then_overwritten, among_scatters, of_itself, with_lists, transposed,
]  # fmt: skip


@pytest.mark.parametrize("fn", PROGRAMS)
def test_results_and_arguments_follow_eager(cpu, fn):
    cpu.check(fn, cpu.randn(6, 8), cpu.randn(6, 8), options=LAX)
    assert TABLE.eq(1).all()


@pytest.mark.parametrize("fn", [cache_update, read_before_and_after, with_lists, transposed])
def test_with_symbolic_sizes(cpu, fn):
    cpu.check_calls(fn, [(cpu.randn(n, 9), cpu.randn(n, 9)) for n in (6, 7)], True, LAX)


@pytest.mark.parametrize("fn", [cache_update, with_lists])
def test_with_torchs_older_functionalization(cpu, fn):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        cpu.check(fn, cpu.randn(6, 8), cpu.randn(6, 8), options=LAX)


@pytest.mark.parametrize(
    ("fn", "kernels"),
    [(cache_update, 0), (into_empty, 0), (on_a_product, 0), (read_before_and_after, 2)],
)
def test_nothing_is_copied(cpu, fn, kernels):
    plans, cache = cpu.plans(), cpu.randn(6, 8)
    addresses.clear()
    cpu.compile(fn, options=LAX | {"fusion.matmul": False})(cache, cpu.randn(6, 8))
    assert sum(isinstance(step, Launch) for step in plans[0].steps) == kernels
    assert fn in (into_empty, on_a_product) or addresses[0] == cache.data_ptr()


def test_a_frozen_value_is_not_overwritten(cpu):
    layer = torch.nn.Linear(8, 6)

    def fn(x):
        doubled = layer.weight * 2
        add_(doubled, x)
        return doubled

    compiled, x = cpu.compile(fn, options=LAX | {"rewrite.freeze": True}), cpu.randn(6, 8)
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(compiled(x), fn(x))


def test_a_buffer_that_training_updates(cpu):
    def fn(x, total):
        add_(total, x.detach())
        return (x * total).sum()

    cpu.check(fn, cpu.leaf(6, 8), cpu.randn(6, 8), options=LAX)


@pytest.mark.parametrize("fn", [read_before_and_after, on_a_product, on_equal_values])
def test_verify_follows_them(fn):
    assert spotweld.verify(fn, torch.randn(6, 8), torch.randn(6, 8)).ok


@torch.library.custom_op("in_place::unsafe", mutates_args=[], tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: Tensor) -> Tensor:
    return x + 1


unsafe.register_fake(torch.empty_like)


@pytest.mark.option("cudagraphs.custom_ops")
@pytest.mark.parametrize(
    ("listed", "apart"), [((), 2), (("in_place",), 1), (("in_place::add_",), 1), (("other",), 2)]
)
def test_listed_operators_join_cuda_graphs(queued, listed, apart):
    def fn(cache, w):
        add_(cache, (cache @ w).tanh() @ w)
        return unsafe(((cache @ w).tanh() @ w).sin())

    made, w, caches = (
        queued.executables(),
        queued.randn(8, 8) / 4,
        queued.randn(6, 8).repeat(2, 1, 1),
    )
    options = LAX | {"cudagraphs.enabled": True, "cudagraphs.custom_ops": listed}
    compiled = queued.compile(fn, options=options)
    for _ in range(6):
        torch.testing.assert_close(compiled(caches[0], w), fn(caches[1], w), rtol=1e-3, atol=1e-3)
    assert sum("runs apart" in note for note in made[0].notes) == apart
    assert any(replayer.replays for replayer in made[0].replayers)


STATEMENTS = (
    "add_({a}, {b} * 1)", "add_({a}.view(-1), {b}.flatten().flip(0))", "add_({a}[1], {b}[2] + 1)",
    "add_({a}.T, {b}.T.clone())", "{new} = {a}.clone()", "{new} = {a} * 2 - {b}",
    "{new} = {a}.flip(0)", "{new} = ({a} @ {b}).remainder(7)", "{new} = {a} + {b}.sum(0)",
    "{a}.sub_({b} + 1)", "{a}[rows] = {b}[:2] * 2", "{new} = {a}[rows].repeat(2, 1)",
    "{new} = torch.cat([{a}[2:], {b}[:2]])", "{new} = swap_([{a}, {b} + 1], None)[0]",
)  # fmt: skip


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled
def test_random_programs(cpu, seed):
    draw, names, lines = random.Random(seed), ["x", "y"], []
    for n in range(draw.randint(3, 10)):
        statement = draw.choice(STATEMENTS[:4] if n % 3 == 1 else STATEMENTS)
        lines.append(statement.format(a=draw.choice(names), b=draw.choice(names), new=f"v{n}"))
        names += [f"v{n}"] * ("{new}" in statement)
    lines.append(f"return {', '.join(draw.sample(names, 2))}")
    scope = dict(globals())
    exec("def fn(x, y, rows):\n    " + "\n    ".join(lines), scope)
    x, y = (cpu.randint(-3, 4, 4, 4, dtype=torch.float64) for _ in range(2))
    cpu.check(scope["fn"], x, y, cpu.tensor([3, 0]), options=LAX, tolerance=(0, 0))
