"""Meshes and shardings in one process. sharded_fusions.py has what takes real ranks."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from sharded_fusions import X, patterns, shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import spotweld.fusion as nv
from spotweld.fusion import (
    DeviceMesh,
    FusionDefinition,
    FusionError,
    ParallelType,
    multidevice,
    ops,
)

PAIR = DeviceMesh([0, 1])


@contextmanager
def second_of_two_ranks():
    """The other rank is torch's stand-in, so collectives return garbage."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        dist.destroy_process_group()


def on(tensor, mesh=PAIR):
    tensor.set_device_mesh(mesh)
    return tensor


def test_a_mesh():
    mesh, x = DeviceMesh([[0, 1, 2], [3, 4, 5]]), torch.arange(12).view(2, 6)
    assert (mesh.size, mesh.shape) == (6, [2, 3]) and mesh == DeviceMesh(torch.arange(6).view(2, 3))
    assert mesh.shard_tensor(x, -1, 4).tolist() == [[2, 3], [8, 9]]
    sharding = nv.Sharding(mesh, (1, None))
    assert [sharding.axis_sharded_on(ParallelType[f"mesh_{n}"]) for n in "xyz"] == [-1, 1, -1]


def test_one_process_needs_no_group():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(total := ops.sum(x, 0))
        assert [axis.is_reduction() for axis in total.get_loop_domain()] == [True, False]
        fd.add_output(ops.full([total.axis(0).extent()], 1.0, nv.DataType.Float))
    shard(x, DeviceMesh([0]), 0)
    x.set_allocation_domain(x.get_loop_domain(), True)
    assert [y.tolist() for y in fd.execute([torch.ones(3, 2)])] == [[3, 3], [1, 1, 1]]
    assert not dist.is_initialized() and len(fd.fec.get_output_shardings()) == 2


def test_sharding_tells_definitions_apart():
    def negation(dim):
        with FusionDefinition() as fd:
            fd.add_output(-(x := fd.define_tensor([-1, -1])))
            shard(x, PAIR, dim)
        return fd.fusion

    assert negation(0) == negation(0) and negation(0) != negation(1)


def test_random_numbers_are_a_part_of_the_whole_tensors():
    def noise(mesh, argument):
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1])
            fd.add_output(ops.rand_like(x) + ops.iota(x.size(1)))
            if mesh:
                shard(x, mesh, 1)
        torch.manual_seed(0)
        return fd.execute([argument])[0], patterns(fd)

    whole, _ = noise(None, torch.empty(3, 8))
    with second_of_two_ranks():
        part, collectives = noise(PAIR, torch.empty(3, 4))
    assert part.equal(whole[:, 4:]) and not collectives


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: DeviceMesh([0, 0]), "must not repeat a rank"),
        (lambda x: DeviceMesh([0.5]), "devices must be ranks"),
        (lambda x: DeviceMesh("cuda"), "devices must be ranks"),
        (lambda x: PAIR.shard_tensor(torch.ones(3), 0), "divide among 2 ranks"),
        (lambda x: PAIR.shard_tensor(torch.ones(4), 1), "axis must be a dimension"),
        (lambda x: PAIR.shard_tensor(torch.ones(4), 0, 7), "must be one of DeviceMesh"),
        (lambda x: multidevice.shard_tensor(torch.ones(4), x), "with a mesh"),
        (lambda x: multidevice.shard_tensor(torch.ones(4), on(x)), "rank 2, not rank 1"),
        (lambda x: x.set_device_mesh([0, 1]), "must be a DeviceMesh"),
        (lambda x: x.axis(2), "one of the tensor's 2, not 2"),
        (lambda x: x.axis(0).parallelize(X), "call set_device_mesh first"),
        (lambda x: x.outer_split(0, 2), "parameter record"),
        (lambda x: on(x).axis(0).parallelize(ParallelType.block_x), "parameter record"),
        (lambda x: on(x).axis(0).parallelize(ParallelType.mesh_y), "must be mesh_x"),
        (lambda x: on(x).outer_split(0, 2).axis(1).parallelize(X), "parameter record"),
        (lambda x: on(x).outer_split(0, 3).axis(0).parallelize(X), "2 parts, .* not 3"),
        (lambda x: [axis.parallelize(X) for axis in on(x).domain()], "each be used once"),
    ],
)
def test_errors_in_a_sharding(call, message):
    with FusionDefinition() as fd, pytest.raises(FusionError, match=message):
        call(fd.define_tensor([-1, -1]))


@pytest.mark.parametrize(
    ("annotate", "message"),
    [
        (lambda x, y: shard(x, PAIR, 1), "dimension 1 of .* divide among 2 ranks"),
        (lambda x, y: shard(y, PAIR, 0), "ops.neg: dimension 0 must divide among 2 ranks"),
        (lambda x, y: on(x, DeviceMesh([0, 1, 2])), "this job's 2 ranks"),
        (lambda x, y: on(x, DeviceMesh([0])), r"one of DeviceMesh\(\[0\]\), not 1"),
        (lambda x, y: on(x, DeviceMesh([1, 0])), "must ascend"),
        (lambda x, y: (on(x), on(y, DeviceMesh([0]))), "one mesh"),
    ],
)
def test_errors_in_a_sharded_call(annotate, message):
    with FusionDefinition() as fd:
        fd.add_output(y := -(x := fd.define_tensor([-1, 3])))
    annotate(x, y)
    with second_of_two_ranks(), pytest.raises(FusionError, match=message):
        fd.execute([torch.ones(5, 3)])


def test_errors_with_dtensors():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(x + y, x)
    with second_of_two_ranks() as mesh:
        one, two = (DTensor.from_local(torch.ones(n), mesh, [Shard(0)]) for n in (1, 2))
        for args, message in (
            ([one], "2 entries and a DTensor among them, not 1"),
            ([torch.ones(2)] * 2, "with 0 DTensors"),
            ([two, one], r"broadcast, not \[4\] and \[2\]"),  # though the parts would broadcast
            ([two, two.view(2, 2)], "input 1 must be a Float tensor of rank 1"),
            ([DTensor.from_local(torch.ones(4), mesh, [Partial()]), two], "0 is overwritten"),
        ):
            with pytest.raises(FusionError, match=message):
                nv.execute_with_dtensors(fd, args)
        assert nv.execute_with_dtensors(fd, [two, torch.arange(4.0)]) == []
        assert two.to_local().tolist() == [3, 4]
    params = multidevice.MultiDeviceExecutorParams(nv.CommunicatorBackend.ucc)
    with pytest.raises(nv.NotSupported, match="must be nccl"):
        multidevice.MultiDeviceExecutor(fd.fusion, params)
