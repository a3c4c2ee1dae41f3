"""Exporting and running lose no file of the user's, and open none to further readers."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import spotweld
from spotweld import ExportError
from spotweld.aot import folders

X, OPTIONS = torch.ones(64, 4), {"aot.standalone": True}


def export(path, activation=nn.ReLU):
    model = nn.Sequential(nn.LayerNorm(4), activation())
    return spotweld.export(model, (X,), path, options=OPTIONS)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return export(tmp_path_factory.mktemp("original"))


@pytest.fixture
def package(original, tmp_path):
    return shutil.copytree(original, tmp_path / "package")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json", "run", "checksums.txt"])
def test_a_file_that_the_user_changed_is_not_replaced(package, tmp_path, name):
    with (package / name).open("ab") as file:
        file.write(b"mine")
    before = contents(tmp_path)
    with pytest.raises(ExportError, match=f"{name}.*choose another path"):
        export(package)
    assert contents(tmp_path) == before


def test_a_project_with_a_packages_names_is_not_a_package(package, tmp_path):
    (package / folders.CHECKSUMS).unlink()
    with pytest.raises(ExportError, match="exists and is not a package"):
        export(package)


def test_added_files_stay_the_same_files_and_missing_ones_return(package):
    (package / folders.WEIGHTS).unlink(), (package / "logs").mkdir(), os.mkfifo(package / "pipe")
    (package / "link").symlink_to("absent")
    with (package / "kernels" / "log").open("w") as log:
        export(package, nn.Tanh)
        log.write("later")
    assert (package / "kernels" / "log").read_text() == "later" and (package / "logs").is_dir()
    assert (package / "pipe").is_fifo() and (package / "link").readlink() == Path("absent")
    assert spotweld.load(package)(X).eq(0).all()


def test_permissions_are_kept(package):
    modes = {"": 0o750, "kernels": 0o711, "run": 0o700, folders.WEIGHTS: 0o400, "spotweld.h": 0o664}
    for name, mode in modes.items():
        (package / name).chmod(mode)
    (old,) = (package / "kernels").iterdir()
    old.chmod(0o600)
    (new,) = (export(package, nn.Tanh) / "kernels").iterdir()
    assert {name: (package / name).stat().st_mode & 0o777 for name in modes} == modes
    assert new != old and new.stat().st_mode & 0o777 == 0o600


@pytest.fixture(params=["program", "command"])
def run(request, package, tmp_path):
    save_file({"input": X}, tmp_path / "inputs"), save_file({"output": X * 0}, tmp_path / "wanted")
    shutil.copy(package / folders.WEIGHTS, tmp_path / "weights")
    command = [sys.executable, "-B", "-m", "spotweld", "run", package]
    words = [package / "run"] if request.param == "program" else command
    words += ["inputs", "--expect", "wanted", "--weights", "weights", "--output"]

    def run(output, **more):
        done = subprocess.run([*words, output], cwd=tmp_path, capture_output=True, **more)
        return done.returncode, done.stderr.decode()

    return run


def test_the_output_overwrites_nothing_that_the_run_reads(run, package, tmp_path):
    (tmp_path / "soft").symlink_to("inputs"), (tmp_path / "hard").hardlink_to(tmp_path / "wanted")
    before = contents(tmp_path)
    for output in ("soft", "hard", "./weights", "package/checksums.txt", *package.glob("*/*.so")):
        status, said = run(output)
        assert status and "would overwrite" in said
    assert contents(tmp_path) == before


def test_the_output_replaces_a_file_through_a_link_and_keeps_its_mode(run, tmp_path):
    (tmp_path / "earlier").touch(0o640), (tmp_path / "link").symlink_to("earlier")
    assert run("link") == (0, "") and (tmp_path / "link").is_symlink()
    assert torch.equal(load_file(tmp_path / "earlier")["output"], X * 0)
    assert (tmp_path / "earlier").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("output", ["earlier", "new"])
def test_a_failed_write_changes_nothing(package, tmp_path, output):
    """The limit is on the size of files."""
    save_file({"input": X}, tmp_path / "inputs"), (tmp_path / "earlier").write_text("mine")
    saving = (
        "import sys, pathlib, spotweld.saving as s; s.save(pathlib.Path(sys.argv[1]), bytes(999))"
    )
    before = contents(tmp_path)
    for words in ([package / "run", "inputs", "--output"], [sys.executable, "-B", "-c", saving]):
        done = subprocess.run(
            [*words, output], cwd=tmp_path, capture_output=True, text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )  # fmt: skip
        assert done.returncode and "File too large" in done.stderr and contents(tmp_path) == before
