"""Replayed calls give what plain ones give, and never touch an earlier result."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from spotweld import torch_shim

GRAPHS = {"cudagraphs.enabled": True}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def layers(x, w):
    return torch.softmax((x @ w).tanh() @ w, -1) @ w + x


def replays(executables):
    return sum(replayer.replays for made in executables for replayer in made.replayers)


def graphs(executables):
    return [
        graph
        for made in executables
        for replayer in made.replayers
        for shape in replayer.shapes.values()
        for graph in shape.graphs.values()
    ]


@pytest.mark.parametrize("rows", [24, 9000], ids=["small", "large"])
def test_results_outlive_later_calls(queued, rows):
    made, w = queued.executables(), queued.randn(32, 32) / 6
    compiled = queued.compile(layers, mode="reduce-overhead")
    inputs = [queued.randn(rows, 32) for _ in range(30)]  # inputs and results may settle in turn
    results = [compiled(x, w) for x in inputs]
    assert_close(results, [layers(x, w) for x in inputs], **CLOSE)
    assert replays(made) >= 6 and len(graphs(made)) == 1
    assert any("a CUDA graph of" in note for note in made[0].notes)


def first_free_allocator(device):
    """Hands out the same memory for as long as no tensor keeps it."""
    blocks = []

    def allocate(shape, strides, dtype):
        free = [block for block in blocks if torch_shim.storage_users(block) == 1]
        if not free:
            blocks.append(torch.empty(shape, dtype=dtype, device=device).untyped_storage())
        block = free[0] if free else blocks[-1]
        return torch.empty(0, dtype=dtype, device=device).set_(block, 0, shape, strides)

    return allocate


def test_kept_results_of_a_library_call_need_one_graph(queued):
    made, w = queued.executables(), queued.randn(32, 32) / 6
    compiled = queued.compile(layers, options=GRAPHS)
    inputs = [queued.randn(9000, 32) for _ in range(30)]
    results = [compiled(inputs[0], w)]
    # A library call leaves the allocated result unused, so its address seems to have settled.
    made[0].replayers[0].allocate = first_free_allocator(queued.device)
    results += [compiled(x, w) for x in inputs[1:]]
    assert_close(results, [layers(x, w) for x in inputs], **CLOSE)
    assert replays(made) >= 20 and len(graphs(made)) == 1


def test_changed_and_replaced_weights_are_seen(queued):
    made = queued.executables()
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Softmax(-1))
    model, x = model.to(queued.device).requires_grad_(False), queued.randn(24, 32)
    compiled = queued.compile(model, options=GRAPHS)
    for step in range(18):
        if step == 5:
            model[0].weight.mul_(2)
        elif step == 8:
            model[0].weight = nn.Parameter(queued.randn(32, 32), requires_grad=False)
        elif step == 13:
            model[2].weight.data = queued.randn(32, 32)
        assert_close(compiled(x), model(x), **CLOSE)
    assert replays(made) >= 6


def test_mutated_inputs_change_in_place(queued):
    def step(cache, count, x, w):
        cache.index_copy_(0, count % 8, layers(x, w)[:1])
        count += 1
        return (cache @ w).sum(0)

    made, w = queued.executables(), queued.randn(32, 32) / 6
    compiled = queued.compile(step, options=GRAPHS)
    ours = [(queued.randn(8, 32), queued.tensor([n])) for n in range(2)]
    theirs = copy.deepcopy(ours)
    for n in range(16):
        x = queued.randn(24, 32)
        assert_close(compiled(*ours[n % 2], x, w), step(*theirs[n % 2], x, w), **CLOSE)
    assert_close(ours, theirs, **CLOSE)
    assert replays(made) >= 4


def test_random_numbers_follow_the_generator(queued):
    def noisy(x, w):
        return layers(F.dropout(x, 0.5), w)

    made, x, w = queued.executables(), queued.randn(24, 32), queued.randn(32, 32) / 6
    draws = []
    for options in (GRAPHS, {}):
        compiled = queued.compile(noisy, options=options)
        torch.manual_seed(3)
        draws.append([compiled(x, w) for _ in range(8)])
    assert_close(*draws, **CLOSE)
    assert replays(made) >= 4 and len({float(draw.sum()) for draw in draws[0]}) == 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32)
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().transpose(1, 2)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).square().mean()


def test_training_matches_eager(queued, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    made, model = queued.executables(), Block().to(queued.device)
    twin = copy.deepcopy(model)
    compiled = queued.compile(model, options=GRAPHS)
    optimisers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin)]
    for _ in range(16):
        batches = [queued.randn(4, 32, 16) for _ in range(2)]
        for forward, optimiser in zip((compiled, twin), optimisers, strict=True):
            optimiser.zero_grad()
            sum(map(forward, batches)).backward()  # two forward passes are alive at once
            optimiser.step()
    assert_close(model.state_dict(), twin.state_dict(), **CLOSE)
    assert all(replays([each]) for each in made) and len(made) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_dropout_replays_its_own_mask(cuda, dtype):
    def attend(x, v, w):
        q = (x @ w).tanh()
        return F.scaled_dot_product_attention(q, q @ w, v * 2, dropout_p=0.5) @ w

    compiled = cuda.compile(attend, options=GRAPHS)
    x, w = cuda.randn(2, 2, 64, 64, dtype=dtype), cuda.randn(64, 64, dtype=dtype) / 8
    v, totals = cuda.leaf(2, 2, 64, 64, dtype=dtype), set()
    for _ in range(12):
        out = compiled(x, v, w)
        (gradient,) = torch.autograd.grad(out, v, out.detach())
        total = out.float().square().sum()  # the result is linear in v
        assert_close((gradient.float() * v).sum(), total, rtol=0.02, atol=0)
        totals.add(total.item())
    assert len(totals) == 12


@pytest.mark.option("cudagraphs.enabled", "cudagraphs.max_graphs")
def test_graphs_are_bounded_in_number(queued):
    made, w = queued.executables(), queued.randn(32, 32) / 6
    compiled = queued.compile(layers, dynamic=True, options={**GRAPHS, "cudagraphs.max_graphs": 2})
    for rows in (20, 21, 22, 23):
        for _ in range(5):
            x = queued.randn(rows, 32)
            assert_close(compiled(x, w), layers(x, w), **CLOSE)
    assert len(graphs(made)) == 2
    for _ in range(40):
        compiled(x, w)
    before = replays(made)
    assert_close(compiled(x, w), layers(x, w), **CLOSE)
    assert len(graphs(made)) == 2 and replays(made) == before + 1


def test_what_cannot_be_recorded_runs_around(queued):
    def fn(x, w):
        y = layers(x, w)
        y = y[y[:, 0] > 0]
        return layers(torch.linalg.inv(y.T @ y + 9 * torch.eye(32, device=x.device)), w), y

    made, w = queued.executables(), queued.randn(32, 32) / 6
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = queued.compile(fn, options={**GRAPHS, "compile.fallback": True})
        for _ in range(8):
            x = queued.randn(24, 32)
            assert_close(compiled(x, w), fn(x, w), **CLOSE)
    notes = "\n".join(made[0].notes)
    assert "its size depends on data" in notes and "it is a fallback" in notes
    assert "test_cuda_graphs.py" in notes and replays(made) >= 8


def test_threads_share_a_graph(queued):
    made, w = queued.executables(), queued.randn(32, 32) / 6
    # With `fullgraph`, threads in torch 2.11 stop later tests from compiling past a graph break.
    options = {**GRAPHS, "compile.fallback": False}
    compiled = torch.compile(layers, backend=queued.backend, options=options)
    inputs = [queued.randn(24, 32) for _ in range(200)]
    compiled(inputs[0], w)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: compiled(x, w), inputs))
    assert_close(results, [layers(x, w) for x in inputs], **CLOSE)
    assert replays(made) > 100


def test_inference_mode_does_not_stick(queued):
    w = queued.randn(32, 32) / 6
    compiled, inputs = queued.compile(layers, options=GRAPHS), []
    for inference in [True] * 5 + [False] * 5:
        inputs.append(queued.randn(24, 32))
        with torch.inference_mode(inference):
            assert_close(compiled(inputs[-1], w), layers(inputs[-1], w), **CLOSE)


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.option("cudagraphs.shared_pool")
def test_shapes_share_a_pool(cuda, shares):
    made, w = cuda.executables(), cuda.randn(32, 32) / 6
    options = {**GRAPHS, "cudagraphs.shared_pool": shares}
    compiled = cuda.compile(layers, dynamic=True, options=options)
    for x in [cuda.randn(24, 32), cuda.randn(40, 32)] * 6:
        assert_close(compiled(x, w), layers(x, w), **CLOSE)
    assert (len({graph.pool for graph in graphs(made)}) == 1) == shares


@pytest.mark.parametrize("options", [{}, GRAPHS, {"streams.extra": 2}])
def test_inside_the_users_own_graph(cuda, options):
    def fn(x, w):
        return layers(x, w) * layers(x.cos(), w)

    x, w = cuda.randn(24, 32), cuda.randn(32, 32) / 6
    compiled, graph = cuda.compile(fn, options=options), torch.cuda.CUDAGraph()
    compiled(x, w)
    with torch.cuda.graph(graph):
        out = compiled(x, w)
    x.normal_()
    graph.replay()
    assert_close(out, fn(x, w), **CLOSE)
