"""What each rank of a distributed test runs. Every scenario compares with one eager process.

    torchrun --standalone --nproc-per-node 2 ranks.py FOLDER [--device cuda] [--mode MODE]

Each rank writes a file to FOLDER for each scenario: empty, or with the error.
"""

import argparse
import copy
import os
import time
import traceback
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import sharded_fusions
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld.cache.building import CachingBuilder
from spotweld.driver.backend import backend
from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Invoke

WIDTH = 16
STEPS = 8 if torch.cuda.is_available() else 3  # a CUDA graph is replayed only after a few
SCENARIOS = {}
ON_REQUEST = {"sweep": sharded_fusions.sweep_of_placements}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Job:
    def __init__(self, device, mode, folder):
        self.device, self.mode, self.folder = device, mode, folder
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.mesh = init_device_mesh(device.type, (self.size,))
        self.executables = []

    @property
    def plans(self):
        return [executable.plan for executable in self.executables]

    def settings(self, **more):
        """For torch.compile, which takes a mode or options, never both."""
        ours = replace(backend, observe=lambda _, executable: self.executables.append(executable))
        strict = {"mode": self.mode} if self.mode else {"options": {"compile.fallback": False}}
        return {"backend": ours, **(more if "options" in more else strict | more)}

    def randn(self, *shape):
        return torch.randn(shape).to(self.device)

    def own(self, tensor, dim=0):
        return tensor.chunk(self.size, dim)[self.rank].contiguous()

    def collectives(self):
        calls = (s.call for plan in self.plans for s in plan.steps if isinstance(s, Invoke))
        return [call.pattern.value for call in calls if call.kind is CallKind.COLLECTIVE]

    def train(self, model, parameters, reference, dim=0, scale=1, steps=STEPS):
        """Each rank gets a share of the batch along `dim`. Its loss is multiplied by `scale`."""
        parameters = list(parameters)
        ours, theirs = (torch.optim.SGD(p, lr=0.01) for p in (parameters, reference.parameters()))
        for _ in range(steps):
            x = self.randn(2 * self.size, 4 * self.size, WIDTH)
            loss, expected = model(self.own(x, dim)).square().mean(), reference(x).square().mean()
            (loss * scale).backward()
            expected.backward()
            dist.all_reduce(loss := loss.detach() / self.size)
            assert_close(loss, expected.detach())
            assert_close(
                [whole(p.grad) for p in parameters], [p.grad for p in reference.parameters()]
            )
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
        self.check_replays()

    def check_replays(self):
        if self.mode == "reduce-overhead":
            replays = [[r.replays for r in each.replayers] for each in self.executables]
            print(f"replays of each CUDA graph: {replays}", flush=True)
            assert any(map(any, replays))


class Block(nn.Module):
    def __init__(self, hidden=2 * WIDTH, checkpointed=False):
        super().__init__()
        self.norm, self.checkpointed = nn.LayerNorm(WIDTH), checkpointed
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def branch(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        self.calls += 1
        if self.checkpointed:
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


def models(job, blocks=2, **settings):
    model = nn.Sequential(*(Block(**settings) for _ in range(blocks))).to(job.device)
    return model, copy.deepcopy(model)


@scenario
def ddp(job):
    model, reference = models(job, hidden=8192)  # a block fills a bucket
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1)
    job.train(torch.compile(wrapped, **job.settings()), model.parameters(), reference)
    assert len(job.plans) > 2, "Dynamo cuts the graph at each bucket"
    assert model[1].calls == STEPS


@scenario
def fsdp2(job):
    model, reference = models(job, blocks=3, checkpointed=True)
    settings = job.settings(fullgraph=True)
    model[0] = torch.compile(model[0], **settings)
    spotweld.compile(model[1:], region="blocks", fullgraph=True, fallback=False, mode=job.mode)
    for block in model:
        fully_shard(block, mesh=job.mesh)
    fully_shard(model, mesh=job.mesh)
    # A CUDA graph waits for addresses to repeat, and those of FSDP's streams depend on timing.
    job.train(model, model.parameters(), reference, steps=4 * STEPS if job.mode else STEPS)
    assert len(job.plans) == 2


@scenario
def tensor_parallel(job):
    model, reference = models(job, blocks=1, checkpointed=True)
    styles = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model[0], job.mesh, styles)
    compiled = torch.compile(model, **job.settings(fullgraph=True))
    job.train(compiled, model.parameters(), reference, dim=1, scale=1 / job.size)
    if job.size > 1:
        gather, scatter = "all_gather", "reduce_scatter"
        assert job.collectives() == [gather, scatter, gather, gather, scatter]


