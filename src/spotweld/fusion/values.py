"""The tensors and scalars that a definition is written with, and the operations between them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spotweld.fusion.datatypes import DataType
from spotweld.fusion.domains import Domain, IterDomain
from spotweld.fusion.errors import FusionError, loop_transform
from spotweld.fusion.lowering import Value
from spotweld.fusion.mesh import DeviceMesh
from spotweld.ir.graph import Origin, leaves

# By name, for the operators and methods of values. `recording.recorded` fills it.
OPERATIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Declaration:
    """What `define_tensor` was told."""

    shape: tuple[int, ...]
    contiguity: tuple[bool | None, ...]
    is_cpu: bool
    stride_order: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Operation:
    name: str
    lower: Callable[..., Any]
    arguments: dict[str, Any]  # values and constants, also in lists
    origin: Origin
    result: Any = None  # a value, or a tuple or list of them

    def inputs(self) -> list[Val]:
        return [x for x in leaves(list(self.arguments.values())) if isinstance(x, Val)]

    def outputs(self) -> list[Val]:
        return [x for x in leaves(self.result) if x is not None]

    def __repr__(self) -> str:
        return f"{self.outputs()} = {self.name}({self.inputs()})"


def _binary(name: str) -> tuple[Callable[[Val, Any], Any], Callable[[Val, Any], Any]]:
    return (lambda a, b: OPERATIONS[name](a, b)), (lambda a, b: OPERATIONS[name](b, a))


class _Operators:
    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("truediv")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = _binary("pow")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__ = _binary("bitwise_right_shift")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")

    def __neg__(self) -> Any:
        return OPERATIONS["neg"](self)

    def __abs__(self) -> Any:
        return OPERATIONS["abs"](self)

    def __invert__(self) -> Any:
        return OPERATIONS["bitwise_not"](self)

    def __pos__(self) -> Any:
        return OPERATIONS["set"](self)

    def __eq__(self, other: Any) -> Any:
        return Equality("eq", self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return Equality("ne", self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    __hash__ = object.__hash__


_COMPARABLE = _Operators, numbers.Number


@dataclass(frozen=True, eq=False)
class Equality(_Operators):
    """`a == b` or `a != b`. Python takes it as identity, so that lists and dicts can hold values,
    and a fusion as the comparison of elements."""

    name: str
    lhs: Any
    rhs: Any

    def __bool__(self) -> bool:
        return (self.lhs is self.rhs) == (self.name == "eq")

    def recorded(self) -> Val:
        return OPERATIONS[self.name](self.lhs, self.rhs)


class Val(_Operators):
    """A scalar or a tensor of one fusion."""

    def __init__(self, fusion: Any, draft: Value, definition: Operation | None = None) -> None:
        self._fusion, self._draft, self._definition = fusion, draft, definition
        self._number = len(fusion._vals)
        fusion._vals.append(self)

    def dtype(self) -> DataType:
        return self._draft.dtype

    def is_tensor(self) -> bool:
        return self._draft.is_tensor

    def is_symbolic(self) -> bool:
        """False for a constant scalar."""
        return self._definition is None or self._definition.name != "define_scalar"

    def definition(self) -> Operation | None:
        return self._definition if self.is_symbolic() else None

    def uses(self) -> list[Operation]:
        return [op for op in self._fusion._operations if self in op.inputs()]

    def __repr__(self) -> str:
        sizes = self._fusion._draft.show(self._draft.shape) if self.is_tensor() else ""
        return f"{'T' if self.is_tensor() else 'S'}{self._number}: {self.dtype().name}{sizes}"

    def __bool__(self) -> bool:
        if self._definition and self._definition.name in ("lt", "le", "gt", "ge", "eq", "ne"):
            raise FusionError("a comparison has no value until the fusion runs; use ops.where")
        return True


class TensorView(Val):
    _declaration: Declaration  # only if no operation computes it
    _axes: Domain | None = None  # only once they are asked for

    @property
    def ndim(self) -> int:
        return len(self._draft.shape)

    def size(self, dim: int) -> Val:
        return OPERATIONS["size"](self, dim)

    def shape(self) -> list[Val]:
        return OPERATIONS["shape"](self)

    # Axes. Of nvFuser's loop transforms, only those that shard a tensor exist.

    @property
    def _domain(self) -> Domain:
        self._axes = self._axes or Domain(self)
        return self._axes

    def axis(self, index: int) -> IterDomain:
        return self._domain.loop[self._domain.place(index)]

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self._domain.loop)

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self._domain.logical)

    domain, get_root_domain = get_loop_domain, get_logical_domain

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        """The tensor is whole on each rank of the mesh, until an axis is parallelized."""
        self._domain.set_mesh(mesh)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        self._domain.outer_split(axis, factor, lambda n: OPERATIONS["define_scalar"](n, None))
        return self

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        if inner_split:
            loop_transform("TensorView.split")()
        return self.outer_split(axis, factor)

    def set_allocation_domain(self, domain: Any, contiguity: Any = None) -> None:
        """Only for a sharded tensor's own loop domain, which is how it lies in memory anyway."""
        if self._domain.mesh is None or domain != self._domain.loop:
            loop_transform("TensorView.set_allocation_domain")()


for _name in (
    "inner_split", "merge", "reorder", "rfactor", "swizzle", "swizzle1d", "cache_after",
    "cache_before", "set_memory_type",
):  # fmt: skip
    setattr(TensorView, _name, loop_transform(f"TensorView.{_name}"))
