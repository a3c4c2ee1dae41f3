"""`trace.*`, progress, and the script that an internal error leaves."""

import re
import runpy
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import spotweld
from spotweld import progress
from spotweld.frontend.lowering import LOWERINGS
from spotweld.targets.cpu import prelude


def fn(x):
    return (x + 1).tanh().sum(1) * 2


@pytest.mark.option("trace.dir")
def test_each_graph_is_dumped(cpu, tmp_path):
    cpu.compile(fn, dynamic=True, options={"trace.dir": tmp_path})(cpu.leaf(4, 20)).sum().backward()
    forward, backward = sorted(tmp_path.iterdir())
    assert (forward.name, backward.name) == ("000-fn", "001-backward-of-fn")
    for name in ("aten.txt", "graph.txt", "graph-simplified.txt", "fusion.txt", "plan.txt"):
        assert "tanh" in (forward / name).read_text()
    assert f"// '{__file__}:" in next(forward.glob("kernel0-spotweld_*.cpp")).read_text()
    assert "tanh" in (forward / "report.html").read_text()
    script = runpy.run_path(str(forward / "repro.py"))
    torch.testing.assert_close(script["function"](*script["inputs"])[0], fn(*script["inputs"]))


@pytest.mark.option("trace.artifacts")
def test_artifacts_can_be_chosen(cpu, tmp_path):
    options = {"trace.dir": tmp_path, "trace.artifacts": ["plan"]}
    cpu.compile(fn, options=options)(cpu.randn(4, 20))
    assert [path.name for path in tmp_path.glob("*/*")] == ["plan.txt"]


def test_a_dump_that_fails_is_a_warning(cpu, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="dump of fn failed"):
        cpu.check(fn, cpu.randn(4, 20), options={"trace.dir": tmp_path / "file"})


@pytest.mark.parametrize("level", ["quiet", "info", "debug"])
@pytest.mark.option("trace.log")
def test_log_levels(cpu, capsys, level):
    cpu.compile(fn, options={"trace.log": level})(cpu.randn(4, 20))
    said = capsys.readouterr().err
    assert ("compiled fn: 1 kernel, 0 fallbacks; rewriting" in said) == (level != "quiet")
    assert ("in kernel 0" in said) == (level == "debug")


@pytest.mark.parametrize(
    ("is_terminal", "level"), [(True, "progress"), (True, "quiet"), (False, "progress")]
)
def test_long_compiles_show_progress_in_a_terminal(cpu, capsys, monkeypatch, is_terminal, level):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for name in ("_FIRST_LINE", "_NEXT_LINE", "_POLL"):
        monkeypatch.setattr(progress, name, 0.02)
    options = {"trace.log": level, "rewrite.passes": [lambda _: time.sleep(0.3)]}
    cpu.compile(fn, options=options)(cpu.randn(4, 20))
    if progress._reporter:
        progress._reporter.join()
    spoke = re.search(r"\d+ s, compiling fn\n.*compiled in \d+ s", capsys.readouterr().err, re.S)
    assert bool(spoke) == (is_terminal and level == "progress")


def test_progress_outlasts_a_pause_of_the_whole_process(capsys, monkeypatch):
    states = [["compiling"], ["compiling"], [], ["1 kernel to build"]]
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 10)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_state", lambda: states.pop(0) if states else [])
    progress._report()
    assert capsys.readouterr().err.splitlines() == [
        "spotweld: 10 s, compiling",
        "spotweld: 20 s, compiling",
        "spotweld: 40 s, 1 kernel to build",
        "spotweld: compiled in 40 s",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_internal_error_leaves_a_minimal_script(cpu, tmp_path, monkeypatch, dynamic):
    with monkeypatch.context() as planted:
        planted.setitem(LOWERINGS, torch.ops.aten.tanh.default, lambda c, x: {}["planted"])
        with spotweld.override({"trace.dir": tmp_path, "fusion.max_size": 9}):
            compiled = cpu.compile(lambda x: fn(x.view(-1, 10)), dynamic=dynamic)
            with pytest.raises(RuntimeError, match=r"InternalError.*\.py reproduces it\nKeyE"):
                compiled(cpu.randn(4, 20))
        (script,) = tmp_path.glob("*/repro.py")
        assert re.findall(r"torch\.ops\.aten\.(\w+)", script.read_text()) == ["tanh"]
        assert "'fusion.max_size': 9" in script.read_text()
        monkeypatch.setenv("SPOTWELD_TRACE_DIR", str(tmp_path))
        with pytest.raises(RuntimeError, match="KeyError: 'planted'"):
            runpy.run_path(str(script))
    assert runpy.run_path(str(script))["inputs"][0].shape == (8, 10)


def test_a_kernel_that_does_not_build_leaves_a_script(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with monkeypatch.context() as planted:
        planted.setattr(prelude, "for_kernel", lambda _: "#error planted\n")
        with pytest.raises(spotweld.BuildError, match=r"(?s)repro\.py reproduces it.*planted"):
            cpu.compile(fn, dynamic=True)(cpu.randn(4, 20))
        (script,) = tmp_path.glob("*/repro.py")
        with pytest.raises(spotweld.BuildError, match="planted"):
            runpy.run_path(str(script))
    assert sorted(runpy.run_path(str(script))["sizes"].values()) == [4, 20]
