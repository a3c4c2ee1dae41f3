"""Packages for GPUs: compiled without one, run on a stand-in for the driver, and on hardware."""

import copy
import json
import subprocess
import threading

import pytest
import torch
import torch.nn.functional as F
from packages import c_environment
from safetensors.torch import save_file
from shim import packages as stand_in
from support import short_name
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import spotweld

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
BATCH, LENGTH = Dim("batch", min=1, max=64), Dim("length", min=2, max=512)
# Of a result's norm. cuDNN may round float32 to TF32.
ALLOWED = {BF16: 2e-2, F16: 3e-3, F32: 2e-3, F64: 1e-12}


class Encoder(nn.Module):
    def forward(self, image, filters):
        x = F.conv2d(image, filters, padding=1).flatten(2).mT[:, None]
        mask = (torch.arange(x.shape[2]) >= 0)[:, None].expand(x.shape[0], 1, -1, x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, mask) @ filters[:, :, 0, 0]


def test_a_named_architecture_needs_no_gpu(tmp_path):
    args = torch.ones(1, 8, 6, 6, dtype=BF16), torch.ones(64, 8, 3, 3, dtype=BF16)
    options = {"aot.target": "sm_86"}
    spotweld.export(Encoder(), args, tmp_path, dynamic_shapes=({0: BATCH}, None), options=options)
    manifest, program = (
        json.loads((tmp_path / name).read_text()) for name in ("manifest.json", "program.json")
    )
    assert manifest["target"]["arch"] == 86 and manifest["libraries"] == ["cublasLt", "cudnn"]
    assert all(b"sm_86" in (tmp_path / own["file"]).read_bytes() for own in program["binaries"])
    calls = [step for step in program["calls"]["steps"] if isinstance(step, dict)]
    assert [len(call.get("operands", ())) for call in calls] == [3, 4, 0]  # no mask is read
    with pytest.raises(spotweld.OptionError, match="must be cpu or one of sm_80"):
        spotweld.export(Encoder(), args, tmp_path, options={"aot.target": "sm_70"})


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.randn(5), requires_grad=False)

    def forward(self, x):
        return (x * self.scales.exp().sum()).softmax(1)


