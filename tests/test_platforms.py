"""Windows and ROCm are told at once what is supported."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import spotweld
from spotweld.driver.backend import backend
from spotweld.platforms import SUPPORTED
from spotweld.runtime import devices

# The libraries are imported first, since they would look for Windows' own modules.
ON_WINDOWS = """
import importlib, os, sys
import filelock, rich.console, rich.table, torch._dynamo.backends.common, torch._inductor.codecache
import typer
sys.platform, sys.modules["fcntl"] = "win32", None
del os.register_at_fork

import spotweld
from spotweld.tools.commands import main

for attempt in (
    lambda: torch.compile(abs, backend="spotweld"), lambda: spotweld.compile, lambda: spotweld.load,
    lambda: spotweld.export, lambda: importlib.import_module("spotweld.fusion"),
):
    try:
        attempt()
    except spotweld.BuildError as error:
        print(error)
for sys.argv[1:] in (["run"], ["doctor"]):
    try:
        main()
    except SystemExit as end:
        print("status", end.code if isinstance(end.code, str) else int(end.code))
"""


def test_windows_is_refused_by_each_door_and_by_doctor():
    said = subprocess.check_output([sys.executable, "-c", ON_WINDOWS], text=True)
    said = " ".join(said.split())
    assert said.count(SUPPORTED) == said.count("use WSL 2") == 7 and said.endswith("status 1")


def test_rocm_is_refused_for_its_gpus_alone(monkeypatch, command):
    with FakeTensorMode():
        x = torch.empty(4, device="cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.delitem(sys.modules, "spotweld.targets.cuda.driver", raising=False)
    with pytest.raises(spotweld.BuildError, match="built for ROCm"):
        backend(torch.fx.symbolic_trace(lambda x: x + 1), [x])
    with pytest.raises(spotweld.BuildError, match="built for ROCm"):
        devices.target_for(x.device, spotweld.Options())
    status, said = command("doctor")
    assert status == 1 and SUPPORTED in " ".join(said.split()) and "agrees with eager" in said
