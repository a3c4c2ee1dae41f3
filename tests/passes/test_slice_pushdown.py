"""GEMMs whose results are read in some rows only."""

import random

import pytest
import torch
import torch.nn.functional as F
from rewriting import checked
from support import INF, NAN

from spotweld.ir.plan import Invoke
from spotweld.passes.graph import slice_pushdown

NOTE, WIDTH = "unread rows dropped", 16


def block(x, w):
    return x + F.linear(F.silu(F.linear(F.layer_norm(x, (WIDTH,)), w)), w.T, w[0])


def rows_of_gemms(plan):
    return [step.operands[0].shape[0] for step in plan.steps if isinstance(step, Invoke)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_follows_the_last_mixing_of_positions_runs_on_one(platform, dynamic):
    def fn(x, w):
        return F.linear(block(block(x, w).cumsum(1), w)[:, -1], w)

    plans, options = platform.plans(), {"fusion.matmul": False}
    args = platform.randn(3, 40, WIDTH), platform.randn(24, WIDTH) / 4
    platform.check(fn, *args, dynamic=dynamic, options=options, tolerance=(1e-4, 1e-4))
    assert [rows.hint for rows in rows_of_gemms(plans[0])] == [120, 120, 3, 3, 3]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: block(x, w)[:, -1],
        lambda x, w: ((y := block(x, w))[:, 0] * 2, y.sum()),
        lambda x, w: block(x, w)[:, ::2] * 2,
    ],
    ids=["a view is returned", "others read all rows", "copies would cost more"],
)
def test_rows_that_someone_may_read_stay(cpu, fn):
    assert NOTE not in checked(cpu, fn, cpu.randn(3, 40, WIDTH), cpu.randn(24, WIDTH) / 4).rewrites


WIDE = 1024


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_prefix_is_dropped_from_wide_gemms(platform, batch, dynamic):
    def fn(x, w, out):
        x = F.layer_norm(x, (WIDTH,))
        joined = torch.cat([F.linear(x, w).cumsum(1), F.gelu(F.linear(x, w + 1))], -1)
        return F.linear(joined, out)[:, 16:] * 2

    plans, options = platform.plans(), {"fusion.matmul": False}
    x, w = platform.randn(batch, 40, WIDTH), platform.randn(WIDE, WIDTH) / 4
    out = platform.randn(WIDE // 2, 2 * WIDE) / 64
    platform.check(fn, x, w, out, dynamic=dynamic, options=options, tolerance=(1e-4, 1e-4))
    assert sorted(rows.hint // batch for rows in rows_of_gemms(plans[0])) == [24, 24, 40]


@pytest.mark.parametrize(
    "read",
    [
        lambda y: (y[:, 1:] - y[:, :-1])[:, 12:] * 2,
        lambda y: (y - y.amax(1, keepdim=True))[:, 12:] * 2,
        lambda y: y[:, 1:] * 2,
    ],
    ids=["at two places", "whole and in part", "nearly all"],
)
def test_a_wide_gemm_runs_once_and_whole_if_a_slice_saves_nothing(cpu, read):
    plans, args = cpu.plans(), (cpu.randn(2, 40, WIDTH), cpu.randn(WIDE, WIDTH))
    cpu.check(lambda x, w: read(F.linear(x, w)), *args, tolerance=(1e-4, 1e-4))
    assert rows_of_gemms(plans[0]) == [80]


STEPS = (
    "block(x, w)", "F.linear(x, w[:WIDTH])", "x - x.amax(1, keepdim=True)", "x.softmax(-1)",
    "x.flip(1)", "x.roll(1, 1)", "x * y", "x + y[:1, :1]", "x.transpose(0, 1).reshape(x.shape)",
    "x.unflatten(2, (4, 4)).softmax(2).flatten(2)", "F.pad(x, (0, 0, 1, -1))", "x - x.mean(0)",
    "torch.cat([x[..., 5:], y[..., :5]], -1)", "x * torch.arange(40)[:, None]",
)  # fmt: skip
PICKS = ("x[:, -1]", "x[:, 0]", "x[1, 3:9]", "x[:, 4::20]", "x.flatten(0, 1)[::30]", "x[2, 7]")
MANY = ("x[:, 9:]", "x[1:]", "x[:, ::2]", "x.flatten(0, 1)[7:100]", "x[1, :33]")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("picks", [PICKS, MANY], ids=["few", "many"])
@pytest.mark.sampled
def test_random_steps_in_front_of_a_slice(cpu, monkeypatch, picks, seed):
    monkeypatch.setattr(slice_pushdown, "_COPY", 0)  # or these narrow GEMMs would stay whole
    rng = random.Random(seed)
    steps = [*rng.choices(STEPS, k=2), STEPS[seed % 2], *rng.choices(STEPS, k=2)]
    body = "".join(f"    x = {step}\n" for step in steps)
    scope = {"torch": torch, "F": F, "block": block, "WIDTH": WIDTH}
    exec(f"def fn(x, y, w):\n{body}    return F.linear({rng.choice(picks)}, w)", scope)
    x, y, w = cpu.randn(3, 40, WIDTH), cpu.randn(3, 40, WIDTH), cpu.randn(24, WIDTH) / 4
    x[0, rng.randrange(40), 3] = rng.choice((NAN, INF, 1.0))
    cpu.check(scope["fn"], x, y, w, dynamic=seed % 3 == 0, tolerance=(1e-3, 1e-3))