def test_variants_graphs_and_new_weights_on_a_stand_in(tmp_path):
    models, shapes = [Scaled(), Scaled()], ({0: Dim("rows", max=4), 1: Dim("columns", max=3000)},)
    xs = [torch.randn(shape) for shape in ((2, 16), (1, 1), (3, 2999), (2, 16))]
    path, requests = tmp_path / "package", [("inputs", {"x": x}) for x in xs]
    stand_in.export(models[0], (xs[0],), path, shapes)
    got = stand_in.serve(path, *requests[:3], ("weights", models[1].state_dict()), requests[3])
    torch.testing.assert_close(got, [[models[at // 3](x)] for at, x in enumerate(xs)])
    with pytest.raises(RuntimeError, match=r"is for sm_90, but GPU 0 \(Stand-in\) is sm_80"):
        stand_in.serve(path, major=8)


@pytest.mark.parametrize("most_bins", [300, 20_000, None])
def test_a_table_of_any_size_gets_every_term(tmp_path, most_bins):
    def model(table, picks):
        return table.index_add(0, picks, picks.float())

    sizes = (9, 5001), (300, 2), (most_bins or 40_000, 70_001)
    calls = [{"table": torch.ones(n), "picks": torch.randint(n, (count,))} for n, count in sizes]
    shapes = {0: Dim("bins", min=2, max=most_bins)}, {0: Dim("count", min=2, max=1 << 20)}
    stand_in.export(model, tuple(calls[0].values()), tmp_path / "package", shapes)
    got = stand_in.serve(tmp_path / "package", *(("inputs", call) for call in calls))
    torch.testing.assert_close(got, [[model(**call)] for call in calls])


def test_rows_may_be_longer_than_any_class_of_sizes(tmp_path):
    def model(x):
        return x.sum(1), x.argmax(1)

    path, xs = tmp_path / "package", [torch.rand(2, length) for length in (16, 4100, 9001)]
    stand_in.export(model, (xs[0],), path, ({1: Dim("columns", min=2)},))
    got = stand_in.serve(path, *(("inputs", {"x": x}) for x in xs))
    torch.testing.assert_close(got, [list(model(x)) for x in xs])


def test_a_context_without_room_for_clusters_gets_other_variants(tmp_path):
    def model(x):
        return x.softmax(1)

    path, xs = tmp_path / "package", [torch.randn(1, 40_000), torch.randn(1, 33_001)]
    stand_in.export(model, (xs[0],), path, ({1: Dim("columns", min=33_000, max=40_000)},))
    got = stand_in.serve(path, *(("inputs", {"x": x}) for x in xs), cluster=1)
    torch.testing.assert_close(got, [[model(x)] for x in xs], rtol=1e-4, atol=0)


def test_quantised_weights_with_few_rows_on_a_stand_in(tmp_path):
    def model(x, w):
        return F.linear(x.half(), w.half()).float().relu()

    path, w = tmp_path / "package", torch.randint(-4, 5, (72, 320), dtype=torch.int8)
    xs = [torch.randint(-1, 2, (rows, 320)).float() for rows in (5, 1, 11)]
    stand_in.export(model, (xs[0], w), path, ({0: Dim("rows", min=1, max=16)}, None))
    assert any(b"SkinnySums" in file.read_bytes() for file in path.rglob("*") if file.is_file())
    got = stand_in.serve(path, *(("inputs", {"x": x, "w": w}) for x in xs))
    torch.testing.assert_close(got, [[model(x, w)] for x in xs], rtol=0, atol=0)


def assert_near(package, model, *args):
    """Three calls: a plain one, one that may be recorded, and one that may be replayed."""
    wide = copy.deepcopy(model).double() if isinstance(model, nn.Module) else model
    doubled = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args
    )
    with torch.no_grad():
        exact = tree_leaves(wide(*doubled))
    for _ in range(3):
        results = tree_leaves(package(*args))
        assert [x.shape for x in results] == [x.shape for x in exact]
        pairs = zip(results, exact, strict=True)
        shares = [float((x - y).norm() / y.norm()) / ALLOWED[x.dtype] for x, y in pairs]
        assert all(share < 1 for share in shares), (shares, [x.shape for x in args])
        del results, pairs


def packaged(path, model, *args, shapes=None, **options):
    spotweld.export(model, args, path / "package", dynamic_shapes=shapes, options=options)
    return spotweld.load(path / "package", cuda_graphs=True)


def perceptron(width=64):
    layers = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
    return nn.Sequential(nn.RMSNorm(width), *layers, nn.Softmax(-1)).eval()


@pytest.mark.parametrize("dtype", [BF16, F32], ids=short_name)
def test_gemms_serve_every_batch(cuda, tmp_path, dtype):
    model = perceptron().to(cuda.device, dtype)
    package = packaged(tmp_path, model, cuda.randn(2, 5, 64, dtype=dtype), shapes=({0: BATCH},))
    for batch in (2, 1, 7, 64):
        assert_near(package, model, cuda.randn(batch, 5, 64, dtype=dtype))
    assert_near(package, model, cuda.randn(641, dtype=dtype)[1:].view(2, 5, 64))  # not aligned
    with pytest.raises(spotweld.InputError, match="must be on cuda:0, but is on cpu"):
        package(torch.zeros(2, 5, 64, dtype=dtype))


def test_kernels_serve_sizes_without_a_bound(cuda, tmp_path):
    def model(x):
        return x.softmax(1), x.square().sum(0), x.t().contiguous() + 1, x.square().mean()

    shapes = ({0: Dim("rows", min=1, max=4096), 1: Dim("columns")},)
    package = packaged(tmp_path, model, cuda.randn(24, 40), shapes=shapes)
    for shape in ((24, 40), (1, 1), (3, 1001), (4096, 8), (777, 264), (2, 300_007)):
        assert_near(package, model, cuda.randn(*shape))


def attend(q, k, v, mask=None, **how):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, **how)


ATTENTION = {
    "plain": (BF16, 4, 64, lambda q, k, v: attend(q, k, v)),
    "causal": (F16, 4, 128, lambda q, k, v: attend(q, k, v, is_causal=True, scale=0.2)),
    "grouped": (BF16, 2, 64, lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True)),
    "one_query": (BF16, 4, 64, lambda q, k, v: attend(q[:, :1], k, v)),
    "padding": (BF16, 4, 32, lambda q, k, v: attend(q, k, v, k[:, None, None, :, 0, 0] > -0.5)),
    "hidden_rows": (BF16, 4, 64, lambda q, k, v: attend(q, k, v, hiding_rows(q, k))),
    "float32": (F32, 4, 24, lambda q, k, v: attend(q, k, v, is_causal=True)),
}


def hiding_rows(q, k):
    return (q[:, None, :, :1, 0] > -0.5) & (k[:, None, None, :, 0, 0] > -1)


@pytest.mark.parametrize("is_generated", ["auto", False])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(cuda, tmp_path, name, is_generated):
    dtype, key_heads, width, model = ATTENTION[name]

    def operands(batch, length):
        return [cuda.randn(batch, length, n, width, dtype=dtype) for n in (4, key_heads, key_heads)]

    shapes, options = [{0: BATCH, 1: LENGTH}] * 3, {"fusion.attention": is_generated}
    package = packaged(tmp_path, model, *operands(2, 128), shapes=shapes, **options)
    for sizes in ((2, 128), (1, 37)):
        assert_near(package, model, *operands(*sizes))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(16)

    def forward(self, x):
        return (self.second(self.norm(self.first(x)).relu()) + x).relu()


CONVOLUTIONS = {
    "stem": (BF16, (3, 33, 31), lambda: nn.Conv2d(3, 16, 7, 2, 3)),
    "residual": (BF16, (16, 14, 14), Residual),
    "residual_float32": (F32, (16, 9, 14), Residual),
    "depthwise": (F16, (24, 9, 9), lambda: nn.Conv2d(24, 24, 3, padding=2, dilation=2, groups=24)),
    "line": (F32, (5, 50), lambda: nn.Conv1d(5, 7, 4, 2)),
    "volume": (BF16, (8, 5, 6, 7), lambda: nn.Conv3d(8, 16, 3, groups=2)),
    "transposed": (F16, (8, 7, 7), lambda: nn.ConvTranspose2d(8, 8, 4, 2, 1)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(cuda, tmp_path, name):
    dtype, shape, make = CONVOLUTIONS[name]
    model = make().to(cuda.device, dtype).eval()
    package = packaged(tmp_path, model, cuda.randn(4, *shape, dtype=dtype), shapes=({0: BATCH},))
    for batch in (4, 1):
        assert_near(package, model, cuda.randn(batch, *shape, dtype=dtype))


def test_an_integer_convolution_is_exact(cuda, tmp_path):
    def model(image, filters):
        return torch.conv2d(image, filters, padding=1)

    args = [torch.randint(1 << 28, shape) for shape in ((2, 4, 9, 8), (6, 4, 3, 3))]
    on_gpu = [x.to(cuda.device) for x in args]
    package = packaged(tmp_path, model, *on_gpu)
    assert torch.equal(package(*on_gpu).cpu(), model(*args))


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_weights_change_under_calls_on_several_streams(cuda, tmp_path, cuda_graphs):
    models, x = [Residual().to(cuda.device).eval() for _ in range(2)], cuda.randn(8, 16, 32, 32)
    models[1].norm.running_var.fill_(4)
    spotweld.export(models[0], (x,), tmp_path / "package")
    package, wanted = spotweld.load(tmp_path / "package", cuda_graphs=cuda_graphs), []
    for model in models:
        package.replace_weights(model.state_dict())
        assert_near(package, model, x)
        wanted.append(package(x))
    torch.cuda.synchronize()
    seen, done = [], threading.Event()

    def serve():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                results = [package(x) for _ in range(3)]
                seen.extend(tuple(torch.equal(y, own) for own in wanted) for y in results)

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(20):
            package.replace_weights(models[turn % 2].state_dict())
            done.wait(0.02)
    finally:
        done.set()
    for thread in threads:
        thread.join()
    assert set(seen) == {(True, False), (False, True)}


class Foreign:
    """An array of some other library."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_a_package_from_the_cpus_tensors_runs_on_the_gpu(cuda, tmp_path):
    def model(q, image):
        return attend(q, q, q) * 2, F.conv2d(image, image[:, :, :3, :3]).relu()

    args = torch.randn(2, 40, 4, 64).bfloat16(), torch.randn(8, 8, 12, 12).bfloat16()
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    package = packaged(tmp_path, model, *args, **{"aot.target": target, "aot.standalone": True})
    moved = [x.to(cuda.device) for x in args]
    assert_near(package, model, *moved)
    assert_near(lambda *xs: [*map(torch.from_dlpack, package(*map(Foreign, xs)))], model, *moved)

    save_file(dict(zip(("q", "image"), args, strict=True)), tmp_path / "inputs")
    results = {f"output.{n}": x.contiguous() for n, x in enumerate(model(*args))}
    save_file(results, tmp_path / "wanted")
    command = [package.path / "run", tmp_path / "inputs", "--expect", tmp_path / "wanted"]
    command += ["--cuda-graphs", "--benchmark", "5"]
    done = subprocess.run(command, env=c_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("matches")) == (0, 2), done
    with pytest.raises(spotweld.PackageError, match="there is no GPU 99"):
        spotweld.load(package.path, gpu=99)


@pytest.mark.parametrize("dtype", [F16, F32], ids=short_name)
@pytest.mark.parametrize("name", ["convolution", "residual", "gemm"])
def test_a_librarys_relu_keeps_nan(cuda, tmp_path, name, dtype):
    if name == "gemm":
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(cuda.device, dtype)
        x = cuda.randn(512, 64, dtype=dtype)
    else:
        model = Residual() if name == "residual" else nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU())
        model = model.to(cuda.device, dtype, memory_format=torch.channels_last).eval()
        x = cuda.randn(4, 16, 16, 16, dtype=dtype).contiguous(memory_format=torch.channels_last)
    package = packaged(tmp_path, model, x)
    x[(3,) * x.dim()] = torch.nan
    assert torch.equal(package(x).isnan(), model(x).isnan())


@pytest.mark.parametrize("dtype", [BF16, F32], ids=short_name)
def test_sizes_that_are_empty_in_some_calls(cuda, tmp_path, dtype):
    def model(a, bias, image):
        stacked = a.expand(3, -1, -1)
        return (
            torch.addmm(bias, a.t(), a), a.t() @ a, stacked.mT @ stacked,
            F.conv2d(image, bias.view(8, 8, 1, 1).expand(-1, -1, 3, 3)).sum(0),
        )  # fmt: skip

    def operands(n):
        shapes = (n, 64), (64,), (n, 8, 5, 5)
        return [cuda.randn(*shape).sign().to(dtype) for shape in shapes]

    rows = {0: Dim("rows", min=0, max=16)}
    package = packaged(tmp_path, model, *operands(4), shapes=(rows, None, rows))
    for args in map(operands, (0, 0, 0, 1, 3)):
        torch.testing.assert_close(package(*args), model(*args))


def test_trying_size_one_with_the_examples_indices_spares_the_device(cuda, tmp_path):
    def model(x, at):
        return x.gather(0, at) + x[at] + x.index_select(0, at)

    x, at = cuda.randn(8), torch.tensor([7, 0], device=cuda.device)
    package = packaged(tmp_path, model, x, at, shapes=({0: BATCH}, None))
    torch.testing.assert_close(package(x[:1], at * 0), model(x[:1], at * 0))


def test_autocast(cuda, tmp_path):
    model, x = perceptron().to(cuda.device), cuda.randn(2, 5, 64)
    with torch.autocast("cuda", BF16), torch.no_grad():
        package, wanted = packaged(tmp_path, model, x, shapes=({0: BATCH},)), model(x)
    torch.testing.assert_close(package(x), wanted, rtol=3e-2, atol=1e-3)


def test_the_temporaries_of_a_large_call_are_given_back(cuda, tmp_path):
    model, shapes = perceptron().to(cuda.device), ({0: Dim("rows", min=1)},)
    package = packaged(tmp_path, model, cuda.randn(8, 64), shapes=shapes)
    large = cuda.randn(1 << 21, 64)
    assert_near(package, model, large[:8])
    spare = torch.empty_like(large)  # for the result, in torch's own cache
    del spare
    free = torch.cuda.mem_get_info()[0]
    for calls in (1, 5):
        for _ in range(calls):
            package(large)
        for _ in range(8):
            assert_near(package, model, large[:8])
        assert free - torch.cuda.mem_get_info()[0] < 1 << 30
