"""The programs in examples/recipes, with their libraries unedited, against eager."""

import os
import runpy
from unittest import mock

import pytest
import torch
from support import ROOT
from torch._inductor import config
from torch.testing import assert_close

from spotweld.compat import replace_inductor
from spotweld.driver.backend import backend
from spotweld.runtime.executor import Executable

RECIPES = ROOT / "examples" / "recipes"


@pytest.fixture
def recipe(monkeypatch):
    """Runs one eagerly and compiled. It returns the results, and the calls of each graph."""
    calls = []

    def count_calls(_, executable: Executable):
        executable.run = mock.Mock(wraps=executable.run)
        calls.append(executable.run)

    def run(name, *packages):
        for package in packages:
            pytest.importorskip(package)
        main = runpy.run_path(str(RECIPES / name))["main"]
        with torch.compiler.set_stance("force_eager"):
            expected = main()
        with replace_inductor():
            found = main()
        assert_close(found, expected, rtol=1e-3, atol=1e-4)
        return found, [each.call_count for each in calls]

    monkeypatch.setattr(backend, "observe", count_calls)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    # The libraries leave their settings behind.
    settings = [(each, each.get_config_copy()) for each in (config, torch._dynamo.config)]
    with mock.patch.dict(os.environ):
        yield run
    for each, before in settings:
        now = each.get_config_copy()
        each.load_config({name: value for name, value in before.items() if now[name] != value})


def test_trainer_with_peft(recipe):
    found, calls = recipe("lora_trainer.py", "peft")
    assert calls == [6, 6] and found["loss"][-1] < found["loss"][0]  # forward and backward


def test_generate_with_a_static_cache(recipe):
    _, calls = recipe("static_generation.py")
    assert calls == [11]  # each token after the prompt's


def test_diffusers_with_cache_dit(recipe):
    found, calls = recipe("cached_diffusion.py", "diffusers", "cache_dit")
    assert 0 < len(found["skipped steps"]) < 8 <= sum(calls)


def test_torchao(recipe):
    found, calls = recipe("quantized_inference.py", "torchao")
    assert calls == [1] * len(found)
