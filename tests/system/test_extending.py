"""The examples of docs/extending.md, each registered for one test."""

import math
import re
import sys
import types

import pytest
import torch
from support import ROOT

import spotweld
from spotweld import ops
from spotweld.frontend.lowering import LOWERINGS
from spotweld.passes import pipeline
from spotweld.passes.graph import lower_structured

OP, LIBRARY_CALL, REWRITE = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S
)
UNCACHED = {"cache.enabled": False, "compile.fallback": False}


def imported(source, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    exec(source, vars(module))
    return module


def test_an_op(platform, monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.special_spherical_bessel_j0.default, None)
    imported(OP, monkeypatch)
    x = platform.tensor([0.0, 0.3, -2.0, 50.0, math.inf, -math.inf, math.nan])
    platform.check(lambda x: torch.special.spherical_bessel_j0(x * 2), x, options=UNCACHED)


def test_a_library_call(monkeypatch, tmp_path):
    module = imported(LIBRARY_CALL, monkeypatch)
    monkeypatch.setattr(lower_structured, "OPS", (*ops.OPS, module))
    for target, build in module.FROM_ATEN.items():
        monkeypatch.setitem(ops.FROM_ATEN, target, build)

    def solve(a, b):
        return torch.linalg.solve_triangular(a + 4, b.sin(), upper=True).relu()

    args = torch.rand(5, 5), torch.randn(5, 3)
    compiled = torch.compile(solve, backend="spotweld", options=UNCACHED)
    torch.testing.assert_close(compiled(*args), solve(*args))
    (call,) = spotweld.explain(solve, *args).library_calls
    assert call.op == "aten.linalg_solve_triangular.default"
    with pytest.raises(spotweld.ExportError, match="no triangular solve"):
        spotweld.export(solve, args, tmp_path / "package")


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_rewrite(monkeypatch, dtype):
    new, old = imported(REWRITE, monkeypatch).drop_negation_under_abs, pipeline.concats_as_views
    left = []

    def both(graph):
        graph = new(old(graph))
        left.extend(getattr(node, "op", None) for node in graph.nodes)
        return graph

    monkeypatch.setattr(pipeline, "concats_as_views", both)
    x = torch.arange(-4, 4).to(dtype)
    compiled = torch.compile(lambda x: (-x).abs(), backend="spotweld", options=UNCACHED)
    assert torch.equal(compiled(x), (-x).abs())
    assert ("neg" in left) == (dtype is torch.uint8)
