"""Export follows the GEMM and merge records that `torch.compile` left, and times nothing."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spotweld
from spotweld.autotune import merges, records
from spotweld.driver import gemm_autotune

BF16 = torch.bfloat16


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 48, bias=False), nn.Linear(32, 48, bias=False)
        self.down, self.norm = nn.Linear(48, 32), nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(x + self.down(F.silu(self.gate(x)) * self.up(x)))


def two_reductions(x):
    return (x - x.amax(1, keepdim=True)).sum(1)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Checks a package's result, and returns its numbers of library calls and of launches."""
    monkeypatch.setattr(records, "cache_folder", lambda options: tmp_path)

    def run(model, x, options):
        path = spotweld.export(model, (x,), tmp_path / "package", options=options)
        torch.testing.assert_close(spotweld.load(path)(x), model(x), rtol=5e-2, atol=5e-2)
        calls = json.loads((path / "program.json").read_text())["calls"]
        return sum(isinstance(step, dict) for step in calls["steps"]), len(calls["launches"])

    return run


@torch.no_grad()
def test_gemms_that_won_are_generated(device_platform, export, monkeypatch):
    if device_platform.name == "cpu":
        monkeypatch.setattr(gemm_autotune, "_machine", lambda device: "a GPU")
    monkeypatch.setattr(gemm_autotune, "generated_wins", lambda *_: True)
    model = Mlp().to(device_platform.device, BF16)
    x = device_platform.randn(2, 12, 32, dtype=BF16)
    assert export(model, x, {"cache.tuning": "require"})[0] > 0
    device_platform.compile(model, options={"tune.gemm": True})(x)
    assert export(model, x, {"cache.tuning": "read"})[0] == 0
    assert export(model, x, {"cache.tuning": "require"})[0] == 0
    assert export(model, x, {})[0] > 0


def test_a_merge_that_lost_stays_apart(device_platform, export, monkeypatch):
    monkeypatch.setattr(merges, "_seconds", lambda *_: (1.0, 0.5))
    x = device_platform.randn(600, 500)
    options = {"tune.fusion": True}
    with pytest.warns(UserWarning, match="do not apply to a package: tune.fusion"):
        assert export(two_reductions, x, {**options, "cache.tuning": "require"}) == (0, 1)
    device_platform.compile(two_reductions, options=options)(x)
    assert export(two_reductions, x, {"cache.tuning": "read"}) == (0, 2)
    assert export(two_reductions, x, {}) == (0, 1)


def test_a_package_for_an_absent_gpu_needs_no_records(tmp_path):
    options = {"aot.target": "sm_87", "cache.tuning": "require"}
    x = torch.ones(2, 12, 32, dtype=BF16)
    path = spotweld.export(Mlp().to(BF16), (x,), tmp_path, options=options)
    assert json.loads((path / "manifest.json").read_text())["libraries"] == ["cublasLt"]
