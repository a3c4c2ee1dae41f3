"""Exporting for the CPU, and calling the package from Python, from C and from the command line."""

import collections
import json
import operator
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from packages import CALLER
from safetensors.torch import load_file, save_file
from support import ROOT
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld import ExportError, InputError
from spotweld.aot import host_code
from spotweld.frontend.decompositions import decompositions
from spotweld.torch_shim import exporting

Scores = collections.namedtuple("Scores", ["words", "whole"])
HOSTILE = 'a"b\\\n*/ #error %s $(x) \N{SNOWMAN}\x1b[31m'


class Tagger(nn.Module):
    """Has each kind of library call, a weight that is folded, and one that is tied."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.mix, self.norm = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.norm.running_var.uniform_(0.5, 2)
        self.head.weight = self.words.weight
        self.eval().requires_grad_(False)

    def forward(self, ids, extras, *, causal):
        x = self.norm(self.mix(self.words(ids).mT)).mT.contiguous()[:, None]
        x = self.head(F.scaled_dot_product_attention(x, x, x, is_causal=causal)[:, 0])
        return {"scores": Scores(x, x.mean(1) * extras["gain"]), "more": [None, "text"]}


def arguments(batch, length):
    return torch.randint(11, (batch, length)), {"gain": torch.randn(batch, 1)}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """The path of one package, which the workers of a test run share."""
    folder = tmp_path_factory.getbasetemp()
    path = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "tagger"
    batch, length = Dim("batch", min=1, max=8), Dim("length", min=1, max=40)
    shapes = {"ids": {0: batch, 1: length}, "extras": {"gain": {0: batch}}, "causal": None}
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            spotweld.export(
                Tagger(0), arguments(1, 5), path, kwargs={"causal": True}, dynamic_shapes=shapes,
                options={"aot.standalone": True},
            )  # fmt: skip
    return path


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout + done.stderr


def test_results_have_eagers_values_and_structure_throughout_the_range(tagger):
    package, model = spotweld.load(tagger), Tagger(0)
    for sizes in ((1, 5), (1, 1), (8, 40), (3, 17), (8, 1)):
        ids, extras = arguments(*sizes)
        got = package(ids.t().contiguous().t(), extras=extras, causal=True)
        assert type(got["scores"]) is Scores and got["more"] == [None, "text"]
        assert_close(got["scores"], model(ids, extras, causal=True)["scores"])
    assert [record["largest"] for record in package.outputs] == [[8, 40, 11], [8, 11]]


def test_a_package_can_be_handed_on(tagger):
    assert len({path.stat().st_mode & 0o44 for path in tagger.iterdir()}) == 1
    assert os.path.dirname(__file__) not in (tagger / "program.json").read_text()


def test_the_manual_names_every_file_field_and_function(tagger):
    manual = (ROOT / "docs" / "export.md").read_text()
    manifest = json.loads((tagger / "manifest.json").read_text())
    records = manifest, manifest["target"], manifest["arguments"], *manifest["weights"]
    names = {name for record in records for name in record}
    names |= {path.name + "/" * path.is_dir() for path in tagger.iterdir()}
    names |= set(re.findall(r" spotweld_(\w+)\(", (tagger / "spotweld.h").read_text()))
    assert {"aliases", "kernels/", "create"} <= names
    assert not [name for name in names if f"`{name}`" not in manual]


def test_wrong_inputs_are_named(tagger):
    package, (ids, extras) = spotweld.load(tagger), arguments(2, 5)
    for args, said in (
        ((ids.int(), extras), "input 'ids' must be int64, but is int32"),
        ((ids[0], extras), "must have 2 dimensions, but has 1"),
        (arguments(9, 5), r"shape \(9, 5\), but dimension 0 must be .* from 1 to 8"),
        (arguments(2, 0), "dimension 1 must be in the declared range"),
        ((ids[:1], extras), r"'extras.gain' .* is declared as ids.shape\[0\], which is 1"),
        ((ids.tolist(), extras), "must be a tensor or a DLPack array, not list"),
        ((ids.to("meta"), extras), "must be on cpu"),
        ((ids.cfloat(), extras), "is complex64"),
        ((ids, {"loss": ids}), r"extras must be a dict with \['gain'\]"),
        ((ids,), "'extras' is missing"),
        ((ids, extras, 1), "takes 2 arguments, not 3"),
    ):
        with pytest.raises(InputError, match=said):
            package(*args, causal=True)
    with pytest.raises(InputError, match="causal was exported as the constant True, but is False"):
        package(ids, extras, causal=False)
    with pytest.raises(spotweld.SpotweldError, match=r"index out of range .*test_export.py"):
        package(ids + 11, extras, causal=True)
    assert package(ids, extras, causal=True)["scores"].words.isfinite().all()


def test_a_c_program_needs_neither_torch_nor_python(tagger, tmp_path):
    caller, (ids, extras) = tmp_path / "call", arguments(3, 3)
    linked = f"-L{tagger}", "-lspotweld_model", f"-Wl,-rpath,{tagger}"
    strict = "-std=c99", "-Wall", "-Wextra", "-Werror"
    assert run("cc", *strict, CALLER, f"-I{tagger}", *linked, "-o", caller) == (0, "")
    files = [tmp_path / name for name in ("ids", "gain", "words", "whole")]
    ids.numpy().tofile(files[0]), extras["gain"].numpy().tofile(files[1])
    status, loaded = run("env", "-i", "LD_DEBUG=files", caller, tagger, 3, *files)
    for file, wanted in zip(files[2:], Tagger(0)(ids, extras, causal=True)["scores"], strict=True):
        assert_close(torch.from_numpy(np.fromfile(file, np.float32)), wanted.flatten())
    for said in (run("ldd", caller)[1], loaded):
        assert status == 0 and "libspotweld_model" in said
        assert not any(name in said for name in ("libtorch", "libc10", "libpython", sys.prefix))
    status, said = run(caller, tagger, 9, *files)
    assert status == 3 and "from 1 to 8" in said


WITHOUT_TORCH = """
import os, signal, sys, numpy as np, spotweld

