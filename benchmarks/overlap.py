"""A training step whose weights are sharded, with communication overlapped and not.

    torchrun --standalone --nproc-per-node 2 benchmarks/overlap.py [--device cuda]
    python benchmarks/overlap.py --estimate

The first measures. The second needs no GPU, and prints what the cost model expects of many.
"""

import argparse
import os
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld.frontend.decompositions import decompositions
from spotweld.frontend.translate import translate
from spotweld.ir.rewriter import rewrite
from spotweld.options import resolve
from spotweld.passes.comm import overlap
from spotweld.passes.comm.cost_model import compute_seconds
from spotweld.passes.pipeline import plan_graph

ROUNDS = 11


def block(x, up, down):
    return x + F.linear(F.gelu(F.linear(F.rms_norm(x, x.shape[-1:]), up)), down)


def loss_of(x, shards):
    """Each block gathers its weights, and so the backward pass scatters their gradients."""
    for pair in shards:
        x = block(x, *(funcol.all_gather_tensor_autograd(w, 0, dist.group.WORLD) for w in pair))
    return x.float().square().mean()


def arguments(tokens, width, blocks, make):
    shapes = [(4 * width, width), (width, 4 * width)]
    count = dist.get_world_size()
    shards = [[make(rows // count, columns) for rows, columns in shapes] for _ in range(blocks)]
    return make(tokens, width).detach(), shards


def step(function, x, shards):
    loss = function(x, shards)
    return loss, *torch.autograd.grad(loss, [w for pair in shards for w in pair])


def measure(settings):
    device = torch.device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    def make(*shape):
        return (torch.randn(shape, device=device) / shape[1] ** 0.5).requires_grad_()

    args = arguments(settings.tokens, settings.width, settings.blocks, make)
    functions = {"eager": loss_of}
    for name, is_on in (("overlap off", False), ("overlap on", True)):
        options = {"comm.overlap": is_on, "compile.fallback": False}
        functions[name] = torch.compile(loss_of, backend="spotweld", options=options)
        torch.testing.assert_close(step(functions[name], *args), step(loss_of, *args))
    samples = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            dist.barrier()
            began = time.perf_counter()
            step(function, *args)
            torch.get_device_module(device).synchronize()
            samples[name].append((time.perf_counter() - began) * 1e3)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks of {torch.get_num_threads()} threads; ms a step")
        for name, times in samples.items():
            low, median, high = statistics.quantiles(times)
            print(f"{name:12} {median:8.1f} (quartiles {low:.1f} to {high:.1f})")
    dist.destroy_process_group()


def estimated(graph, is_on):
    options, made = resolve(None, {"comm.overlap": is_on}), {}
    plan_graph(graph, options, made.__setitem__)
    units = overlap.overlap_collectives(made["staging"], made["grouping"], options.comm)
    # The units run by their orders, and the transfers take turns on one link.
    waits, ends = overlap.wait_of_each(units), {}
    compute = communication = clock = link = 0.0
    for unit in sorted(units, key=lambda unit: unit.order):
        if unit in waits:
            seconds = overlap.seconds_between(unit, waits[unit], options.comm)
            link = ends[waits[unit]] = max(link, clock) + seconds
            communication += seconds
        else:
            seconds = compute_seconds(unit)
            clock = max(clock, ends.get(unit, 0.0)) + seconds
            compute += seconds
    return SimpleNamespace(compute=compute, communication=communication, total=clock)


def estimate():
    """Traces one rank of a job that does not exist, forward and backward as one graph."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def make(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    def on_a_gpu(builder, node, inputs):
        return builder.add(replace(node, inputs=inputs, device="cuda:0"))

    print("Estimates, in ms a step: 8 blocks of width 4096 in bfloat16, 8 GPUs in a node")
    for count in (8, 64):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
        for tokens in (2048, 8192):
            trace = make_fx(lambda *args: step(loss_of, *args), decompositions(), "fake")
            graph = rewrite(
                translate(trace(*arguments(tokens, 4096, 8, make)), resolve(None, None)), on_a_gpu
            )
            off, on = estimated(graph, False), estimated(graph, True)
            parts = f"compute {on.compute * 1e3:.1f}, communication {on.communication * 1e3:.1f}"
            totals = f"overlap off {off.total * 1e3:.1f}, on {on.total * 1e3:.1f}"
            print(f"{count} GPUs, {tokens} tokens each: {parts}; {totals}")
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--blocks", type=int, default=6)
    settings = parser.parse_args()
    estimate() if settings.estimate else measure(settings)
