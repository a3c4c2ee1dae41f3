"""`spotweld launch` runs a program as Python does, but for the backend."""

import os
import signal
import subprocess
import sys

import pytest

REPORT = """
import __main__, sys
site = getattr(sys.modules.get("sitecustomize"), "is_theirs", False)
print(__name__, __main__.__spec__ and __main__.__spec__.name, __file__, sys.argv, sys.path, site)
print("torch" in sys.modules, sys.flags.optimize, sys.warnoptions, sys.stdout.write_through)
print(input())
raise SystemExit(int(sys.argv[1]))
"""
COMPILES = """
import importlib.util, multiprocessing, os, sys

def work():
    assert importlib.util.find_spec("torch") and "torch" not in sys.modules
    import spotweld.driver.backend, torch

    x = torch.randn(8)
    options = {"trace.dir": "traces"}  # Inductor would refuse the name
    torch.testing.assert_close(torch.compile(torch.sin, options=options)(x), x.sin())

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start(), child.join()
    print("rank", os.environ["RANK"], "ended with", child.exitcode)
"""
LAUNCH = ["-m", "spotweld", "launch"]


def python(*arguments, folder, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(
        command, cwd=folder, env=environment, input="typed", capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("flags", "program"),
    [([], ["a b/report.py", "3", "--help", "-m", "--", "", "x y"]),
     (["-uO", "-Werror"], ["-m", "a b.report", "no number"])],
)  # fmt: skip
def test_the_program_sees_what_it_would_under_python(tmp_path, flags, program):
    for name, text in {
        "a b/report.py": REPORT,
        "site/sitecustomize.py": "is_theirs = True",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    plain = python(*flags, *program, folder=tmp_path, PYTHONPATH=path)
    assert plain[0] in (1, 3) and "True\nFalse" in plain[1]
    assert python(*flags, *LAUNCH, *program, folder=tmp_path, PYTHONPATH=path) == plain


def test_a_signal_ends_it_as_it_would(tmp_path):
    (tmp_path / "ends.py").write_text("import os; os.kill(os.getpid(), 15)")
    ended = python("-um", *LAUNCH[1:], "ends.py", folder=tmp_path)
    assert ended == (-signal.SIGTERM, "", "")


def test_a_spawned_child_compiles_with_spotweld_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(COMPILES)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    status, said, errors = python(*torchrun, *LAUNCH, "train.py", folder=tmp_path)
    assert (status, said) == (0, "rank 0 ended with 0\n"), errors
    assert list(tmp_path.glob("traces/**/*.cpp"))


def test_what_cannot_work_is_refused(command, monkeypatch):
    monkeypatch.setattr(os, "execv", None)
    assert command("launch")[0] == 2
    assert command("launch", "-I", "x.py") == (
        1,
        "spotweld: launch takes a script or -m MODULE, not -I",
    )
    monkeypatch.setenv("SPOTWELD_BUILD_JOBS", "many")
    assert "SPOTWELD_BUILD_JOBS" in command("launch", "x.py")[1]