class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

package, (ids, gain, wanted) = spotweld.load(sys.argv[1], threads=2), np.load(sys.argv[2]).values()

def check(wrap):
    scores = package(wrap(np.asfortranarray(ids)), {"gain": wrap(gain)}, causal=True)["scores"]
    np.testing.assert_allclose(np.from_dlpack(scores.whole), wanted, rtol=1e-4, atol=1e-5)
    return scores.whole

assert type(check(np.asarray)) is np.ndarray
if not os.fork():
    signal.alarm(20), check(Foreign), os._exit(0)
assert os.wait()[1] == 0
kept = np.from_dlpack(check(Foreign))
del package
np.testing.assert_allclose(kept, wanted, rtol=1e-4, atol=1e-5)
assert "torch" not in sys.modules
"""


def test_dlpack_arrays_in_a_process_without_torch(tagger, tmp_path):
    ids, extras = arguments(8, 40)
    wanted = Tagger(0)(ids, extras, causal=True)["scores"].whole
    np.savez(tmp_path / "case", ids.numpy(), extras["gain"].numpy(), wanted.numpy())
    assert run(sys.executable, "-c", WITHOUT_TORCH, tagger, tmp_path / "case.npz") == (0, "")


def test_each_result_belongs_wholly_to_the_old_weights_or_the_new(tagger):
    package, models, args = spotweld.load(tagger), [Tagger(0), Tagger(1)], arguments(8, 40)

    def call():
        return package(*args, causal=True)["scores"].words

    wanted = []
    for model in models:
        package.replace_weights(model.state_dict())
        wanted.append(call())
        assert_close(wanted[-1], model(*args, causal=True)["scores"].words)
    seen, done = [], threading.Event()

    def serve():
        while not done.is_set():
            result = call()
            seen.append(tuple(torch.equal(result, own) for own in wanted))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(100):
            package.replace_weights(models[turn % 2].state_dict())
            assert torch.equal(call(), wanted[turn % 2])
    finally:
        done.set()
    for thread in threads:
        thread.join()
    assert set(seen) == {(True, False), (False, True)}


def test_some_weights_change_and_wrong_ones_change_nothing(tagger):
    package, model, args = spotweld.load(tagger), Tagger(0), arguments(2, 7)
    model.norm.running_mean += 1
    package.replace_weights({"norm.running_mean": model.norm.running_mean.numpy()})
    for wrong, said in (
        ({"head.bais": torch.ones(11)}, "has no weight 'head.bais'"),
        ({"head.bias": torch.ones(12)}, r"'head.bias' has shape \(12\)"),
        ({"head.bias": torch.ones(11).half()}, "must be float32, but is float16"),
        ({"head.weight": torch.ones(11, 8), "words.weight": torch.zeros(11, 8)}, "are tied"),
    ):
        with pytest.raises(InputError, match=said):
            package.replace_weights({"mix.bias": torch.ones(8), **wrong})
    assert_close(package(*args, causal=True)["scores"], model(*args, causal=True)["scores"])


@pytest.mark.parametrize("standalone", [True, False], ids=["program", "command"])
def test_running_on_files(tagger, command, tmp_path, standalone):
    def call(*words):
        words = [str(tmp_path / w) if w.isalpha() else w for w in words]
        return run(tagger / "run", *words) if standalone else command("run", str(tagger), *words)

    (ids, extras), model = arguments(3, 6), Tagger(1)
    scores = model(ids, extras, causal=True)["scores"]
    wanted = {f"output.scores.{name}": x for name, x in scores._asdict().items()}
    save_file({"ids": ids, "extras.gain": extras["gain"]}, tmp_path / "inputs")
    save_file(wanted, tmp_path / "wanted")
    save_file({name: x.clone() for name, x in model.state_dict().items()}, tmp_path / "weights")
    status, said = call("inputs", "--expect", "wanted")
    assert status == 1 and said.count("DIFFERS") == 2
    more = "--weights", "weights", "--output", "got", "--benchmark", "2"
    status, said = call("inputs", "--expect", "wanted", *more)
    assert status == 0 and said.count("matches") == 2 and "us a call, over 2 calls" in said
    assert_close(load_file(tmp_path / "got"), wanted)
    status, said = call("wanted")
    assert status and "has no tensor named" in said


class Counter(nn.Module):
    def forward(self, total, x):
        total += x.sum(0)
        return x, x.shape[0] // 2, x.t()


def test_commands_export_and_inspect_a_saved_program(command, tmp_path):
    shapes = None, {0: 2 * Dim("half", min=1, max=5)}
    example = torch.zeros(3), torch.ones(4, 3)
    program = torch.export.export(Counter(), example, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    assert command("export", "model.pt2") == (0, "wrote model.spotweld\n")
    status, said = command("inspect", "model.spotweld")
    assert status == 0 and "all intact" in said and "(2..10, 3)" in said
    assert json.loads(command("inspect", "model.spotweld", "--json")[1])["format"] == 2

    package, total, x = spotweld.load("model.spotweld"), torch.ones(6)[::2], torch.randn(10, 3)
    assert_close(package(total, x), (x, 5, x.t()))
    assert_close(total, x.sum(0) + 1)
    with pytest.raises(InputError, match=r"'x' has shape \(5, 3\)"):
        package(total, x[:5])
    with pytest.raises(InputError, match="'total' is written, and so must not overlap input 'x'"):
        package(x[0], x)
    (tmp_path / "empty.pt2").touch()
    status, said = command("export", "empty.pt2")
    assert status == 1 and "is not a program from torch.export.save" in said


def test_other_forms_of_library_calls(tmp_path):
    def model(image, filters, q, mask):
        return (
            F.conv2d(image, filters, stride=2, dilation=(1, 2), groups=2),
            F.conv_transpose2d(image, filters, None, 2, 1, 1, groups=2),
            F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], mask, enable_gqa=True),
            F.scaled_dot_product_attention(image[0], image[1, :1], image[1, :1, :, :3]),
            torch.addmv(q[0, 0, :, 0].double(), q[0, 1].double(), q[0, 2, 0].double(), beta=3),
        )

    mask = torch.arange(5)[:, None] > torch.arange(5)  # its first row sees nothing
    args = torch.randn(2, 4, 7, 8), torch.randn(4, 2, 3, 3), torch.randn(1, 4, 5, 8), mask
    package = spotweld.load(spotweld.export(model, args, tmp_path / "package"))
    assert_close(package(*args), model(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_integer_convolutions_are_exact(tmp_path, dtype):
    def model(image, filters, bias):
        return (
            F.conv2d(image, filters, bias, stride=2, padding=1),
            F.conv2d(image, filters[:, :2], bias, groups=2),
            F.conv2d(image, filters[:, :1], groups=4),
            F.conv_transpose2d(image.long(), filters.long(), stride=2),
            F.conv1d(image[:, :, 0], filters[:, :, 0, :1]),
        )

    shapes = (2, 4, 9, 8), (4, 4, 3, 3), (4,)
    args = [torch.randint(-(1 << 28), 1 << 28, shape).to(dtype) for shape in shapes]
    package = spotweld.load(spotweld.export(model, args, tmp_path / "package"))
    assert_close(package(*args), model(*args), rtol=0, atol=0)
    assert_close(spotweld.compile(model)(*args), model(*args), rtol=0, atol=0)


def test_kernels_that_swap_rows_and_columns(tmp_path):
    def model(x, points):
        return x.cumsum(1), points.mean(0)

    args = torch.randn(1, 1100, 70), torch.randn(40_000, 3)
    package = spotweld.load(spotweld.export(model, args, tmp_path / "package"))
    assert_close(package(*args), model(*args))


def test_one_hot_checks_its_labels(tmp_path):
    def model(labels, gates):
        return F.one_hot(labels, 5) * gates

    labels, gates = torch.randint(5, (3, 20)), torch.randn(5)
    shapes = {0: Dim.DYNAMIC}, None
    package = spotweld.load(
        spotweld.export(model, (labels, gates), tmp_path, dynamic_shapes=shapes)
    )
    assert_close(package(labels, gates), model(labels, gates))
    for wrong in (-1, 5):
        labels[2, 7] = wrong
        with pytest.raises(spotweld.SpotweldError, match="index out of range"):
            package(labels, gates)


@pytest.mark.parametrize("factor", [0.5, 1.5, 0.7])
def test_sizes_scaled_by_fractions_in_a_block_under_autocast(tmp_path, factor):
    def model(x):
        with torch.autocast("cpu", enabled=False):
            return F.interpolate(x, scale_factor=factor, mode="linear")

    def export():
        shapes = ({2: Dim.AUTO},)
        return spotweld.export(model, (torch.ones(1, 2, 8),), tmp_path, dynamic_shapes=shapes)

    if factor == 0.7:  # its products round
        with pytest.raises(ExportError, match="scale sizes with integers"):
            export()
        return
    package = spotweld.load(export())
    for x in (torch.randn(1, 2, 9), torch.randn(1, 2, 40)):
        assert_close(package(x), model(x))


def test_a_composite_under_autocast_gives_eagers_type(tmp_path):
    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.einsum("nc,hdc->nhd", x, weight)

    args = torch.randint(4, (14, 4)).float(), torch.randint(4, (3, 2, 4)).float()
    assert_close(spotweld.load(spotweld.export(model, args, tmp_path))(*args), model(*args))


def test_a_size_that_tracing_fixes_after_all(tmp_path):
    def model(x, mean, variance):
        return F.batch_norm(x, mean.detach(), variance.detach().abs_(), training=True)

    statistics, shapes = torch.randn(2, 32).half(), ({1: Dim.AUTO, 2: Dim.AUTO}, None, None)
    args = torch.randn(1, 32, 6, 1).half(), *statistics
    package = spotweld.load(spotweld.export(model, args, tmp_path, dynamic_shapes=shapes))
    x = torch.randn(1, 32, 9, 1).half()
    assert_close(package(x, *statistics.clone()), model(x, *statistics), rtol=4e-3, atol=4e-3)


class Resampler(nn.Module):
    def forward(self, *images):
        (x,) = images
        return F.interpolate(x, scale_factor=2.0) / x.shape[2] ** 0.5


def test_fractions_of_sizes_from_an_example_of_size_one(tmp_path):
    shapes = (({0: Dim("batch", max=4), 2: Dim.AUTO},),)
    given = {"dynamic_shapes": shapes, "options": {"tune.radius": 2}}
    with pytest.warns(UserWarning, match=r"do not apply to a package: tune\.radius$"):
        spotweld.export(Resampler(), (torch.ones(1, 2, 4),), tmp_path, **given)
    for x in (torch.randn(1, 2, 3), torch.randn(4, 2, 9)):
        assert_close(spotweld.load(tmp_path)(x), Resampler()(x))


class Branching(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, *xs):
        return -xs[0] if self.condition(xs[0].shape[0]) else xs[0] + 1


def test_what_a_saved_program_assumed_is_checked_or_refused(tmp_path):
    def export(condition):
        shapes = (({0: Dim.AUTO},),)
        program = torch.export.export(Branching(condition), (torch.ones(4),), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / "model.pt2")
        return spotweld.export(torch.export.load(tmp_path / "model.pt2"), tmp_path / "package")

    package = spotweld.load(export(lambda n: n % 3 == 0))
    assert_close(package(torch.zeros(5)), torch.ones(5))
    with pytest.raises(InputError, match=r"needs Mod\(xs_0.shape\[0\], 3\) != 0"):
        package(torch.zeros(6))
    with pytest.raises(ExportError, match=r"tracing assumed .* which a package cannot check"):
        export(lambda n: n / (n + 1) > 0.7)


def test_an_operator_that_torch_leaves_whole_is_taken_apart():
    """As happens to this one on a GPU."""
    graph, norm = fx.Graph(), torch.ops.aten._fused_rms_norm.default
    x, source = torch.randn(3, 4), graph.placeholder("x")
    both = graph.call_function(norm, (source, [4], None, 0.5))
    graph.output(graph.call_function(operator.getitem, (both, 0)))
    source.meta["val"], module = FakeTensorMode().from_tensor(x), fx.GraphModule({}, graph)
    exporting.decompose_the_rest(module, decompositions())
    assert not graph.find_nodes(op="call_function", target=norm)
    assert_close(fx.Interpreter(module).run(x), F.rms_norm(x, [4], eps=0.5))


def test_an_earlier_package_and_the_users_files_survive(tmp_path, monkeypatch):
    def export(model):
        return spotweld.export(model, (x,), tmp_path / "package")

    def interrupt(*_):
        raise KeyboardInterrupt

    x = torch.arange(4.0)
    path = export(lambda x: x + 1)
    earlier = spotweld.load(path)
    for name in ("notes", "run", "kernels/notes"):
        (path / name).write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host_code, "write", interrupt)
        export(lambda x: -x)
    assert torch.equal(spotweld.load(path)(x), x + 1) and list(tmp_path.iterdir()) == [path]
    assert torch.equal(spotweld.load(export(lambda x: -x))(x), -x)
    assert torch.equal(earlier(x), x + 1) and len(list(path.glob("kernels/*.so"))) == 1
    assert all((path / name).read_text() == "mine" for name in ("notes", "run", "kernels/notes"))
    with pytest.raises(ExportError, match="exists and is not a package"):
        spotweld.export(torch.neg, (x,), tmp_path)


def test_hostile_names_stay_text(command, tmp_path):
    scope = {}
    source = "def model(x, given): return {key: x[at] for key, at in given.items()}"
    exec(compile(source, HOSTILE, "exec"), scope)
    args, path = (torch.arange(4.0), {HOSTILE: torch.tensor([3, 0])}), tmp_path / HOSTILE
    spotweld.export(scope["model"], args, path, options={"aot.standalone": True})
    assert_close(spotweld.load(path)(*args), scope["model"](*args))
    inputs, got = tmp_path / "inputs", tmp_path / "got"
    save_file({"x": args[0], f"given.{HOSTILE}": args[1][HOSTILE]}, inputs)
    said = [command("inspect", str(path)), run(path / "run", inputs, "--output", got)]
    said.append(command("run", str(path), str(inputs), "--expect", str(got)))
    assert all(status == 0 and "#error" in text and "\x1b" not in text for status, text in said)


def test_layers_read_their_own_pieces_of_one_vector(tmp_path):
    def model(x, w, gains):
        for gain in gains.chunk(12):
            x = (x @ w).softmax(-1) * gain
        return x

    args = torch.randn(200, 32), torch.randn(32, 32), torch.randn(12 * 32)
    spotweld.export(model, args, tmp_path / "package")
    torch.testing.assert_close(spotweld.load(tmp_path / "package")(*args), model(*args))
