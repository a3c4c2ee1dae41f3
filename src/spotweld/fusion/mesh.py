"""The ranks of a job, and their arrangement in a mesh."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.parameters import ParallelType

# For each axis of a mesh, the dimension that it divides evenly, or None if each rank has it all.
Placement = tuple[int | None, ...]
MESH_TYPES: Any = tuple(ParallelType[f"mesh_{axis}"] for axis in "xyz")  # from the last axis back


def _has_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


class Communicator:
    """The default process group. Without torchrun and without a group, a job of one rank."""

    @staticmethod
    def instance() -> Communicator:
        """Under torchrun, this starts the group if the program has not."""
        if not _has_joined() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            dist.init_process_group("cpu:gloo" + ",cuda:nccl" * torch.cuda.is_available())
        return Communicator()

    def size(self) -> int:
        return dist.get_world_size() if _has_joined() else 1

    def rank(self) -> int:
        return dist.get_rank() if _has_joined() else 0

    def local_size(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.size()))

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.rank()))

    def barrier(self) -> None:
        if _has_joined():
            dist.barrier()


@functools.cache
def _subgroup(world: Any, ranks: tuple[int, ...]) -> Any:
    return dist.new_group(list(ranks), use_local_synchronization=True)


@dataclass(frozen=True)
class Line:
    """The ranks along one axis of a mesh that include this one."""

    size: int
    place: int
    group: str | None  # its name, unless this process is alone and has none


class DeviceMesh:
    """Ranks, in up to three dimensions. `mesh_x` is the last, and `mesh_y` the one before it."""

    def __init__(self, devices: Any) -> None:
        is_torchs = hasattr(devices, "get_group")
        self._torch_mesh = devices if is_torchs else None
        try:
            ranks = torch.as_tensor(devices.mesh if is_torchs else devices, device="cpu").clone()
        except (RuntimeError, TypeError, ValueError):
            ranks = torch.empty(0)
        is_whole = not (
            ranks.is_floating_point() or ranks.is_complex() or ranks.dtype is torch.bool
        )
        if not (is_whole and ranks.numel() and 1 <= ranks.dim() <= 3 and ranks.min() >= 0):
            raise FusionError(
                f"DeviceMesh: devices must be ranks, in one to three dimensions, not {devices!r}"
            )
        if ranks.unique().numel() < ranks.numel():
            raise FusionError(f"DeviceMesh: devices must not repeat a rank, as {devices!r} does")
        self._ranks = ranks

    @property
    def size(self) -> int:
        return self._ranks.numel()

    @property
    def shape(self) -> list[int]:
        return list(self._ranks.shape)

    def shard_tensor(
        self, tensor: torch.Tensor, axis: int, device_id: int | None = None
    ) -> torch.Tensor:
        """The part of a whole tensor that a rank, by default this one, has along `mesh_x`."""
        if not isinstance(tensor, torch.Tensor):
            came = type(tensor).__name__
            raise FusionError(f"shard_tensor: tensor must be a tensor, not a {came}")
        if type(axis) is not int or not -tensor.dim() <= axis < tensor.dim():
            raise FusionError(
                f"shard_tensor: axis must be a dimension of a tensor of rank {tensor.dim()},"
                f" not {axis!r}"
            )
        return self._shard(tensor, (*[None] * (len(self.shape) - 1), axis), device_id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"DeviceMesh({self._ranks.tolist()})"

    def _axis(self, parallel_type: Any) -> int:
        own = MESH_TYPES[: len(self.shape)]
        if parallel_type not in own:
            names = " or ".join(kind.name for kind in own)
            raise FusionError(f"the parallel type must be {names} on {self}, not {parallel_type}")
        return len(own) - 1 - own.index(parallel_type)

    def _coordinates(self, rank: int | None = None) -> list[int]:
        rank = Communicator.instance().rank() if rank is None else rank
        if not (found := (self._ranks == rank).nonzero().tolist()):
            raise FusionError(f"the rank must be one of {self}, not {rank!r}")
        return found[0]

    def _shard(self, tensor: Any, placement: Placement, rank: int | None = None) -> torch.Tensor:
        for dim, count, place in zip(placement, self.shape, self._coordinates(rank), strict=True):
            if dim is not None:
                if tensor.size(dim) % count:
                    raise FusionError(
                        f"shard_tensor: dimension {dim} must divide among {count} ranks, which"
                        f" the size {tensor.size(dim)} does not"
                    )
                length = tensor.size(dim) // count
                tensor = tensor.narrow(dim, place * length, length)
        return tensor.contiguous()

    def _lines(self) -> list[Line]:
        """One for each axis. Every rank of the mesh must ask, since this may make groups."""
        world = Communicator.instance().size()
        if self._ranks.max() >= world:
            raise FusionError(
                f"the mesh must be of this job's {world} ranks, not {self}; launch with torchrun"
            )
        own, lines = self._coordinates(), []
        for axis, place in enumerate(own):
            ranks = self._ranks[(*own[:axis], slice(None), *own[axis + 1 :])].tolist()
            if ranks != sorted(ranks):
                raise NotSupported(f"ranks must ascend along each axis, as those of {self} do not")
            if self._torch_mesh is not None:
                group = self._torch_mesh.get_group(axis)
            elif len(ranks) < world:
                group = _subgroup(dist.group.WORLD, tuple(ranks))
            else:
                group = dist.group.WORLD if _has_joined() else None
            lines.append(Line(len(ranks), place, None if group is None else group.group_name))
        return lines


@dataclass(frozen=True)
class Sharding:
    """How a tensor lies on a mesh."""

    mesh: DeviceMesh
    _placement: Placement

    def axis_sharded_on(self, parallel_type: Any) -> int:
        """The tensor's dimension that this axis of the mesh divides, or -1 if there is none."""
        if parallel_type in MESH_TYPES[len(self._placement) :]:
            return -1
        dim = self._placement[self.mesh._axis(parallel_type)]
        return -1 if dim is None else dim
