"""A tensor's axes, as far as nvFuser uses them to say how it is sharded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from spotweld.fusion.datatypes import DataType
from spotweld.fusion.errors import FusionError, expect, loop_transform
from spotweld.fusion.mesh import MESH_TYPES, DeviceMesh, Placement
from spotweld.ir.graph import leaves

REDUCTIONS = ("sum", "prod", "max", "min", "var", "var_mean", "welford")


def reduced_dims(arguments: dict[str, Any], rank: int) -> set[int]:
    """Of a reduction that has passed its checks."""
    dims = arguments["dims"]
    dims = arguments.get("dim") if dims is None or isinstance(dims, DataType) else dims
    return set(range(rank)) if dims is None else {dim % rank for dim in leaves(dims)}


@dataclass(eq=False, repr=False)
class IterDomain:
    _owner: Domain
    _dim: int | None  # of the tensor; none if its operation has reduced the axis away
    _extent: Callable[[], Any]
    _parts: int | None = None  # if it is the outer half of a split
    _is_inner: bool = False

    def extent(self) -> Any:
        """A scalar, so the fusion must be active."""
        return self._extent()

    def is_reduction(self) -> bool:
        return self._dim is None

    def parallelize(self, parallel_type: Any) -> None:
        """Divides this axis evenly along an axis of the tensor's mesh."""
        owner = self._owner
        if parallel_type not in MESH_TYPES or self._is_inner:
            loop_transform("IterDomain.parallelize")()
        if owner.mesh is None:
            raise FusionError(
                "parallelize: the tensor must have a mesh; call set_device_mesh first"
            )
        axis = owner.mesh._axis(parallel_type)
        if self._parts not in (None, count := owner.mesh.shape[axis]):
            raise FusionError(
                f"parallelize: the axis must have been split into {count} parts, one for each rank,"
                f" not {self._parts}"
            )
        if self._dim is None:
            return  # the operands' shardings say how a reduction is divided
        for other, dim in enumerate(owner.placement):
            if dim is not None and (other == axis) != (dim == self._dim):
                raise FusionError(
                    "parallelize: a dimension and an axis of the mesh must each be used once, and"
                    f" dimension {dim} lies along {MESH_TYPES[len(owner.placement) - 1 - other]}"
                )
        owner.placement = (*owner.placement[:axis], self._dim, *owner.placement[axis + 1 :])

    def __repr__(self) -> str:
        half = "inner " if self._is_inner else "outer " if self._parts else ""
        return f"IterDomain({half}{'reduction' if self._dim is None else self._dim})"


class Domain:
    """As in nvFuser, the result of a reduction or a GEMM keeps its reduced axes."""

    def __init__(self, tensor: Any) -> None:
        self.mesh: DeviceMesh | None = None
        self.placement: Placement = ()
        self.logical = [self._axis(tensor, dim, dim) for dim in range(tensor.ndim)]
        operation = tensor._definition
        if operation and operation.name in ("matmul", "linear"):
            self.logical.append(self._axis(operation.arguments["arg1"], -1, None))
        elif operation and operation.name in REDUCTIONS and not operation.arguments.get("keepdim"):
            source = operation.arguments["arg"]
            for dim in sorted(reduced_dims(operation.arguments, source.ndim)):
                self.logical.insert(dim, self._axis(source, dim, None))
        self.loop = list(self.logical)

    def _axis(self, source: Any, dim: int, own: int | None) -> IterDomain:
        return IterDomain(self, own, lambda: source.size(dim))

    def set_mesh(self, mesh: Any) -> None:
        expect(mesh, DeviceMesh, "set_device_mesh: mesh")
        if mesh != self.mesh:
            self.mesh, self.placement = mesh, (None,) * len(mesh.shape)

    def place(self, axis: Any) -> int:
        if type(axis) is not int or not -len(self.loop) <= axis < len(self.loop):
            raise FusionError(f"axis must be one of the tensor's {len(self.loop)}, not {axis!r}")
        return axis % len(self.loop)

    def outer_split(self, axis: Any, factor: Any, constant: Callable[[int], Any]) -> None:
        whole = self.loop[at := self.place(axis)]
        if self.mesh is None or whole not in self.logical:
            loop_transform(
                "TensorView.outer_split, unless once for an axis after set_device_mesh"
            )()
        if type(factor) is not int or factor < 1:
            raise FusionError(f"outer_split: factor must be a positive integer, not {factor!r}")
        self.loop[at : at + 1] = [
            replace(whole, _parts=factor, _extent=lambda: constant(factor)),
            replace(whole, _is_inner=True, _extent=lambda: whole.extent() // factor),
        ]

    def source_lines(self, name: str) -> list[str]:
        """Python that shards the tensor `name` in this way."""
        lines = [f"{name}.set_device_mesh({self.mesh!r})"] if self.mesh else []
        for kind, dim in zip(MESH_TYPES, reversed(self.placement), strict=False):
            if dim is not None:
                at = [axis._dim for axis in self.logical].index(dim)
                lines.append(f"{name}.axis({at}).parallelize(ParallelType.{kind.name})")
        return lines
