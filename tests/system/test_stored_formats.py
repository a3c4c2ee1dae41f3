"""Tuning records, a settings file and a package that release 0.1.0 wrote keep their meaning.

The files in data/release_0.1.0/ were written by commit a9f9938. Never write them again: a test
that fails here means that users lose what they hold. `tuning.json` has, for each case below, its
records by file name, and what that release then ran. The records were made by the real tuners,
with a rigged clock, so that no choice is the default.

data/format_2.tar.xz is what `write_format_2` made when that format was new, and stays as it is too.
"""

import contextlib
import json
import os
import platform
import subprocess
import tarfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from shim import Shim
from support import ROOT, agree
from torch import nn

import spotweld
from spotweld.aot import folders, host_code
from spotweld.driver import gemm_autotune
from spotweld.driver.backend import Backend
from spotweld.options import resolve
from spotweld.runtime.devices import target_for

DATA = ROOT / "tests" / "data" / "release_0.1.0"
BF16 = torch.bfloat16
GENERATED = {"fusion.matmul": True}


@dataclass
class Case:
    fn: Any
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype = torch.float32
    options: dict[str, Any] = field(default_factory=dict)
    is_cpu: bool = False  # and else it runs on the shim
    trains: bool = False
    dynamic: bool = False
    # By launch, how many more bytes of shared memory it takes than it did in the release.
    more_shared_bytes: dict[int, int] = field(default_factory=dict)


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def linear_gelu(x, weight, bias, residual):
    return F.gelu(F.linear(x, weight, bias)) + residual


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def normed_swiglu(x, gate, up, norm):
    return swiglu(F.rms_norm(x, norm.shape, norm), gate, up)


def mlp(x, gate, up, down, norm):
    return F.rms_norm(x + F.linear(swiglu(x, gate, up), down), norm.shape, norm)


def two_reductions(x):
    return (x - x.amax(1, keepdim=True)).sum(1)


MLP = [(1, 24, 32), (48, 32), (48, 32), (32, 48), (32,)]
CASES = {
    "cpu pointwise": Case(lambda x, y: F.gelu(x) + y, [(64, 512), (512,)], is_cpu=True),
    "cpu rows": Case(softmax, [(64, 500)], is_cpu=True, dynamic=True),
    "tile": Case(lambda x, y: F.silu(x) * y, [(64, 96), (64, 96)], BF16),
    "transpose": Case(lambda x: (x.t() * 2).contiguous(), [(128, 192)]),
    "registers": Case(layer_norm, [(24, 256), (256,), (256,)], BF16, dynamic=True),
    "registers, peeled": Case(softmax, [(12, 1001)]),
    "registers, abreast": Case(lambda x: x.softmax(1), [(2, 24, 512)]),
    "registers, with column sums": Case(
        layer_norm,
        [(48, 256), (256,), (256,)],
        trains=True,
        more_shared_bytes={0: 64, 1: 528, 2: 640},
    ),
    "shared, in a cluster": Case(softmax, [(4, 4096)]),
    "streamed, split": Case(lambda x: x.square().sum(1), [(3, 8192)]),
    "column": Case(lambda x: x.sum(0), [(256, 96)], more_shared_bytes={0: 288, 1: 640}),
    "gemv": Case(linear_gelu, [(2, 512), (64, 512), (64,), (2, 64)], BF16, GENERATED),
    "gemv, with a norm": Case(
        normed_swiglu, [(1, 512), (64, 512), (64, 512), (512,)], BF16, GENERATED
    ),
    "gemv, by columns": Case(
        lambda x, w: (x @ w).relu(),
        [(1, 256), (256, 96)],
        BF16,
        GENERATED,
        more_shared_bytes={0: 640, 1: 640},
    ),
    "gemm": Case(linear_gelu, [(40, 96), (72, 96), (72,), (40, 72)], BF16, GENERATED),
    "gemm, by warpgroups": Case(swiglu, [(72, 128), (136, 128), (136, 128)], BF16, GENERATED),
    "merge": Case(two_reductions, [(600, 500)], options={"tune.fusion": True}, is_cpu=True),
    "library or generated": Case(mlp, MLP, BF16, {"tune.gemm": True}),
}


