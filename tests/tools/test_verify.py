"""`spotweld.verify` finds planted faults, and lets rounding pass."""

import math
import re
import runpy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import spotweld
from spotweld.driver import regions
from spotweld.ir.kernel import Op, Reduction
from spotweld.passes.memory import liveness
from spotweld.tools.verification.comparing import compare


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        weights = (x @ x.mT / 6).softmax(-1)
        x = self.norm(x + weights @ x)
        return x + self.down((self.up(x) + 1).tanh() * 2)


def model_and_input(platform, dtype):
    model = nn.Sequential(Layer(), Layer()).to(platform.device, dtype)
    return model, platform.randn(2, 20, 32, dtype=dtype)


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    from conftest import _platform

    return _platform(request.param)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Makes the compiler apply a rule to each value of its kernels."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    make_kernel = liveness.make_kernel

    def plant(rule):
        def faulty(*args):
            part = make_kernel(*args)
            return replace(part, kernel=part.kernel.rewritten(rule))

        monkeypatch.setattr(liveness, "make_kernel", faulty)

    return plant


def sine_for_tanh(value):
    return replace(value, op="sin") if isinstance(value, Op) and value.op == "tanh" else value


def test_a_model_in_bfloat16_passes_with_its_gradients(platform):
    model, x = model_and_input(platform, torch.bfloat16)
    result = spotweld.verify(model, x, options={"compile.region": "blocks"})
    assert result and result.script is None and str(result).startswith("ok: differences are round")
    assert {check.verdict for check in result.kernels} <= {"equal", "rounding"}
    assert any("backward" in check.graph for check in result.kernels)
    assert all(0 < check.error < 2 * check.eager_error for check in result.graphs)
    assert all(parameter.grad is None for parameter in model.parameters())


@torch.no_grad()
def test_a_planted_fault_is_named_and_reproduced(platform, plant):
    plant(sine_for_tanh)
    result = spotweld.verify(*model_and_input(platform, torch.bfloat16))
    wrong = [check for check in result.kernels if check.verdict == "wrong"]
    assert not result and result.first_wrong is wrong[0] and len(wrong) == 2  # one in each layer
    assert all("aten.tanh" in check.ops for check in wrong) and ".tanh() * 2" in str(result)
    assert re.findall(r"torch\.ops\.aten\.(\w+)", result.script.read_text()) == ["tanh"]
    for rule, status in ((sine_for_tanh, True), (lambda value: value, False)):
        plant(rule)
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(result.script))
        assert end.value.code is status


def test_a_script_keeps_sizes_symbolic(cpu, plant):
    plant(sine_for_tanh)
    result = spotweld.verify(lambda x: x.tanh().view(-1), cpu.randn(4, 20), dynamic=True)
    assert "[(0, 0), (0, 1)]" in result.script.read_text() and len(result.notes) == 0


def test_a_wrong_result_without_a_name_in_aten_is_traced_to_its_kernel(cpu, plant):
    plant(lambda value: replace(value, op="max") if isinstance(value, Reduction) else value)
    result = spotweld.verify(
        lambda x: x - x.mean(0), cpu.randn(64, 40), options={"fusion.max_size": 2}, script=False
    )
    assert [check.verdict for check in result.kernels][:2] == ["wrong", "unchecked"]


def test_kernels_that_overwrite_a_temporary_are_followed(cpu, plant):
    def fn(x, w):
        return ((x @ w).tanh() @ w + 1) @ w

    args = cpu.randn(512, 40), cpu.randn(40, 40) / 6
    with spotweld.override({"rewrite.epilogues": False}):
        assert spotweld.verify(fn, *args)
        plant(sine_for_tanh)
        result = spotweld.verify(fn, *args, script=False)
    assert [check.verdict == "wrong" for check in result.kernels] == [True, False]


def test_a_wrong_rewrite_shows_in_the_whole_graph(cpu):
    def wrong_pass(graph):
        graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[0].update_arg(1, 2)

    result = spotweld.verify(
        lambda x: x + 1, cpu.randn(8), options={"rewrite.passes": [wrong_pass]}
    )
    assert result.first_wrong is result.graphs[0] and result.kernels[0].verdict == "equal"


def test_state_and_random_numbers_change_as_in_one_eager_call(platform):
    def fn(cache, x, at):
        cache[at] = functional.dropout(x, 0.5)
        return torch.cat([cache.add_(1), x.cumsum(1)]).argmax(1)

    def outcome(call):
        torch.manual_seed(1)
        cache = torch.zeros(6, 20, device=platform.device)
        return call(cache, x, platform.tensor([4, 1])), cache, torch.rand(2, device=x.device)

    x = platform.randn(2, 20)
    result, *state = outcome(lambda *args: spotweld.verify(fn, *args))
    assert result and all(check.verdict != "unchecked" for check in result.kernels)
    assert all(map(torch.equal, state, outcome(fn)[1:]))


def test_cuda_text_is_verified_on_the_shim(monkeypatch):
    from shim import Shim

    monkeypatch.setattr(regions, "backend", Shim().backend)
    result = spotweld.verify(lambda x: x.softmax(1), torch.randn(4, 50).half())
    assert result and [check.name for check in result.kernels] == ["spotweld_softmax"]


def test_nothing_to_check_is_no_success():
    with pytest.raises(spotweld.SpotweldError, match="nothing to check"):
        spotweld.verify(lambda: 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_what_counts_as_rounding(dtype):
    exact = torch.randn(4000, dtype=torch.float64)
    exact[:1000] = torch.finfo(dtype).min  # a mask must not hide the rest
    eager, eps = exact.to(dtype), torch.finfo(dtype).eps

    def verdict(change, trials=()):
        ours = eager.clone()
        ours[1000:] = change(ours[1000:])
        return compare(ours, eager, exact, trials).verdict

    def one(value):
        return lambda x: x.index_fill(0, torch.tensor(7), value)

    assert verdict(lambda x: x) == "equal" and verdict(lambda x: x * (1 + eps)) == "rounding"
    assert verdict(lambda x: x * (1 + max(5 * eps, 1e-5))) == "wrong"
    assert {verdict(one(value)) for value in (9.0, torch.inf, torch.nan)} == {"wrong"}
    flipped = exact.index_fill(0, torch.tensor(1007), 9.0)  # another rounding crosses a threshold
    assert verdict(one(9.0), [exact, flipped]) == "rounding"
    assert compare(torch.tensor([1, 2]), *[torch.tensor([1, 3])] * 2).verdict == "wrong"


def test_a_missing_reference_is_not_reported_as_no_error():
    eager = torch.randn(50)
    for exact in (None, eager.double()):
        found = compare(eager * (1 + 2e-7), eager, exact)
        assert found.verdict == "rounding" and math.isnan(found.eager_error) == (exact is None)

    def fn(x, weights, ends):
        return torch._grouped_mm(x.sin(), weights, ends).float().softmax(1)

    ends = torch.tensor([3, 8], dtype=torch.int32)
    result = spotweld.verify(
        fn, torch.randn(8, 16).bfloat16(), torch.randn(2, 16, 8).bfloat16(), ends
    )
    assert result and "with no wider reference" in str(result.graphs[0])
    assert "float64" not in str(result.graphs[0]) and result.kernels[-1].eager_error > 0


def test_ties_and_complex_numbers_have_references():
    def fn(x, z):
        return torch.topk(x, k=5).indices, x.argsort(1, True), (z * z).exp()

    result = spotweld.verify(
        fn, torch.randint(3, (9, 30)).float(), torch.randn(99, dtype=torch.cfloat)
    )
    assert result and result.graphs[0].eager_error > 0
