"""A seeded slice of PyTorch's operator database, and the tools of the long sweeps."""

import json
import subprocess
import sys

import pytest
import torch
from programs import generate
from support import ROOT
from sweeps import exports, fuzz
from sweeps.page import core_operators, page

SLICE = 12


@pytest.fixture(scope="module")
def operators():
    pytest.importorskip("expecttest")
    from sweeps import operators

    return operators


@pytest.mark.parametrize("number", range(SLICE))
@pytest.mark.sampled
def test_a_slice_of_the_operator_database(operators, platform, number):
    if platform.name == "shim":
        pytest.skip("the CPU's samples are too small to reach its schedules")
    cases = operators.cases(platform.device.type)
    case = [case for case in cases if not case.endswith(":errors")][number]
    record = operators.check(case, platform, samples=2)
    assert record["agree"] + record["random"] and not record["failures"], (case, record)


@pytest.mark.parametrize(
    "name",
    ["index_add", "bucketize", "uniform", "take", "kthvalue", "complex", "aminmax", "gather"],
)
def test_a_slice_of_the_inputs_that_eager_refuses(operators, cpu, name):
    record = operators.check(f"{name}:errors", cpu)
    assert f"{name}:errors" in operators.error_cases()
    assert record["agree"] and not record["failures"], record


def test_nine_in_ten_core_operators_are_generated():
    generated, others = core_operators()
    assert len(generated) >= 9 * len(others) and len(generated) > 150


def replacing(old, new):
    """A backend with a planted fault."""

    def backend(module, _):
        for node in module.graph.nodes:
            node.target = new if node.target == old else node.target
        module.recompile()
        return module.forward

    return backend


def test_the_fuzzer_finds_a_planted_fault_and_shrinks_it():
    backend = replacing("amax", "amin")
    programs = (generate(seed) for seed in range(200))
    long = (p for p in programs if len(p.lines) > 6 and ".amax(" in p.source and not p.dynamic)
    program = next(p for p in long if fuzz.problems(p, backend))
    small = fuzz.shrink(program, lambda candidate: fuzz.problems(candidate, backend))
    assert len(small.lines) == 1 and ".amax(" in small.source


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled
def test_a_slice_of_the_exported_programs(cpu, seed):
    assert exports.check(seed, cpu) == {"agree": 1, "failures": []}


@pytest.mark.parametrize("case", ["sam_vision_model:training", "dinov3_convnext:frozen"])
@pytest.mark.sampled
def test_a_slice_of_the_architectures(cpu, case):
    pytest.importorskip("transformers")
    from sweeps import models

    record = models.check(case, cpu)
    assert record.get("agree") and record["calls"], record


def test_the_operator_sweep_finds_a_planted_fault(operators, cpu, monkeypatch):
    from spotweld.frontend.lowering import LOWERINGS

    monkeypatch.setitem(
        LOWERINGS, torch.ops.aten.cosh.default, LOWERINGS[torch.ops.aten.sinh.default]
    )
    monkeypatch.setenv("SPOTWELD_CACHE_ENABLED", "0")
    assert "elements differ" in operators.check("cosh:int64", cpu, samples=1)["failures"][0]


def test_a_sweep_continues_from_its_log(tmp_path):
    log, done = tmp_path / "log", {"run": "earlier", "agree": 1, "failures": []}
    lines = [json.dumps(done | {"case": case}) for case in ("0", "4")]
    log.write_text("\n".join([*lines, ""]))
    command = [sys.executable, ROOT / "tests" / "helpers" / "sweep.py", "programs", "--log", log]
    subprocess.run([*command, "--count", "6", "--shard", "0/2"], check=True)
    assert [json.loads(line)["case"] for line in log.read_text().splitlines()[2:]] == ["2", "2"]


def test_the_page_names_each_operators_slowest_way():
    plain = {"agree": 1, "library": [], "fallback": [], "torch": "2.13.0"}
    text = page({
        "add:bool": plain, "mm:int64": plain | {"library": ["aten.mm.default"]},
        "abs:bool": plain, "abs:int64": plain | {"fallback": ["aten.abs.default"]},
    })  # fmt: skip
    _, generated, called, fallen, _ = text.split("\n## ")
    assert "`add`" in generated and "| `mm` | `mm` | all |" in called
    assert "| `abs` | `abs` | int64 |" in fallen
