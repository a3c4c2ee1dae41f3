"""FusionExecutorCache, which schedules a fusion automatically and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from spotweld.fusion import switches
from spotweld.fusion.arguments import as_device
from spotweld.fusion.container import IrContainer
from spotweld.fusion.mesh import Sharding
from spotweld.fusion.offline import kernel_text
from spotweld.fusion.programs import CompiledFusion, PlanCache, plan_for
from spotweld.fusion.specialization import Definition
from spotweld.fusion.steering import Steering
from spotweld.ir.printing import format_graph, format_plan


class FusionExecutorCache:
    """Takes the fusion as it is now. `fusion_id` only labels it, as in a profile.

    Without `auto_schedule`, it keeps to what `schedule.schedule` applied to the fusion.
    """

    def __init__(self, fusion: IrContainer, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        definition = Definition(fusion, has_aliases=auto_schedule)
        self._fusion, self.fusion_id = fusion, fusion_id
        self._steering = Steering() if auto_schedule else Steering.of(fusion._schedule)
        self._programs = PlanCache(definition, self._steering, fusion_id)
        self._sharded: dict[Any, PlanCache] = {}  # for DTensors, by their mesh and placements

    def fusion(self) -> Any:
        return self._fusion

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Any = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        return self._programs.execute(inputs, device, _enable_options, _disable_options)

    def is_compiled(self, inputs: Sequence[Any], device: Any = None) -> bool:
        """Whether an earlier call made a plan that serves these inputs."""
        return self._programs.find(inputs, device) is not None

    def get_cuda_kernel(
        self, inputs: Sequence[Any], intrinsic_code: bool = False, device: Any = None
    ) -> str:
        """The text of every kernel. With CPU or meta tensors, it is what an H100 would get."""
        definition, latest = self._programs.definition, self._programs.latest
        inputs = definition.checked(inputs)
        gpus = [x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda]
        asked = as_device("cpu" if device is None else device)
        place = gpus[0] if gpus else asked if torch.cuda.is_available() else torch.device("cpu")
        chosen = latest.switches if latest else switches.resolve()
        return kernel_text(definition, inputs, place, chosen, self._steering, bool(intrinsic_code))

    def get_scheduled_ir(
        self, inputs: Sequence[Any], tensor_transforms: bool = False, device: Any = None
    ) -> str:
        """The plan. `tensor_transforms` puts the Graph, with its index maps, in front of it."""
        programs = self._programs
        found = programs.find(inputs, device) or programs.obtain(inputs, device, switches.resolve())
        return self._text(found, tensor_transforms)

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str | None:
        latest = self._programs.latest
        return self._text(latest, tensor_transforms) if latest else None

    def get_output_shardings(self) -> list[Sharding]:
        """One for each tensor that the latest call returned. Empty without a mesh."""
        latest = self._programs.latest
        return list(latest.specialization.shardings) if latest else []

    def _text(self, program: CompiledFusion, with_graph: bool) -> str:
        made, executable = program.specialization, program.executable
        definition = self._programs.definition
        plan = executable.plan if executable else plan_for(definition, made, program.switches)
        return (f"{format_graph(made.graph)}\n\n" if with_graph else "") + format_plan(plan)
