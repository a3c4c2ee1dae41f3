"""Runs a fusion on several ranks. docs/distributed.md is its manual."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from spotweld.fusion.definition import Fusion, FusionDefinition
from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.executor_cache import FusionExecutorCache
from spotweld.fusion.mesh import Communicator, DeviceMesh, Placement, Sharding
from spotweld.fusion.programs import PlanCache
from spotweld.fusion.sharding.layout import Layout
from spotweld.fusion.values import TensorView
from spotweld.ir.graph import leaves

__all__ = [
    "Communicator", "CommunicatorBackend", "DeviceMesh", "MultiDeviceExecutor",
    "MultiDeviceExecutorParams", "Sharding", "execute_with_dtensors", "shard_tensor",
]  # fmt: skip

CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")


@dataclass(slots=True)
class MultiDeviceExecutorParams:
    """`nccl` stands for the process group's backend, which is gloo for CPU tensors."""

    backend_type: Any = CommunicatorBackend["nccl"]


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        if not isinstance(params, MultiDeviceExecutorParams | None):
            raise FusionError(f"params must be a MultiDeviceExecutorParams, not {params!r}")
        if params and params.backend_type is not CommunicatorBackend["nccl"]:
            raise NotSupported(
                f"backend_type must be nccl, not {params.backend_type}: collectives take the"
                " backend that init_process_group was given"
            )
        self._cache = FusionExecutorCache(fusion)

    def run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return self._cache.execute(args)


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of a whole tensor, as `tv` is sharded."""
    if not (isinstance(tv, TensorView) and (layout := Layout.of([tv]))):
        raise FusionError(f"shard_tensor: tv must be a fusion's tensor with a mesh, not {tv!r}")
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != tv.ndim:
        came = f"rank {tensor.dim()}" if torch.is_tensor(tensor) else f"a {type(tensor).__name__}"
        raise FusionError(f"shard_tensor: tensor must be a tensor of rank {tv.ndim}, not {came}")
    return layout.mesh._shard(tensor, layout.placements[tv])


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Sequence[Any]) -> list[Any]:
    """Runs on DTensors, and returns DTensors. Numbers and plain tensors are the same on all ranks.

    An input for which the definition gives no sharding takes that of its argument.
    """
    from torch.distributed.tensor import DTensor

    if not isinstance(fd, FusionDefinition):
        raise FusionError(f"fd must be a FusionDefinition, not a {type(fd).__name__}")
    if not isinstance(in_dtensors, list | tuple):
        raise FusionError(f"in_dtensors must be a list, not a {type(in_dtensors).__name__}")
    cache = fd._executor_cache()
    definition, args = cache._programs.definition, list(leaves(in_dtensors))
    given = {at: arg for at, arg in enumerate(args) if isinstance(arg, DTensor)}
    if len(args) != len(definition.inputs) or not given:
        raise FusionError(
            f"in_dtensors must have {len(definition.inputs)} entries and a DTensor among them,"
            f" not {len(args)} with {len(given)} DTensors"
        )
    mesh = next(iter(given.values())).device_mesh
    declared = definition.layout
    if declared and declared.mesh._ranks.tolist() != mesh.mesh.tolist():
        raise FusionError(f"the inputs must be on the definition's {declared.mesh}, not {mesh}")
    placements = dict(declared.placements) if declared else {}
    for at, value in enumerate(definition.inputs):
        if at in given:
            _check_dtensor(at, given[at], value, mesh)
            wanted = _for_torch(placements.setdefault(value, _even_placement(given[at])))
            args[at] = _local(at, given[at], wanted, at in definition.written)
        elif any(dim is not None for dim in placements.get(value, ())):
            raise FusionError(f"input {at} must be a DTensor, not a {type(args[at]).__name__}")
    key = mesh, tuple(map(placements.get, definition.inputs))
    if key not in cache._sharded:
        layout = Layout(DeviceMesh(mesh), placements)
        cache._sharded[key] = PlanCache(
            definition.laid_out(layout), cache._steering, cache.fusion_id
        )
    outputs = cache._sharded[key].execute(args)
    cache._programs.latest = cache._sharded[key].latest
    return [
        DTensor.from_local(output, mesh, _for_torch(sharding._placement))
        for output, sharding in zip(outputs, cache.get_output_shardings(), strict=True)
    ]


def _check_dtensor(at: int, arg: Any, declared: Any, mesh: Any) -> None:
    if arg.device_mesh != mesh:
        raise FusionError(f"input {at} must be on {mesh}, as the first is, not {arg.device_mesh}")
    if not isinstance(declared, TensorView) or declared.ndim != arg.dim():
        raise FusionError(f"input {at} must be {declared._draft!r}, not of rank {arg.dim()}")


def _even_placement(arg: Any) -> Placement:
    """A DTensor's own, but whole along any axis where its parts are not equal slices."""
    from torch.distributed.tensor import Shard

    found: list[int | None] = []
    for count, place in zip(arg.device_mesh.shape, arg.placements, strict=True):
        dim = place.dim % arg.dim() if type(place) is Shard else None
        found.append(None if dim is None or dim in found or arg.size(dim) % count else dim)
    return tuple(found)


def _for_torch(placement: Placement) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return tuple(Replicate() if dim is None else Shard(dim) for dim in placement)


@torch.no_grad()
def _local(at: int, arg: Any, wanted: tuple[Any, ...], is_written: bool) -> torch.Tensor:
    for count, place in zip(arg.device_mesh.shape, wanted, strict=True):
        if place.is_shard() and arg.size(place.dim) % count:
            raise FusionError(
                f"dimension {place.dim} of input {at} must divide among {count} ranks, which the"
                f" size {arg.size(place.dim)} does not"
            )
    if arg.placements != wanted:
        if is_written:
            raise FusionError(
                f"input {at} is overwritten, so it must be placed as {wanted}, not {arg.placements}"
            )
        arg = arg.redistribute(placements=wanted)
    local = arg.to_local()
    return local.wait() if hasattr(local, "wait") else local  # its collective may be under way
