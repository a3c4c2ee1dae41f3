"""The command line."""

import json
import os
import subprocess
import sys


def test_config_shows_each_value_and_its_source(command, monkeypatch, tmp_path):
    (tmp_path / "spotweld.toml").write_text("build.cxx = '[red]g++'")
    monkeypatch.setenv("SPOTWELD_CONFIG", "spotweld.toml")
    monkeypatch.setenv("SPOTWELD_BUILD_JOBS", "3")
    rows = {line.split()[0]: line.split()[1:] for line in command("config")[1].splitlines()}
    assert rows["build.cxx"] == ["'[red]g++'", str(tmp_path / "spotweld.toml")]
    assert rows["build.jobs"] == ["3", "SPOTWELD_BUILD_JOBS"] and rows["cpu.simd"][1] == "default"
    changed = json.loads(command("config", "build", "--changed", "--json")[1])
    assert changed.keys() == {"build.cxx", "build.jobs"} and changed["build.jobs"]["value"] == 3
    assert command("config", "bild") == (
        1,
        "spotweld: unknown option 'bild'; did you mean 'build'?",
    )


def test_config_needs_neither_torch_nor_a_unicode_terminal():
    command = [sys.executable, "-X", "importtime", "-m", "spotweld", "config", "build.cxx"]
    environment = os.environ | {"SPOTWELD_BUILD_CXX": "é", "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    assert r"\xe9" in done.stdout and " torch\n" not in done.stderr


def test_doctor_names_what_is_broken(command, monkeypatch):
    status, said = command("doctor")
    assert status == 0 and "agrees with eager" in said
    monkeypatch.setenv("SPOTWELD_BUILD_CXX", "no-such-compiler")
    status, said = command("doctor")
    assert status == 1 and said.count("'no-such-compiler', named by build.cxx") == 2


def test_explain_runs_a_script(command, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch\n"
        "if __name__ == '__main__' and sys.argv[1:]:\n"
        "    torch.compile(lambda x: x + 1, backend='spotweld')(torch.ones(8))\n"
        "    sys.exit(int(sys.argv[2]))\n"
    )
    status, said = command("explain", "script.py", "--html", "page.html", "--status", "3")
    assert status == 3 and "kernels: 1" in said and "script.py:3" in said
    assert "spotweld_add" in (tmp_path / "page.html").read_text()
    status, said = command("explain", "script.py", "--status", "x")
    assert status == 1 and "ValueError" in said and "kernels: 1" in said
    assert "compiled nothing" in command("explain", "script.py")[1]
    assert command("explain", "absent.py")[0] == 2


def test_cache_commands_touch_only_our_files(command, monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    names = [
        "kernels/" + "a" * 64,
        "graphs/" + "b" * 64,
        f"tuning/{'c' * 64}.json",
        "kernels/my.cu",
    ]
    for age, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(600 << 10))
        os.utime(tmp_path / name, (age, age))

    def left():
        return [(tmp_path / name).exists() for name in names]

    assert command("cache", "info")[1].split()[-12:-8] == ["kernels", "1", "600", "KiB"]
    assert command("cache", "prune") == (0, "freed 0 B\n")
    assert command("cache", "prune", "--max-mb", "1") == (0, "freed 600 KiB\n")
    assert left() == [False, True, True, True]
    assert "kept 1 tuning record" in command("cache", "clear")[1]
    assert left() == [False, False, True, True]
    assert command("cache", "clear", "--tuning")[0] == 0 and left() == [False, False, False, True]


def test_the_page_overwrites_neither_the_script_nor_its_files(command, tmp_path):
    for name in ("script.py", "data"):
        (tmp_path / name).write_text("# mine")
    for page, argument in (("script.py", "x"), ("data", "./data"), ("data", "--input=data")):
        status, said = command("explain", "script.py", "--html", page, argument)
        assert status and "would overwrite" in said and (tmp_path / page).read_text() == "# mine"
