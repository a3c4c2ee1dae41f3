"""`rewrite.freeze`: what follows from weights alone is computed once."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from rewriting import seeing
from support import agree
from torch import nn

from spotweld.runtime.frozen_weights import Preparation
from spotweld.torch_shim import cpu_libraries, storages

FROZEN = {"rewrite.freeze": True}


def convolutional(p):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    return model.to(p.device).eval(), p.randn(2, 8, 9, 9)


class GroupedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 32), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return F.scaled_dot_product_attention(q[:, :2], k, v) + q[:, 2:]


class Scaled(nn.Module):
    """Counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        scale = self.weight.softmax(0)
        return x * scale * self.calls.sqrt(), scale


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@torch.no_grad()
def test_batch_norm_folds_once_for_each_module_of_a_class(device_platform):
    p = device_platform
    compiled = p.compile(lambda model, x: model(x), options=FROZEN)
    pairs = [convolutional(p), convolutional(p)]
    with seeing() as seen:
        for model, x in pairs * 2:
            close(compiled(model, x), model(x))
        model.load_state_dict(pairs[0][0].state_dict())
        close(compiled(model, x), model(x))
    assert len(seen.modules) == seen.rewrites["batch norm folded"] == 1
    assert "sqrt" not in repr([vars(node) for node in seen.graphs[0].nodes])


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
def test_frozen_siblings_of_any_widths_are_one_gemm(device_platform, dynamic):
    p, options = device_platform, FROZEN | {"rewrite.batch_ops": True}
    model, x = GroupedAttention().to(p.device), p.randn(3, 12, 16)
    with seeing() as seen:
        close(p.compile(model, dynamic, options)(x), model(x))
    assert seen.rewrites["sibling matmuls"] == 1 and seen.calls.total() == 2


@torch.inference_mode()
def test_changing_state_is_not_frozen_and_outputs_are_fresh(cpu):
    model, x = Scaled(), cpu.randn(4, 16)
    eager, compiled = copy.deepcopy(model), cpu.compile(model, options=FROZEN)
    with seeing() as seen:
        for _ in range(3):
            close(results := compiled(x), eager(x))
            results[1].zero_()
    assert seen.rewrites["frozen"] == 1


def test_training_is_not_frozen(cpu):
    model, x = convolutional(cpu)
    compiled = cpu.compile(model, options=FROZEN)
    for _ in range(2):
        got, want = (torch.autograd.grad(f(x).sum(), model.parameters()) for f in (compiled, model))
        close(got, want)
        model[1].weight.data.mul_(2)


@torch.no_grad()
def test_quantised_weights_stay_small(cpu):
    model = nn.Module()
    model.register_buffer("weight", torch.randint(-9, 9, (1024, 1024), dtype=torch.int8))
    x = cpu.randn(1024)
    with seeing() as seen:
        got = cpu.compile(lambda x: (model.weight * 0.5 * x).sum(1), options=FROZEN)(x)
    close(got, (model.weight * 0.5 * x).sum(1))
    assert "frozen" not in seen.rewrites


@torch.no_grad()
def test_frozen_values_go_with_their_weights(cpu):
    made = []

    def watch(compilation, run):
        def watched(args):
            made.append(weakref.ref(args[-1]))
            return run(args)

        return watched

    compiled = cpu.compile(lambda model, x: model(x), options=FROZEN)
    with seeing() as seen:
        seen.compiled = watch
        for _ in range(2):
            compiled(Scaled(), cpu.randn(4, 16))
        gc.collect()
        assert made[1]() is None


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_packed_on_the_cpu(cpu, dtype):
    if not cpu_libraries.has_onednn(dtype):
        pytest.skip("oneDNN lacks this type here")
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Linear(7, 12))
    model, x = model.to(dtype), cpu.randn(2, 8, 9, 9, dtype=dtype)
    x[0, 0, 0, 0] = torch.nan
    options = FROZEN | {"rewrite.pack_weights": True, "rewrite.layout": True}
    with seeing() as seen:
        compiled = cpu.compile(model, options=options)
        agree(compiled, model, x)
        assert seen.rewrites["weights packed"] == 2 + cpu_libraries.has_mkl()
        agree(compiled, model, cpu.randn(3, 8, 11, 9, dtype=dtype))


