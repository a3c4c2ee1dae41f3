"""The package works when installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
PROGRAM = """
import importlib.metadata, torch, spotweld

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
model, x = model.to(device), torch.randn(4, 8, device=device)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="spotweld")(x), model(x))
(entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="spotweld")
print(spotweld.__file__, entry.dist.locate_file(""), sep="\\n")
"""


def call(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    (wheel,) = source.parent.glob("spotweld-*.whl")
    return wheel


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Add"]):
        call(*git, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
@pytest.mark.sampled
def test_installed_package_runs_a_model(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so")
    shutil.copytree(ROOT / "src", source / "src", ignore=leftovers)
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    shipped = {path.relative_to(source / "src") for path in (source / "src").rglob("*.*")}
    call(*PIP, "install", *OFFLINE, "--target", site, package(source))
    shutil.rmtree(source)

    assert [path for path in shipped if not (site / path).exists()] == []
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "SPOTWELD_CACHE_DIR": str(tmp_path / "cache")}
    printed = call(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=environment)
    assert [Path(line).is_relative_to(site) for line in printed.splitlines()] == [True, True]
