"""torch's `save_cache_artifacts` and `load_cache_artifacts` carry our cache."""

import os
import subprocess
import sys

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from spotweld.cache import disk

PROGRAM = """
import os, pathlib, sys, torch

blob, x = pathlib.Path("blob"), torch.randn(200, 300, requires_grad=True)
if blob.exists():
    assert torch.compiler.load_cache_artifacts(blob.read_bytes()) and "spotweld" not in sys.modules
    from spotweld.driver.compilation import Compilation

    os.environ.update(PATH="", CXX="")
    del Compilation.plan

def fn(x):
    return x.sin().softmax(1).square().sum()

results = [f(x) for f in (fn, torch.compile(fn, backend="spotweld"))]
torch.testing.assert_close(*[(y, torch.autograd.grad(y, x)) for y in results])
blob.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


def test_a_new_process_builds_nothing_after_loading(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    for name in ("first", "second"):
        variables = {"SPOTWELD_CACHE_DIR": name, "TORCHINDUCTOR_CACHE_DIR": f"torch_{name}"}
        variables = os.environ | variables | {"SPOTWELD_TUNE_KERNELS": "1"}
        subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=variables, check=True)
    assert {path.parent.name for path in tmp_path.glob("first/*/*")} == {
        *disk.REBUILDABLE,
        "tuning",
    }
    assert not list(tmp_path.glob("second/*/*"))


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """An entry's path in an empty cache, and the file that torch has unpacked for it."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    with CacheArtifactManager.with_fresh_cache():
        for content in (b"old", b"newer"):
            disk.write_entry(tmp_path / "one" / "graphs" / ("0" * 64), content, 1 << 20)
        blob, _ = torch.compiler.save_cache_artifacts()
    umask = os.umask(0o022)
    torch.compiler.load_cache_artifacts(blob)
    os.umask(umask)
    return tmp_path / "other" / "graphs" / ("0" * 64), next(tmp_path.glob("torch/*/spotweld-*"))


def test_the_latest_version_that_is_whole_is_read(loaded):
    entry, folder = loaded
    assert disk.read_entry(entry) == b"newer"
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes().replace(b"newer", b"wrong"))
    assert disk.read_entry(entry) == b"old"


def test_only_a_private_group_may_write_to_what_was_loaded(loaded, monkeypatch):
    entry, folder = loaded
    folder.parents[1].chmod(0o775)
    monkeypatch.setattr(disk, "_private_group", os.getegid)
    assert disk.read_entry(entry) == b"newer"
    monkeypatch.setattr(disk, "_private_group", lambda: None)
    with pytest.warns(UserWarning, match="another user can change"):
        assert disk.read_entry(entry) is None
