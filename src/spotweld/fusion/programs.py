"""The plans of one fusion, and the choice among them for each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from spotweld.fusion import switches
from spotweld.fusion.aliases import with_aliases
from spotweld.fusion.arguments import CallKeys, device_of
from spotweld.fusion.dumps import DumpingTarget, dump_plan
from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.profiler import FusionProfile, StepTimer, current, timed_as_a_whole
from spotweld.fusion.reference import run_with_torch
from spotweld.fusion.specialization import Definition, Specialization, specialize
from spotweld.fusion.steering import Steering
from spotweld.fusion.switches import Switches
from spotweld.ir.graph import leaves
from spotweld.ir.plan import Invoke, Plan
from spotweld.options import Options
from spotweld.options.sources import scope
from spotweld.passes.pipeline import plan_graph
from spotweld.runtime.devices import target_for
from spotweld.runtime.executor import Executable
from spotweld.targets.interface import Target
from spotweld.torch_shim.autograd import is_zero_tensor, materialized
from spotweld.torch_shim.running import span

Run = Callable[[list[Any]], list[torch.Tensor]]
_REMEMBERED_CALLS = 1024


@dataclass(frozen=True)
class CompiledFusion:
    specialization: Specialization
    switches: Switches
    executable: Executable | None  # none if torch runs the fusion

    @cached_property
    def timed(self) -> Run:
        assert self.executable
        return self.executable.observed(StepTimer())


@dataclass(frozen=True, slots=True)
class _Call:
    """Arguments that have passed the checks."""

    program: CompiledFusion
    run: Run
    matches: Callable[[Any], bool]
    settings: tuple[Any, ...]


def plan_for(definition: Definition, specialization: Specialization, chosen: Switches) -> Plan:
    if definition.needs_torch:
        raise NotSupported(
            "this fusion has a type that kernels lack, so torch runs it: it has none"
        )
    # A fusion that can be one kernel stays one, since only such a fusion can be steered.
    return plan_graph(specialization.graph, chosen.options, may_add_copies=False)


class PlanCache:
    def __init__(self, definition: Definition, steering: Steering, fusion_id: int) -> None:
        self.definition, self.steering, self.fusion_id = definition, steering, fusion_id
        self.all: list[CompiledFusion] = []
        self.latest: CompiledFusion | None = None
        self._keys = CallKeys(definition.inputs, definition.steering)
        self._by_call: dict[Any, _Call] = {}
        self._previous: _Call | None = None

    def execute(
        self, inputs: Any, device: Any = None, enable: Any = (), disable: Any = ()
    ) -> list[torch.Tensor]:
        if is_dynamo_compiling():
            return _execute_untraced(self, inputs, device, enable, disable)
        call, settings = self._previous, (device, enable, disable, scope.key)
        try:
            if not (call and call.settings == settings and call.matches(inputs)):
                key = self._key(inputs, device, enable, disable)
                call = self._previous = self._by_call.get(key)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            call = None  # the checks say what is wrong
        if call is None and isinstance(inputs, list | tuple):
            if any(isinstance(x, list | tuple) for x in inputs):
                return self.execute([*leaves(inputs)], device, enable, disable)
            if any(map(is_zero_tensor, inputs)):
                return self.execute(self._with_real_zeros(inputs), device, enable, disable)
        call = call or self._learn(inputs, device, enable, disable)
        self.latest = call.program
        if current.profiler is None:
            return call.run([*inputs])
        current.profiler.profile = FusionProfile(self.fusion_id)
        return self._bound(call.program, inputs, is_timed=True)([*inputs])

    def _with_real_zeros(self, inputs: Sequence[Any]) -> list[Any]:
        self.definition.checked(inputs)
        for position in self.definition.written:
            if is_zero_tensor(inputs[position]):
                raise FusionError(
                    f"input {position} is overwritten, but is an immutable ZeroTensor"
                )
        return [materialized(x) if is_zero_tensor(x) else x for x in inputs]

    def _key(self, inputs: Any, device: Any, enable: Any, disable: Any) -> Any:
        return self._keys.key(inputs), device, tuple(enable), tuple(disable), scope.key

    def _learn(self, inputs: Any, device: Any, enable: Any, disable: Any) -> _Call:
        program = self.obtain(inputs, device, switches.resolve(enable, disable))
        if len(self._by_call) >= _REMEMBERED_CALLS:
            self._by_call.clear()
        settings = device, enable[:], disable[:], scope.key
        call = _Call(program, self._bound(program, inputs), self._keys.matcher(inputs), settings)
        if not _follows_current_gpu(inputs, device):
            self._previous = self._by_call[self._key(inputs, device, enable, disable)] = call
        return call

    def find(
        self, inputs: Any, device: Any, chosen: Switches | None = None
    ) -> CompiledFusion | None:
        inputs = self.definition.checked(inputs)
        place = str(device_of(inputs, device))
        fitting = (p for p in self.all if p.specialization.serves(inputs, place))
        return next((p for p in fitting if chosen in (None, p.switches)), None)

    def obtain(self, inputs: Any, device: Any, chosen: Switches) -> CompiledFusion:
        inputs = self.definition.checked(inputs)
        if program := self.find(inputs, device, chosen):
            return program
        definition, place = self.definition, device_of(inputs, device)
        specialization = specialize(definition, inputs, str(place), chosen.static, chosen.options)
        executable = None
        if not definition.needs_torch or self.steering != Steering():
            plan = plan_for(definition, specialization, chosen)
            self.steering.check(plan)
            dump_plan(chosen.dumps, specialization.graph, plan)
            options = self.steering.options(chosen.options)
            executable = Executable(plan, options, partial(self._target_for, chosen.dumps))
        self.all.append(CompiledFusion(specialization, chosen, executable))
        return self.all[-1]

    def _target_for(self, dumps: frozenset[str], device: torch.device, options: Options) -> Target:
        plain = target_for(device, options)
        target = self.steering.applied_to(plain)
        return DumpingTarget(target, plain, dumps) if dumps else target

    def _bound(self, program: CompiledFusion, args: Sequence[Any], is_timed: bool = False) -> Run:
        """What runs the program on arguments with the sizes and strides of these."""
        made, executable = program.specialization, program.executable
        run: Run
        if executable is None:
            run = partial(run_with_torch, self.definition, made)
            run = partial(timed_as_a_whole, run, made.device) if is_timed else run
        else:
            run = program.timed if is_timed else executable.run
            if any(isinstance(step, Invoke) and step.operands for step in executable.plan.steps):
                run = partial(_as_defined, run)
        if made.aliases:
            run = partial(with_aliases, run, made.aliases_for(args))
        if self.definition.written:
            run = partial(self._overwriting, run, program, is_timed)
        return run

    def _overwriting(
        self, run: Run, program: CompiledFusion, is_timed: bool, args: list[Any]
    ) -> list[torch.Tensor]:
        """Every read sees the arguments as they came, even where they overlap a written one."""
        targets = {position: args[position] for position in self.definition.written}
        shared = _sharing_memory(args, self._keys.tensors, self.definition.written)
        if not shared:
            outputs = run(args)
            torch.autograd.graph.increment_version(list(targets.values()))
            return outputs
        with torch.no_grad():
            copies = [x.clone() if i in shared else x for i, x in enumerate(args)]
            program = self.obtain(copies, program.specialization.device, program.switches)
            outputs = self._bound(program, copies, is_timed)(list(copies))
            for place, *_ in program.specialization.aliases:  # their source may be about to change
                outputs[place] = outputs[place].clone()
            for position in shared:
                targets[position].copy_(copies[position])
        return outputs


_execute_untraced = torch.compiler.disable(PlanCache.execute)


def _as_defined(run: Run, args: list[Any]) -> list[torch.Tensor]:
    """Keeps autograd and autocast away from the steps that torch runs."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if not torch.is_autocast_enabled("cuda"):
            return run(args)
        with torch.autocast("cuda", enabled=False):
            return run(args)


def _follows_current_gpu(args: Sequence[Any], device: Any) -> bool:
    if device is None:
        return torch.cuda.device_count() > 1 and not any(map(torch.is_tensor, args))
    return torch.cuda.device_count() > 1 and str(device) == "cuda"


def _sharing_memory(args: Sequence[Any], tensors: list[int], written: list[int]) -> list[int]:
    """The written arguments whose bytes may also be another's."""
    spans = {
        at: (start := args[at].data_ptr(), start + span(args[at]) * args[at].itemsize)
        for at in tensors
    }
    return [
        position
        for position in written
        if any(
            other != position and max(start, spans[position][0]) < min(end, spans[position][1])
            for other, (start, end) in spans.items()
        )
    ]
