"""The disk cache of kernels."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from spotweld.cache import building, disk
from spotweld.options import resolve

NO_COMPILER = {"PATH": "", "CXX": ""}


@pytest.fixture
def run(cpu):
    """Compiles and runs one kernel, remembering as little as a new process would."""

    def run(options=None):
        torch.compiler.reset()
        building._workshop.builds.clear()
        cpu.check(lambda x: x * 3 + 1, cpu.randn(20), options=options)

    return run


def entries(folder):
    return sorted((folder / "kernels").iterdir())


@pytest.mark.option("cache.enabled", "cache.dir")
def test_a_hit_needs_no_compiler(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    run()
    assert entries(tmp_path)
    for name, value in NO_COMPILER.items():
        monkeypatch.setenv(name, value)
    run()
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        run({"cache.enabled": False})


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"?", lambda b: b""]
)
def test_a_damaged_entry_is_rebuilt(run, tmp_path, damage):
    run({"cache.dir": tmp_path})
    damaged = {entry: damage(entry.read_bytes()) for entry in entries(tmp_path)}
    for entry, content in damaged.items():
        entry.write_bytes(content)
    run({"cache.dir": tmp_path})
    assert entries(tmp_path) == list(damaged)
    assert all(entry.read_bytes() != content for entry, content in damaged.items())


def test_a_folder_that_cannot_be_made_is_a_warning(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write to"):
        run({"cache.dir": tmp_path / "file" / "cache"})


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to any folder")
def test_a_read_only_folder_is_a_warning(run, tmp_path):
    tmp_path.chmod(0o500)
    with pytest.warns(UserWarning, match="cannot write to"):
        run({"cache.dir": tmp_path})
    assert not list(tmp_path.iterdir())


def test_a_disabled_cache_writes_nothing(run, tmp_path):
    run({"cache.dir": tmp_path, "cache.enabled": False})
    assert not list(tmp_path.iterdir())


@pytest.mark.option("build.cxx")
def test_a_missing_compiler_is_named(run, tmp_path):
    with pytest.raises(RuntimeError, match=r"'no-such-compiler', named by build\.cxx"):
        run({"cache.dir": tmp_path, "build.cxx": "no-such-compiler"})


@pytest.mark.parametrize(
    ("depth", "mode", "is_read"),
    [(0, 0o644, True), (0, 0o664, False), (0, 0o646, False), (1, 0o770, False), (1, 0o1777, True),
     (2, 0o775, False), (2, 0o757, False), (2, 0o755, True)],
)  # fmt: skip
def test_an_entry_that_others_can_change_or_swap_is_not_read(tmp_path, depth, mode, is_read):
    path = tmp_path / "kernels" / ("0" * 64)
    disk.write_entry(path, b"code", 1 << 20)
    [path, *path.parents][depth].chmod(mode)
    with nullcontext() if is_read else pytest.warns(UserWarning, match="another user can change"):
        assert disk.read_entry(path) == (b"code" if is_read else None)


def test_links_in_the_cache_are_not_followed(tmp_path):
    real, link = (tmp_path / name / ("0" * 64) for name in ("other", "kernels"))
    disk.write_entry(real, b"code", 1 << 20)
    link.parent.mkdir(0o700), link.symlink_to(real)
    link.with_suffix(".lock").symlink_to(tmp_path / "made")
    with disk.sole_builder(link):
        assert disk.read_entry(link) is None and not (tmp_path / "made").exists()


def test_the_variable_is_read_like_any_other(tmp_path, monkeypatch):
    def folder(text, options=None):
        monkeypatch.setenv("SPOTWELD_CACHE_DIR", text)
        return disk.cache_folder(resolve(None, options).cache)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert {folder(text) for text in ("none", "AUTO", " ", '""', "\r")} == {tmp_path / "spotweld"}
    assert folder("/some", {"cache.dir": None}) == tmp_path / "spotweld"
    assert folder('"/some where"\r') == Path("/some where")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert folder("").is_absolute()
