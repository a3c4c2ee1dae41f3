"""This module is itself a scheduler, a grid-stride loop, and registers itself for each test."""

import json
import sys
from dataclasses import dataclass

import pytest
import torch
from shim import Shim
from support import agree

from spotweld.autotune.trials import Trials
from spotweld.ir.index import ZERO, as_expr
from spotweld.targets.cuda.codegen.function import Function
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.vector_codegen import Batch, VectorCodegen
from spotweld.targets.cuda.schedulers import base
from spotweld.targets.cuda.schedulers.registry import SCHEDULERS

NAME = "grid_stride"


@dataclass(frozen=True, kw_only=True)
class Config(base.BaseConfig):
    blocks: int = 1


def accepts(problem):
    return problem.kernel.schedule == "tile"


def default(problem):
    return Config(vector=4, threads_x=32, blocks=2) if problem.columns > 1000 else None


def starting_points(problem, usual):
    return [Config(vector=usual.vector, threads_x=32, blocks=3)]


def neighbours(config, radius):
    return base.moves(config, radius, {"blocks": range(1, 9)})


def fit(problem, config):
    return config


def lower(problem, config):
    flat = problem.template.flat
    shared = base.kernel_config(problem, config, problem.lanes(flat, config.vector))
    function = Function(flat.kernel, shared)
    codegen, code = VectorCodegen(function, flat, shared.lanes), function.code
    start = f"(block * {config.threads_x} + sw::thread_index()) * {config.vector}"
    end, step = (
        function.size(flat.kernel.extents[2]),
        config.blocks * config.threads_x * config.vector,
    )

    def place():
        code("const I first = at;", "const bool ok = true;")

    with code.block(f"for (I at = {start}; at < {end}; at += {step})"):
        codegen.run(Batch(1, place, shared.lanes.ragged, flat.kernel.writes), {})
    return Emitted((function.finish(as_expr(config.blocks)),), ZERO)


def scale(x):
    return x * 3


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the last launch. The clock prefers this scheduler, with five blocks."""
    shim = Shim()

    def seconds(trials, function, calls):
        function(*trials.words)
        grid = shim.launched[-1]
        return 1 + abs(grid.blocks - 5) if "I at =" in grid.source else 9

    def run(fn, size, options=None):
        torch.compiler.reset()
        agree(torch.compile(fn, backend=shim.backend, options=options), fn, torch.randn(size))
        return shim.launched[-1]

    monkeypatch.setattr(Trials, "seconds", seconds)
    monkeypatch.setattr("spotweld.autotune.records.cache_folder", lambda options: tmp_path)
    SCHEDULERS.insert(0, sys.modules[__name__])
    yield run
    del SCHEDULERS[0]


def test_it_gets_the_kernels_that_it_accepts_and_has_a_default_for(run):
    grid = run(scale, 4099)
    assert "I at =" in grid.source and (grid.blocks, grid.threads) == (2, 32)
    assert "I at =" not in run(scale, 999).source
    assert "I at =" not in run(lambda x: x.softmax(0), 4099).source


@pytest.mark.parametrize("size", [4099, 999], ids=["from its default", "from another's"])
def test_its_own_field_is_tuned_and_recorded(run, tmp_path, size):
    assert run(scale, size, {"tune.kernels": True, "tune.descent": True}).blocks == 5
    (path,) = tmp_path.glob("tuning/*.json")
    assert json.loads(path.read_text())["choice"].items() >= {"method": NAME, "blocks": 5}.items()
    assert run(scale, size, {"cache.tuning": "require"}).blocks == 5
