"""KernelExecutor, which runs a fusion under the user's constraints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from spotweld.fusion import switches
from spotweld.fusion.container import IrContainer
from spotweld.fusion.errors import FusionError, expect
from spotweld.fusion.parameters import CompileParams, LaunchParams, SchedulerType
from spotweld.fusion.programs import PlanCache
from spotweld.fusion.specialization import Definition
from spotweld.fusion.steering import Steering
from spotweld.runtime.devices import gpu_at


class KernelExecutor:
    """The ids only label it."""

    def __init__(
        self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0
    ) -> None:
        self.fusion_id, self.concrete_id = fusion_id, concrete_id
        self.runtime_id, self.group_id = runtime_id, group_id
        self._programs: dict[Steering, PlanCache] = {}
        self._compiled: PlanCache | None = None
        self._device: Any = None

    def compile(
        self,
        fusion: IrContainer,
        args: Sequence[Any] = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Without `args`, planning waits for the first run."""
        definition = Definition(fusion)
        expect(scheduler_type, SchedulerType, "scheduler_type")
        steering = Steering.of(fusion._schedule).constrained(launch_constraints, compile_params)
        if scheduler_type is not SchedulerType.none:
            steering = replace(steering, scheduler=scheduler_type)
        programs = PlanCache(definition, steering, self.fusion_id)
        device = compile_params and compile_params.device
        if not isinstance(args, list | tuple) or args or not definition.inputs:
            programs.latest = programs.obtain(args, device, switches.resolve())
        self._compiled, self._programs, self._device = programs, {steering: programs}, device

    def run(
        self,
        args: Sequence[Any],
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> list[torch.Tensor]:
        """Constraints add to those that `compile` was given."""
        programs, device = self._ready("run"), self._device
        if launch_constraints is not None or compile_params is not None:
            programs = self._under(
                programs.steering.constrained(launch_constraints, compile_params)
            )
            if compile_params is not None and compile_params.device is not None:
                device = compile_params.device
        return programs.execute(args, device)

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        """Whether a launch may overlap the end of the one before it, as from sm_90 on."""
        latest = self._ready("is_programmatic_dependent_launch_enabled").latest
        launchers = latest.executable.launchers if latest and latest.executable else []
        devices = {torch.device(launcher.device) for launcher in launchers}
        return any(gpu_at(d).has_dependent_launch for d in devices if d.type == "cuda")

    def _ready(self, user: str) -> PlanCache:
        if self._compiled is None:
            raise FusionError(f"KernelExecutor.{user} needs a call of compile first")
        return self._compiled

    def _under(self, steering: Steering) -> PlanCache:
        if steering not in self._programs:
            self._programs[steering] = PlanCache(
                self._ready("run").definition, steering, self.fusion_id
            )
        return self._programs[steering]