class Watched:
    """A target, or one of its search spaces, that notes each choice for which it is asked."""

    def __init__(self, inner, choices):
        self.inner, self.choices = inner, choices

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def search_space(self, *args):
        space = self.inner.search_space(*args)
        return space and Watched(space, self.choices)

    def variant(self, choice):
        self.choices.append(dict(choice))
        return self.inner.variant(choice)


def run(case, options):
    """Checks the results. Returns each tuned kernel's choice, and each CUDA launch's geometry."""
    shim, choices = Shim(), []
    choose_target = target_for if case.is_cpu else shim.choose_target
    backend = Backend(lambda *args: Watched(choose_target(*args), choices))
    args = [(torch.randn(s) / 4).to(case.dtype).requires_grad_(case.trains) for s in case.shapes]
    options = case.options | options
    compiled = torch.compile(case.fn, backend=backend, dynamic=case.dynamic, options=options)
    agree(compiled, case.fn, *args, tolerance=(3e-2, 3e-2) if case.dtype == BF16 else (1e-3, 1e-3))
    return choices, [[g.blocks, g.threads, g.cluster, g.shared_bytes] for g in shim.launched]


@contextlib.contextmanager
def the_machine_of_the_records():
    """Its CPU records choose the narrowest vectors, which run anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "machine", lambda: "x86_64")
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        patch.setattr(gemm_autotune, "_machine", lambda device: "NVIDIA H100 80GB HBM3")
        patch.setattr(torch, "get_num_threads", lambda: 4)
        yield


@pytest.fixture(scope="module")
def held():
    return json.loads((DATA / "tuning.json").read_text())


@pytest.fixture(scope="module")
def cache(held, tmp_path_factory):
    """One folder with the records of all cases, as a user would have it."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "tuning").mkdir()
    for case in held.values():
        for name, record in case["records"].items():
            (folder / "tuning" / name).write_text(json.dumps(record))
    return folder


@pytest.mark.filterwarnings("error:spotweld ignores")
@pytest.mark.parametrize("name", CASES)
def test_each_record_is_found_and_its_choice_runs(name, held, cache):
    with the_machine_of_the_records():
        choices, launches = run(CASES[name], {"cache.dir": cache, "cache.tuning": "require"})
    for launch, more in CASES[name].more_shared_bytes.items():
        launches[launch][3] -= more
    assert launches == held[name]["launches"]
    for choice, stored in zip(choices, held[name]["choices"], strict=True):
        shared = choice.keys() & stored.keys()  # a record has the parameters of every method
        assert len(shared) > 1 and all(choice[key] == stored[key] for key in shared)


def test_the_settings_file_sets_every_option_that_it_did(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("SPOTWELD_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("SPOTWELD_CONFIG", str(DATA / "settings.toml"))
    groups = tomllib.loads((DATA / "settings.toml").read_text())
    assert groups.pop("format") == 1
    expected = {
        f"{group}.{name}": tuple(value) if isinstance(value, list) else value
        for group, table in groups.items()
        for name, value in table.items()
    }
    expected |= {"cache.dir": str(DATA / "cache"), "trace.dir": str(DATA / "traces")}
    expected |= {name: (torch.fx.Graph.lint,) for name in expected if name.endswith("passes")}
    assert resolve(None, None).chosen() == expected


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.LayerNorm(8)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 5)

    def forward(self, image):
        tokens = self.norm(self.conv(image).flatten(2).mT)
        mixed = F.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1))
        return self.out(F.gelu(tokens + mixed[:, 0])).mean(1)


