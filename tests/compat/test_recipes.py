"""The programs in examples/recipes, with their libraries unedited, against eager."""

import importlib.metadata
import json
import os
import re
import runpy
import subprocess
import sys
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


TITAN = """
    --model.name llama3 --model.flavor debugmodel_flex_attn --compile.enable --debug.seed 0
    --model.hf-assets-path tokenizer --training.dataset-path texts --training.steps 4
    --training.seq-len 128 --training.local-batch-size 2 --training.mixed-precision-param float32
    --lr-scheduler.warmup-steps 2 --activation-checkpoint.selective-ac-option op
    --metrics.log-freq 1 --metrics.disable-color-printing
"""


def write_titans_assets(folder):
    """Its wheel has neither the debug model's tokenizer nor its texts."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", *(f"w{n}" for n in range(200))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = (json.dumps({"text": " ".join(words[n : 20 + 2 * n])}) for n in range(2, 80))
    for name, text in {
        "tokenizer/tokenizer.json": tokenizer.to_str(),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "texts/data.json": "\n".join(texts),
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_torchtitan_under_torchrun(tmp_path):
    installed = importlib.metadata.distributions(name="torchtitan")
    if not any(package.version.startswith("0.2.") for package in installed):
        pytest.skip("needs torchtitan 0.2, since 0.3 does not run on torch 2.13")
    write_titans_assets(tmp_path)
    variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": "cache", "SPOTWELD_TRACE_LOG": "info"}

    def train(*flags):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        launch = ["-m", "spotweld", "launch", ROOT / "tests" / "helpers" / "titan.py"]
        done = subprocess.run(
            [sys.executable, *torchrun, *launch, *flags, *TITAN.split()],
            cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True,
        )  # fmt: skip
        assert done.returncode == 0, done.stdout + done.stderr
        steps = re.findall(r"loss: +([\d.]+) +grad_norm: +([\d.]+)", done.stdout + done.stderr)
        graphs = re.findall(r"spotweld: compiled (.*?): [1-9]", done.stderr)
        return torch.tensor([list(map(float, step)) for step in steps]), graphs

    (expected, none), (found, graphs) = train("--eager"), train()
    assert_close(found, expected, rtol=1e-3, atol=0)
    assert len(found) == 4 and found[-1, 0] < found[0, 0] and not none
    assert "create_block_mask" in graphs
    assert sum(name.startswith("backward of") for name in graphs) == 2  # a block, and the loss