@torch.no_grad()
def test_discarded_weights_are_freed_and_say_so(device_platform):
    p, options = device_platform, {"rewrite.freeze": "discard", "cudagraphs.enabled": True}
    model, x = convolutional(p)
    expected, compiled = model(x), p.compile(model, options=options)
    for _ in range(4):
        close(compiled(x), expected)
    if p.name == "cpu":
        return close(model(x), expected)
    assert model[0].weight.untyped_storage().nbytes() == 0
    for use in (lambda: model(x), lambda: model[0].weight + 1):
        with pytest.raises(RuntimeError, match=r"rewrite\.freeze"):
            use()


@pytest.fixture
def preparations(monkeypatch):
    """Gets an entry each time that frozen values are computed."""
    made, prepare = [], Preparation._prepare
    monkeypatch.setattr(Preparation, "_prepare", lambda *args: made.append(1) or prepare(*args))
    return made


def optimised(kind, **settings):
    def step(model, x):
        with torch.enable_grad():
            model(x).square().sum().backward()
        kind(model.parameters(), lr=0.001, **settings).step()

    return step


def new_statistics(model, x):
    model.train()(x * 3 + 1)
    model.eval()


def compiled_statistics(model, x):
    torch.compile(model[1].train(), backend="spotweld")(x * 3 + 1)
    model.eval()


def assigned(model, _):
    model[0].weight.data = model[0].weight.data * 2


def reallocated(model, _):
    weight, storage = model[0].weight, model[0].weight.untyped_storage()
    doubled, size = weight * 2, storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    weight.data.copy_(doubled)


WRITES = {
    "fused AdamW": optimised(torch.optim.AdamW, fused=True),
    "fused SGD": optimised(torch.optim.SGD, fused=True),
    "foreach": lambda model, _: torch._foreach_mul_(list(model.parameters()), 1.5),
    "statistics": new_statistics,
    "compiled statistics": compiled_statistics,
    "data": lambda model, _: model[0].weight.data[3, 2, 1].add_(5),
    "assigned": assigned,
    "reallocated": reallocated,
}


@torch.no_grad()
@pytest.mark.parametrize("has_cuda_graphs", [False, True])
def test_writes_that_torch_does_not_count_are_seen(device_platform, preparations, has_cuda_graphs):
    p = device_platform
    model, x = convolutional(p)
    compiled = p.compile(model, options=FROZEN | {"cudagraphs.enabled": has_cuda_graphs})
    compiled(x)
    for name, write in WRITES.items():
        write(model, x)
        expected = copy.deepcopy(model)(x)
        preparations.clear()
        for _ in range(3):
            close(compiled(x), expected)
        assert len(preparations) == 1, name


def test_watching_a_gpu_leaves_the_multi_tensor_operators_as_they_are():
    def steps():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 4)
        for fused in (False, True):
            model(torch.ones(3)).sum().backward()
            torch.optim.AdamW(model.parameters(), foreach=not fused, fused=fused).step()
        tensors = [model.weight.detach(), torch.ones(2, dtype=torch.float16)]
        torch._foreach_mul_(tensors, [0.1, 3])
        torch._foreach_add_(tensors, tensors, alpha=0.5)
        torch._foreach_mul_([torch.eye(2).to_sparse(), torch.empty(2, device="meta")], 2)
        torch.compile(lambda xs: torch._foreach_div_(xs, 7), backend="spotweld")(tensors)
        return tensors

    expected = steps()
    storages.expose_hidden_writes()
    torch.compiler.reset()
    torch.testing.assert_close(steps(), expected, rtol=0, atol=0)


def test_writes_to_inference_tensors_are_seen(device_platform):
    with torch.inference_mode():
        model, x = convolutional(device_platform)
        compiled = device_platform.compile(model, options=FROZEN)
        compiled(x)
        model[0].weight.mul_(2)
        close(compiled(x), model(x))