@scenario
def each_collective(job):
    group = dist.group.WORLD

    def function(x, y):
        gathered = funcol.all_gather_tensor(x, 0, group)
        if not torch.compiler.is_compiling():
            gathered = gathered + 0  # waits: in eager, the transfer would race with the next line
        x.mul_(2)
        total, largest = funcol.all_reduce_coalesced([x.T, y + 1], "sum", group)
        dist.all_reduce(y, dist.ReduceOp.MAX)
        return (
            gathered + 1,
            funcol.all_reduce(product := y @ x.T, "sum", group) - product,
            funcol.all_reduce((x.T @ y).T, "sum", group),
            funcol.all_reduce(x - y, "avg" if x.is_cuda else "min", group),
            total.T + largest,
            funcol.reduce_scatter_tensor(x @ y.T, "sum", 0, group),
            funcol.all_to_all_single(y, None, None, group),
            funcol.broadcast(x, job.size - 1, group),
        )

    compiled = torch.compile(function, **job.settings(fullgraph=True, dynamic=True))
    torch.manual_seed(job.rank)
    for rows, columns in ((4, 6), (8, 100), *[(4, 6)] * STEPS):
        ours = [job.randn(rows * job.size, columns) for _ in range(2)]
        theirs = copy.deepcopy(ours)
        results = [x.clone() for x in compiled(*ours)]
        assert_close(results + ours, [x.clone() for x in function(*theirs)] + theirs)
    assert len(job.plans) == 1 and len(job.collectives()) == 9


@scenario
def work_between_collectives(job):
    """Enough of it for CUDA graphs, which must leave the collectives out."""

    def function(x, shards):
        for shard in shards:
            weight = funcol.all_gather_tensor(shard, 0, dist.group.WORLD)
            x = funcol.all_reduce((x @ weight).tanh() @ weight.T, "sum", dist.group.WORLD)
        return x

    compiled = torch.compile(function, **job.settings(fullgraph=True))
    torch.manual_seed(job.rank)
    for _ in range(STEPS):
        args = job.randn(64, 32), [job.randn(32 // job.size, 32) / 8 for _ in range(3)]
        assert_close(compiled(*args), function(*args) + 0)
    job.check_replays()


@scenario
def ranks_with_other_shapes_and_options(job):
    def function(x, weights):
        totals = [funcol.all_reduce(weight, "sum", dist.group.WORLD) for weight in weights]
        return [x @ total for total in reversed(totals)]

    options = {"comm.overlap": job.rank == 0}
    compiled = torch.compile(function, **job.settings(options=options))
    weights, x = [job.randn(8, 8) for _ in range(3)], job.randn(2 + 500 * job.rank, 8)
    assert_close(compiled(x, weights), [x @ weight * job.size for weight in reversed(weights)])


@scenario
def shared_cache(job):
    """Ranks build each kernel once between them, and never take each other's graph."""
    builds, build = [], CachingBuilder.__call__
    options = {"cache.dir": job.folder / "cache"}

    def counted(builder, key, compile_):
        dist.barrier()  # so that all want it at once
        return build(builder, key, lambda: (builds.append(key), time.sleep(0.5), compile_())[-1])

    x = job.randn(4 * job.size, 4)
    with mock.patch.object(CachingBuilder, "__call__", counted):
        compiled = torch.compile(lambda x: x.cosh() + 1, backend="spotweld", options=options)
        assert_close(compiled(x), x.cosh() + 1)
    dist.all_reduce(total := torch.tensor(len(builds), device=job.device))
    assert total == len(list((job.folder / "cache" / "kernels").iterdir())) > 0

    def own_part(x):
        replica = DTensor.from_local(x, job.mesh, [Replicate()])
        return replica.redistribute(placements=[Shard(0)]).to_local() * 2

    for turn in range(job.size):
        if turn == job.rank:
            part = torch.compile(own_part, backend="spotweld", options=options, fullgraph=True)(x)
        dist.barrier()
    assert_close(part, job.own(x) * 2)
    assert len(list((job.folder / "cache" / "graphs").iterdir())) <= 1, "only the first is stored"


scenario(sharded_fusions.the_manuals_fusion)
scenario(sharded_fusions.fusion_of_a_parallel_mlp)
scenario(sharded_fusions.fusion_of_dtensors)


def fail_to_compile(job):
    """The last rank has no compiler, and finds out while a collective is under way."""

    def function(x):
        first = funcol.all_reduce(x, "sum", dist.group.WORLD)
        return funcol.all_reduce(x.sinh(), "sum", dist.group.WORLD), first

    broken = {"build.cxx": "/bin/false", "cache.enabled": False}
    options = broken if job.rank == job.size - 1 else {}
    torch.compile(function, **job.settings(options=options))(torch.ones(4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mode")
    parser.add_argument("--only", help="comma-separated scenarios; `sweep` runs only if named")
    parser.add_argument("--then-fail", action="store_true", help="end with a failing compile")
    settings = parser.parse_args()
    device = torch.device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(
        "gloo" if device.type == "cpu" else "nccl", timeout=timedelta(minutes=20)
    )
    job = Job(device, settings.mode, settings.folder)
    for name in settings.only.split(",") if settings.only else SCENARIOS:
        torch.compiler.reset()
        torch.manual_seed(0)
        job.executables.clear()
        report = settings.folder / f"{name}.{job.rank}"
        try:
            (SCENARIOS | ON_REQUEST)[name](job)
        except Exception:
            report.write_text(traceback.format_exc())
            if job.size > 1:
                raise  # the ranks are out of step
        else:
            report.write_text("")
    if settings.then_fail:
        dist.barrier()
        fail_to_compile(job)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
