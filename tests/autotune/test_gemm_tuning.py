"""`tune.gemm`."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gemms import steps, weight
from support import PLATFORMS

from spotweld.autotune import gemm, records, timing
from spotweld.driver import gemm_autotune
from spotweld.ir.plan import Invoke

BF16 = torch.bfloat16


def mlp(x, gate, up, down, norm):
    hidden = F.silu(F.linear(x, gate)) * F.linear(x, up)
    return F.rms_norm(x + F.linear(hidden, down), x.shape[-1:], norm)


def mlp_arguments(platform, rows=24):
    shapes = (1, rows, 32), (48, 32), (48, 32), (32, 48), (32,)
    return [weight(platform, *shape, dtype=BF16) * 2 for shape in shapes]


@pytest.fixture
def tuned(cpu, tmp_path, monkeypatch):
    """Compiles with a clock by which only the first GEMM that is autotuned wins."""
    timings = []

    def alternating(seconds, calls):
        timings.append(calls)
        return [1, 0.5 if len(timings) == 1 else 0.99]

    clock = SimpleNamespace(alternating=alternating, running_on=timing.running_on)
    monkeypatch.setattr(gemm, "timing", clock)
    monkeypatch.setattr(gemm_autotune, "_machine", lambda device: "a GPU")
    monkeypatch.setattr(records, "cache_folder", lambda options: tmp_path)
    plans = cpu.plans()

    def run(options, rows=24, dynamic=False):
        torch.compiler.reset()
        timings.clear()
        args = mlp_arguments(cpu, rows)
        state = torch.get_rng_state()
        cpu.check(mlp, *args, options=options, dynamic=dynamic)
        assert torch.equal(state, torch.get_rng_state())
        return len(timings), len(steps(plans[-1], Invoke))

    return run


@pytest.mark.option("tune.gemm")
def test_tuning_generates_the_gemms_that_win_and_remembers(tuned):
    assert tuned({"tune.gemm": True}) == (2, 1)  # gate and up are tuned as one
    assert tuned({"tune.gemm": True}) == (0, 1)
    assert tuned({"cache.tuning": "read"}) == (0, 1)
    assert tuned({"tune.gemm": True, "cache.tuning": "retime"}) == (2, 1)
    with pytest.raises(Exception, match="has no record for a GEMM of 16 x 48"):
        tuned({"tune.gemm": True, "cache.tuning": "require"}, rows=16)


def test_nothing_is_autotuned_unasked_or_with_symbolic_sizes(tuned):
    for options, dynamic in [
        ({}, False),
        ({"tune.gemm": True, "fusion.matmul": False}, False),
        ({"tune.gemm": True}, True),
    ]:
        timings, calls = tuned(options, dynamic=dynamic)
        assert not timings and calls > 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_races_on_cuda_keep_results_and_gradients(tmp_path, caplog):
    platform = PLATFORMS["cuda"]()
    args = [t.requires_grad_() for t in mlp_arguments(platform, rows=256)]
    options = {"tune.gemm": True, "cache.dir": tmp_path}
    with caplog.at_level("INFO", "spotweld.tuning"):
        platform.check(mlp, *args, options=options, tolerance=(5e-2, 0.5))
    assert "us generated" in caplog.text and "differ" not in caplog.text
