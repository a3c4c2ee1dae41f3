"""Scheduling by hand: ask which schedulers fit, get one's parameter record, edit it, apply it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from spotweld.fusion import programs, switches
from spotweld.fusion.arguments import device_of
from spotweld.fusion.container import IrContainer, checked_fusion
from spotweld.fusion.errors import FusionError, loop_transform
from spotweld.fusion.parameters import (
    HeuristicParams,
    MatmulParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
    record_for,
)
from spotweld.fusion.specialization import Definition, specialize
from spotweld.fusion.steering import SteeredTarget, Steering, kernels_of, refusal

__all__ = [
    "HeuristicParams",
    "MatmulParams",
    "PointwiseParams",
    "ReductionParams",
    "can_schedule",
    "compute_heuristics",
    "find_compatible_schedulers",
    "schedule",
]


class _Question:
    """A fusion's plan for some inputs."""

    def __init__(self, fusion: IrContainer, inputs: Sequence[Any]) -> None:
        definition, chosen = Definition(fusion), switches.resolve()
        inputs = definition.checked(inputs)
        device = device_of(inputs, None)
        self.resizes = any(op.name in ("slice", "pad", "cat") for op in definition.operations)
        self.plan = programs.plan_for(
            definition, specialize(definition, inputs, str(device)), chosen
        )
        self.target = programs.target_for(device, chosen.options)

    def answer(self, scheduler_type: SchedulerType) -> HeuristicParams | str:
        """The scheduler's choices, or why it cannot take the fusion."""
        if not isinstance(scheduler_type, SchedulerType) or scheduler_type is SchedulerType.none:
            raise FusionError(f"scheduler_type must name a scheduler, not be {scheduler_type!r}")
        if problem := refusal(self.plan, scheduler_type):
            return problem
        if scheduler_type is SchedulerType.resize and not self.resizes:
            return "the resize scheduler needs a slice, a pad or a cat, and this fusion has none"
        choice = None
        for kernel in kernels_of(self.plan):
            sizes = {symbol: symbol.hint for symbol in kernel.symbols}
            steered = SteeredTarget(self.target, Steering(scheduler_type))
            try:
                choice = steered.choose(kernel, sizes, [0] * len(kernel.buffers))
            except FusionError as error:
                return str(error)
        return record_for(scheduler_type, choice or {})


def can_schedule(
    fusion: IrContainer, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> tuple[bool, str]:
    """Whether the scheduler can take the whole fusion and, if not, why."""
    answer = _Question(fusion, inputs).answer(scheduler_type)
    return (False, answer) if isinstance(answer, str) else (True, "")


def find_compatible_schedulers(fusion: IrContainer, inputs: Sequence[Any]) -> list[SchedulerType]:
    question = _Question(fusion, inputs)
    kinds = [kind for kind in SchedulerType if kind is not SchedulerType.none]
    return [kind for kind in kinds if not isinstance(question.answer(kind), str)]


def compute_heuristics(
    fusion: IrContainer, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> HeuristicParams:
    answer = _Question(fusion, inputs).answer(scheduler_type)
    if isinstance(answer, str):
        raise FusionError(answer)
    return answer


def schedule(
    fusion: IrContainer,
    scheduler_type: SchedulerType,
    inputs: Any = None,
    heuristic_params: HeuristicParams | None = None,
) -> HeuristicParams:
    """Makes manual runs of the fusion use these parameters, or the scheduler's for `inputs`."""
    params = inputs if isinstance(inputs, HeuristicParams) else heuristic_params
    if params is None:
        params = compute_heuristics(fusion, scheduler_type, inputs)
    checked_fusion(fusion)
    if (own := Steering.of(params).scheduler) is not scheduler_type:
        raise FusionError(f"scheduler_type must be the parameters', {own}, not {scheduler_type}")
    fusion._schedule = copy.deepcopy(params)
    return params


transform_like = loop_transform("transform_like")
parallelize_like = loop_transform("parallelize_like")
inline_most = loop_transform("inline_most")
inline_at = loop_transform("inline_at")
bounded_transform_backward = loop_transform("bounded_transform_backward")
warp_specialize = loop_transform("warp_specialize")
