"""Scenarios of ranks.py for spotweld.fusion on a mesh."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from spotweld.fusion import (
    DataType,
    DeviceMesh,
    FusionDefinition,
    FusionError,
    ParallelType,
    execute_with_dtensors,
    multidevice,
    ops,
)
from spotweld.fusion.reference import evaluate
from spotweld.fusion.specialization import Definition
from spotweld.ir.graph import Collective

X = ParallelType.mesh_x


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )


def patterns(fd):
    nodes = fd.fec._programs.latest.specialization.graph.nodes
    return [node.pattern.value for node in nodes if isinstance(node, Collective)]


def shard(tensor, mesh, dim):
    tensor.set_device_mesh(mesh)
    tensor.outer_split(dim, mesh.size)
    tensor.axis(dim).parallelize(X)


def the_manuals_fusion(job):
    text = (ROOT / "docs" / "distributed.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1], scope := {})
    assert patterns(scope["fd"]) == ["reduce_scatter"]


def fusion_of_a_parallel_mlp(job):
    """As a program for nvFuser has it: the definition is sharded, and the arguments are parts."""
    mesh = DeviceMesh(torch.arange(multidevice.Communicator.instance().size()))
    with FusionDefinition() as fd:
        x, up, down = (fd.define_tensor([-1, -1]) for _ in range(3))
        bias, total = fd.define_tensor([8]), fd.define_tensor([-1, 8])
        hidden = ops.relu(ops.linear(x, up))
        y = ops.linear(hidden, down, bias) + x
        fd.add_output(y)
        fd.add_output(hidden)
        fd.add_output(ops.sum(hidden, 1) / hidden.size(1))
        fd.add_output(ops.segment_set(total) + 1, total)
        for tensor, dim in ((x, 0), (up, 0), (down, 1), (y, 0), (total, 1)):
            shard(tensor, mesh, dim)
    exec(repr(fd), scope := {"FusionDefinition": FusionDefinition, "DataType": DataType})
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    assert again.fusion == fd.fusion
    for rows in (2 * job.size, 5 * job.size):
        whole = [job.randn(*shape) for shape in ((rows, 8), (12, 8), (8, 12), (8,), (rows, 8))]
        parts = [
            t if tv is bias else multidevice.shard_tensor(t, tv).clone()
            for t, tv in zip(whole, fd.fusion.inputs(), strict=True)
        ]
        inner = F.linear(*whole[:2]).relu()
        expected = [job.own(F.linear(inner, *whole[2:4]) + whole[0]), job.own(inner, 1)]
        assert_close(fd.execute(parts), [*expected, inner.mean(1)])
        assert_close(parts[4], mesh.shard_tensor(whole[4] + 1, 1))
    assert len(fd.fec._programs.all) == 1
    assert patterns(fd) == ["all_gather", "reduce_scatter", "all_reduce"]
    assert [s.axis_sharded_on(X) for s in fd.fec.get_output_shardings()] == [0, 1, -1]
    assert_close(multidevice.MultiDeviceExecutor(again.fusion).run(parts)[:2], expected)
    if job.size > 1:
        with pytest.raises(
            FusionError, match=r"input 4 must be this rank's part, of shape \[-1, 4"
        ):
            fd.execute([*parts[:4], whole[4]])


# With x of shape (4, 6, 8) and sharded along its middle, where each result must be sharded.
CASES = {
    "pointwise": (lambda x, w, i: ops.where(x > 0, x * ops.select(w, 0, 0), x.size(1)), 1),
    "softmax": (lambda x, w, i: ops.exp(x - ops.max(x, 2, True)) / ops.sum(x * x, 2, True), 1),
    "sum": (lambda x, w, i: ops.sum(x, [0, 1]), None),
    "max": (lambda x, w, i: ops.max(ops.log(x + 2), 1, True), None),
    "variance": (lambda x, w, i: ops.var_mean(x, [1])[0], None),
    "kept": (lambda x, w, i: ops.welford(x, [0])[1], 0),
    "scan": (lambda x, w, i: ops.cumsum(x, 1), None),
    "merged": (lambda x, w, i: ops.reshape(x, [x.size(0), -1]), 1),
    "split": (lambda x, w, i: ops.reshape(x, [2, 2, 2, 3, -1]), 2),
    "flat": (lambda x, w, i: ops.reshape(x, [-1, 8]), None),
    "permute": (lambda x, w, i: ops.broadcast(ops.permute(x, [2, 0, 1]), [1, 0, 0, 0]), 3),
    "expand": (lambda x, w, i: ops.broadcast_in_dim(x, [2, *x.shape()], [1, 2, 3]), 2),
    "slice": (lambda x, w, i: ops.pad(ops.slice(x, [1, 0, 0], [3, 6, 8]), [1, 1]), 1),
    "cut": (lambda x, w, i: ops.pad(ops.slice(x, [0, 1, 0], [4, 6, 8]), [0, 0, 1, 0]), None),
    "cat": (lambda x, w, i: ops.cat([x, x], 0), 1),
    "pick": (lambda x, w, i: ops.index_select(x, i, 2), 1),
    "triu": (lambda x, w, i: ops.triu(x), None),
    "matmul": (lambda x, w, i: x @ w, 1),
    "contraction": (lambda x, w, i: ops.permute(x, [0, 2, 1]) @ x, None),
    "top": (lambda x, w, i: ops.topk(x, 2, 2, sorted=True)[1], 1),
}


def fusion_of_dtensors(job):
    whole = [job.randn(4, 6, 8), job.randn(8, 8), torch.tensor([3, 0, 1], device=job.device)]
    with FusionDefinition() as fd:
        inputs = [fd.from_pytorch(tensor) for tensor in whole]
        for build, _ in CASES.values():
            fd.add_output(build(*inputs))
    expected = evaluate(Definition(fd.fusion), whole, job.device)
    assert any(map(math.isnan, expected[list(CASES).index("max")].flatten()))
    x = distribute_tensor(whole[0], job.mesh, [Shard(1)])
    w = DTensor.from_local(whole[1] / job.size, job.mesh, [Partial()])
    outputs = execute_with_dtensors(fd, [x, w, whole[2]])
    for (name, (_, dim)), output, truth in zip(CASES.items(), outputs, expected, strict=True):
        assert_close(output.full_tensor(), truth, name)
        if job.size == 2:
            assert output.placements == (Replicate() if dim is None else Shard(dim),), name
    with pytest.raises(FusionError, match="not a DTensor; use execute_with_dtensors"):
        fd.execute([x, w, whole[2]])

    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, -1]) - fd.define_tensor([-1, -1]))
    for rows, moves in ((4, ["all_to_all"]), (3, [])):  # three rows do not divide evenly
        a, b = job.randn(rows, 6), job.randn(rows, 6)
        args = [distribute_tensor(t, job.mesh, [Shard(dim)]) for dim, t in enumerate((a, b))]
        assert_close(execute_with_dtensors(fd, args)[0].full_tensor(), a - b)
        assert job.size != 2 or patterns(fd) == moves


def _attention(x):
    out, normalizer, seed, offset = ops.sdpfa_fwd(x, x, x, is_causal=True)
    return ops.sdpfa_bwd(x, x, x, x, out, normalizer, None, True, seed, offset)[1]


def _places(x):
    return ops.cast(ops.abs(x) > 0.7, DataType.Int)


_MORE = [
    lambda x, w, i: ops.linear(x, w, ops.sum(w, 0)),
    lambda x, w, i: ops.linear(x, ops.max(w, 1)),
    lambda x, w, i: ops.sum(w, 1) @ ops.permute(x, [0, 2, 1]),
    lambda x, w, i: ops.prod(x, [0, 2], True) * ops.min(x),
    lambda x, w, i: ops.sum(x > 0, [1, 2], dtype=DataType.Bool),
    lambda x, w, i: ops.gather(x, _places(x), 1),
    lambda x, w, i: ops.take_along_axis(x, _places(ops.sum(x, 0, True)), 2),
    lambda x, w, i: ops.scatter(x, _places(x), 2.0, 0),
    lambda x, w, i: ops.embedding_fwd(_places(x), w, None, 2.0),
    lambda x, w, i: ops.squeeze(ops.sum(x, 1, True), [1]),
    lambda x, w, i: ops.expand(ops.max(x, 0, True), [2, -1, -1]),
    lambda x, w, i: ops.argsort(x, 0) + ops.iota(x.size(2)),
    lambda x, w, i: ops.stride_order(ops.reshape(x, [2, 12, 2, 4]), [0, 2, 1, 3]),
    lambda x, w, i: ops.lerp(x, ops.select(w, -1, 1), 0.25),
    lambda x, w, i: _attention(x),
]


def sweep_of_placements(job, rounds=24):
    """Random placements of inputs and outputs. Four ranks form a mesh of two dimensions."""
    shape = (2, 2) if job.size == 4 else (job.size,)
    mesh, rng = DeviceMesh(torch.arange(job.size).view(shape)), random.Random(0)
    builds = [build for build, _ in CASES.values()] + _MORE

    kinds = (X, ParallelType.mesh_y)[: len(shape)]

    def place(tensor, sizes):
        tensor.set_device_mesh(mesh)
        dims = [dim for dim, size in enumerate(sizes) if size % shape[0] == 0]
        for kind, dim in zip(kinds, rng.sample([*dims, None, None], len(kinds)), strict=True):
            if dim is not None:
                next(a for a in tensor.get_logical_domain() if a._dim == dim).parallelize(kind)

    for number in range(rounds):
        whole = [job.randn(4, 6, 8), job.randn(8, 8), job.randn(4).argsort()]
        chosen = [builds[(6 * number + at) % len(builds)] for at in range(6)]
        with FusionDefinition() as fd:
            inputs = [fd.from_pytorch(tensor, static_sizes=number % 2) for tensor in whole]
            for build in chosen:
                fd.add_output(build(*inputs))
        expected = evaluate(Definition(fd.fusion), whole, job.device)
        for tensor, value in zip(inputs + fd.fusion.outputs(), whole + expected, strict=True):
            if tensor in inputs or rng.random() < 0.5:
                place(tensor, value.shape)
        outputs = fd.execute(list(map(multidevice.shard_tensor, whole, inputs)))
        for output, truth, at in zip(outputs, expected, fd.fec.get_output_shardings(), strict=True):
            assert_close(output, mesh._shard(truth, at._placement), repr(fd))
