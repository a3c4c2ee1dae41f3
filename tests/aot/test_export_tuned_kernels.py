"""Packages use the records of kernels that `torch.compile` tuned."""

import json
import re
import warnings
from dataclasses import replace

import pytest
import torch
from shim import Shim
from shim import packages as stand_in
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld.autotune import kernels
from spotweld.targets.cuda.arch import TYPICAL_GPUS

READ = {"cache.tuning": "read"}
COLUMNS = ({1: Dim("columns", min=2, max=1024)},)


def softmax(x):
    return x.softmax(1)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Runs `torch.compile` with a search that finds the default with these changes."""
    monkeypatch.setattr("spotweld.autotune.records.cache_folder", lambda options: tmp_path)

    def run(backend, x, changes, dynamic=False):
        def search(self):
            choice = self.space.fit({**self.space.default, **changes})
            assert choice and choice != self.space.default
            return choice

        monkeypatch.setattr(kernels._Search, "run", search)
        torch.compiler.reset()
        x = x.clone()
        if dynamic:
            torch._dynamo.mark_dynamic(x, 1)
        torch.compile(softmax, backend=backend, options={"tune.kernels": True})(x)

    return run


def binaries(path):
    return {file.name for file in (path / "kernels").iterdir()}


def tuned_grids(path):
    """How many launches of the package's variants have the register limit that these tests set."""
    text = (path / "program.json").read_text()
    files = [path / own["file"] for own in json.loads(text)["binaries"]]
    used = (files[int(number)] for number in re.findall(r'"binary":(\d+)', text))
    return sum("SW_MAX_REGISTERS(96)" in file.read_text() for file in used)


def shim():
    return Shim(replace(TYPICAL_GPUS["sm_90"], multiprocessors=4)).backend


@pytest.mark.parametrize(
    ("options", "reads"),
    [
        ({}, False),
        (READ, True),
        ({"cache.tuning": "require"}, True),
        ({"tune.kernels": True}, True),
        ({"tune.kernels": True, "cache.tuning": "off"}, False),
        ({"cache.tuning": "retime"}, False),
    ],
)
def test_the_policies_are_those_of_torch_compile(tune, tmp_path, options, reads):
    x, path = torch.randn(8, 400), tmp_path / "package"
    tune(shim(), x, {"max_registers": 96})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stand_in.export(softmax, (x,), path, options=options)
    assert tuned_grids(path) == reads
    would_time = "tune.kernels" in options or "retime" in options.values()
    assert any("export times no kernel" in str(w.message) for w in caught) == would_time


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"max_registers": 96}, 2),
        ({"max_registers": 96, "method": "shared", "column_parts": 2}, 2),
        ({"max_registers": 96, "vector": 4, "peel": True}, 1),
    ],
    ids=["registers", "a cluster", "only for known alignments"],
)
def test_a_class_of_sizes_takes_a_record_that_fits_it(tune, tmp_path, changes, count):
    x, path = torch.randn(8, 401), tmp_path / "package"
    tune(shim(), x, changes, dynamic=True)
    stand_in.export(softmax, (x,), path, COLUMNS, {"cache.tuning": "require"})
    assert tuned_grids(path) == count  # the example's, and perhaps its class's
    xs = [x, torch.randn(8, 257), torch.randn(8, 511)]
    got = stand_in.serve(path, *(("inputs", {"x": own}) for own in xs))
    assert_close(got, [[softmax(own)] for own in xs])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_package_runs_its_tuned_kernels(device_platform, tune, tmp_path, dynamic):
    p, shapes = device_platform, COLUMNS if dynamic else None
    changes = {"simd": 128, "workers": 2} if p.name == "cpu" else {"max_registers": 96}
    x, paths = p.randn(8, 400), [tmp_path / name for name in ("plain", "tuned")]
    tune("spotweld", x, changes, dynamic)
    for path, options in zip(paths, ({}, READ), strict=True):
        spotweld.export(softmax, (x,), path, dynamic_shapes=shapes, options=options)
    assert binaries(paths[1]) - binaries(paths[0])
    package = spotweld.load(paths[1])
    for columns in (400, 264, 333, 17) if dynamic else (400,):
        x = p.randn(8, columns)
        assert_close(package(x), softmax(x))