def test_the_package_runs_and_takes_new_weights(tmp_path):
    unpacked(DATA / "package.tar.xz", tmp_path, "own")
    blas = next(Path(np.__file__).parents[1].glob("numpy.libs/*openblas*"), None)
    model, loaded = Block(), spotweld.load(tmp_path, blas=blas)
    model.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    for image in (torch.randn(1, 3, 4, 4), torch.randn(8, 3, 4, 4)):
        torch.testing.assert_close(loaded(image), model(image))
        model = Block()
        loaded.replace_weights(model.state_dict())


class Tally(nn.Module):
    """It has each kind of step that format 2 added, but for those that need a library."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.5, -1.0, 2.0]), requires_grad=False)
        self.register_buffer("rows", torch.zeros(6, 3))
        self.register_buffer("count", torch.tensor(1))

    def add(self, x):
        self.rows.index_copy_(0, self.count + torch.arange(x.shape[0]), x * self.gain.exp())
        return self.count.add_(x.shape[0]) + 0

    def query(self, limit):
        chosen = self.rows[self.rows[:, 0] > 0] * self.gain.exp()
        start = self.rows.abs().sum() + 1
        (grown,) = torch.while_loop(lambda x: x < limit, lambda x: (x * 2,), (start,))
        return chosen, torch.cond(grown > 100, torch.neg, torch.sqrt, (grown,)), torch.rand(2)


def write_format_2(path):
    model, rows = Tally(), torch.export.Dim("rows", min=1, max=4)
    points = {
        "add": spotweld.EntryPoint(model.add, (torch.ones(2, 3),), dynamic_shapes=({0: rows},)),
        "query": spotweld.EntryPoint(model.query, (torch.tensor(9.0),)),
    }
    spotweld.export(points, path, options={"cpu.simd": 128})


def unpacked(archive, folder, library):
    if platform.machine() != "x86_64":
        pytest.skip("the package is for x86-64")
    if library == "own" and tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 35):
        pytest.skip("its library needs the C++ runtime of GCC 12")
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    if library == "today's":
        (folder / folders.LIBRARY).write_bytes(
            host_code.start_building(spotweld.Options()).result()
        )
        folders.write_checksums(folder)
    return folder


@pytest.mark.parametrize("library", ["own", "today's"])
def test_a_package_of_format_2_keeps_its_state_and_entry_points(tmp_path, library):
    package = spotweld.load(unpacked(DATA.parent / "format_2.tar.xz", tmp_path, library))
    model, session, x = Tally(), package.session(seed=1), torch.arange(-4.0, 5).view(3, 3)
    assert session(x) == model.add(x)
    with pytest.raises(spotweld.InputError, match="index 6 is out of range"):
        session(x)
    model.gain += 1
    package.replace_weights(model.state_dict())
    assert session(x[2:]) == model.add(x[2:])
    draws = []
    for limit in torch.tensor([1.0, 500.0]):
        *results, drawn = session["query"](limit)
        torch.testing.assert_close(results, model.query(limit)[:2])
        draws += drawn.tolist()
    assert draws == pytest.approx([0.7830393, 0.0822855, 0.0604107, 0.8303424], abs=1e-6)


def test_a_c_program_with_the_released_header_runs_with_todays_library(tmp_path):
    folder = unpacked(DATA / "package.tar.xz", tmp_path / "old", "own")
    new = spotweld.export(lambda x: x * 2, (torch.ones(3),), tmp_path / "new")
    flags = f"-I{folder}", f"-L{new}", "-lspotweld_model", f"-Wl,-rpath,{new}"
    source, (program, given, got) = (
        ROOT / "examples" / "call_package.c",
        (tmp_path / x for x in "abc"),
    )
    subprocess.run(["cc", source, *flags, "-o", program], check=True)
    np.arange(3, dtype=np.float32).tofile(given)
    subprocess.run([program, new, "1", given, got], check=True)
    assert np.fromfile(got, np.float32).tolist() == [0, 2, 4]
