"""What is said about a fusion's sharding before any of it is propagated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.mesh import DeviceMesh, Placement
from spotweld.fusion.values import TensorView, Val


@dataclass(frozen=True)
class Layout:
    """An input that it does not mention is whole on every rank."""

    mesh: DeviceMesh
    placements: Mapping[Val, Placement]

    @staticmethod
    def of(values: Iterable[Val]) -> Layout | None:
        domains = {x: x._axes for x in values if isinstance(x, TensorView) and x._axes}
        meshes = list(dict.fromkeys(domain.mesh for domain in domains.values() if domain.mesh))
        if len(meshes) > 1:
            raise NotSupported(f"a fusion must have one mesh, not {meshes[0]} and {meshes[1]}")
        placements: dict[Val, Placement] = {x: d.placement for x, d in domains.items() if d.mesh}
        return Layout(meshes[0], placements) if meshes else None

    def shard_shape(self, tensor: TensorView) -> tuple[int, ...]:
        """The declared shape of an input, as one rank has it."""
        shape = list(tensor._declaration.shape)
        for dim, count in zip(self.placements.get(tensor, ()), self.mesh.shape, strict=False):
            if dim is not None and shape[dim] >= 0:
                if shape[dim] % count:
                    raise FusionError(
                        f"dimension {dim} of {tensor} must divide among {count} ranks, which the"
                        f" size {shape[dim]} does not"
                    )
                shape[dim] //= count
        return tuple(shape)
