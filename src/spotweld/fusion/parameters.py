"""The records with which a user steers a kernel's schedule, build and launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar

from spotweld.fusion.datatypes import DataType
from spotweld.fusion.errors import FusionError


class SchedulerType(Enum):
    none = auto()
    no_op = auto()
    pointwise = auto()
    reduction = auto()
    inner_persistent = auto()
    outer_persistent = auto()
    inner_outer_persistent = auto()
    transpose = auto()
    resize = auto()
    matmul = auto()
    expr_eval = auto()


# Besides the mesh types, only loop transforms take these.
# They let a program get as far as the error that says so.
ParallelType = Enum(
    "ParallelType",
    "grid_x grid_y grid_z block_x block_y block_z mesh_x mesh_y mesh_z serial unroll unswitch"
    " vectorize mma tma stream",
)
MemoryType = Enum("MemoryType", "local shared global tensor symmetric")
LoadStoreOpType = Enum("LoadStoreOpType", "set load_matrix cp_async tma")
CacheOp = Enum("CacheOp", "unspecified all_levels streaming global")


@dataclass(slots=True)
class LaunchParams:
    """Sizes that a launch must have. -1 leaves one to the scheduler."""

    gdimx: int = -1
    gdimy: int = -1
    gdimz: int = -1
    bdimx: int = -1
    bdimy: int = -1
    bdimz: int = -1


@dataclass(slots=True, kw_only=True)
class CompileParams:
    """`enable_magic_zero` and `include_paths` concern only nvFuser's own code, and do nothing."""

    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False
    device: Any = None
    include_paths: list[str] = field(default_factory=list)


_NVFUSER_NAMES = {"vectorization_factor": "vector", "unroll_factor_inner": "unroll"}
_UNCHOSEN = {"vector": 1, "unroll": 1}  # the fields of a record that no scheduler made


class HeuristicParams:
    """A scheduler's choices, as attributes. Those that are assigned must hold at every size."""

    scheduler_type: SchedulerType
    lparams: LaunchParams
    cparams: CompileParams
    _chosen: Mapping[str, Any]
    _assigned: dict[str, Any]
    _usual: ClassVar = SchedulerType.none
    _extra: ClassVar[Mapping[str, int]] = {}  # further fields, where there is `unroll`

    def __init__(
        self, scheduler_type: SchedulerType | None = None, chosen: Mapping[str, Any] = _UNCHOSEN
    ) -> None:
        chosen = {**chosen, **(self._extra if "unroll" in chosen else {})}
        vars(self).update(
            scheduler_type=scheduler_type or self._usual, _chosen=chosen, _assigned={}
        )
        vars(self).update(lparams=LaunchParams(), cparams=CompileParams())

    def _own_name(self, name: str) -> str:
        own, chosen = _NVFUSER_NAMES.get(name, name), vars(self).get("_chosen", {})
        if own not in chosen:
            known = ", ".join(chosen) or "none"
            raise AttributeError(
                f"there is no parameter {name!r}; on this device there are {known}"
            )
        return own

    def __getattr__(self, name: str) -> Any:
        own = self._own_name(name)
        return self._assigned.get(own, self._chosen[own])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("lparams", "cparams"):
            place, expected = vars(self), type(getattr(self, name))
        else:
            name = self._own_name(name)
            place, expected = self._assigned, type(self._chosen[name])
        if type(value) is not expected:
            raise FusionError(f"{name} must be a {expected.__name__}, not {value!r}")
        place[name] = value

    def _required(self) -> dict[str, Any]:
        return dict(self._assigned)

    def __repr__(self) -> str:
        values = "".join(f", {k}={v!r}" for k, v in {**self._chosen, **self._assigned}.items())
        return f"{type(self).__name__}({self.scheduler_type}{values})"


class PointwiseParams(HeuristicParams):
    """Kernels have one loop to unroll, so `unroll_factor_outer` multiplies `unroll`."""

    _usual = SchedulerType.pointwise
    _extra: ClassVar = {"unroll_factor_outer": 1}

    def _required(self) -> dict[str, Any]:
        required = super()._required()
        if (outer := required.pop("unroll_factor_outer", 1)) != 1:
            required["unroll"] = self.unroll * outer
        return required


class ReductionParams(HeuristicParams):
    _usual = SchedulerType.reduction


class MatmulParams(HeuristicParams):
    """It fits no fusion, since a library runs GEMMs."""

    def __init__(self) -> None:
        super().__init__(SchedulerType.matmul, {})


def record_for(scheduler_type: SchedulerType, chosen: Mapping[str, Any]) -> HeuristicParams:
    name = scheduler_type.name
    if name in ("pointwise", "transpose", "resize"):
        return PointwiseParams(scheduler_type, chosen)
    reduces = name == "reduction" or name.endswith("persistent")
    return (ReductionParams if reduces else HeuristicParams)(scheduler_type, chosen)
