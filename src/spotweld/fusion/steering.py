"""Makes a target keep to what a user asked of a kernel, or say that it cannot."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any

from spotweld.fusion.datatypes import DataType
from spotweld.fusion.errors import FusionError, expect
from spotweld.fusion.parameters import CompileParams, HeuristicParams, LaunchParams, SchedulerType
from spotweld.ir.graph import CallKind
from spotweld.ir.kernel import Kernel, Level, Reduction, Value, Write
from spotweld.ir.plan import Invoke, Launch, Plan
from spotweld.options import Options
from spotweld.targets.cuda import nvrtc
from spotweld.targets.cuda.schedulers.base import LADDERS
from spotweld.targets.cuda.target import CudaTarget
from spotweld.targets.interface import Choice, SearchSpace, Sizes, Target, Variant

_REGISTER_LIMITS = sorted(filter(None, LADDERS["max_registers"]), reverse=True)


def kernels_of(plan: Plan) -> list[Kernel]:
    return [part.kernel for step in plan.steps if isinstance(step, Launch) for part in step.parts]


def scheduler_of(kernel: Kernel) -> SchedulerType:
    if kernel.schedule == "tile":
        return SchedulerType.pointwise
    after: set[Value] = set()  # what needs a reduction's result
    for value in kernel.body:
        if isinstance(value, Reduction) or not after.isdisjoint(value.args):
            after.add(value)
    holds = any(isinstance(v, Write) and v.level is Level.ELEMENT for v in after)
    if kernel.schedule == "row" and kernel.reductions(Level.COLUMN):
        return SchedulerType.inner_outer_persistent
    return SchedulerType.inner_persistent if holds else SchedulerType.reduction


def refusal(plan: Plan, wanted: SchedulerType) -> str:
    """Why this scheduler cannot take the whole plan. Empty if it can."""
    kernels = kernels_of(plan)
    calls = sum(isinstance(s, Invoke) and s.call.kind is not CallKind.HOST for s in plan.steps)
    if len(kernels) > 1 or (kernels and calls):
        return f"the fusion must be one kernel, not {len(kernels)} and {calls} library calls"
    idle = SchedulerType.expr_eval if calls else SchedulerType.no_op
    own = scheduler_of(kernels[0]) if kernels else idle
    also = (SchedulerType.transpose, SchedulerType.resize) if own is SchedulerType.pointwise else ()
    if wanted in (own, SchedulerType.none, *also):
        return ""
    return f"the scheduler must be {own.name} for this fusion, not {wanted.name}"


@dataclass(frozen=True)
class Steering:
    scheduler: SchedulerType = SchedulerType.none
    required: tuple[tuple[str, Any], ...] = ()  # parameters of the target's schedule
    blocks: int | None = None
    index_type: DataType | None = None
    verbose: bool = False

    @staticmethod
    def of(params: HeuristicParams | None) -> Steering:
        if params is None:
            return Steering()
        expect(params, HeuristicParams, "heuristic_params")
        return Steering(params.scheduler_type, tuple(params._required().items())).constrained(
            params.lparams, params.cparams
        )

    def constrained(self, launch: LaunchParams | None, build: CompileParams | None) -> Steering:
        launch = LaunchParams() if launch is None else launch
        build = CompileParams() if build is None else build
        expect(launch, LaunchParams, "launch_constraints")
        expect(build, CompileParams, "compile_params")
        for own, size in zip(fields(launch), astuple(launch), strict=True):
            is_free = own.name in ("gdimx", "bdimx", "bdimy")
            if type(size) is not int or not (size in (-1, 1) or (is_free and size > 0)):
                expected = "-1 or positive" if is_free else "-1 or 1, since no kernel uses it"
                raise FusionError(f"{own.name} must be {expected}, not {size!r}")
        limit = build.maxrregcount
        if type(limit) is not int or not _REGISTER_LIMITS[-1] <= limit <= 255:
            raise FusionError(f"maxrregcount must be from 32 to 255, not {limit!r}")
        if build.index_type not in (None, DataType.Int, DataType.Int32):
            raise FusionError(f"index_type must be None, Int or Int32, not {build.index_type!r}")
        threads = {"threads_x": launch.bdimx, "threads_y": launch.bdimy}
        required = dict(self.required) | {name: n for name, n in threads.items() if n > 0}
        if limit < 255:
            required["max_registers"] = next(n for n in _REGISTER_LIMITS if n <= limit)
        return Steering(
            self.scheduler,
            tuple(required.items()),
            launch.gdimx if launch.gdimx > 0 else self.blocks,
            build.index_type or self.index_type,
            bool(build.enable_ptxas_verbose) or self.verbose,
        )

    def check(self, plan: Plan) -> None:
        steers_a_kernel = bool(self.required or self.blocks)
        if steers_a_kernel or self.scheduler is not SchedulerType.none:
            if problem := refusal(plan, self.scheduler):
                raise FusionError(problem)
            if steers_a_kernel and not kernels_of(plan):
                raise FusionError("parameters must have a kernel to apply to; this fusion has none")

    def options(self, given: Options) -> Options:
        is_wide = self.index_type is DataType.Int
        return given.updated({"numerics.wide_indices": True}) if is_wide else given

    def applied_to(self, target: Target) -> Target:
        return target if self == Steering() else SteeredTarget(target, self)


class SteeredTarget:
    def __init__(self, target: Target, steering: Steering) -> None:
        self.target, self.steering = target, steering

    def search_space(self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]) -> None:
        """The tuner must not overrule the user."""

    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> Variant:
        steering, target = self.steering, self.target
        for kernel in kernels if steering.index_type is DataType.Int32 else ():
            if (most := max(slot.span.evaluate(sizes) for slot in kernel.buffers)) >= 2**31:
                raise FusionError(f"index_type must be Int for {most} elements, not Int32")
        choice = self.choose(kernels[0], sizes, residues[0]) if len(kernels) == 1 else None
        space = choice and target.search_space(kernels[0], sizes, residues[0])
        variant = (
            space.variant(choice)
            if choice and space
            else target.specialize(kernels, sizes, residues)
        )
        if steering.verbose and isinstance(target, CudaTarget):
            flags = [*nvrtc.flags_for(target.device.gpu.arch), "--ptxas-options=-v"]
            for source in variant.sources:
                print(nvrtc.compile_cubin(nvrtc.prelude() + source, flags)[1])
        return variant

    def choose(self, kernel: Kernel, sizes: Sizes, residues: Sequence[int]) -> Choice | None:
        """The first schedule, from the default on, that meets the demands, if there is a choice."""
        steering, target = self.steering, self.target
        if isinstance(target, CudaTarget):  # candidates are emitted, but not built
            target = CudaTarget.text_only(target.device.gpu, target.options)
        required, space = dict(steering.required), target.search_space(kernel, sizes, residues)
        if steering.scheduler is SchedulerType.transpose:
            required["method"] = "transpose"
        wanted = required | ({"gdimx": steering.blocks} if steering.blocks else {})
        if space is None and not wanted:
            return None
        known = {*space.default, *["gdimx"] * isinstance(target, CudaTarget)} if space else set()
        if space is None or not wanted.keys() <= known:
            raise FusionError(
                f"on this device the kernel's parameters are {sorted(known)}, so it cannot have"
                f" {wanted}"
            )
        free = {"unroll": LADDERS["unroll"], "threads_y": (1,), "vector": (1,)}
        free = {name: v for name, v in free.items() if name in known and name not in required}
        for start in (space.default, *space.others):
            for values in itertools.product(*([start[name], *v] for name, v in free.items())):
                choice = space.fit({**start, **dict(zip(free, values, strict=True)), **required})
                if choice and required.items() <= choice.items() and self._suits(space, choice):
                    return choice
        if not wanted:
            return space.default
        raise FusionError(
            f"no schedule of this kernel at these sizes has {wanted} (threads_x is bdimx, and"
            f" threads_y is bdimy); its default is {dict(space.default)}"
        )

    def _suits(self, space: SearchSpace, choice: Choice) -> bool:
        steering = self.steering
        transposes_unasked = choice.get("method") == "transpose" and (
            ("method", "transpose") not in steering.required
        )
        if transposes_unasked and steering.scheduler is SchedulerType.pointwise:
            return False
        if steering.blocks is None:
            return True
        variant: Any = space.variant(choice)
        return bool(variant.grids) and variant.grids[0].blocks == steering.blocks