@torch.no_grad()
def test_each_graph_of_a_weight_sees_a_write_and_no_read(device_platform, preparations):
    p = device_platform
    weight, x = nn.Parameter(p.randn(16)), p.randn(4, 16)
    functions = (
        lambda x: x * weight.softmax(0),
        lambda x: x * weight.cumsum(0) + x * weight,
        lambda x: x.mul_(1) + weight,
    )
    compiled = [p.compile(function, options=FROZEN) for function in functions]
    for round in range(1, 4):
        expected = [function(x) for function in functions]
        for run, result in [*zip(compiled, expected, strict=True)] * 3:
            close(run(x), result)
        assert len(preparations) == 2 * round
        weight.data.add_(x[0])


@torch.no_grad()
def test_weights_that_are_swapped_back_and_forth(cpu):
    flat, x = cpu.randn(2, 16), cpu.randn(4, 16)
    weight, other = nn.Parameter(flat[0]), cpu.randn(16)
    compiled = cpu.compile(lambda x: x * weight.softmax(0), options=FROZEN)
    for data in (flat[0], other, flat[0], flat[1], other):
        weight.data = data
        close(compiled(x), x * data.softmax(0))


@torch.no_grad()
@pytest.mark.parametrize("is_shared_at_first", [False, True])
def test_writes_through_numpy_are_seen(cpu, is_shared_at_first):
    weight, x = nn.Parameter(cpu.randn(16)), cpu.randn(4, 16)
    compiled = cpu.compile(lambda x: x * weight.softmax(0), options=FROZEN)
    if not is_shared_at_first:
        compiled(x)
    array = weight.detach().numpy()
    with pytest.warns(match="leaves out 1") if is_shared_at_first else nullcontext():
        compiled(x)
    for at in range(3):
        array[at] += 2
        close(compiled(x), x * weight.softmax(0))


@torch.no_grad()
def test_a_weight_that_outlives_discarded_ones_may_be_read_but_not_written(cuda):
    first, second = (nn.Parameter(cuda.randn(16)) for _ in range(2))
    x, options = cuda.randn(4, 16), {"rewrite.freeze": "discard"}

    def fn(x):
        return x * (first * second).softmax(0) + x * second

    expected, compiled = fn(x), cuda.compile(fn, options=options)
    for _ in range(3):
        close(compiled(x), expected)
        second.data_ptr()
    second.data.mul_(2)
    with pytest.raises(RuntimeError, match=r"rewrite\.freeze"):
        compiled(x)


GROWTHS = {
    "resize_": lambda x: x.resize_(100),
    "resize_as_": lambda x: x.resize_as_(x.new_empty(100)),
    "operator": lambda x: torch.ops.aten.resize_(x, [100]),
    "out": lambda x: torch.add(x.new_ones(100), 1, out=x.resize_(0)),
    "cat": lambda x: torch.cat([x.new_ones(50)] * 2, out=x.resize_(0)),
    "set_": lambda x: x.set_(x.untyped_storage(), 0, (100,), (1,)),
    "set_ of another": lambda x: x.new_empty(0).set_(x.untyped_storage(), 0, (100,), (1,)),
}


@torch.no_grad()
@pytest.mark.parametrize("how", GROWTHS)
def test_a_frozen_weight_can_grow(device_platform, how):
    model, x = convolutional(device_platform)
    compiled = device_platform.compile(model, options=FROZEN)
    compiled(x)
    GROWTHS[how](model[0].bias.data).fill_(2)
    GROWTHS[how](model[1].running_mean).fill_(3).resize_(8)
    torch.testing.assert_close(compiled(x), copy.deepcopy(model)(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_weight_that_has_grown_is_frozen_and_watched_again(
    device_platform, preparations, dynamic
):
    p = device_platform
    weight = nn.Parameter(p.randn(16), requires_grad=False)
    compiled = p.compile(lambda x: x * weight.softmax(0), dynamic, FROZEN)
    changes = (
        lambda: None,
        lambda: torch.mul(p.randn(40), 2, out=weight.resize_(0)),
        lambda: weight.untyped_storage().resize_(4000),  # with no write after it
        lambda: weight.data[3].add_(1),
    )
    for change in changes:
        change()
        preparations.clear()
        x = p.randn(4, len(weight))
        for _ in range(2):
            close(compiled(x), x * weight.softmax(0))
        assert len(preparations) == 1
